// Memory, streams and caches for gpu_check.
#pragma once

#include <cstdlib>
#include <cstring>
#include <ferry.hpp>
#include <filesystem>
#include <future>
#include <random>

#include "driver.hpp"

constexpr size_t KiB = 1024, MiB = 1024 * KiB;

#define EXPECT(condition) \
  ((condition) ? void() : throw std::runtime_error("expected " #condition ", at line " + std::to_string(__LINE__)))

inline std::string noise(size_t size) {
  static std::mt19937_64 random;
  std::string bytes(size + 8, '\0');
  for (size_t at = 0; at < size; at += 8) {
    uint64_t word = random();
    std::memcpy(&bytes[at], &word, 8);
  }
  bytes.resize(size);
  return bytes;
}

inline ferry::Span span(const std::string &bytes) { return ferry::host(bytes.data(), bytes.size()); }

inline std::string read(const ferry::Kv &kv, const std::string &key, size_t size) {
  std::string bytes(size, '\0');
  kv.get({{key, {span(bytes)}}}).check();
  return bytes;
}

// The status of a request, or of the call that refused it.
template <class Call>
ferry::Status outcome(Call call) {
  try {
    return call().wait();
  } catch (const ferry::Error &error) {
    return error.status();
  }
}

// Undoes something at the end of a scope.
class Finally {
 public:
  explicit Finally(std::function<void()> undo) : undo_(std::move(undo)) {}
  Finally(const Finally &) = delete;
  ~Finally() { undo_(); }

 private:
  std::function<void()> undo_;
};

// A new cache, in the folder that an environment variable names.
class NewCache {
  static std::string new_folder(const char *variable, const char *fallback) {
    const char *parent = std::getenv(variable);
    std::string path = std::string(parent ? parent : fallback) + "/ferry-gpu-check-XXXXXX";
    if (!mkdtemp(path.data())) throw std::runtime_error("cannot make " + path + ": " + std::strerror(errno));
    return std::filesystem::absolute(path);
  }

  const std::string folder_;
  Finally remove_{[this] {
    std::error_code ignored;
    std::filesystem::remove_all(folder_, ignored);
  }};

 public:
  enum Kind { ram, compressed_ram, compressed_disk };

  NewCache(const ferry::Runtime &runtime, size_t size, Kind kind = ram)
      : folder_(kind == compressed_disk ? new_folder("DISK_FOLDER", "/var/tmp") : new_folder("RAM_FOLDER", "/dev/shm")),
        kv(runtime, "cache://" + folder_,
           {"max_bytes=" + std::to_string(size), kind == ram ? "compress=false" : "compress=true"}) {}

  const ferry::Kv kv;
};

// The first series that starts with this name and these labels.
inline double metric(const ferry::Runtime &runtime, const std::string &name, const std::string &labels) {
  const std::string metrics = runtime.metrics();
  const size_t at = metrics.find(name + "{" + labels);
  EXPECT(at != std::string::npos);
  return std::stod(metrics.substr(metrics.find("} ", at) + 2));
}

// As a server does before it serves. Only this loads the copy kernel.
inline const ferry::Kv &prepared(const ferry::Kv &kv) {
  kv.ping(ferry::Submit().cuda_stream(nullptr)).check();
  return kv;
}

// Ferry goes on without the kernel if the driver refuses it, so right bytes alone do not show that it works.
inline bool kernel_has_run(const ferry::Runtime &runtime) {
  return metric(runtime, "ferry_cuda_kernel_bytes_total", "direction=\"to_device\"") > 0 &&
         metric(runtime, "ferry_cuda_kernel_bytes_total", "direction=\"to_host\"") > 0;
}

inline Finally on_device(int device) {
  cu::Context context;
  cu::primary_context(&context, device);
  cu::push(context);
  return Finally([] { cu::pop.unchecked(nullptr); });
}

struct Stream {
  cu::Stream handle = nullptr;
  Finally destroy{[this] { cu::stream_destroy.unchecked(handle); }};

  Stream() { cu::stream_create(&handle, cu::non_blocking); }
};

// Work that is queued on the stream while this lives does not start until it is gone.
class Blocked {
 public:
  explicit Blocked(cu::Stream stream) {
    auto wait = [](void *user) { std::unique_ptr<std::future<void>>(static_cast<std::future<void> *>(user))->wait(); };
    cu::launch_host(stream, wait, new std::future<void>(gone_.get_future()));
  }

 private:
  std::promise<void> gone_;
};

struct Pinned {
  char *start = nullptr;
  Finally free{[this] { cu::free_pinned.unchecked(start); }};

  explicit Pinned(size_t size) { cu::alloc_pinned(&start, size, cu::pinned_portable); }
};

// Device memory in the current context.
class Memory {
 public:
  enum Kind { plain, pooled, managed };

  explicit Memory(size_t size, Kind kind = plain) : size(size) {
    if (kind == plain) cu::alloc(&start, size);
    if (kind == managed) cu::alloc_managed(&start, size, cu::attach_global);
    if (kind == pooled) cu::alloc_pooled(&start, size, nullptr);
    cu::synchronize(nullptr);
  }

  ferry::Span span() const { return ferry::cuda(start, size); }

  cu::Ptr start = nullptr;
  const size_t size;

 private:
  Finally free_{[this] { cu::free.unchecked(start); }};
};

// One range over several mappings, as PyTorch's expandable segments are. A last piece of the range is left unmapped.
class Mapped {
 public:
  explicit Mapped(size_t mappings) {
    const cu::AllocationProperties properties;
    const cu::Access access;
    cu::vmm_granularity(&step_, &properties, 0);
    cu::vmm_reserve(&start, (mappings + 1) * step_, 0, nullptr, 0);
    for (; size < mappings * step_; size += step_) {
      uint64_t handle;
      cu::vmm_create(&handle, step_, &properties, 0);
      cu::vmm_map(start + size, step_, 0, handle, 0);
      cu::vmm_release(handle);
      cu::vmm_set_access(start + size, step_, &access, 1);
    }
  }
  Mapped(const Mapped &) = delete;
  ~Mapped() {
    for (size_t at = 0; at < size; at += step_) cu::vmm_unmap.unchecked(start + at, step_);
    cu::vmm_free.unchecked(start, size + step_);
  }

  cu::Ptr start = nullptr;
  size_t size = 0;

 private:
  size_t step_ = 0;
};

inline std::string peek(cu::Ptr start, size_t size) {
  std::string bytes(size, '\0');
  cu::to_host(bytes.data(), start, size);
  return bytes;
}

inline void poke(cu::Ptr start, const std::string &bytes) {
  cu::to_device(start, bytes.data(), bytes.size());
  // A copy from pageable memory may return before it has reached the device.
  cu::synchronize(nullptr);
}
