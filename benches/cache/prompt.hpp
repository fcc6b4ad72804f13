#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <numeric>
#include <random>

#include <ferry.hpp>

// A prompt in blocks of 16 tokens, with Llama 3's shape by default. The block table is in random order.
struct Prompt {
  static constexpr uint32_t block_tokens = 16;
  size_t block_bytes;
  std::vector<uint32_t> blocks;
  ferry::PagedCache cache;
  std::vector<ferry::Item> keys, spans;

  Prompt(const std::string &name, size_t tokens, size_t layers, uint32_t token_bytes = 2048, uint32_t chunk_tokens = 256)
      : block_bytes(block_tokens * token_bytes),
        blocks(tokens / block_tokens),
        cache(FERRY_MEMORY_HOST, plane(layers), plane(layers)) {
    std::iota(blocks.begin(), blocks.end(), 0);
    std::shuffle(blocks.begin(), blocks.end(), std::mt19937(1));
    cache.block_count = blocks.size();
    cache.block_tokens = block_tokens;
    cache.chunk_tokens = chunk_tokens;
    cache.head_bytes = cache.head_stride = std::min(token_bytes, 256u);
    cache.heads = token_bytes / cache.head_bytes;
    cache.token_stride = token_bytes;
    cache.block_stride = block_bytes;
    for (size_t first = 0, per_chunk = chunk_tokens / block_tokens; first < blocks.size(); first += per_chunk) {
      keys.push_back({name + std::to_string(first)});
      spans.push_back(keys.back());
      for (size_t slice = 0; slice < 2 * layers; ++slice) {
        for (size_t at = first; at < first + per_chunk; ++at) {
          char *block = static_cast<char *>(cache.bases[slice]) + blocks[at] * block_bytes;
          spans.back().spans.push_back(ferry::host(block, block_bytes));
        }
      }
    }
  }

  // It takes no memory until it is written.
  std::vector<void *> plane(size_t layers) const {
    std::vector<void *> bases(layers);
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    for (void *&base : bases) base = mmap(nullptr, blocks.size() * block_bytes, PROT_READ | PROT_WRITE, flags, -1, 0);
    return bases;
  }
};
