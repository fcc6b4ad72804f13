#include "check.hpp"

using ferry::Cluster;
using ferry::Submit;

TEST(cluster_keys_round_trip) {
  ferry::Runtime runtime;
  Cluster server = Cluster::serve(runtime, "http://127.0.0.1:0"), client(runtime, server.url());
  const std::string key("a\0b", 3);
  // The key and the value are gone before the request runs.
  ferry::Request write = client.set(std::string(key), std::string(100, 'v'), 60s);
  write.check();
  CHECK_STATUS(client.set(key, "other", ferry::no_ttl, Submit().flags(FERRY_FLAG_CREATE_ONLY)).wait(), FERRY_CONFLICT);
  ferry::Request read = server.get(key), listing = client.get_prefix({});
  read.check();
  listing.check();
  CHECK(read.data() == std::string(100, 'v'));
  CHECK(listing.entries().size() == 1 && listing.entries()[0].name == key);
  client.expire(key, ferry::forever).check();
  client.remove(key).check();
  CHECK_STATUS(client.get(key).wait(), FERRY_NOT_FOUND);
  CHECK_STATUS(test::thrown([&] { return client.get(""); }), FERRY_INVALID);
}

TEST(cluster_routes_can_be_mounted) {
  Cluster store = Cluster::serve(ferry::Runtime(), "", {"token=t"});
  CHECK(store.url().empty());
  auto reply = [&](const Cluster::HttpRequest &http) {
    ferry::Request answered = store.answer(http);
    answered.check();
    return std::to_string(Cluster::http_status(answered)) + ' ' + std::string(answered.data());
  };
  CHECK(reply({"POST", "/set", "application/json", "Bearer t", R"({"key":"k"})"}) == R"(200 {"result":true})");
  CHECK(reply({"GET", "/get?key=k", "", "Bearer t", {}}) == R"(400 {"result":""})");
  CHECK(reply({"GET", "/get?key=k", "", "", {}}).rfind("401 ", 0) == 0);
  CHECK(reply({"DELETE", std::string("/delete?key=k\0x", 15), "", "Bearer t", {}}).rfind("422 ", 0) == 0);
  store.get("k").check();
}

TEST(cluster_watch_is_driven_by_callbacks_and_closed_from_one) {
  ferry::Runtime runtime;
  Cluster store = Cluster::serve(runtime, "");
  ferry::ClusterWatch watch(store, "k");
  std::promise<size_t> finished;
  size_t seen = 0;
  std::function<void(ferry::RequestView)> on_batch = [&](ferry::RequestView batch) {
    CHECK_STATUS(batch.status(), FERRY_OK);
    seen += batch.entries().size();
    if (seen < 200) return watch.next(Submit().on_done(on_batch)).detach();
    CHECK_STATUS(watch.close(), FERRY_PENDING);
    finished.set_value(seen);
  };
  watch.next(Submit().on_done(on_batch)).detach();
  for (int i = 0; i < 200; ++i) store.set("k" + std::to_string(i), "v").check();
  CHECK(finished.get_future().get() == 200);
  CHECK_STATUS(watch.close(), FERRY_OK);
}

TEST(cluster_router_follows_workers_that_outlive_their_handles) {
  std::optional<ferry::ClusterWorker> worker;
  std::optional<ferry::ClusterRouter> router;
  {
    Cluster store = Cluster::serve(ferry::Runtime(), "");
    worker.emplace(store, "c", ferry::Role::generation, "10.0.0.5", 8001);
    router.emplace(store, "c", ferry::Options{"min_context=0"});
  }
  auto next_events = [&] {
    ferry::Request batch = router->next();
    batch.check();
    return ferry::ClusterRouter::events(batch);
  };
  worker->pause();
  worker->resume();
  CHECK(test::eventually([&] { return worker->status() == FERRY_OK; }));
  auto events = next_events();
  if (events.empty()) events = next_events();
  CHECK(events.size() == 1 && events[0].joined && events[0].worker_id == worker->id() && router->ready());
  worker.reset();
  events = next_events();
  CHECK(events.size() == 1 && !events[0].joined && events[0].role == ferry::Role::generation && !router->ready());
  CHECK(events[0].host == "10.0.0.5" && events[0].port == 8001);
}

TEST(cluster_close_races_with_everything) {
  for (int round = 0; round < 20; ++round) {
    ferry::Runtime runtime({"io_threads=2"});
    Cluster server = Cluster::serve(runtime, "http://127.0.0.1:0"), client(runtime, server.url());
    std::thread user([&] {
      auto use = [&] {
        for (;;) {
          ferry::ClusterWorker worker(client, "c", ferry::Role::context, "h", 1);
          ferry::ClusterRouter router(client, "c");
          ferry::Request batch = router.next(), write = client.set("k", "v", 1ms);
          write.wait();
        }
      };
      CHECK_STATUS(test::thrown(use), FERRY_CLOSED);
    });
    std::this_thread::sleep_for(round * 1ms);
    if (round % 2) CHECK_STATUS(server.close(), FERRY_OK);
    CHECK_STATUS(client.close(), FERRY_OK);
    user.join();
  }
}
