// The Ferry side: restores the cached part of a prompt, and stores the rest in the background.
// Whatever the store does, the worst outcome is a prefill that starts one deadline late.
#pragma once

#include <deque>
#include <iostream>

#include <ferry.hpp>

#include "engine.hpp"

class PrefixCache {
 public:
  // `identity` must differ whenever the same tokens would give another state.
  PrefixCache(const ferry::Runtime &runtime, const std::string &url, const std::string &identity, Engine &engine)
      // llama.cpp takes damaged bytes without a word, so a chunk that cannot be checked is not used.
      : kv_(runtime, url, {"require_checksum=true", "timeout=30s"}),
        naming_{"model=" + identity, "chunk_size=" + std::to_string(engine.chunk_tokens())},
        engine_(engine) {}

  // What a restore found, which store() needs later.
  struct Prefix {
    ferry::Keys keys;
    size_t tokens = 0;
    std::vector<size_t> chunks_to_store = {};
  };

  // Fills the engine's empty sequence with as many leading chunks as arrive within `patience`.
  Prefix restore(const Tokens &prompt, std::chrono::milliseconds patience) {
    auto deadline = std::chrono::steady_clock::now() + patience;
    auto in_time = [&] {
      auto left = std::chrono::ceil<std::chrono::milliseconds>(deadline - std::chrono::steady_clock::now());
      return ferry::Submit().timeout(left);
    };
    // The last token is always computed, since logits are no part of the state.
    Prefix prefix{ferry::Keys(prompt.data(), prompt.size() - 1, naming_)};
    ferry::Request lookup = kv_.exists(prefix.keys.items(), in_time());
    lookup.wait();
    size_t found = lookup.ok_prefix();
    if (found < prefix.keys.size() && lookup.item_status(found) != FERRY_NOT_FOUND) warn(lookup.item_error(found));

    // One request for each chunk, so that the engine takes in the first while the later ones are on their way.
    // Those that are left when the loop ends early are cancelled by their destructors.
    std::deque<Transfer> fetches;
    for (size_t next = 0, index = 0; index < found; ++index, fetches.pop_front()) {
      for (; next < found && has_room(fetches); ++next) {
        Transfer &fetch = fetches.emplace_back(Transfer{Bytes(engine_.chunk_bytes()), {}});
        fetch.request = kv_.get({fetch.item(prefix.keys[next])}, in_time());
      }
      const Transfer &fetch = fetches.front();
      ferry::Status status = fetch.request.wait();
      if (status != FERRY_OK || !engine_.restore_chunk(index, fetch.state)) {
        warn(status == FERRY_OK ? "llama.cpp refused " + prefix.keys[index] : fetch.request.item_error(0));
        if (is_bad_chunk(status)) prefix.chunks_to_store.push_back(index);
        break;
      }
      prefix.tokens += engine_.chunk_tokens();
    }
    // Only what the store says that it lacks. A store that gives no answer is sent nothing.
    for (size_t index = found; index < prefix.keys.size(); ++index) {
      if (lookup.item_status(index) == FERRY_NOT_FOUND) prefix.chunks_to_store.push_back(index);
    }
    return prefix;
  }

  // Call this after the prefill, and then between decode steps until it gives true. It never waits for the store.
  bool store(Prefix &prefix) {
    while (!uploads_.empty() && uploads_.front().request.done()) finish_oldest_upload();
    auto &chunks = prefix.chunks_to_store;
    for (; !chunks.empty() && has_room(uploads_); chunks.erase(chunks.begin())) {
      Transfer &upload = uploads_.emplace_back(Transfer{engine_.save_chunk(chunks.front()), {}});
      upload.request = kv_.put({upload.item(prefix.keys[chunks.front()])});
    }
    return chunks.empty();
  }

  // Waits for the rest to be stored, or for the first failure, and gives the number of chunks stored so far.
  size_t flush(Prefix &prefix) {
    while (!store(prefix) || !uploads_.empty()) {
      if (!finish_oldest_upload()) break;
    }
    uploads_.clear();
    return stored_;
  }

 private:
  static constexpr size_t max_bytes_in_flight = size_t{256} << 20;

  struct Transfer {
    Bytes state;
    // After its buffer, so that it is destroyed first, which cancels it and waits until Ferry has let go.
    ferry::Request request;

    ferry::Item item(std::string key) const { return {std::move(key), {ferry::host(state.data(), state.size())}}; }
  };

  bool has_room(const std::deque<Transfer> &transfers) const {
    return transfers.size() * engine_.chunk_bytes() < max_bytes_in_flight;
  }

  bool finish_oldest_upload() {
    bool succeeded = uploads_.front().request.wait() == FERRY_OK;
    if (!succeeded) warn(uploads_.front().request.item_error(0));
    stored_ += succeeded;
    uploads_.pop_front();
    return succeeded;
  }

  // Whether a chunk that could not be restored is worth writing again, which it is not if the store is at fault.
  static bool is_bad_chunk(ferry::Status status) {
    return status == FERRY_OK || status == FERRY_CORRUPT || status == FERRY_SIZE_MISMATCH || status == FERRY_NOT_FOUND;
  }

  static void warn(const std::string &text) { std::cerr << "prefix cache: " << text << '\n'; }

  ferry::Kv kv_;
  ferry::Options naming_;
  Engine &engine_;
  std::deque<Transfer> uploads_;
  size_t stored_ = 0;
};
