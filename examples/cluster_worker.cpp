// Keeps a worker registered in a TensorRT-LLM cluster until it is interrupted, and prints each change of its state.
#include <strings.h>

#include <charconv>
#include <iostream>

#include <ferry.hpp>

#include "stop_signals.hpp"

namespace {

std::optional<ferry::Role> parse_role(const char *text) {
  if (!strcasecmp(text, "context") || !strcasecmp(text, "0")) return ferry::Role::context;
  if (!strcasecmp(text, "generation") || !strcasecmp(text, "1")) return ferry::Role::generation;
  return std::nullopt;
}

bool parse_address(std::string_view text, std::string &host, uint32_t &port) {
  const size_t colon = text.rfind(':');
  if (colon == text.npos) return false;
  host = text.substr(0, colon);
  if (host.size() > 2 && host.front() == '[' && host.back() == ']') host = host.substr(1, host.size() - 2);
  const auto [end, error] = std::from_chars(text.data() + colon + 1, text.data() + text.size(), port);
  return error == std::errc() && end == text.data() + text.size();
}

}  // namespace

int main(int argc, char **argv) try {
  std::string host;
  uint32_t port = 0;
  if (argc < 5 || !parse_role(argv[3]) || !parse_address(argv[4], host, port)) {
    std::cerr << "usage: cluster_worker URL NAME ROLE HOST:PORT [STORE_OPTION=VALUE...] [-- WORKER_OPTION=VALUE...]\n"
                 "ROLE is context or generation\n";
    return 2;
  }
  char **const last = argv + argc, **const dashes = std::find(argv + 5, last, std::string_view("--"));
  const std::vector<std::string> store_options(argv + 5, dashes), worker_options(dashes + (dashes != last), last);

  const StopSignals stop;
  ferry::Runtime runtime;
  ferry::Cluster cluster(runtime, argv[1], store_options);
  ferry::ClusterWorker worker(cluster, argv[2], *parse_role(argv[3]), host, port, worker_options);

  const std::string id = worker.id();
  for (ferry::Status shown = FERRY_PENDING; !stop.arrives_within_ms(100);) {
    const ferry::Status status = worker.status();
    if (std::exchange(shown, status) == status || status == FERRY_PENDING) continue;
    if (status == FERRY_OK) {
      std::cout << "registered " << id << std::endl;
    } else {
      std::cerr << "not registered: " << ferry_last_error() << '\n';
    }
  }
  // The worker's destructor removes its record.
} catch (const ferry::Error &error) {
  std::cerr << "cluster_worker: " << error.what() << '\n';
  return 1;
}
