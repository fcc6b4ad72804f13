// Checks device spans on this machine's GPUs, and measures their speed. It needs only Ferry and a CUDA driver.
//
//   gpu_check [CHUNKS]
//
// CHUNKS is how many 32 MiB chunks each timed transfer moves: 16 by default, and 0 for no timing. The exit code is 0
// if every case passes, 1 if one fails, and 77 without a GPU. A missed speed target is printed, and is not a failure.
// The RAM tier is made in $RAM_FOLDER, or else /dev/shm, and takes twice the size of the chunks. A small cache on
// disk is made in $DISK_FOLDER, or else /var/tmp.
#include <charconv>
#include <cstdio>

#include "gpu/cases.hpp"
#include "gpu/speed.hpp"

static bool passes(const char *name, const std::function<void()> &run) {
  try {
    run();
    std::printf("ok      %s\n", name);
    return true;
  } catch (const std::exception &error) {
    std::printf("FAILED  %s: %s\n", name, error.what());
    return false;
  }
}

int main(int argc, char **argv) {
  const std::string_view argument = argc > 1 ? argv[1] : "16";
  uint16_t chunks = 0;
  const auto [end, error] = std::from_chars(argument.begin(), argument.end(), chunks);
  if (argc > 2 || error != std::errc() || end != argument.end()) {
    std::fprintf(stderr, "usage: gpu_check [CHUNKS]\n");
    return 2;
  }
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  if (const std::string reason = cu::start(); !reason.empty()) {
    std::printf("No GPU to check: %s\n", reason.c_str());
    return cu::no_gpu;
  }
  int devices = 0;
  cu::device_count(&devices);
  for (int device = 0; device < devices; device++) {
    char name[256];
    cu::device_name(name, sizeof name, device);
    std::printf("GPU %d: %s\n", device, name);
  }

  int failures = 0;
#define CASE(name) failures += !passes(#name, cases::name)
  CASE(ten_times_the_pool);
  CASE(pool_and_managed_memory);
  CASE(a_range_over_several_mappings);
  CASE(a_block_inside_an_allocation);
  CASE(a_context_of_the_callers_own);
  CASE(a_ram_cache_with_every_gpu);
  CASE(a_context_that_is_destroyed_first);
  CASE(thousands_of_scattered_pages);
  CASE(scattered_pages_by_the_copy_kernel);
  CASE(the_layouts_of_real_models);
  CASE(the_layouts_of_real_models_by_the_copy_kernel);
  CASE(compressed_chunks_in_ram_and_on_disk);
  CASE(compressed_chunks_by_the_copy_kernel);
  CASE(one_item_on_the_host_and_every_gpu);
  CASE(many_requests_at_once);
  CASE(nothing_is_written_after_a_cancel_completes);
  CASE(requests_follow_the_callers_stream);
  CASE(the_current_context_is_left_alone);
  CASE(a_graph_capture_on_another_thread_survives);
  CASE(other_memory_is_invalid);
  if (chunks > 0) failures += !passes("timed_transfers", [&] { speed::measure(chunks); });
  CASE(a_sticky_error_is_reported);
  std::printf("%d failed\n", failures);
  return failures > 0;
}
