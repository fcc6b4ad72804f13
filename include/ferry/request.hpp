// Spans, requests and completion queues. Include ferry.hpp.
#pragma once

#include <algorithm>
#include <exception>
#include <future>
#include <mutex>
#include <thread>

#include "core.hpp"

namespace ferry {
inline namespace FERRY_VARIANT {

using Span = ferry_span;

// A write only reads its spans, so these take const memory too.
inline Span host(const void *ptr, uint64_t len) noexcept {
  return {const_cast<void *>(ptr), len, FERRY_MEMORY_HOST, 0};
}
inline Span cuda(const void *ptr, uint64_t len) noexcept {
  return {const_cast<void *>(ptr), len, FERRY_MEMORY_CUDA, 0};
}

// A ferry_entry. Its views live as long as its request.
struct Entry {
  std::string_view name, data;
  uint64_t size;
  int64_t modified_ms;
  uint32_t kind;
};

// A request that someone else owns, as in a callback.
class RequestView {
 public:
  explicit RequestView(ferry_request *request = nullptr) noexcept : request_(request) {}
  ferry_request *c_handle() const noexcept { return request_; }

  Status wait(std::chrono::milliseconds timeout = forever) const noexcept {
    return refusal_ != FERRY_OK ? refusal_ : ferry_request_wait(request_, detail::wait_ms(timeout));
  }
  // The outcome, or FERRY_PENDING.
  Status status() const noexcept { return wait(std::chrono::milliseconds(0)); }
  // Waits, and throws unless every item succeeded.
  void check() const { ferry::check(wait()); }
  bool done() const noexcept { return refusal_ != FERRY_OK || ferry_request_done(request_) != 0; }
  void cancel() const noexcept { ferry_request_cancel(request_); }
  void *user() const noexcept { return ferry_request_user(request_); }

  size_t item_count() const noexcept { return ferry_request_item_count(request_); }
  Status item_status(size_t i) const noexcept { return ferry_request_item_status(request_, i); }
  uint64_t item_bytes(size_t i) const noexcept { return ferry_request_item_bytes(request_, i); }
  const char *item_error(size_t i) const noexcept { return ferry_request_item_error(request_, i); }
  size_t ok_prefix() const noexcept { return ferry_request_ok_prefix(request_); }

  // Empty if the request has no value. It lives as long as the request.
  std::string_view data() const noexcept {
    size_t len = 0;
    const void *start = ferry_request_data(request_, &len);
    return {static_cast<const char *>(start), len};
  }

  std::vector<Entry> entries() const {
    size_t count = 0;
    const ferry_entry *row = ferry_request_entries(request_, &count);
    std::vector<Entry> entries;
    for (; count > 0; --count, ++row) {
      std::string_view data(static_cast<const char *>(row->data), row->data_len);
      entries.push_back({{row->name, row->name_len}, data, row->size, row->modified_ms, row->kind});
    }
    return entries;
  }

  ferry_progress progress() const {
    ferry_progress progress{};
    progress.struct_size = sizeof progress;
    ferry::check(ferry_request_progress(request_, &progress));
    return progress;
  }

 protected:
  ferry_request *request_;
  // Without exceptions, why the submit failed.
  Status refusal_ = FERRY_OK;
};

namespace detail {

// Stands between a request's owner and a callback that waits for the owner's lock.
struct Gate {
  std::recursive_mutex passing;
  bool is_open = true;

  template <class Body>
  bool pass(Body body) {
    const std::lock_guard<std::recursive_mutex> lock(passing);
    return is_open && (body(), true);
  }
};

}  // namespace detail

// Owns a request, and keeps its handle open. Its destructor cancels, and waits for the spans and the callbacks, also
// inside another callback. So declare it after its buffers, and give Submit::on_done the lock that a callback needs.
// Only its own on_layer or on_ready cannot destroy it: that terminates, as with std::thread.
class [[nodiscard]] Request : public RequestView {
 public:
  Request() noexcept = default;
  // Takes over a reference.
  explicit Request(ferry_request *owned) noexcept : RequestView(owned) {}
  // Takes a new reference, as when a callback keeps its request.
  static Request retain(RequestView view) noexcept { return Request(ferry_request_retain(view.c_handle())); }

  Request(Request &&other) noexcept { swap(other); }
  Request &operator=(Request other) noexcept {
    swap(other);
    return *this;
  }

  ~Request() {
    if (!request_) return;
    if (gate_) {
      gate_->pass([&] { gate_->is_open = false; });
      // A wait would include the callback, and every callback thread may be waiting for this thread's lock.
      for (cancel(); !done();) std::this_thread::sleep_for(std::chrono::microseconds(50));
    } else if (ferry_request_stop(request_) == FERRY_WOULD_DEADLOCK) {
      std::terminate();
    }
    ferry_request_release(request_);
  }

  explicit operator bool() const noexcept { return request_ != nullptr; }

  // Lets it run on. Its spans are in use until its callback or queue says otherwise, or its handle is closed.
  void detach() noexcept {
    ferry_request_release(std::exchange(request_, nullptr));
    handles_.reset();
  }

  // The outcome, for a request that has no callback or queue. Keep the request: destroying it cancels it.
  std::future<Status> future() const & {
    using Promise = std::promise<Status>;
    auto promise = std::make_unique<Promise>();
    std::future<Status> outcome = promise->get_future();
    auto fulfil = [](void *user, ferry_request *done) noexcept {
      std::unique_ptr<Promise>(static_cast<Promise *>(user))->set_value(ferry_request_wait(done, 0));
    };
    const Status added = refusal_ != FERRY_OK ? FERRY_OK : ferry_request_on_done(request_, fulfil, promise.get());
    if (added == FERRY_PENDING) {
      static_cast<void>(promise.release());  // The completion owns it now.
    } else {
      promise->set_value(detail::succeeded(added) ? wait() : added);
    }
    return outcome;
  }
  void future() const && = delete;

 private:
  friend class Fs;
  friend class Submit;

  void swap(Request &other) noexcept {
    std::swap(request_, other.request_);
    std::swap(refusal_, other.refusal_);
    handles_.swap(other.handles_);
    gate_.swap(other.gate_);
  }

  // Gives an argument as the C API takes it, and keeps it open if it is a handle.
  template <class T>
  T keep(T argument) noexcept {
    return argument;
  }
  template <class T>
  T *keep(const std::shared_ptr<T> &handle) {
    using Both = std::pair<std::shared_ptr<void>, std::shared_ptr<void>>;
    handles_ = handles_ ? std::make_shared<Both>(handles_, handle) : std::shared_ptr<void>(handle);
    return handle.get();
  }

  std::shared_ptr<void> handles_;
  std::shared_ptr<detail::Gate> gate_;
};

class Queue : public detail::Handle<ferry_queue, ferry_queue_release> {
 public:
  Queue() : Handle(nullptr, ferry_queue_new) {}

  int fd() const noexcept { return ferry_queue_fd(c_handle()); }

  // An empty request if none completes in time, or if the queue is closed and drained.
  Request pop(std::chrono::milliseconds timeout = forever) const {
    ferry_request *request = nullptr;
    Status status = ferry_queue_pop(c_handle(), detail::wait_ms(timeout), &request);
    if (status != FERRY_PENDING && status != FERRY_CLOSED) check(status);
    return Request(request);
  }

  Status close() const noexcept { return ferry_queue_close(c_handle()); }
};

// How to run a request, as in Submit().timeout(250ms).on_done([](RequestView done) { ... }).
class Submit {
 public:
  using Callback = std::function<void(RequestView)>;

  Submit() noexcept { settings_.struct_size = sizeof settings_; }

  Submit &flags(uint32_t flags) noexcept {
    settings_.flags |= flags;
    return *this;
  }
  Submit &priority(uint32_t priority) noexcept {
    settings_.priority = priority;
    return *this;
  }
  // Zero or less means a millisecond, not the default.
  Submit &timeout(std::chrono::milliseconds timeout) noexcept {
    settings_.timeout_ms = static_cast<uint32_t>(std::clamp<int64_t>(timeout.count(), 1, UINT32_MAX));
    return *this;
  }
  Submit &cuda_stream(void *stream) noexcept {
    settings_.cuda_stream = stream;
    return flags(FERRY_FLAG_CUDA_STREAM);
  }
  // An exception that leaves the callback terminates.
  Submit &on_done(detail::Callable<Callback> callback) {
    on_done_ = std::move(callback.function);
    under_lock_ = nullptr;
    return *this;
  }
  // Ferry holds `mutex` around the callback, so the Request may be destroyed under it. Once the Request is destroyed,
  // the callback is never called. The mutex must outlive the handle.
  template <class Mutex>
  Submit &on_done(Mutex &mutex, detail::Callable<Callback> callback) {
    on_done(std::move(callback)).under_lock_ = [&mutex](const std::function<void()> &body) {
      const std::lock_guard<Mutex> lock(mutex);
      body();
    };
    return *this;
  }
  // RequestView::user gives `user` back.
  Submit &queue(const Queue &queue, void *user = nullptr) noexcept {
    settings_.queue = queue.c_handle();
    settings_.user = user;
    return *this;
  }

  // Calls a C function that ends in (submit, out), with `args` first. Pass a handle as its shared().
  template <class Function, class... Args>
  Request run(Function function, const Args &...args) const {
    ferry_submit settings = settings_;
    std::unique_ptr<Callback> callback;
    Request request;
    if (on_done_) {
      callback = std::make_unique<Callback>(under_lock_ ? gated(request) : on_done_);
      settings.user = callback.get();
      settings.on_done = [](void *user, ferry_request *request) noexcept {
        (*std::unique_ptr<Callback>(static_cast<Callback *>(user)))(RequestView(request));
      };
    }
    request.refusal_ = function(request.keep(args)..., &settings, &request.request_);
    if (detail::succeeded(request.refusal_)) static_cast<void>(callback.release());  // The completion owns it now.
    return request;
  }

 private:
  Callback gated(Request &request) const {
    request.gate_ = std::make_shared<detail::Gate>();
    return [gate = request.gate_, under_lock = under_lock_, on_done = on_done_](RequestView done) {
      if (gate->pass([] {})) under_lock([&] { gate->pass([&] { on_done(done); }); });
    };
  }

  ferry_submit settings_{};
  Callback on_done_;
  std::function<void(const std::function<void()> &)> under_lock_;
};

}  // namespace FERRY_VARIANT
}  // namespace ferry
