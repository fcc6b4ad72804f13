// Offloads a sequence's blocks from a paged KV cache on the GPU, and loads them back into other blocks.
//
//   paged_kv [URL]
#include <cstdio>
#include <ferry.hpp>

#include "gpu/driver.hpp"

constexpr size_t layers = 8, blocks = 64, block_bytes = 32 * 1024;

// One chunk is the sequence's blocks in every layer. Ferry scatters and gathers them, so no kernel has to.
static ferry::Item chunk(const std::vector<cu::Ptr> &cache, const std::vector<size_t> &block_table) {
  ferry::Item item{"sequence-1"};
  for (cu::Ptr layer : cache) {
    for (size_t block : block_table) item.spans.push_back(ferry::cuda(layer + block * block_bytes, block_bytes));
  }
  return item;
}

int main(int argc, char **argv) try {
  if (const std::string reason = cu::start(); !reason.empty()) {
    std::printf("This example needs a GPU: %s\n", reason.c_str());
    return cu::no_gpu;
  }
  cu::Stream stream;
  cu::stream_create(&stream, cu::non_blocking);
  std::vector<cu::Ptr> cache(layers);
  for (cu::Ptr &layer : cache) cu::alloc(&layer, blocks * block_bytes);

  const ferry::Kv kv(ferry::Runtime(), argc > 1 ? argv[1] : "mem://paged-kv");
  const auto after_stream = ferry::Submit().cuda_stream(stream);

  // These fills stand for the prefill kernels. The put waits for them, and this thread does not.
  const ferry::Item computed = chunk(cache, {5, 6, 41, 17});
  unsigned char value = 0;
  for (const ferry::Span &block : computed.spans) cu::fill_async(cu::Ptr(block.ptr), ++value, block.len, stream);
  kv.put({computed}, after_stream).check();

  // The get follows the stream too, since a kernel may still be reading the blocks that it recycles.
  const ferry::Item loaded = chunk(cache, {60, 2, 3, 29});
  kv.get({loaded}, after_stream).check();

  // Once it is complete, any stream may use the blocks.
  value = 0;
  for (const ferry::Span &block : loaded.spans) {
    std::string bytes(block.len, '\0');
    cu::to_host(bytes.data(), cu::Ptr(block.ptr), block.len);
    if (bytes != std::string(block.len, static_cast<char>(++value))) throw std::runtime_error("a block differs");
  }
  std::printf("%zu blocks went out and came back\n", loaded.spans.size());
  return 0;
} catch (const std::exception &error) {
  std::fprintf(stderr, "paged_kv: %s\n", error.what());
  return 1;
}
