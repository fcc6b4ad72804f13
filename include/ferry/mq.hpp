// The message queue. Include ferry.hpp.
#pragma once

#include "msgpack.hpp"
#include "request.hpp"

namespace ferry {
inline namespace FERRY_VARIANT {

// Payload frames, such as {key.pack("0.4.4"), pack(1)}.
using Frames = std::vector<std::string_view>;

class MqClient : public detail::Handle<ferry_mq_client, ferry_mq_client_release> {
 public:
  MqClient(const Runtime &runtime, const std::string &url, const Options &options)
      : Handle(runtime.shared(), [&](auto out) {
          return ferry_mq_client_open(runtime.c_handle(), detail::c_str(url), options.c_array().data(), out);
        }) {}

  // The payloads are copied. The reply is the request's data().
  Request call(const std::string &type, const Frames &payloads = {}, const Submit &submit = {}) const {
    std::vector<ferry_mq_frame> frames;
    for (std::string_view payload : payloads) frames.push_back({payload.data(), payload.size()});
    return submit.run(ferry_mq_client_call, shared(), detail::c_str(type), frames.data(), frames.size());
  }

  Status close() const noexcept { return ferry_mq_client_close(c_handle()); }
};

// The right to answer one call. Copies share it, and keep the call's payloads alive. If the last one goes without an
// answer, the call fails. Answering gives a status and never throws, since it is often done inside a callback.
class MqReply {
 public:
  // Takes a new reference.
  explicit MqReply(ferry_mq_reply *reply = nullptr) noexcept : reply_(reply ? ferry_mq_reply_retain(reply) : nullptr) {}
  MqReply(const MqReply &other) noexcept : MqReply(other.reply_) {}
  MqReply(MqReply &&other) noexcept : reply_(std::exchange(other.reply_, nullptr)) {}
  MqReply &operator=(MqReply other) noexcept {
    std::swap(reply_, other.reply_);
    return *this;
  }
  ~MqReply() { ferry_mq_reply_release(reply_); }

  ferry_mq_reply *c_handle() const noexcept { return reply_; }
  Status send(std::string_view frame = {}) const noexcept {
    return ferry_mq_reply_send(reply_, frame.data(), frame.size());
  }
  Status fail(Status status, const std::string &message) const noexcept {
    return ferry_mq_reply_fail(reply_, status, message.c_str());
  }

 private:
  ferry_mq_reply *reply_;
};

class MqServer : public detail::Handle<ferry_mq_server, ferry_mq_server_release> {
 public:
  // Returns the reply's frame, which is empty for no value. An exception fails the call, and a ferry::Error does so
  // with its own status.
  using Handler = std::function<std::string(const Frames &payloads)>;
  // Keeps `reply`, to answer later from any thread. An exception fails the call.
  using DeferredHandler = std::function<void(const Frames &payloads, const MqReply &reply)>;

  MqServer(const Runtime &runtime, const std::string &url, const Options &options)
      : Handle(runtime.shared(), [&](auto out) {
          return ferry_mq_server_open(runtime.c_handle(), detail::c_str(url), options.c_array().data(), out);
        }) {}

  std::string url() const {
    return detail::string_from([&](auto... out) { return ferry_mq_server_url(c_handle(), out...); });
  }

  void add_pool(const std::string &name, uint32_t threads, uint32_t kind = FERRY_MQ_POOL_NORMAL) const {
    check(ferry_mq_server_add_pool(c_handle(), detail::c_str(name), kind, threads));
  }

  void add_inline(const std::string &type, size_t payload_count, detail::Callable<Handler> handler) const {
    add(type, payload_count, nullptr, answering(std::move(handler.function)));
  }

  void add_blocking(const std::string &type, size_t payload_count, const std::string &pool,
                    detail::Callable<Handler> handler) const {
    add(type, payload_count, detail::c_str(pool), answering(std::move(handler.function)));
  }

  // The handler itself runs inline.
  void add_deferred(const std::string &type, size_t payload_count, detail::Callable<DeferredHandler> handler) const {
    add(type, payload_count, nullptr, std::move(handler.function));
  }

  void add_deferred(const std::string &type, size_t payload_count, const std::string &pool,
                    detail::Callable<DeferredHandler> handler) const {
    add(type, payload_count, detail::c_str(pool), std::move(handler.function));
  }

  void start() const { check(ferry_mq_server_start(c_handle())); }
  Status close() const noexcept { return ferry_mq_server_close(c_handle()); }

 private:
  static DeferredHandler answering(Handler handler) {
    if (!handler) return nullptr;
    return [handler = std::move(handler)](const Frames &payloads, const MqReply &reply) {
      const std::string frame = handler(payloads);
      if (!detail::kept_error()) reply.send(frame);
    };
  }

  void add(const std::string &type, size_t payload_count, const char *pool, DeferredHandler handler) const {
    const char *name = detail::c_str(type);
    ferry_mq_handler_fn function = handler ? run : nullptr;
    check(ferry_mq_server_add_handler(c_handle(), name, payload_count, pool, function,
                                      new DeferredHandler(std::move(handler)), detail::destroy<DeferredHandler>));
  }

  static void run(void *user, ferry_mq_reply *borrowed, const ferry_mq_frame *frames, size_t count) noexcept {
    MqReply reply(borrowed);
    auto handle = [&] {
      Frames payloads;
      for (size_t i = 0; i < count; ++i) {
        payloads.emplace_back(static_cast<const char *>(frames[i].data), frames[i].len);
      }
      (*static_cast<DeferredHandler *>(user))(payloads, reply);
    };
    detail::catching(handle, FERRY_INTERNAL, [&](Status status, const char *why) {
      if (ferry_mq_reply_fail(borrowed, status, why) == FERRY_INVALID) {
        ferry_mq_reply_fail(borrowed, FERRY_INTERNAL, why);
      }
    });
  }
};

}  // namespace FERRY_VARIANT
}  // namespace ferry
