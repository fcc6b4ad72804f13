// The object cache. Include ferry.hpp.
#pragma once

#include "request.hpp"

namespace ferry {
inline namespace FERRY_VARIANT {

// An answer that is owed. Move it anywhere and answer once; destroying it unanswered fails the fetch.
class Fetch {
 public:
  explicit Fetch(ferry_object_fetch *owned) noexcept : fetch_(owned) {}
  Fetch(Fetch &&other) noexcept : fetch_(std::exchange(other.fetch_, nullptr)) {}
  Fetch &operator=(Fetch other) noexcept {
    std::swap(fetch_, other.fetch_);
    return *this;
  }
  ~Fetch() { fail(FERRY_INTERNAL, "the function gave no answer"); }

  void found(std::string_view data) noexcept { finish(FERRY_OK, data); }
  void missing() noexcept { finish(FERRY_NOT_FOUND, {}); }
  void fail(Status status, std::string_view why) noexcept { finish(status, why); }

 private:
  void finish(Status status, std::string_view data) noexcept {
    if (fetch_) ferry_object_fetch_finish(std::exchange(fetch_, nullptr), status, data.data(), data.size());
  }

  ferry_object_fetch *fetch_;
};

class ObjectCache : public detail::Handle<ferry_object_cache, ferry_object_cache_release> {
 public:
  // It may block, or move `fetch` away to answer later. If it throws first, the exception is the answer.
  using Function = std::function<void(const std::string &key, Fetch &fetch)>;

  ObjectCache(const Runtime &runtime, const std::string &url, const Options &options = {})
      : Handle(runtime.shared(), [&](auto out) {
          return ferry_object_cache_open(runtime.c_handle(), detail::c_str(url), options.c_array().data(), out);
        }) {}

  ObjectCache(const Runtime &runtime, detail::Callable<Function> function, const Options &options = {})
      : Handle(runtime.shared(), [&](auto out) {
          auto c_options = options.c_array();
          return ferry_object_cache_open_with(runtime.c_handle(), c_options.data(), call,
                                              new Function(std::move(function.function)), detail::destroy<Function>,
                                              out);
        }) {}

  // FERRY_NOT_FOUND, or the object in data().
  Request get(const std::string &key, const Submit &submit = {}) const {
    return submit.run(ferry_object_cache_get, shared(), detail::c_str(key));
  }
  void invalidate(const std::string &key) const {
    check(ferry_object_cache_invalidate(c_handle(), detail::c_str(key)));
  }
  void clear() const { check(ferry_object_cache_invalidate(c_handle(), nullptr)); }
  size_t size() const noexcept { return ferry_object_cache_len(c_handle()); }

  Status close() const noexcept { return ferry_object_cache_close(c_handle()); }

 private:
  static void call(void *user, const char *key, ferry_object_fetch *owned) noexcept {
    Fetch fetch(owned);
    detail::catching([&] { (*static_cast<Function *>(user))(key, fetch); }, FERRY_INTERNAL,
                     [&](Status status, const char *why) { fetch.fail(status, why); });
  }
};

}  // namespace FERRY_VARIANT
}  // namespace ferry
