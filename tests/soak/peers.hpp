// The servers that run in this process, and the scenarios for the message queue and the cluster.
#pragma once

#include "caller.hpp"

namespace soak {

using Mq = Open<ferry::MqClient>;
using Cluster = Open<ferry::Cluster>;

constexpr const char *mq_types[] = {"inline", "pooled", "affine", "deferred"};

// Every type answers with its second payload and then its first.
class MqService {
 public:
  MqService(const ferry::Runtime &runtime, const std::string &url)
      : server_(runtime, url, {"dialect=plain", "linger=20ms"}), store_(runtime, "mem://deferred") {
    auto swap = [](const ferry::Frames &payloads) { return std::string(payloads[1]).append(payloads[0]); };
    server_.add_pool("normal", 2);
    server_.add_pool("affinity", 2, FERRY_MQ_POOL_AFFINITY);
    server_.add_inline("inline", 2, swap);
    server_.add_blocking("pooled", 2, "normal", swap);
    server_.add_blocking("affine", 2, "affinity", swap);
    // Answered from another request's callback.
    server_.add_deferred("deferred", 2, [this, swap](const ferry::Frames &payloads, const ferry::MqReply &reply) {
      store_.ping(ferry::Submit().on_done([=](ferry::RequestView) { reply.send(swap(payloads)); })).detach();
    });
    server_.start();
  }
  ~MqService() { server_.close(); }

 private:
  ferry::MqServer server_;
  ferry::Kv store_;
};

inline void call_a_server(Caller &caller, const Mq &mq, const Mq &) {
  std::vector<Call> calls;
  std::vector<std::string> answers;
  for (size_t left = caller.random.between(1, 32); left > 0; --left) {
    const std::string name = Caller::fresh_name();
    const auto content = payload(caller.random, caller.random.up_to_bits(caller.random.one_in(200) ? 20 : 13));
    const ferry_mq_frame frames[] = {{name.data(), name.size()}, {content.data(), content.size()}};
    const char *type = mq_types[caller.random.below(std::size(mq_types))];
    calls.push_back(caller.start(mq, type, ferry_mq_client_call, mq.c(), type, frames, 2));
    answers.push_back(std::string(content) + name);
  }
  for (size_t i = 0; i < calls.size(); ++i) {
    if (caller.finish(calls[i])) compare(calls[i].request.data(), answers[i], calls[i].name);
  }
}

// Odd while the embedded store restarts, which loses its keys.
inline std::atomic<uint64_t> store_epoch{0};

struct Record {
  explicit Record(Caller &caller)
      : key("/" + Caller::fresh_name() + "/"), value(text(caller.random, caller.random.up_to_bits(10))) {}

  bool set(Caller &caller, const Cluster &cluster) const {
    const int64_t ttl_ms = caller.random.one_in(2) ? 600'000 : 0;
    return bool(caller.run(cluster, "set", ferry_cluster_set, cluster.c(), key.data(), key.size(), value.data(),
                           value.size(), ttl_ms));
  }
  void remove(Caller &caller, const Cluster &cluster) const {
    caller.clean_up(cluster, "delete", ferry_cluster_delete, cluster.c(), key.data(), key.size());
  }
  bool may_be_gone(const Cluster &cluster) const {
    return cluster.place.name != "cluster etcd" && (epoch % 2 == 1 || epoch != store_epoch);
  }
  void check(const Cluster &cluster, const std::vector<ferry::Entry> &rows) const {
    require(rows.size() == 1 && rows[0].name == key, cluster, "wrong entries");
    if (!rows.empty()) compare(rows[0].data, value, cluster.place.name + " entry");
  }

  const uint64_t epoch = store_epoch;
  const std::string key;
  const std::string_view value;
};

inline void keep_a_record(Caller &caller, const Cluster &cluster, const Cluster &steady) {
  const Record record(caller);
  const auto &key = record.key;
  if (record.set(caller, cluster)) {
    std::vector<Call> gets;
    for (size_t left = caller.random.between(1, 24); left > 0; --left) {
      gets.push_back(caller.start(cluster, "get", ferry_cluster_get, cluster.c(), key.data(), key.size()));
    }
    for (Call &get : gets) {
      if (!caller.finish(get, FERRY_NOT_FOUND)) continue;
      if (get.request.status() == FERRY_OK) compare(get.request.data(), record.value, get.name);
      require(get.request.status() == FERRY_OK || record.may_be_gone(cluster), cluster, "a key was lost");
    }
    auto listed = caller.run(cluster, "get prefix", ferry_cluster_get_prefix, cluster.c(), key.data(), key.size());
    if (listed && !record.may_be_gone(cluster)) record.check(cluster, listed.entries());
    auto renewed = caller.run_allowing(FERRY_NOT_FOUND, cluster, "expire", ferry_cluster_expire, cluster.c(),
                                       key.data(), key.size(), 600'000);
    require(!renewed || renewed.status() == FERRY_OK || record.may_be_gone(cluster), cluster, "a key was lost");
  }
  record.remove(caller, steady);
}

// An event must arrive, however many waits are cancelled and connections lost.
inline void watch_a_record(Caller &caller, const Cluster &cluster, const Cluster &steady) {
  const Record record(caller);
  ferry::ClusterWatch watch(cluster.handle, record.key);
  auto next = [&] { return caller.run(cluster, "watch", ferry_cluster_watch_next, watch.c_handle()); };
  if (auto snapshot = next()) require(snapshot.entries().empty(), cluster, "an unwritten key is in a snapshot");
  if (record.set(caller, cluster)) {
    while (!cluster.is_closing && !record.may_be_gone(cluster)) {
      auto batch = next();
      if (!batch || batch.entries().empty()) continue;
      if (!record.may_be_gone(cluster)) record.check(cluster, batch.entries());
      break;
    }
  }
  record.remove(caller, steady);
}

inline void register_a_worker(Caller &caller, const Cluster &cluster, const Cluster &) {
  const std::string name = Caller::fresh_name();
  const uint32_t port = caller.random.between(1, 65535);
  ferry::ClusterRouter router(cluster.handle, name);
  ferry::ClusterWorker worker(cluster.handle, name, ferry::Role::generation, "127.0.0.1", port, {"ttl=3s"});
  while (!cluster.is_closing) {
    auto batch = caller.run(cluster, "router", ferry_cluster_router_next, router.c_handle());
    if (!batch) continue;
    for (const auto &event : ferry::ClusterRouter::events(batch)) {
      return require(event.joined && event.port == port && event.worker_id == worker.id(), cluster, "a wrong worker");
    }
  }
}

}  // namespace soak
