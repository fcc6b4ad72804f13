// Cluster storage and the worker registry. Include ferry.hpp.
#pragma once

#include "request.hpp"

namespace ferry {
inline namespace FERRY_VARIANT {

// A TTL for a key that never expires.
inline constexpr std::chrono::milliseconds no_ttl{0};

class Cluster : public detail::Handle<ferry_cluster, ferry_cluster_release> {
 public:
  // A request that reached your own HTTP server. A header that was not sent is empty.
  struct HttpRequest {
    std::string method, target, content_type, authorization;
    std::string_view body;
  };

  // A client of an http://, https:// or etcd:// store.
  Cluster(const Runtime &runtime, const std::string &url, const Options &options = {})
      : Cluster(ferry_cluster_open, runtime, detail::c_str(url), options) {}

  // A store in this process. With an empty URL it does not listen.
  static Cluster serve(const Runtime &runtime, const std::string &url, const Options &options = {}) {
    return Cluster(ferry_cluster_serve, runtime, url.empty() ? nullptr : detail::c_str(url), options);
  }

  std::string url() const {
    return detail::string_from([&](auto... out) { return ferry_cluster_url(c_handle(), out...); });
  }

  Request set(std::string_view key, std::string_view value, std::chrono::milliseconds ttl = no_ttl,
              const Submit &submit = {}) const {
    return submit.run(ferry_cluster_set, shared(), key.data(), key.size(), value.data(), value.size(), ttl.count());
  }
  Request get(std::string_view key, const Submit &submit = {}) const {
    return submit.run(ferry_cluster_get, shared(), key.data(), key.size());
  }
  Request remove(std::string_view key, const Submit &submit = {}) const {
    return submit.run(ferry_cluster_delete, shared(), key.data(), key.size());
  }
  // Zero or less deletes the key.
  Request expire(std::string_view key, std::chrono::milliseconds ttl, const Submit &submit = {}) const {
    return submit.run(ferry_cluster_expire, shared(), key.data(), key.size(), ttl.count());
  }
  Request get_prefix(std::string_view prefix, const Submit &submit = {}) const {
    return submit.run(ferry_cluster_get_prefix, shared(), prefix.data(), prefix.size());
  }

  // The reply is http_status(request) and request.data().
  Request answer(const HttpRequest &http, const Submit &submit = {}) const {
    // A NUL from the network must not throw or cut a string short. DEL is as malformed, and gets the same reply.
    auto clean = [](std::string text) {
      std::replace(text.begin(), text.end(), '\0', '\x7f');
      return text;
    };
    const std::string method = clean(http.method), target = clean(http.target), type = clean(http.content_type),
                      authorization = clean(http.authorization);
    const ferry_cluster_http_request request{sizeof request, 0, method.c_str(), target.c_str(), type.c_str(),
                                             authorization.c_str(), http.body.data(), http.body.size()};
    return submit.run(ferry_cluster_answer, shared(), &request);
  }
  static uint32_t http_status(RequestView answered) noexcept { return ferry_cluster_http_status(answered.c_handle()); }

  Status close() const noexcept { return ferry_cluster_close(c_handle()); }

 private:
  Cluster(decltype(ferry_cluster_open) *open, const Runtime &runtime, const char *url, const Options &options)
      : Handle(runtime.shared(),
               [&](auto out) { return open(runtime.c_handle(), url, options.c_array().data(), out); }) {}
};

class ClusterWatch : public detail::Handle<ferry_cluster_watch, ferry_cluster_watch_release> {
 public:
  ClusterWatch(const Cluster &cluster, std::string_view prefix, const Options &options = {})
      : Handle(cluster.shared(), [&](auto out) {
          return ferry_cluster_watch_open(cluster.c_handle(), prefix.data(), prefix.size(), options.c_array().data(),
                                          out);
        }) {}

  // The batch is the request's entries(). The first one is a snapshot.
  Request next(const Submit &submit = {}) const { return submit.run(ferry_cluster_watch_next, shared()); }

  Status close() const noexcept { return ferry_cluster_watch_close(c_handle()); }
};

enum class Role : uint32_t { context = FERRY_ROLE_CONTEXT, generation = FERRY_ROLE_GENERATION };

// Registered for as long as it lives.
class ClusterWorker : public detail::Handle<ferry_cluster_worker, ferry_cluster_worker_release> {
 public:
  ClusterWorker(const Cluster &cluster, const std::string &name, Role role, const std::string &host, uint32_t port,
                const Options &options = {})
      : Handle(cluster.shared(), [&](auto out) {
          return ferry_cluster_worker_open(cluster.c_handle(), detail::c_str(name), static_cast<uint32_t>(role),
                                           detail::c_str(host), port, options.c_array().data(), out);
        }) {}

  std::string id() const {
    return detail::string_from([&](auto... out) { return ferry_cluster_worker_id(c_handle(), out...); });
  }
  // FERRY_OK while it is registered.
  Status status() const noexcept { return ferry_cluster_worker_status(c_handle()); }
  void pause() const { check(ferry_cluster_worker_pause(c_handle(), 1)); }
  void resume() const { check(ferry_cluster_worker_pause(c_handle(), 0)); }

  Status close() const noexcept { return ferry_cluster_worker_close(c_handle()); }
};

class ClusterRouter : public detail::Handle<ferry_cluster_router, ferry_cluster_router_release> {
 public:
  struct Event {
    bool joined;
    Role role;
    std::string worker_id, host;
    uint32_t port;
  };

  ClusterRouter(const Cluster &cluster, const std::string &name, const Options &options = {})
      : Handle(cluster.shared(), [&](auto out) {
          return ferry_cluster_router_open(cluster.c_handle(), detail::c_str(name), options.c_array().data(), out);
        }) {}

  // The batch is events(request). The first one has the workers that are already there.
  Request next(const Submit &submit = {}) const { return submit.run(ferry_cluster_router_next, shared()); }

  static std::vector<Event> events(RequestView batch) {
    std::vector<Event> events;
    ferry_cluster_event event{};
    event.struct_size = sizeof event;
    while (ferry_cluster_router_event(batch.c_handle(), events.size(), &event) == FERRY_OK) {
      events.push_back({event.kind == FERRY_ENTRY_PRESENT, Role{event.role}, event.worker_id, event.host, event.port});
    }
    return events;
  }

  bool ready(Role role) const noexcept { return ferry_cluster_router_ready(c_handle(), static_cast<uint32_t>(role)); }
  bool ready() const noexcept { return ready(Role::context) && ready(Role::generation); }

  Status close() const noexcept { return ferry_cluster_router_close(c_handle()); }
};

}  // namespace FERRY_VARIANT
}  // namespace ferry
