// From a prompt's tokens to the keys of its chunks. Include ferry.hpp.
#pragma once

#include <type_traits>

#include "kv.hpp"

namespace ferry {
inline namespace FERRY_VARIANT {

class Keys : public detail::Handle<ferry_keys, ferry_keys_release> {
 public:
  // Tokens may be of any integer type. One that is negative or needs more than 32 bits is INVALID.
  template <class Token>
  Keys(const Token *tokens, size_t count, const Options &options)
      : Handle(nullptr, [&](auto out) {
          const std::vector<uint32_t> narrowed = narrow(tokens, count);
          return ferry_keys_new(narrowed.data(), count, options.c_array().data(), out);
        }) {}
  template <class Token>
  Keys(const std::vector<Token> &tokens, const Options &options) : Keys(tokens.data(), tokens.size(), options) {}

  // The keys of the prompt of `before` followed by `tokens`, as in keys = Keys(keys, turn). No chunk is hashed again.
  template <class Token>
  Keys(const Keys &before, const Token *tokens, size_t count, const Options &images = {})
      : Handle(nullptr, [&](auto out) {
          const std::vector<uint32_t> narrowed = narrow(tokens, count);
          return ferry_keys_extend(before.c_handle(), narrowed.data(), count, images.c_array().data(), out);
        }) {}
  template <class Token>
  Keys(const Keys &before, const std::vector<Token> &tokens, const Options &images = {})
      : Keys(before, tokens.data(), tokens.size(), images) {}

  size_t size() const noexcept { return ferry_keys_count(c_handle()); }

  std::string operator[](size_t i) const {
    if (i < size()) return ferry_keys_items(c_handle())[i].key;
    detail::raise(FERRY_INVALID, "there is no key " + std::to_string(i));
    return {};
  }

  // Every key, without spans.
  std::vector<Item> items() const {
    std::vector<Item> items(size());
    const auto chunk_size = tokens(1) == 0 ? UINT32_MAX : static_cast<uint32_t>(tokens(1));
    for (size_t i = 0; i < items.size(); ++i) items[i] = {(*this)[i], {}, chunk_size};
    return items;
  }

  // The tokens that the first `key_count` keys cover, as in tokens(request.ok_prefix()).
  size_t tokens(size_t key_count) const noexcept { return ferry_keys_tokens(c_handle(), key_count); }

  // Looks the keys up and waits, so it is not for a callback. A key that the store gives no answer for counts as
  // missing. To learn why, or not to wait, call kv.exists(items()).
  size_t cached_tokens(const Kv &kv, const Submit &submit = {}) const {
    Request lookup = submit.run(ferry_kv_exists, kv.shared(), ferry_keys_items(c_handle()), size());
    if (lookup.wait() == FERRY_WOULD_DEADLOCK) {
      detail::raise(FERRY_WOULD_DEADLOCK, "cached_tokens waits, which a callback cannot");
    }
    return tokens(lookup.ok_prefix());
  }

 private:
  template <class Token>
  static std::vector<uint32_t> narrow(const Token *tokens, size_t count) {
    static_assert(std::is_integral_v<Token>, "tokens are integers");
    std::vector<uint32_t> narrowed(count);
    for (size_t i = 0; i < count; ++i) {
      // A negative token becomes a huge one.
      if (static_cast<uint64_t>(tokens[i]) > UINT32_MAX) {
        detail::raise(FERRY_INVALID, "token " + std::to_string(i) + " is " + std::to_string(tokens[i]) +
                                         ", but must be from 0 to 4294967295");
        return {};  // Its data is NULL, which the call refuses.
      }
      narrowed[i] = static_cast<uint32_t>(tokens[i]);
    }
    return narrowed;
  }
};

}  // namespace FERRY_VARIANT
}  // namespace ferry
