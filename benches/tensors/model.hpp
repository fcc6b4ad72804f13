// The model that both loaders fill. `plan` names a file with a line for each tensor: NAME FILE OFFSET SIZE.
#pragma once

#include "../kv/load.hpp"

namespace load {

struct Tensor {
  std::string name, file;
  size_t offset, size;
  char *data;
};

// `load` fills the tensors that it is given, and returns when they are there.
inline void measure_model(const Args &args, const std::function<void(const std::vector<Tensor> &)> &load) {
  std::vector<Tensor> tensors;
  std::ifstream plan(args.text("plan"));
  size_t total = 0;
  for (Tensor each; plan >> each.name >> each.file >> each.offset >> each.size; total += each.size) {
    each.data = static_cast<char *>(std::malloc(each.size));
    tensors.push_back(each);
  }
  // Starts the client and its threads, which is not timed. The memory is then touched, and holds nothing of the result.
  load({tensors.at(0)});
  for (const Tensor &each : tensors) std::memset(each.data, 1, each.size);

  double began = now(), cpu_began = cpu_seconds();
  load(tensors);
  double seconds = now() - began, cpu = cpu_seconds() - cpu_began, gib = double(total) / (1 << 30);

  std::vector<char> expected;
  for (const Tensor &each : tensors) {
    expected.resize(each.size);
    std::ifstream(args.text("expect") + "/" + each.file, std::ios::binary).seekg(each.offset).read(expected.data(), each.size);
    if (std::memcmp(each.data, expected.data(), each.size) != 0) die("wrong bytes for " + each.name);
  }
  std::printf("{\"gib_per_s\": %g, \"cpu_per_gib\": %g}\n", gib / seconds, cpu / gib);
  std::fflush(stdout);
}

}  // namespace load
