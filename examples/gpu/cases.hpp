// What gpu_check checks. Each case has a runtime of its own, with a small pool, and throws if it fails.
#pragma once

#include <numeric>
#include <thread>

#include "models.hpp"

namespace cases {

using namespace std::chrono_literals;

constexpr size_t pool = 2 * MiB;

inline ferry::Kv open() { return {ferry::Runtime({"pinned_pool=" + std::to_string(pool)}), "mem://gpu-check"}; }

// Checks each direction on its own, against the driver's plain copies.
inline void round_trip(const ferry::Kv &kv, cu::Ptr start, size_t size) {
  const std::string in = noise(size), out = noise(size);
  kv.put({{"in", {span(in)}}}).check();
  kv.get({{"in", {ferry::cuda(start, size)}}}).check();
  EXPECT(peek(start, size) == in);
  poke(start, out);
  kv.put({{"out", {ferry::cuda(start, size)}}}).check();
  EXPECT(read(kv, "out", size) == out);
}

inline void ten_times_the_pool() {
  Memory memory(10 * pool + 13);
  round_trip(open(), memory.start, memory.size);
}

inline void pool_and_managed_memory() {
  for (auto kind : {Memory::pooled, Memory::managed}) {
    Memory memory(3 * MiB, kind);
    round_trip(open(), memory.start, memory.size);
  }
}

inline void a_range_over_several_mappings() {
  Mapped memory(3);
  const ferry::Kv kv = open();
  round_trip(kv, memory.start + 100, memory.size - 100);
  // Ferry knows the mappings by now, and starts in another.
  round_trip(kv, memory.start + memory.size / 2, memory.size / 2);
}

// As a caching allocator such as PyTorch's hands them out.
inline void a_block_inside_an_allocation() {
  Memory memory(2 * MiB);
  const std::string around(memory.size, 'x');
  poke(memory.start, around);
  round_trip(open(), memory.start + 513, MiB);
  EXPECT(peek(memory.start, memory.size).erase(513, MiB) == around.substr(MiB));
}

inline void a_context_of_the_callers_own() {
  cu::Context context;
  cu::context_create(&context, 0, 0);
  Finally destroy([&] { cu::context_destroy.unchecked(context); });
  Memory memory(3 * MiB);
  round_trip(open(), memory.start, memory.size);
}

// Each context pins the cache for itself, and 33 MiB cross from one pinned block to the next.
inline void a_ram_cache_with_every_gpu() {
  const NewCache cache(ferry::Runtime(), 36 * MiB);
  int devices;
  cu::device_count(&devices);
  for (int device = 0; device < devices; device++) {
    const Finally current = on_device(device);
    Memory memory(device == 0 ? 33 * MiB : MiB + 13);
    round_trip(cache.kv, memory.start, memory.size);
  }
}

// The handles outlive the context, so their release must find out that it has gone.
inline void a_context_that_is_destroyed_first() {
  const ferry::Kv kv = open();
  const NewCache cache(ferry::Runtime(), 4 * MiB);
  for (int round = 0; round < 2; round++) {
    cu::Context context;
    cu::context_create(&context, 0, 0);
    Finally destroy([&] { cu::context_destroy.unchecked(context); });
    Memory memory(MiB);
    round_trip(kv, memory.start, memory.size);
    round_trip(cache.kv, memory.start, memory.size);
  }
}

static void scatter_and_gather(const ferry::Kv &kv, size_t page, size_t count) {
  std::vector<size_t> table(count);
  std::iota(table.begin(), table.end(), 0);
  std::shuffle(table.begin(), table.end(), std::mt19937());
  Memory cache(table.size() * page);
  const std::string data = noise(cache.size);
  std::vector<ferry::Span> pages;
  for (size_t index : table) pages.push_back(ferry::cuda(cache.start + index * page, page));

  kv.put({{"in", {span(data)}}}).check();
  kv.get({{"in", pages}}).check();
  const std::string held = peek(cache.start, cache.size);
  for (size_t i = 0; i < table.size(); i++) EXPECT(held.compare(table[i] * page, page, data, i * page, page) == 0);
  kv.put({{"out", pages}}).check();
  EXPECT(read(kv, "out", data.size()) == data);
}

inline void thousands_of_scattered_pages() { scatter_and_gather(open(), 2 * KiB, 4096); }

inline void scattered_pages_by_the_copy_kernel() {
  const ferry::Runtime runtime({"cuda_kernel=true"});
  const NewCache cache(runtime, 16 * MiB);
  prepared(cache.kv);
  for (size_t page : {size_t{16}, size_t{528}, 4 * KiB}) {
    scatter_and_gather(ferry::Kv(runtime, "mem://gpu-kernel"), page, 500);
    scatter_and_gather(cache.kv, page, 500);
  }
  EXPECT(kernel_has_run(runtime));
}

static void every_model(bool has_kernel) {
  const ferry::Runtime runtime({has_kernel ? "cuda_kernel=true" : "cuda_kernel=false"});
  const NewCache cache(runtime, 48 * MiB);
  for (const Model &model : models) offload_and_restore(prepared(cache.kv), model);
  EXPECT(kernel_has_run(runtime) == has_kernel);
}

inline void the_layouts_of_real_models() { every_model(false); }

inline void the_layouts_of_real_models_by_the_copy_kernel() { every_model(true); }

static void compressed_chunks(bool has_kernel) {
  for (auto kind : {NewCache::compressed_ram, NewCache::compressed_disk}) {
    const ferry::Runtime runtime({has_kernel ? "cuda_kernel=true" : "cuda_kernel=false"});
    const NewCache cache(runtime, 16 * MiB, kind);
    offload_and_restore(prepared(cache.kv), llama_70b);
    const auto bytes = [&](const char *form) { return metric(runtime, "ferry_kv_compression_bytes_total", form); };
    EXPECT(bytes("form=\"stored\"") < 0.9 * bytes("form=\"original\""));
    EXPECT(kernel_has_run(runtime) == has_kernel);
  }
}

inline void compressed_chunks_in_ram_and_on_disk() { compressed_chunks(false); }

inline void compressed_chunks_by_the_copy_kernel() { compressed_chunks(true); }

inline void one_item_on_the_host_and_every_gpu() {
  constexpr size_t share = MiB + 512;
  int devices;
  cu::device_count(&devices);
  std::vector<std::unique_ptr<Memory>> memories;
  std::string host(share, '\0');
  std::vector<ferry::Span> spans{span(host)};
  for (int i = 0; i < 2 * devices; i++) {
    const Finally current = on_device(i / 2);
    spans.push_back(memories.emplace_back(std::make_unique<Memory>(share))->span());
  }
  const std::string data = noise(spans.size() * share);

  const ferry::Kv kv = open();
  kv.put({{"in", {span(data)}}}).check();
  kv.get({{"in", spans}}).check();
  for (int i = 0; i < 2 * devices; i++) {
    const Finally current = on_device(i / 2);
    host += peek(memories[i]->start, share);
  }
  EXPECT(host == data);
  spans[0] = ferry::host(host.data(), share);
  kv.put({{"out", spans}}).check();
  EXPECT(read(kv, "out", data.size()) == data);
}

inline void many_requests_at_once() {
  constexpr size_t count = 32, size = 700 * KiB;
  Memory source(count * size), target(count * size);
  const std::string data = noise(source.size);
  poke(source.start, data);
  const ferry::Kv kv = open();
  std::vector<ferry::Request> puts, gets;
  for (size_t i = 0; i < count; i++) {
    puts.push_back(kv.put({{std::to_string(i), {ferry::cuda(source.start + i * size, size)}}}));
  }
  for (size_t i = 0; i < count; i++) {
    puts[i].check();
    gets.push_back(kv.get({{std::to_string(i), {ferry::cuda(target.start + i * size, size)}}}));
  }
  for (const auto &get : gets) get.check();
  EXPECT(peek(target.start, target.size) == data);
}

inline void nothing_is_written_after_a_cancel_completes() {
  Memory memory(8 * pool);
  const std::string data = noise(memory.size), zeros(memory.size, '\0');
  const ferry::Kv kv = open();
  kv.put({{"in", {span(data)}}}).check();
  for (auto delay = 50us; delay < 10ms; delay *= 2) {
    const ferry::Request get = kv.get({{"in", {memory.span()}}});
    std::this_thread::sleep_for(delay);
    get.cancel();
    EXPECT(get.wait() == FERRY_CANCELLED || get.wait() == FERRY_OK);
    poke(memory.start, zeros);
    std::this_thread::sleep_for(10ms);
    EXPECT(peek(memory.start, memory.size) == zeros);
  }
}

inline void requests_follow_the_callers_stream() {
  Memory source(MiB), target(MiB);
  const Stream own;
  const std::string data = noise(MiB);
  const ferry::Kv kv = open();
  kv.put({{"in", {span(data)}}}).check();
  for (cu::Stream stream : {own.handle, cu::Stream()}) {
    const char value = stream ? 1 : 2;
    // Once before the stream is blocked, since a first use may load code, which waits for the device.
    cu::fill_async(source.start, 0, MiB, stream);
    ferry::Request put, get;
    {
      const Blocked blocked(stream);
      cu::fill_async(source.start, value, MiB, stream);
      cu::fill_async(target.start, value, MiB, stream);
      const auto after = ferry::Submit().cuda_stream(stream);
      put = kv.put({{"out", {source.span()}}}, after);
      get = kv.get({{"in", {target.span()}}}, after);
      EXPECT(kv.get({{"in", {target.span()}}}, ferry::Submit(after).timeout(50ms)).wait() == FERRY_TIMEOUT);
      EXPECT(!put.done() && !get.done());
    }
    put.check();
    get.check();
    EXPECT(read(kv, "out", MiB) == std::string(MiB, value));
    EXPECT(peek(target.start, MiB) == data);
  }
}

inline void the_current_context_is_left_alone() {
  Memory memory(KiB);
  const Stream stream;
  const ferry::Kv kv = open();
  cu::Context before, without, with;
  cu::pop(&before);
  const auto after = ferry::Submit().cuda_stream(stream.handle);
  const ferry::Status status = outcome([&] { return kv.put({{"out", {memory.span()}}}, after); });
  cu::current(&without);
  cu::push(before);
  kv.get({{"out", {memory.span()}}}).check();
  cu::current(&with);
  EXPECT(status == FERRY_OK && without == nullptr && with == before);
}

// From the first use of the device, which pins the pool, to the release, which unpins it.
inline void a_graph_capture_on_another_thread_survives() {
  Memory memory(2 * pool), scratch(KiB);
  const Stream captured, other;
  cu::begin_capture(captured.handle, 0);
  cu::fill_async(scratch.start, 1, KiB, captured.handle);
  const auto statuses = std::async(std::launch::async, [&] {
    const ferry::Kv kv = open();
    const std::vector<ferry::Item> items{{"out", {memory.span()}}};
    return std::vector{outcome([&] { return kv.put(items, ferry::Submit().cuda_stream(other.handle)); }),
                       outcome([&] { return kv.get(items); }),
                       outcome([&] { return kv.get(items, ferry::Submit().cuda_stream(captured.handle)); })};
  }).get();
  void *graph;
  cu::end_capture(captured.handle, &graph);
  cu::graph_destroy(graph);
  EXPECT((statuses == std::vector<ferry::Status>{FERRY_OK, FERRY_OK, FERRY_INVALID}));
}

inline void other_memory_is_invalid() {
  const std::string pageable(KiB, 'x');
  const Pinned pinned(KiB);
  const Mapped mapped(1);
  const ferry::Kv kv = open();
  const char *const starts[] = {pageable.data(), pinned.start, mapped.start + mapped.size - 1};
  for (const char *start : starts) {
    EXPECT(outcome([&] { return kv.put({{"out", {ferry::cuda(start, KiB)}}}); }) == FERRY_INVALID);
  }
}

// It must run last: on hardware, the process cannot use the device again.
inline void a_sticky_error_is_reported() {
  const char *ptx = ".version 7.0\n.target sm_50\n.address_size 64\n.visible .entry fault()\n{\ntrap;\n}\n";
  Memory memory(MiB);
  const ferry::Kv kv = open();
  kv.put({{"out", {memory.span()}}}).check();
  void *module, *kernel;
  cu::module_load(&module, ptx);
  cu::module_function(&kernel, module, "fault");
  cu::launch(kernel, 1, 1, 1, 1, 1, 1, 0, nullptr, nullptr, nullptr);
  EXPECT(cu::synchronize.unchecked(nullptr) != 0);
  EXPECT(outcome([&] { return kv.get({{"out", {memory.span()}}}); }) == FERRY_DEVICE);
  EXPECT(read(kv, "out", MiB).size() == MiB);
}

}  // namespace cases
