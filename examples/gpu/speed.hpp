// Times mem:// and the RAM tier to the device and back, beside one plain copy of as many bytes with pinned memory.
#pragma once

#include <cstdio>
#include <numeric>
#include <thread>

#include "fixtures.hpp"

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
  const auto both_ways = [&](const char *store, const ferry::Kv &kv, size_t piece) {
    const auto batch = items(memory, piece);
    const std::string shape = piece == chunk ? "32 MiB chunks" : std::to_string(piece / KiB) + " KiB pages";
    const auto report = [&](const char *operation, double rate, const char *direction, double plain) {
      const double percent = 100 * rate / plain, target = piece == chunk ? 85 : 70;
      std::printf("%-9s %s, %-14s %7.2f GiB/s  %3.0f%% of %s, target %.0f%%: %s\n", store, operation, shape.c_str(),
                  rate, percent, direction, target, percent >= target ? "met" : "missed");
    };
    report("put", rate(memory.size, [&] { kv.put(batch).check(); }), "DtoH", plain_out);
    cu::fill_async(memory.start, 0, memory.size, stream.handle);
    cu::synchronize(stream.handle);
    report("get", rate(memory.size, [&] { kv.get(batch).check(); }), "HtoD", plain_in);
    EXPECT(peek(memory.start, memory.size) == data);
  };
  for (size_t piece : {chunk, 32 * KiB}) both_ways("mem://", ferry::Kv(runtime, "mem://gpu-speed"), piece);
  // A put holds its new pages beside the old ones.
  {
    const RamCache cache(runtime, 2 * memory.size);
    for (size_t piece : {chunk, 32 * KiB, 4 * KiB}) both_ways("RAM tier", cache.kv, piece);
  }
  const RamCache cache(ferry::Runtime({"io_threads=" + std::to_string(threads), "cuda_kernel=true"}), 2 * memory.size);
  both_ways("by kernel", cache.kv, 4 * KiB);
  std::printf("RAM tier copies were %s\n\n", direct_bytes(runtime) > 0 ? "direct" : "staged; FERRY_LOG=warn says why");
}

}  // namespace speed
