// Gets the model's GGUF file from the store, and says exactly which model it is.
#pragma once

#include <filesystem>
#include <fstream>
#include <iostream>

#include <ferry.hpp>

// The .gguf file of the snapshot that DIR/refs/main names, or an empty path.
inline std::filesystem::path local_model(const std::filesystem::path &dir) {
  std::string snapshot;
  if (!(std::ifstream(dir / "refs" / "main") >> snapshot)) return {};
  std::filesystem::path found;
  for (const auto &entry : std::filesystem::directory_iterator(dir / "snapshots" / snapshot)) {
    if (entry.path().extension() != ".gguf") continue;
    if (!found.empty()) throw std::runtime_error("the model's folder must hold only one .gguf file");
    found = entry.path();
  }
  return found;
}

// Brings `dir` up to date. If the store does not answer within `patience`, the copy from an earlier run will do.
inline std::filesystem::path pull_model(const ferry::Runtime &runtime, const std::string &url, const std::string &dir,
                                        std::chrono::milliseconds patience) {
  ferry::Fs fs(runtime, url);
  std::filesystem::path earlier = local_model(dir);
  auto is_down = [&](const ferry::Request &request) {
    ferry::Status status = request.wait();
    if (earlier.empty() || (status != FERRY_UNAVAILABLE && status != FERRY_TIMEOUT)) return false;
    std::cerr << "using the local copy of the model: " << request.item_error(0) << '\n';
    return true;
  };
  // A pull may rightly take minutes, so the deadline goes on a listing before it.
  if (!earlier.empty() && is_down(fs.list("", "", ferry::Submit().timeout(patience)))) return earlier;
  ferry::Request pull = fs.pull_model("", dir);
  if (is_down(pull)) return earlier;
  pull.check();
  auto file = local_model(dir);
  if (file.empty()) throw std::runtime_error("there is no .gguf file under " + url);
  return file;
}

// A hash of the file's bytes. Its name or size would not tell a fine-tuned model from its base.
inline std::string fingerprint(const std::filesystem::path &path) {
  std::ifstream file(path, std::ios::binary);
  std::string block(1 << 20, '\0'), hashes;
  while (file.read(block.data(), block.size()) || file.gcount() > 0) {
    hashes += std::to_string(std::hash<std::string_view>()({block.data(), static_cast<size_t>(file.gcount())})) + ' ';
  }
  if (!file.eof()) throw std::runtime_error("cannot read " + path.string());
  return std::to_string(std::hash<std::string>()(hashes));
}
