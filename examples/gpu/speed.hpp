// Times mem:// and the RAM tier to the device and back, beside one plain copy of as many bytes with pinned memory.
#pragma once

#include <cstdio>
#include <numeric>
#include <thread>

#include "models.hpp"

namespace speed {

constexpr size_t chunk = 32 * MiB;

// The median of five runs, after one to warm up, in GiB/s.
template <class Move>
double rate(size_t bytes, Move move) {
  std::vector<double> rates;
  move();
  while (rates.size() < 5) {
    const auto start = std::chrono::steady_clock::now();
    move();
    const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
    rates.push_back(static_cast<double>(bytes) / (1024 * MiB) / took.count());
  }
  std::sort(rates.begin(), rates.end());
  return rates[2];
}

// Each item is one chunk, in pieces that are scattered over the whole of `memory`.
inline std::vector<ferry::Item> items(const Memory &memory, size_t piece) {
  std::vector<size_t> table(memory.size / piece);
  std::iota(table.begin(), table.end(), 0);
  std::shuffle(table.begin(), table.end(), std::mt19937());
  std::vector<ferry::Item> items;
  for (size_t i = 0; i < table.size(); i++) {
    if (i * piece % chunk == 0) items.push_back({std::to_string(items.size())});
    items.back().spans.push_back(ferry::cuda(memory.start + table[i] * piece, piece));
  }
  return items;
}

inline void measure(size_t chunks) {
  const Memory memory(chunks * chunk);
  const Pinned pinned(memory.size);
  const Stream stream;
  const double plain_in = rate(memory.size, [&] {
    cu::to_device_async(memory.start, pinned.start, memory.size, stream.handle);
    cu::synchronize(stream.handle);
  });
  const double plain_out = rate(memory.size, [&] {
    cu::to_host_async(pinned.start, memory.start, memory.size, stream.handle);
    cu::synchronize(stream.handle);
  });

  // One core cannot checksum as fast as the bus copies.
  const unsigned threads = std::clamp(std::thread::hardware_concurrency() / 2, 2u, 8u);
  const ferry::Runtime runtime({"io_threads=" + std::to_string(threads)});
  std::printf("\n%zu MiB at a time, io_threads=%u, checksums on\n", memory.size / MiB, threads);
  std::printf("%-29s %7.2f GiB/s\n", "pinned cuMemcpyHtoDAsync", plain_in);
  std::printf("%-29s %7.2f GiB/s\n", "pinned cuMemcpyDtoHAsync", plain_out);

  const std::string data = noise(memory.size);
  poke(memory.start, data);
  const auto report = [&](const char *store, const char *operation, const std::string &shape, double rate) {
    const bool is_in = operation == std::string("get");
    const double percent = 100 * rate / (is_in ? plain_in : plain_out), target = shape == "32 MiB chunks" ? 85 : 70;
    std::printf("%-9s %s, %-14s %7.2f GiB/s  %3.0f%% of %s, target %.0f%%: %s\n", store, operation, shape.c_str(), rate,
                percent, is_in ? "HtoD" : "DtoH", target, percent >= target ? "met" : "missed");
  };
  const auto both_ways = [&](const char *store, const ferry::Kv &kv, size_t piece) {
    const auto batch = items(memory, piece);
    const std::string shape = piece == chunk ? "32 MiB chunks" : std::to_string(piece / KiB) + " KiB pages";
    report(store, "put", shape, rate(memory.size, [&] { kv.put(batch).check(); }));
    cu::fill_async(memory.start, 0, memory.size, stream.handle);
    cu::synchronize(stream.handle);
    report(store, "get", shape, rate(memory.size, [&] { kv.get(batch).check(); }));
    EXPECT(peek(memory.start, memory.size) == data);
  };
  // A restore also has 4 KiB pages, but goes layer by layer.
  const auto restore = [&](const char *store, const ferry::Kv &kv) {
    const ferry::PagedCache cache = describe(llama_70b, memory, 256);
    const Prompt prompt(cache, cache.block_count * block_tokens / cache.chunk_tokens, llama_70b.name, 1);
    kv.offload(cache, prompt.keys, prompt.blocks).check();
    const size_t bytes = prompt.blocks.size() * block_bytes(llama_70b);
    report(store, "get", "70B by layer", rate(bytes, [&] { kv.restore(cache, prompt.keys, prompt.blocks).check(); }));
    EXPECT(peek(memory.start, memory.size) == data);
  };
  for (size_t piece : {chunk, 32 * KiB}) both_ways("mem://", ferry::Kv(runtime, "mem://gpu-speed"), piece);
  // A put holds its new pages beside the old ones.
  {
    const NewCache cache(runtime, 2 * memory.size);
    for (size_t piece : {chunk, 32 * KiB, 4 * KiB}) both_ways("RAM tier", prepared(cache.kv), piece);
    restore("RAM tier", cache.kv);
  }
  const bool is_direct = metric(runtime, "ferry_cuda_direct_bytes_total", "direction=\"to_device\"") > 0;
  std::printf("RAM tier copies were %s\n", is_direct ? "direct" : "staged; FERRY_LOG=warn says why");
  const ferry::Runtime with_kernel({"io_threads=" + std::to_string(threads), "cuda_kernel=true"});
  const NewCache cache(with_kernel, 2 * memory.size);
  both_ways("by kernel", prepared(cache.kv), 4 * KiB);
  restore("by kernel", cache.kv);
  EXPECT(kernel_has_run(with_kernel));
  std::printf("\n");
}

}  // namespace speed
