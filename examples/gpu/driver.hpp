// The few CUDA driver calls that the GPU examples make. They are looked up at run time, so that the examples build
// without a toolkit. Your own program would include cuda_runtime.h and pass Ferry its pointers and streams.
#pragma once

#include <dlfcn.h>

#include <cstdint>
#include <stdexcept>
#include <string>

namespace cu {

using Ptr = char *;  // A CUdeviceptr.
using Context = struct CUctx_st *;
using Stream = struct CUstream_st *;

// The exit code of an example that finds no GPU. Test runners read it as "skipped".
constexpr int no_gpu = 77;
constexpr unsigned non_blocking = 1, pinned_portable = 1, attach_global = 1;

struct Location {
  int type = 1;  // On a device.
  int id = 0;
};
struct AllocationProperties {
  int type = 1;  // Not pageable.
  int handle_types = 0;
  Location location;
  void *win32 = nullptr;
  uint64_t flags = 0;
};
struct Access {
  Location location;
  int flags = 3;  // Read and write.
};

inline void *symbol(const char *name) {
  static void *const library = dlopen("libcuda.so.1", RTLD_NOW);
  if (!library) throw std::runtime_error("there is no CUDA driver (libcuda.so.1)");
  if (void *found = dlsym(library, name)) return found;
  throw std::runtime_error(std::string("the CUDA driver has no ") + name);
}

template <class... Args>
struct Function {
  const char *name;
  mutable void *address = nullptr;

  // For destructors.
  int unchecked(Args... args) const {
    if (!address) address = symbol(name);
    return reinterpret_cast<int (*)(Args...)>(address)(args...);
  }
  void operator()(Args... args) const {
    if (int code = unchecked(args...)) throw std::runtime_error(name + (" gave error " + std::to_string(code)));
  }
};

inline const Function<unsigned> init{"cuInit"};
inline const Function<int *> device_count{"cuDeviceGetCount"};
inline const Function<char *, int, int> device_name{"cuDeviceGetName"};
inline const Function<Context *, int> primary_context{"cuDevicePrimaryCtxRetain"};
inline const Function<Context *, unsigned, int> context_create{"cuCtxCreate_v2"};
inline const Function<Context> context_destroy{"cuCtxDestroy_v2"}, push{"cuCtxPushCurrent_v2"};
inline const Function<Context *> pop{"cuCtxPopCurrent_v2"}, current{"cuCtxGetCurrent"};

inline const Function<Ptr *, size_t> alloc{"cuMemAlloc_v2"};
inline const Function<Ptr *, size_t, Stream> alloc_pooled{"cuMemAllocAsync"};
inline const Function<Ptr *, size_t, unsigned> alloc_managed{"cuMemAllocManaged"};
inline const Function<Ptr> free{"cuMemFree_v2"};
inline const Function<char **, size_t, unsigned> alloc_pinned{"cuMemHostAlloc"};
inline const Function<char *> free_pinned{"cuMemFreeHost"};

inline const Function<size_t *, const AllocationProperties *, int> vmm_granularity{"cuMemGetAllocationGranularity"};
inline const Function<Ptr *, size_t, size_t, Ptr, uint64_t> vmm_reserve{"cuMemAddressReserve"};
inline const Function<uint64_t *, size_t, const AllocationProperties *, uint64_t> vmm_create{"cuMemCreate"};
inline const Function<Ptr, size_t, size_t, uint64_t, uint64_t> vmm_map{"cuMemMap"};
inline const Function<Ptr, size_t, const Access *, size_t> vmm_set_access{"cuMemSetAccess"};
inline const Function<uint64_t> vmm_release{"cuMemRelease"};
inline const Function<Ptr, size_t> vmm_unmap{"cuMemUnmap"}, vmm_free{"cuMemAddressFree"};

inline const Function<Ptr, const void *, size_t> to_device{"cuMemcpyHtoD_v2"};
inline const Function<void *, Ptr, size_t> to_host{"cuMemcpyDtoH_v2"};
inline const Function<Ptr, const void *, size_t, Stream> to_device_async{"cuMemcpyHtoDAsync_v2"};
inline const Function<void *, Ptr, size_t, Stream> to_host_async{"cuMemcpyDtoHAsync_v2"};
inline const Function<Ptr, unsigned char, size_t, Stream> fill_async{"cuMemsetD8Async"};

inline const Function<Stream *, unsigned> stream_create{"cuStreamCreate"};
inline const Function<Stream> stream_destroy{"cuStreamDestroy_v2"}, synchronize{"cuStreamSynchronize"};
inline const Function<Stream, void (*)(void *), void *> launch_host{"cuLaunchHostFunc"};
inline const Function<Stream, int> begin_capture{"cuStreamBeginCapture_v2"};
inline const Function<Stream, void **> end_capture{"cuStreamEndCapture"};
inline const Function<void *> graph_destroy{"cuGraphDestroy"};

inline const Function<void **, const void *> module_load{"cuModuleLoadData"};
inline const Function<void **, void *, const char *> module_function{"cuModuleGetFunction"};
inline const Function<void *, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, Stream, void **,
                      void **>
    launch{"cuLaunchKernel"};

// Makes the first GPU current. Returns why it cannot, or nothing.
inline std::string start() {
  try {
    Context context;
    init(0);
    primary_context(&context, 0);
    push(context);
    return "";
  } catch (const std::runtime_error &error) {
    return error.what();
  }
}

}  // namespace cu
