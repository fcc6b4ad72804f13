// Times mem:// to the device and back, beside one plain copy of as many bytes with pinned memory.
#pragma once

#include <cstdio>
#include <numeric>
#include <thread>

#include "fixtures.hpp"

namespace speed {

constexpr size_t chunk = 32 * MiB, page = 32 * KiB;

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

  // One core cannot fill the pinned pool as fast as the bus empties it.
  const unsigned threads = std::clamp(std::thread::hardware_concurrency() / 2, 2u, 8u);
  const ferry::Kv kv(ferry::Runtime({"io_threads=" + std::to_string(threads)}), "mem://gpu-speed");
  std::printf("\n%zu MiB at a time, io_threads=%u, checksums on\n", memory.size / MiB, threads);
  std::printf("%-28s %7.2f GiB/s\n", "pinned cuMemcpyHtoDAsync", plain_in);
  std::printf("%-28s %7.2f GiB/s\n", "pinned cuMemcpyDtoHAsync", plain_out);
  for (size_t piece : {chunk, page}) {
    const auto batch = items(memory, piece);
    const auto report = [&](const char *operation, double rate) {
      const double percent = 100 * rate / plain_in, target = piece == chunk ? 85 : 60;
      std::printf("%s, %-23s %7.2f GiB/s  %3.0f%% of HtoD, target %.0f%%: %s\n", operation,
                  piece == chunk ? "32 MiB chunks" : "32 KiB pages", rate, percent, target,
                  percent >= target ? "met" : "missed");
    };
    report("put", rate(memory.size, [&] { kv.put(batch).check(); }));
    report("get", rate(memory.size, [&] { kv.get(batch).check(); }));
  }
  std::printf("\n");
}

}  // namespace speed
