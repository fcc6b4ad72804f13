// Offloads a prompt from a paged KV cache on the GPU, and restores it into other blocks, layer by layer.
// Without a GPU, the cache is in host memory.
//
//   paged_kv [URL]
#include <cstdio>
#include <cstring>
#include <ferry.hpp>
#include <numeric>

#include "gpu/driver.hpp"

constexpr uint32_t layers = 8, blocks = 64, block_tokens = 16, chunk_tokens = 32, heads = 4, head_bytes = 256;
constexpr size_t block_bytes = block_tokens * heads * head_bytes;

// As in vLLM with FlashAttention, each layer is one tensor of [K or V][block][token][head][byte].
static ferry::PagedCache allocate_cache(bool on_gpu) {
  static char host[layers][2 * blocks * block_bytes];
  std::vector<void *> k, v;
  for (uint32_t layer = 0; layer < layers; ++layer) {
    cu::Ptr tensor = host[layer];
    if (on_gpu) cu::alloc(&tensor, sizeof host[layer]);
    k.push_back(tensor);
    v.push_back(tensor + blocks * block_bytes);
  }
  ferry::PagedCache cache(on_gpu ? FERRY_MEMORY_CUDA : FERRY_MEMORY_HOST, k, v);
  cache.block_count = blocks;
  cache.block_tokens = block_tokens;
  cache.chunk_tokens = chunk_tokens;
  cache.heads = heads;
  cache.head_bytes = head_bytes;
  cache.block_stride = block_bytes;
  cache.token_stride = heads * head_bytes;
  cache.head_stride = head_bytes;
  cache.dtype = "bfloat16";
  return cache;
}

// Visits the K and the V of a prompt's blocks in one layer, each with a byte that stands for its content.
template <class Visit>
static void for_each_block(const ferry::PagedCache &cache, uint32_t layer, const std::vector<uint32_t> &block_table,
                           Visit visit) {
  for (uint32_t base : {layer, layers + layer}) {
    char content = static_cast<char>(base * block_table.size());
    for (uint32_t block : block_table) visit(cu::Ptr(cache.bases[base]) + block * block_bytes, ++content);
  }
}

int main(int argc, char **argv) try {
  const std::string why_no_gpu = cu::start();
  const bool on_gpu = why_no_gpu.empty();
  cu::Stream stream{};
  ferry::Submit after_stream;
  if (on_gpu) {
    cu::stream_create(&stream, cu::non_blocking);
    after_stream.cuda_stream(stream);
  } else {
    std::printf("Using host memory: %s\n", why_no_gpu.c_str());
  }
  const ferry::PagedCache cache = allocate_cache(on_gpu);
  const ferry::Kv kv(ferry::Runtime(), argc > 1 ? argv[1] : "mem://paged-kv");

  const std::vector<uint32_t> computed{5, 6, 41, 17}, restored{60, 2, 3, 29};
  std::vector<uint32_t> prompt(computed.size() * block_tokens);
  std::iota(prompt.begin(), prompt.end(), 0);
  const ferry::Keys keys(prompt, {"model=paged-kv", "chunk_size=" + std::to_string(chunk_tokens)});

  // These fills stand for the prefill kernels. The offload waits for them, so this thread need not.
  for (uint32_t layer = 0; layer < layers; ++layer) {
    for_each_block(cache, layer, computed, [&](cu::Ptr block, char content) {
      if (on_gpu) cu::fill_async(block, content, block_bytes, stream);
      else std::memset(block, content, block_bytes);
    });
  }
  kv.offload(cache, keys.items(), computed, after_stream).check();

  // The restore follows the stream too, since a kernel may still be reading the blocks that it recycles.
  const ferry::Request restore = kv.restore(cache, keys.items(), restored, {}, after_stream);
  for (uint32_t layer = 0; layer < layers; ++layer) {
    const ferry::Request ready = kv.await_layer(restore, layer);
    ready.check();
    // An engine would prefill from the first chunk that is not good. Here that is an error, and the restore says why.
    if (ready.item_bytes(0) < keys.size()) restore.check();

    // This stands for the layer's attention. Any stream may read it now, while the later layers arrive.
    for_each_block(cache, layer, restored, [&](cu::Ptr block, char content) {
      std::string bytes(block_bytes, '\0');
      if (on_gpu) cu::to_host(bytes.data(), block, block_bytes);
      else std::memcpy(bytes.data(), block, block_bytes);
      if (bytes != std::string(block_bytes, content)) throw std::runtime_error("a block differs");
    });
  }
  restore.check();
  std::printf("%zu blocks went out and came back\n", layers * restored.size());
  return 0;
} catch (const std::exception &error) {
  std::fprintf(stderr, "paged_kv: %s\n", error.what());
  return 1;
}
