// The load that both clients run: `count` batches of `batch` chunks, with `in_flight` batches under way at once.
// Arguments are NAME=VALUE. The last line of output is a JSON object of figures.
#pragma once

#include <sched.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <functional>
#include <future>
#include <map>
#include <string>
#include <vector>

namespace load {

[[noreturn]] inline void die(const std::string &why) {
  std::fprintf(stderr, "%s\n", why.c_str());
  std::_Exit(1);
}

class Args {
 public:
  // With cpu=N, the process and every thread that it starts later are pinned to that core.
  Args(int argc, char **argv) {
    for (int i = 1; i < argc; ++i) {
      const char *equals = std::strchr(argv[i], '=');
      if (!equals) die(std::string("not NAME=VALUE: ") + argv[i]);
      values_[std::string(argv[i], equals - argv[i])] = equals + 1;
    }
    if (!has("cpu")) return;
    cpu_set_t set;
    CPU_ZERO(&set);
    CPU_SET(number("cpu"), &set);
    if (sched_setaffinity(0, sizeof set, &set) != 0) die("cannot pin to that core");
  }

  bool has(const std::string &name) const { return values_.count(name) != 0; }
  const std::string &text(const std::string &name) const {
    if (!has(name)) die("missing argument " + name);
    return values_.at(name);
  }
  size_t number(const std::string &name) const { return std::stoull(text(name)); }
  size_t number(const std::string &name, size_t fallback) const { return has(name) ? number(name) : fallback; }

 private:
  std::map<std::string, std::string> values_;
};

struct Chunk {
  std::string key;
  char *data;
  size_t size;
};

// Starts a batch, and calls `done` from any thread when all of it has succeeded.
using Start = std::function<void(const std::vector<Chunk> &, std::function<void()> done)>;

inline double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

inline rusage usage() {
  rusage self;
  getrusage(RUSAGE_SELF, &self);
  return self;
}

inline double cpu_seconds() {
  rusage self = usage();
  return self.ru_utime.tv_sec + self.ru_stime.tv_sec + (self.ru_utime.tv_usec + self.ru_stime.tv_usec) / 1e6;
}

// Not ru_maxrss, which starts from the peak of the process that launched this one.
inline double peak_resident_bytes() {
  std::ifstream status("/proc/self/status");
  for (std::string line; std::getline(status, line);) {
    if (line.rfind("VmHWM:", 0) == 0) return std::stod(line.substr(6)) * 1024;
  }
  die("no VmHWM in /proc/self/status");
}

class Load {
 public:
  // Chunk n has the key PREFIX + (n mod objects), and takes the next slot of `memory` bytes, in a circle.
  explicit Load(const Args &args)
      : args_(args),
        size_(args.number("size")),
        batch_(args.number("batch", 1)),
        in_flight_(args.number("in_flight", 1)),
        objects_(args.number("objects")),
        slots_(std::max(args.number("memory", 0) / size_, batch_ * in_flight_)),
        prefix_(args.text("prefix")) {
    if (slots_ % objects_ != 0 && slots_ < args.number("count") * batch_) die("objects must divide the slots");
    void *memory = mmap(nullptr, slots_ * size_, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) die("out of memory");
    memory_ = static_cast<char *>(memory);
    std::memset(memory_, 1, slots_ * size_);
  }

  void measure(const Start &start) {
    // Opens the connections, so that handshakes are not timed. What it wrote must not pass for the result.
    size_t warm_up = args_.number("warm_up", in_flight_), count = args_.number("count");
    run(start, warm_up);
    std::memset(memory_, 1, std::min(slots_, warm_up * batch_) * size_);

    double began = now(), cpu_began = cpu_seconds();
    std::vector<double> latencies = run(start, count);
    double seconds = now() - began, cpu = cpu_seconds() - cpu_began;
    double gib = double(count * batch_ * size_) / (1 << 30), extra = peak_resident_bytes() - double(slots_ * size_);
    if (args_.has("expect")) compare(std::min(slots_, count * batch_));

    std::sort(latencies.begin(), latencies.end());
    std::printf("{\"gib_per_s\": %g, \"per_s\": %g, \"cpu_per_gib\": %g, \"busy\": %g, ", gib / seconds,
                count * batch_ / seconds, cpu / gib, cpu / seconds);
    std::printf("\"p50_ms\": %g, \"p99_ms\": %g, \"extra_mib\": %g}\n", latencies[count / 2] * 1e3,
                latencies[(count * 99 + 99) / 100 - 1] * 1e3, extra / (1 << 20));
    std::fflush(stdout);
  }

 private:
  std::string key(size_t chunk) const { return prefix_ + std::to_string(chunk % objects_); }

  std::vector<double> run(const Start &start, size_t count) {
    std::vector<double> latencies(count);
    std::atomic<size_t> started{0};
    // Shared, because the last lane may still be inside set_value when this function returns.
    auto lanes = std::make_shared<std::vector<std::promise<void>>>(in_flight_);
    std::function<void(size_t)> next = [&](size_t lane) {
      size_t index = started++;
      if (index >= count) return std::shared_ptr(lanes)->at(lane).set_value();
      std::vector<Chunk> chunks;
      for (size_t n = index * batch_; n < (index + 1) * batch_; ++n) {
        chunks.push_back({key(n), memory_ + n % slots_ * size_, size_});
      }
      start(chunks, [&, lane, index, began = now()] {
        latencies[index] = now() - began;
        next(lane);
      });
    };
    for (size_t lane = 0; lane < in_flight_; ++lane) next(lane);
    for (auto &lane : *lanes) lane.get_future().wait();
    return latencies;
  }

  // Every byte that was fetched is compared with the origin's file, after the clock has stopped.
  void compare(size_t slots) const {
    std::vector<char> expected(size_);
    for (size_t object = 0; object < std::min(objects_, slots); ++object) {
      std::ifstream file(args_.text("expect") + "/" + key(object), std::ios::binary);
      if (!file.read(expected.data(), size_)) die("cannot read the origin's " + key(object));
      for (size_t slot = object; slot < slots; slot += objects_) {
        if (std::memcmp(memory_ + slot * size_, expected.data(), size_) != 0) die("wrong bytes for " + key(object));
      }
    }
  }

  const Args &args_;
  size_t size_, batch_, in_flight_, objects_, slots_;
  std::string prefix_;
  char *memory_;
};

}  // namespace load
