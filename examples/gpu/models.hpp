// The paged caches of real models, with room for only a few blocks.
#pragma once

#include <map>
#include <numeric>

#include "fixtures.hpp"

struct Model {
  const char *name;
  // The dimensions in memory, from the outermost: layer, plane, block, token and head.
  std::string order;
  uint32_t layers, planes, heads, head_bytes, window_tokens = 0;
};

constexpr uint32_t block_tokens = 16;

inline const Model llama_70b{"Llama 3 70B on 8 GPUs", "lpbth", 80, 2, 1, 256};
inline const Model models[] = {
    {"Llama 3 8B, NHD", "lpbth", 32, 2, 8, 256},
    {"Llama 3 8B on 8 GPUs", "lpbth", 32, 2, 1, 256},
    llama_70b,
    {"Llama 3 8B on 4 GPUs, HND", "lbpht", 32, 2, 2, 256},
    {"Llama 3 8B on 4 GPUs, vLLM's cross-layer blocks", "blpht", 32, 1, 2, 512},
    {"DeepSeek-V3's MLA latent", "lpbth", 61, 1, 1, 1152},
    {"gpt-oss-120b's sliding window on 8 GPUs", "lpbth", 18, 2, 1, 128, 128},
};

inline size_t page_bytes(const Model &model) { return size_t{block_tokens} * model.heads * model.head_bytes; }

// The bytes of one block in all layers.
inline size_t block_bytes(const Model &model) { return page_bytes(model) * model.layers * model.planes; }

// As many blocks as fit `memory`.
inline ferry::PagedCache describe(const Model &model, const Memory &memory, uint32_t chunk_tokens) {
  const auto blocks = static_cast<uint32_t>(memory.size / block_bytes(model));
  std::map<char, size_t> stride, length{
      {'l', model.layers}, {'p', model.planes}, {'b', blocks}, {'t', block_tokens}, {'h', model.heads}};
  size_t inner = model.head_bytes;
  for (auto name = model.order.rbegin(); name != model.order.rend(); inner *= length[*name++]) stride[*name] = inner;
  std::vector<void *> bases[2];
  for (size_t at = 0; at < model.planes * model.layers; at++) {
    const size_t plane = at / model.layers, layer = at % model.layers;
    bases[plane].push_back(memory.start + plane * stride['p'] + layer * stride['l']);
  }
  ferry::PagedCache cache(FERRY_MEMORY_CUDA, bases[0], bases[1]);
  cache.block_count = blocks, cache.block_tokens = block_tokens, cache.chunk_tokens = chunk_tokens;
  cache.heads = model.heads, cache.head_bytes = model.head_bytes, cache.window_tokens = model.window_tokens;
  cache.block_stride = stride['b'], cache.token_stride = stride['t'], cache.head_stride = stride['h'];
  return cache;
}

// So many chunks, in blocks that are scattered over the cache.
struct Prompt {
  std::vector<ferry::Item> keys;
  std::vector<uint32_t> blocks;

  Prompt(const ferry::PagedCache &cache, size_t chunks, const std::string &name, unsigned seed)
      : blocks(cache.block_count) {
    while (keys.size() < chunks) keys.push_back({name + std::to_string(keys.size())});
    std::iota(blocks.begin(), blocks.end(), 0);
    std::shuffle(blocks.begin(), blocks.end(), std::mt19937(seed));
    blocks.resize(chunks * cache.chunk_tokens / block_tokens);
  }
};

// Offloads a prompt and restores it to other blocks. Each direction is compared with the driver's plain copies.
inline void offload_and_restore(const ferry::Kv &kv, const Model &model) try {
  constexpr size_t chunk_blocks = 2;
  // With a window, the first two chunks are outside it.
  const size_t chunks = 2 + model.window_tokens / (chunk_blocks * block_tokens), first = model.window_tokens ? 2 : 0;
  const size_t page = page_bytes(model), slices = model.planes * model.layers;
  const Memory memory((chunks * chunk_blocks + 1) * block_bytes(model));
  const ferry::PagedCache cache = describe(model, memory, chunk_blocks * block_tokens);
  const Prompt from(cache, chunks, model.name, 1), to(cache, chunks, model.name, 2);
  const auto offset = [&](size_t slice, uint32_t block) {
    return static_cast<size_t>(static_cast<char *>(cache.bases[slice]) - memory.start) + block * cache.block_stride;
  };
  std::string source = noise(memory.size), expected(memory.size, 'x');
  // Few exponents, as in real bf16 values, so that it can be compressed.
  for (size_t at = 1; at < source.size(); at += 2) source[at] = static_cast<char>((source[at] & 0x81) | 0x3e);

  poke(memory.start, source);
  kv.offload(cache, from.keys, from.blocks).check();
  poke(memory.start, expected);
  for (size_t chunk = first; chunk < chunks; chunk++) {
    std::string stored;
    for (size_t slice = 0; slice < slices; slice++) {
      for (size_t at = chunk * chunk_blocks; at < (chunk + 1) * chunk_blocks; at++) {
        stored.append(source, offset(slice, from.blocks[at]), page);
        expected.replace(offset(slice, to.blocks[at]), page, source, offset(slice, from.blocks[at]), page);
      }
    }
    EXPECT(read(kv, from.keys[chunk].key, stored.size()) == stored);
  }

  const ferry::Request restore = kv.restore(cache, to.keys, to.blocks);
  const Finally ended([&] { restore.wait(); });
  for (uint32_t layer = 0; layer < model.layers; layer++) {
    const ferry::Request ready = kv.await_layer(restore, layer);
    EXPECT(ready.wait() == FERRY_OK && ready.item_bytes(0) == chunks);
    const size_t last = offset(slices - model.layers + layer, to.blocks.back());
    EXPECT(peek(memory.start + last, page) == expected.substr(last, page));
  }
  restore.check();
  EXPECT(peek(memory.start, memory.size) == expected);
} catch (const std::exception &error) {
  throw std::runtime_error(model.name + (": " + std::string(error.what())));
}
