// Stores a prompt's KV-cache chunks, looks up how much of a longer prompt is cached, and loads that much back.
//
//   kv_offload [URL]      s3://bucket/prefix (with the usual AWS_* variables), file:///dir or mem://name
//
// Without a URL it uses a temporary folder. It removes the chunks that it wrote.
#include <unistd.h>

#include <chrono>
#include <cstdio>
#include <filesystem>
#include <ferry.hpp>
#include <random>

namespace {

// Llama-3.2-1B: a chunk of 256 tokens is 8 MiB, made of one block of keys and one of values in each of 16 layers.
constexpr size_t kPlanes = 2 * 16, kBlockBytes = 256 << 10, kChunks = 16, kNewChunks = 4;
constexpr double kChunkMiB = double(kPlanes * kBlockBytes) / (1 << 20);

// As in an engine, each plane holds that plane's block of every chunk, so a chunk is scattered over all of them.
struct Cache {
  std::vector<uint64_t> words = std::vector<uint64_t>(kPlanes * kChunks * kBlockBytes / sizeof(uint64_t));

  std::vector<ferry::Item> chunks(const std::vector<ferry::Item> &keys, size_t count) {
    std::vector<ferry::Item> items(keys.begin(), keys.begin() + count);
    for (size_t chunk = 0; chunk < count; ++chunk) {
      for (size_t plane = 0; plane < kPlanes; ++plane) {
        char *block = reinterpret_cast<char *>(words.data()) + (plane * kChunks + chunk) * kBlockBytes;
        items[chunk].spans.push_back(ferry::host(block, kBlockBytes));
      }
    }
    return items;
  }
};

template <class Work>
void timed(const char *what, size_t chunks, Work work) {
  auto began = std::chrono::steady_clock::now();
  work();
  std::chrono::duration<double> took = std::chrono::steady_clock::now() - began;
  std::printf("%s %zu chunks (%.0f MiB) in %.0f ms: %.2f GiB/s\n", what, chunks, chunks * kChunkMiB,
              took.count() * 1e3, chunks * kChunkMiB / 1024 / took.count());
}

void offload(const std::string &url) {
  ferry::Runtime runtime;
  ferry::Kv kv(runtime, url);
  kv.ping().check();

  // A server names its chunks by a hash of their tokens; see chunk_keys. Here a random number stands in for that.
  std::mt19937_64 random(std::random_device{}());
  std::vector<ferry::Item> keys;
  while (keys.size() < kChunks + kNewChunks) keys.push_back({"kv_offload@" + std::to_string(random())});
  Cache computed, restored;
  for (uint64_t &word : computed.words) word = random();

  timed("stored", kChunks, [&] { kv.put(computed.chunks(keys, kChunks)).check(); });

  ferry::Request lookup = kv.exists(keys);
  lookup.wait();
  size_t hits = lookup.ok_prefix();
  std::printf("the first %zu of the next prompt's %zu chunks are cached\n", hits, keys.size());
  if (hits != kChunks) throw std::runtime_error(std::string("a chunk is missing: ") + lookup.item_error(hits));

  timed("loaded", hits, [&] { kv.get(restored.chunks(keys, hits)).check(); });
  kv.remove(keys).check();
  if (restored.words != computed.words) throw std::runtime_error("the loaded bytes differ");
  std::puts("every byte matches");
}

}  // namespace

int main(int argc, char **argv) {
  if (argc > 2 || (argc == 2 && argv[1][0] == '-')) {
    std::fputs("usage: kv_offload [URL]\n", stderr);
    return 2;
  }
  std::string folder;
  int code = 0;
  try {
    if (argc == 1) {
      folder = std::filesystem::absolute(std::filesystem::temp_directory_path() / "ferry-XXXXXX");
      if (!mkdtemp(folder.data())) throw std::runtime_error("cannot make a temporary folder");
    }
    offload(argc == 2 ? argv[1] : "file://" + folder);
  } catch (const std::exception &error) {
    std::fprintf(stderr, "kv_offload: %s\n", error.what());
    code = 1;
  }
  std::error_code ignored;
  if (!folder.empty()) std::filesystem::remove_all(folder, ignored);
  return code;
}
