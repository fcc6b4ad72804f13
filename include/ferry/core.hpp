// Options, handles, the runtime and the log. Include ferry.hpp.
#pragma once

#include <chrono>
#include <functional>
#include <initializer_list>
#include <memory>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "error.hpp"

namespace ferry {
inline namespace FERRY_VARIANT {

// A wait or a timeout without a limit.
inline constexpr std::chrono::milliseconds forever = std::chrono::milliseconds::max();

// A list of "name=value".
class Options {
 public:
  Options() = default;
  Options(std::initializer_list<std::string> pairs) : pairs_(pairs) {}
  Options(std::vector<std::string> pairs) : pairs_(std::move(pairs)) {}

  Options &set(const std::string &name, const std::string &value) {
    pairs_.push_back(name + "=" + value);
    return *this;
  }

  // The array that the C API takes. It points into this object.
  std::vector<const char *> c_array() const;

 private:
  std::vector<std::string> pairs_;
};

namespace detail {

// A NUL inside would silently shorten a name, and so name something else.
inline const char *c_str(const std::string &text) {
  if (text.find('\0') == std::string::npos) return text.c_str();
  raise(FERRY_INVALID, "a name or an option holds a NUL byte");
  return "\xff";  // It is not UTF-8, so every call refuses it.
}

// A deadline that has passed gives a negative duration, which must not mean "for ever".
inline int64_t wait_ms(std::chrono::milliseconds timeout) noexcept {
  return timeout == forever ? -1 : timeout.count() < 0 ? 0 : timeout.count();
}

// Calls a function that ends in (buffer, capacity, len) until its result fits.
template <class Fill>
std::string string_from(Fill fill) {
  std::string text(256, '\0');
  size_t len = 0;
  Status status;
  while ((status = fill(text.data(), text.size(), &len)) == FERRY_SIZE_MISMATCH && len >= text.size()) {
    text.resize(len + len / 8 + 1);
  }
  text.resize(succeeded(status) ? len : 0);
  return text;
}

// The ferry_destroy_fn for a `new T`.
template <class T>
void destroy(void *user) noexcept {
  delete static_cast<T *>(user);
}

// An argument that becomes a `Function`, also from something that can only be moved. Copies then share it.
template <class Function>
struct Callable;

template <class Result, class... Args>
struct Callable<std::function<Result(Args...)>> {
  Callable(std::nullptr_t = nullptr) noexcept {}

  template <class Given, class = std::enable_if_t<std::is_invocable_r_v<Result, Given &, Args...>>>
  Callable(Given given) {
    if constexpr (std::is_copy_constructible_v<Given>) {
      function = std::move(given);
    } else {
      function = [shared = std::make_shared<Given>(std::move(given))](Args... args) {
        return (*shared)(std::forward<Args>(args)...);
      };
    }
  }

  std::function<Result(Args...)> function;
};

// Owns a C handle, and keeps alive the handle that it was opened on.
template <class T, void (*Release)(T *)>
class Handle {
 public:
  T *c_handle() const noexcept { return handle_.get(); }
  const std::shared_ptr<T> &shared() const noexcept { return handle_; }
  // False if it was moved from or, without exceptions, could not be opened.
  explicit operator bool() const noexcept { return handle_ != nullptr; }

 protected:
  Handle() = default;

  // `open` takes the output pointer and returns a status.
  template <class Open>
  Handle(std::shared_ptr<void> parent, Open open) {
    T *opened = nullptr;
    if (!succeeded(open(&opened))) return;
    handle_.reset(opened, [parent = std::move(parent)](T *handle) mutable {
      Release(handle);
      parent.reset();
    });
  }

 private:
  std::shared_ptr<T> handle_;
};

}  // namespace detail

inline std::vector<const char *> Options::c_array() const {
  std::vector<const char *> array;
  for (const auto &pair : pairs_) array.push_back(detail::c_str(pair));
  array.push_back(nullptr);
  return array;
}

// A handle stays open while a copy of it lives, or a handle or a Request that was made on it.
class Runtime : public detail::Handle<ferry_runtime, ferry_runtime_release> {
 public:
  explicit Runtime(const Options &options = {})
      : Handle(nullptr, [&](auto out) { return ferry_runtime_new(options.c_array().data(), out); }) {}

  std::string metrics() const {
    return detail::string_from([&](auto... out) { return ferry_runtime_metrics(c_handle(), out...); });
  }
};

// An empty function stops the log.
inline void set_log(uint32_t max_level,
                    detail::Callable<std::function<void(uint32_t level, const char *message)>> on_log) {
  using Function = decltype(on_log.function);
  if (!on_log.function) return check(ferry_set_log(max_level, nullptr, nullptr, nullptr));
  auto call = [](void *user, uint32_t level, const char *message) noexcept {
    (*static_cast<Function *>(user))(level, message);
  };
  check(ferry_set_log(max_level, call, new Function(std::move(on_log.function)), detail::destroy<Function>));
}

}  // namespace FERRY_VARIANT
}  // namespace ferry
