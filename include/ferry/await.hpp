// co_await on a request, in C++20. Include ferry.hpp.
#pragma once

#include "request.hpp"

#if defined(__cpp_impl_coroutine) && __has_include(<coroutine>)
#include <atomic>
#include <coroutine>

namespace ferry {
inline namespace FERRY_VARIANT {
namespace detail {

template <class Result>
class Awaiter {
 public:
  explicit Awaiter(Request request, Status refusal = FERRY_OK) noexcept
      : refusal_(refusal), request_(std::move(request)) {}
  // A coroutine that is destroyed while it waits must not be resumed by the cancel that follows.
  ~Awaiter() { waiting_.store(nullptr); }

  bool await_ready() const noexcept { return !request_ || request_.done(); }

  bool await_suspend(std::coroutine_handle<> coroutine) {
    waiting_.store(coroutine.address());
    auto resume = [](void *user, ferry_request *) noexcept {
      if (void *address = static_cast<Awaiter *>(user)->waiting_.exchange(nullptr)) {
        std::coroutine_handle<>::from_address(address).resume();
      }
    };
    // The coroutine may end, and release its own reference, before this call has returned.
    ferry_request *held = ferry_request_retain(request_.c_handle());
    const Status status = ferry_request_on_done(held, resume, this);
    ferry_request_release(held);
    if (status != FERRY_PENDING) check(status);
    return status == FERRY_PENDING;
  }

  Result await_resume() noexcept {
    if constexpr (std::is_same_v<Result, Request>) {
      return std::move(request_);
    } else {
      return request_ ? request_.wait() : refusal_;
    }
  }

 private:
  std::atomic<void *> waiting_{nullptr};
  Status refusal_;
  Request request_;
};

}  // namespace detail

// The coroutine goes on in a callback, and must not block there. The request may have no callback or queue of its own.
// Destroying the coroutine while it waits cancels the request.
inline auto operator co_await(Request &&request) noexcept { return detail::Awaiter<Request>(std::move(request)); }
inline auto operator co_await(const Request &request) noexcept {
  return detail::Awaiter<Status>(Request::retain(request), request ? FERRY_OK : request.status());
}

}  // namespace FERRY_VARIANT
}  // namespace ferry
#endif
