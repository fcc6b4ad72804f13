// Ferry's side of the load in load.hpp.
#pragma once

#include <ferry.hpp>

#include "load.hpp"

namespace load {

// The arguments among `names` that were given, as options of the same names.
inline ferry::Options options(const Args &args, std::initializer_list<const char *> names) {
  ferry::Options options;
  for (const char *name : names) {
    if (args.has(name)) options.set(name, args.text(name));
  }
  return options;
}

inline ferry::Options store_options(const Args &args) {
  return options(args, {"endpoint", "access_key_id", "secret_access_key", "ca_bundle", "max_connections", "verify"});
}

inline void measure_kv(const Args &args, const ferry::Runtime &runtime) {
  Load load(args);
  ferry::Kv kv(runtime, "s3://" + args.text("bucket"), store_options(args));
  bool is_put = args.text("op") == "put";
  load.measure([&](const std::vector<Chunk> &chunks, std::function<void()> done) {
    std::vector<ferry::Item> items;
    for (const Chunk &chunk : chunks) items.push_back({chunk.key, {ferry::host(chunk.data, chunk.size)}});
    ferry::Submit submit;
    submit.on_done([done = std::move(done)](ferry::RequestView request) {
      if (request.status() != FERRY_OK) die(ferry_last_error());
      done();
    });
    (is_put ? kv.put(items, submit) : kv.get(items, submit)).detach();
  });
}

}  // namespace load
