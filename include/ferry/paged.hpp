// Hybrid models, whose layers form groups with a paged cache each. Include ferry.hpp.
#pragma once

#include "kv.hpp"

namespace ferry {
inline namespace FERRY_VARIANT {

// The result of HybridCache::match. Its numbers are usable after a failure too, and are 0 before completion.
class [[nodiscard]] Match : public Request {
 public:
  explicit Match(Request request) noexcept : Request(std::move(request)) {}

  // The deepest boundary at which every group can be restored.
  uint64_t tokens() const { return item_bytes(0); }
  // Where the prompt leaves those that are stored. If that is past tokens(), offload the windows and states there.
  uint64_t branch() const { return item_bytes(1); }
};

// The groups of a model's layers, such as full attention, a sliding window and recurrent states.
struct HybridCache {
  // One group's part of a prompt, from its first token. A match needs no block table.
  struct Part {
    std::vector<Item> keys;
    std::vector<uint32_t> blocks = {};
  };
  // A part for each group.
  using Prompt = std::vector<Part>;

  std::vector<PagedCache> groups;

  Match match(const Kv &kv, const Prompt &prompt, const Submit &submit = {}) const {
    if (!fits(prompt, 0)) return Match(Request());
    std::vector<std::vector<ferry_item>> keys(groups.size());
    std::vector<ferry_paged_group> rows;
    for (size_t at = 0; at < groups.size(); ++at) {
      for (const Item &item : prompt[at].keys) keys[at].push_back({item.key.data(), item.key.size(), nullptr, 0});
      rows.push_back({keys[at].data(), keys[at].size(), groups[at].chunk_tokens, groups[at].window_tokens});
    }
    return Match(submit.run(ferry_kv_match, kv.shared(), rows.data(), rows.size()));
  }

  // Restores each group up to the boundary `tokens`. If one of the requests fails, match again below that.
  std::vector<Request> restore(const Kv &kv, const Prompt &prompt, uint64_t tokens, const Submit &submit = {}) const {
    std::vector<Request> requests;
    for (size_t at = 0; at < groups.size() && fits(prompt, tokens); ++at) {
      requests.push_back(kv.restore(groups[at], keys_before(prompt, at, tokens), prompt[at].blocks, {}, submit));
    }
    return requests;
  }

  // Offloads the full-attention groups up to the boundary `tokens`, and the others only if the prompt ends or branches
  // there.
  std::vector<Request> offload(const Kv &kv, const Prompt &prompt, uint64_t tokens, bool ends_or_branches,
                               const Submit &submit = {}) const {
    std::vector<Request> requests;
    for (size_t at = 0; at < groups.size() && fits(prompt, tokens); ++at) {
      if (groups[at].window_tokens != 0 && !ends_or_branches) continue;
      requests.push_back(kv.offload(groups[at], keys_before(prompt, at, tokens), prompt[at].blocks, submit));
    }
    return requests;
  }

 private:
  bool fits(const Prompt &prompt, uint64_t tokens) const {
    bool is_right = prompt.size() == groups.size();
    for (size_t at = 0; is_right && at < groups.size(); ++at) {
      uint64_t chunk = groups[at].chunk_tokens;
      is_right = chunk != 0 && tokens % chunk == 0 && tokens / chunk <= prompt[at].keys.size();
    }
    if (!is_right) detail::raise(FERRY_INVALID, "each group needs its keys, and one of its chunks must end at `tokens`");
    return is_right;
  }

  std::vector<Item> keys_before(const Prompt &prompt, size_t at, uint64_t tokens) const {
    auto first = prompt[at].keys.begin();
    return {first, first + static_cast<std::ptrdiff_t>(tokens / groups[at].chunk_tokens)};
  }
};

}  // namespace FERRY_VARIANT
}  // namespace ferry
