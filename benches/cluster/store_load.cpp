// op=expiry: the CPU time that an embedded store spends on each key that expires, beside `live` keys that do not.
// op=watch: the time from a set on `url` to its event, where the writer and the watcher have a runtime each.
#include <deque>
#include <thread>

#include <ferry.hpp>

#include "../kv/load.hpp"

using namespace std::chrono_literals;

namespace {

template <class Key>
void fill(const ferry::Cluster &store, size_t count, std::chrono::milliseconds ttl, Key key) {
  std::deque<ferry::Request> writes;
  for (size_t n = 0; n < count; ++n) {
    writes.push_back(store.set(key(n), std::string(64, 'v'), ttl));
    for (; writes.size() > (n + 1 < count ? 256 : 0); writes.pop_front()) writes.front().check();
  }
}

size_t keys_held(const ferry::Runtime &runtime) {
  const std::string metrics = runtime.metrics(), name = "\nferry_cluster_keys ";
  return std::stoull(metrics.substr(metrics.find(name) + name.size()));
}

void expiry(size_t live) {
  constexpr size_t doomed = 10'000;
  constexpr auto ttl = 400ms;
  ferry::Runtime runtime({"io_threads=1"});
  auto store = ferry::Cluster::serve(runtime, "");
  fill(store, live, 1h, [](size_t n) { return "key" + std::to_string(n); });
  // The keys that expire lie scattered among the others.
  fill(store, doomed, ttl, [&](size_t n) { return "key" + std::to_string(n * 7919 % live) + "-" + std::to_string(n); });
  if (keys_held(runtime) != live + doomed) load::die("keys expired before the clock started");

  const double began = load::cpu_seconds();
  std::this_thread::sleep_for(ttl + 200ms);
  const double spent = load::cpu_seconds() - began;
  if (keys_held(runtime) != live) load::die("keys outlived their TTL");
  std::printf("{\"cpu_us\": %g}\n", spent / doomed * 1e6);
}

void watch(const std::string &url, size_t count) {
  const ferry::Cluster writer(ferry::Runtime(), url), reader(ferry::Runtime(), url);
  const ferry::ClusterWatch watch(reader, "watched");
  watch.next().check();
  std::vector<double> latencies;
  for (size_t n = 0; n < count; ++n) {
    const std::string value = std::to_string(load::now());
    ferry::Request batch = watch.next();
    const double began = load::now();
    ferry::Request write = writer.set("watched", value);
    batch.check();
    latencies.push_back(load::now() - began);
    write.check();
    if (batch.entries().size() != 1 || batch.entries()[0].data != value) load::die("the wrong event came");
  }
  std::sort(latencies.begin(), latencies.end());
  std::printf("{\"p50_ms\": %g, \"p99_ms\": %g}\n", latencies[count / 2] * 1e3, latencies[count * 99 / 100] * 1e3);
}

}  // namespace

int main(int argc, char **argv) {
  const load::Args args(argc, argv);
  args.text("op") == "expiry" ? expiry(args.number("live")) : watch(args.text("url"), args.number("count"));
}
