// Small work on a cache in RAM, each kind beside its limit. Usage: shapes_client CASE THREADS URL [OPTION]...
//
//   distance  how far apart two cores are
//   lookups   one key, 128 and 2,048, and one small get
//   busy      the 99th percentile of a lookup, idle and during restores
//   chunks    puts and gets of 16 KiB
//   pages, tokens  a restore and an offload with pages of 512 bytes, or chunks of 16 tokens
#include <fcntl.h>
#include <sched.h>
#include <unistd.h>

#include <atomic>
#include <cstring>
#include <iostream>
#include <map>
#include <thread>
#include <utility>

#include "prompt.hpp"
#include "timing.hpp"

namespace {

using Figures = std::map<std::string, double>;
constexpr double gib = 1 << 30;
constexpr size_t small = 16 << 10;
size_t threads;

std::vector<ferry::Item> items(size_t first, size_t count, char *memory, size_t size, size_t stride) {
  std::vector<ferry::Item> all;
  for (size_t i = 0; i < count; ++i) {
    all.push_back({"model@01000100@0@" + std::to_string(1'000'000'000 + first + i), {ferry::host(memory + i * stride, size)}});
  }
  return all;
}

template <class Work>
double microseconds(int times, Work work) {
  return median([&](size_t) {
    return 1e6 / times * seconds([&] {
      for (int i = 0; i < times; ++i) work();
    });
  });
}

// Gives each thread its share of `count` steps.
template <class Step>
double on_all_threads(size_t count, Step step) {
  return median([&](size_t) {
    return seconds([&] {
      std::vector<std::thread> running;
      for (size_t own = 0; own < threads; ++own) {
        running.emplace_back([&, own] {
          for (size_t i = count * own / threads; i < count * (own + 1) / threads; ++i) step(i);
        });
      }
      for (auto &thread : running) thread.join();
    });
  });
}

Figures distance() {
  constexpr int trips = 200'000;
  std::atomic<int> turn{0};
  cpu_set_t allowed;
  sched_getaffinity(0, sizeof allowed, &allowed);
  auto play = [&](int first) {
    cpu_set_t core;
    CPU_ZERO(&core);
    for (int cpu = 0, before = first; cpu < CPU_SETSIZE; ++cpu) {
      if (CPU_ISSET(cpu, &allowed) && before-- == 0) CPU_SET(cpu, &core);
    }
    sched_setaffinity(0, sizeof core, &core);
    for (int own = first; own < 2 * trips; own += 2) {
      while (turn.load(std::memory_order_acquire) != own) {
      }
      turn.store(own + 1, std::memory_order_release);
    }
  };
  double time = seconds([&] {
    std::thread one(play, 0), other(play, 1);
    one.join();
    other.join();
  });
  return {{"round_trip_ns", time / trips * 1e9}};
}

Figures lookups(const ferry::Kv &kv) {
  std::vector<char> memory(1024);
  auto all = items(0, 2048, memory.data(), memory.size(), 0), absent = items(5000, 2048, nullptr, 0, 0);
  kv.put(all).check();
  std::vector<ferry::Item> one(all.begin(), all.begin() + 1), some(all.begin(), all.begin() + 128);
  auto prefix = ferry::Submit().flags(FERRY_FLAG_PREFIX);
  char path[] = "/dev/shm/ferry-bench-XXXXXX";
  int made = mkstemp(path);
  if (write(made, memory.data(), memory.size()) < 0 || close(made) < 0) std::abort();
  double file = microseconds(5000, [&] {
    int opened = open(path, O_RDONLY);
    if (read(opened, memory.data(), memory.size()) < 0 || close(opened) < 0) std::abort();
  });
  unlink(path);
  return {{"one", microseconds(5000, [&] { kv.exists(one).check(); })},
          {"get", microseconds(5000, [&] { kv.get(one).check(); })},
          {"file", file},
          {"some", microseconds(500, [&] { kv.exists(some).check(); })},
          {"hit", microseconds(50, [&] { kv.exists(all, prefix).check(); })},
          {"miss", microseconds(50, [&] { kv.exists(absent, prefix).wait(); })}};
}

Figures busy(const ferry::Kv &kv) {
  Prompt prompt("busy-", 2048, 32);
  char byte = 0;
  auto some = items(0, 128, &byte, 1, 0);
  kv.put(some).check();
  kv.offload(prompt.cache, prompt.keys, prompt.blocks).check();
  auto p99 = [&] {
    std::vector<double> times;
    for (int i = 0; i < 1000; ++i) {
      std::this_thread::sleep_for(std::chrono::microseconds(500));
      times.push_back(seconds([&] { kv.exists(some).check(); }));
    }
    std::sort(times.begin(), times.end());
    return times[990] * 1e6;
  };
  double idle = p99();
  std::atomic<bool> is_over{false};
  std::thread restores([&] {
    while (!is_over) kv.restore(prompt.cache, prompt.keys, prompt.blocks).check();
  });
  double during = p99();
  is_over = true;
  restores.join();
  return {{"idle", idle}, {"busy", during}};
}

Figures chunks(const ferry::Kv &kv) {
  constexpr size_t count = 16384, batch = 128;
  std::vector<char> memory(count * small, 1), other(memory);
  auto pass = [&](bool is_put, size_t first) {
    std::vector<std::vector<ferry::Item>> batches;
    for (size_t at = 0; at < count; at += batch) batches.push_back(items(first + at, batch, &memory[at * small], small, small));
    std::vector<ferry::Request> requests;
    return seconds([&] {
      for (auto &each : batches) requests.push_back(is_put ? kv.put(each) : kv.get(each));
      for (auto &request : requests) request.check();
    });
  };
  double put = median([&](size_t number) { return pass(true, (passes - number) * count); });
  double get = median([&](size_t) { return pass(false, 0); });
  double copy = on_all_threads(count, [&](size_t i) { std::memcpy(&memory[i * small], &other[i * small], small); });
  double bytes = count * small / gib;
  return {{"put", bytes / put}, {"get", bytes / get}, {"copy", bytes / copy}};
}

Figures paged(const ferry::Kv &kv, Prompt prompt) {
  size_t pages = prompt.spans[0].spans.size(), chunk = pages * prompt.block_bytes;
  std::vector<char> flat(chunk * prompt.keys.size(), 1);
  auto plain = [&](bool is_scatter) {
    return on_all_threads(prompt.keys.size(), [&](size_t index) {
      char *own = &flat[index * chunk];
      for (const ferry_span &page : prompt.spans[index].spans) {
        std::memcpy(is_scatter ? page.ptr : own, is_scatter ? own : page.ptr, page.len);
        own += page.len;
      }
    });
  };
  double scatter = plain(true), gather = plain(false), offload = median([&](size_t) {
    for (ferry::Item &item : prompt.keys) item.key += "+";
    return seconds([&] { kv.offload(prompt.cache, prompt.keys, prompt.blocks).check(); });
  });
  double restore = median([&](size_t) { return seconds([&] { kv.restore(prompt.cache, prompt.keys, prompt.blocks).check(); }); });
  double bytes = flat.size() / gib;
  return {{"restore", bytes / restore}, {"scatter", bytes / scatter}, {"offload", bytes / offload}, {"gather", bytes / gather}};
}

}  // namespace

int main(int argc, char **argv) {
  std::string name = argv[1];
  threads = std::stoul(argv[2]);
  ferry::Runtime runtime({"io_threads=" + std::to_string(threads)});
  ferry::Kv kv(runtime, argv[3], std::vector<std::string>(argv + 4, argv + argc));
  // The kernel makes a new cache's huge pages meanwhile.
  std::this_thread::sleep_for(std::chrono::milliseconds(500));
  Figures figures = name == "distance"  ? distance()
                    : name == "lookups" ? lookups(kv)
                    : name == "busy"    ? busy(kv)
                    : name == "chunks"  ? chunks(kv)
                    : name == "pages"   ? paged(kv, Prompt(name, 131'072, 32, 32))
                                        : paged(kv, Prompt(name, 8192, 32, 512, 16));
  const char *before = "{";
  for (auto &[key, value] : figures) std::cout << std::exchange(before, ", ") << '"' << key << "\": " << value;
  std::cout << "}\n";
}
