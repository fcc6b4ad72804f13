// Follows a TensorRT-LLM cluster until it is interrupted, and prints each join, leave and change of readiness.
#include <iostream>

#include <ferry.hpp>

#include "stop_signals.hpp"

int main(int argc, char **argv) try {
  if (argc < 3) {
    std::cerr << "usage: cluster_router URL NAME [STORE_OPTION=VALUE...]\n";
    return 2;
  }
  const StopSignals stop;
  ferry::Runtime runtime;
  ferry::Cluster cluster(runtime, argv[1], std::vector<std::string>(argv + 3, argv + argc));
  ferry::ClusterRouter router(cluster, argv[2]);

  for (std::optional<bool> shown;;) {
    ferry::Request batch = router.next();
    ferry::Status status;
    do {
      status = batch.wait(std::chrono::milliseconds(100));
      if (stop.arrives_within_ms(0)) return 0;
    } while (status == FERRY_PENDING);
    if (status == FERRY_UNAVAILABLE || status == FERRY_TIMEOUT || status == FERRY_BUSY) {
      // Keep routing to the workers that we know of. A later batch has whatever was missed.
      std::cerr << "cluster_router: " << batch.item_error(0) << '\n';
      continue;
    }
    batch.check();
    for (const auto &event : ferry::ClusterRouter::events(batch)) {
      std::cout << (event.joined ? "join " : "leave ")
                << (event.role == ferry::Role::context ? "context " : "generation ") << event.host << ':' << event.port
                << ' ' << event.worker_id << std::endl;
    }
    if (shown != router.ready()) {
      shown = router.ready();
      std::cout << (*shown ? "ready" : "not ready") << std::endl;
    }
  }
} catch (const ferry::Error &error) {
  std::cerr << "cluster_router: " << error.what() << '\n';
  return 1;
}
