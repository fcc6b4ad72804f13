// Gets the model's GGUF file from the store.
#pragma once

#include <filesystem>

#include <ferry.hpp>

// Brings `dir` up to date. If the store does not answer within `patience`, the copy from an earlier run will do.
inline std::filesystem::path pull_model(const ferry::Runtime &runtime, const std::string &url, const std::string &dir,
                                        std::chrono::milliseconds patience) {
  const ferry::Request pull =
      ferry::Fs(runtime, url).pull_model("", dir, {"offline_after=" + std::to_string(patience.count()) + "ms"});
  pull.check();
  std::filesystem::path found;
  for (const auto &entry : std::filesystem::directory_iterator(pull.data())) {
    if (entry.path().extension() != ".gguf") continue;
    if (!found.empty()) throw std::runtime_error("the model's folder must hold only one .gguf file");
    found = entry.path();
  }
  if (found.empty()) throw std::runtime_error("there is no .gguf file under " + url);
  return found;
}
