// Hosts a cluster store until it is interrupted. TensorRT-LLM's Python workers can register with it.
#include <iostream>

#include <ferry.hpp>

#include "stop_signals.hpp"

int main(int argc, char **argv) try {
  if (argc < 2) {
    std::cerr << "usage: cluster_server URL [OPTION=VALUE...], as in: cluster_server http://127.0.0.1:8000\n";
    return 2;
  }
  const StopSignals stop;
  ferry::Runtime runtime;
  auto cluster = ferry::Cluster::serve(runtime, argv[1], std::vector<std::string>(argv + 2, argv + argc));
  std::cout << "serving " << cluster.url() << std::endl;
  stop.wait();
} catch (const ferry::Error &error) {
  std::cerr << "cluster_server: " << error.what() << '\n';
  return 1;
}
