// How a call that fails at once says so, with exceptions and without. Include ferry.hpp.
#pragma once

#include <optional>
#include <stdexcept>
#include <string>
#include <utility>

#include "../ferry.h"

// The classes are inline, and change between releases and with -fno-exceptions. Each variant has its own namespace,
// so that parts of a process that were built on different ones never share a definition.
#define FERRY_JOIN_(major, minor, flags) v##major##_##minor##flags
#define FERRY_JOIN(major, minor, flags) FERRY_JOIN_(major, minor, flags)
#ifdef __cpp_exceptions
#define FERRY_VARIANT FERRY_JOIN(FERRY_ABI_MAJOR, FERRY_ABI_MINOR, )
#else
#define FERRY_VARIANT FERRY_JOIN(FERRY_ABI_MAJOR, FERRY_ABI_MINOR, _no_exceptions)
#endif

namespace ferry {
inline namespace FERRY_VARIANT {

using Status = ferry_status;

class Error : public std::runtime_error {
 public:
  Error(Status status, const std::string &text)
      : std::runtime_error(std::string(ferry_status_name(status)) + ": " + text), status_(status) {}
  Status status() const noexcept { return status_; }

 private:
  Status status_;
};

namespace detail {

inline std::optional<Error> &kept_error() noexcept {
  static thread_local std::optional<Error> error;
  return error;
}

// Without exceptions it returns, so its caller must go on with something harmless.
inline void raise(Status status, const std::string &text) {
#ifdef __cpp_exceptions
  throw Error(status, text);
#else
  kept_error().emplace(status, text);
#endif
}

inline bool succeeded(Status status) {
  if (status != FERRY_OK) raise(status, ferry_last_error());
  return status == FERRY_OK;
}

// Runs the host's code, and gives on_error the status and the text of what that throws.
template <class Body, class OnError>
void catching(Body body, [[maybe_unused]] Status other, OnError on_error) noexcept {
#ifdef __cpp_exceptions
  try {
    body();
  } catch (const Error &error) {
    on_error(error.status(), error.what());
  } catch (const std::exception &error) {
    on_error(other, error.what());
  } catch (...) {
    on_error(other, "the function threw an exception");
  }
#else
  kept_error().reset();
  body();
  if (auto error = std::exchange(kept_error(), std::nullopt)) on_error(error->status(), error->what());
#endif
}

}  // namespace detail

// Throws unless a call of the C API gave FERRY_OK.
inline void check(Status status) { detail::succeeded(status); }

// Under -fno-exceptions, the last error that this thread would have thrown since it last asked.
inline std::optional<Error> take_error() noexcept { return std::exchange(detail::kept_error(), std::nullopt); }

}  // namespace FERRY_VARIANT
}  // namespace ferry
