// Times ferry_kv_restore beside a plain get of the same spans. Usage: paged_client CACHE_URL
#include <iostream>

#include "prompt.hpp"
#include "timing.hpp"

namespace {

template <class Submit>
double submitting(Submit submit) {
  return median([&](size_t) {
    std::vector<ferry::Request> requests;
    double time = seconds([&] { requests.push_back(submit()); });
    requests[0].wait();
    return time;
  });
}

}  // namespace

int main(int, char **argv) {
  ferry::Runtime runtime({"io_threads=2"});
  ferry::Kv kv(runtime, argv[1], {"max_bytes=1GiB"});
  Prompt stored("stored-", 4096, 32), absent("absent-", 32'000, 80);
  kv.offload(stored.cache, stored.keys, stored.blocks).check();

  std::vector<double> first_layers;
  double restore = median([&](size_t) {
    auto start = std::chrono::steady_clock::now();
    auto on_layer = [&](uint32_t layer, size_t) {
      std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
      if (layer == 0) first_layers.push_back(took.count());
    };
    return seconds([&] { kv.restore(stored.cache, stored.keys, stored.blocks, on_layer).check(); });
  });
  double get = median([&](size_t) { return seconds([&] { kv.get(stored.spans).check(); }); });
  double submit = submitting([&] { return kv.restore(absent.cache, absent.keys, absent.blocks); });
  double submit_spans = submitting([&] { return kv.get(absent.spans); });
  std::cout << "{\"first_layer\": " << median([&](size_t pass) { return first_layers[pass]; }) * 1e3
            << ", \"restore\": " << restore * 1e3 << ", \"get\": " << get * 1e3 << ", \"submit\": " << submit * 1e3
            << ", \"submit_spans\": " << submit_spans * 1e3 << "}\n";
}
