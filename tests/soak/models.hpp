// Scenarios for models and the object cache.
#pragma once

#include <filesystem>
#include <fstream>
#include <sstream>

#include "objects.hpp"

namespace soak {

inline void push_and_pull_a_model(Caller &caller, const Fs &fs, const Fs &steady) {
  const std::string folder = Caller::fresh_name();
  const auto local = std::filesystem::temp_directory_path() / folder, source = local / "source", copy = local / "copy";
  std::filesystem::create_directories(source / "sub");
  std::map<std::string, std::string_view> files;
  for (const char *name : {"config.json", "model.safetensors", "sub/vocab.txt"}) {
    std::ofstream(source / name, std::ios::binary) << (files[name] = payload(caller.random, caller.object_size()));
  }
  const bool is_pushed =
      bool(caller.run(fs, "push model", ferry_fs_push_model, fs.c(), source.c_str(), folder.c_str(), nullptr));
  // A pull goes on from whatever the one before it left.
  for (int left = 3; is_pushed && left > 0; --left) {
    auto pulled =
        caller.run(fs, "pull model", ferry_fs_pull_model, fs.c(), folder.c_str(), copy.c_str(), nullptr, 0, nullptr);
    if (!pulled) continue;
    for (const auto &[name, content] : files) {
      std::ostringstream actual;
      actual << std::ifstream(std::filesystem::path(pulled.data()) / name, std::ios::binary).rdbuf();
      compare(actual.str(), content, fs.place.name + " pull model");
    }
  }
  std::error_code error;
  std::filesystem::remove_all(local, error);
  require(!error, fs, "a model's folder changed after its request had completed");
  remove_folder(caller, steady, folder);
}

inline void read_through_a_cache(Caller &caller, const Open<ferry::ObjectCache> &cache, const Fs &fs) {
  const std::string path = Caller::fresh_name();
  const std::string_view content = payload(caller.random, caller.object_size());
  if (write_file(caller, fs, path, content)) {
    // The first gets share a fetch, and the second ones may hit.
    for (int round = 0; round < 2; ++round) {
      std::vector<Call> gets;
      while (gets.size() < 3) {
        gets.push_back(caller.start(cache, "get", ferry_object_cache_get, cache.c(), path.c_str()));
      }
      for (Call &get : gets) {
        if (caller.finish(get)) compare(get.request.data(), content, get.name);
      }
    }
  }
  remove_file(caller, fs, path);
}

}  // namespace soak
