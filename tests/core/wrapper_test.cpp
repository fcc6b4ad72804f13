// What the C++ wrapper adds to the C API.
#include <fstream>

namespace {

ferry::Submit calling(ferry::Submit::Callback callback) { return ferry::Submit().on_done(std::move(callback)); }

}  // namespace

TEST(a_destructor_in_a_callback_outlasts_the_other_requests_callback) {
  ferry::Kv kv(ferry::Runtime(), "mem://b");
  std::promise<void> entered;
  std::atomic<bool> is_dropping{false}, has_returned{false};
  ferry::Request slow = kv.ping(calling([&](auto) {
    entered.set_value();
    CHECK(test::eventually([&] { return is_dropping.load(); }));
    std::this_thread::sleep_for(50ms);
    has_returned = true;
  }));
  entered.get_future().wait();
  auto drop = [&](auto) {
    is_dropping = true;
    slow = {};
    CHECK(has_returned);
  };
  kv.ping(calling(drop)).check();
}

TEST(callbacks_may_destroy_their_own_request_and_each_others) {
  ferry::Kv kv(ferry::Runtime(), "mem://b");
  for (int other : {0, 1}) {
    ferry::Request requests[2];
    std::atomic<int> ready{0}, returned{0};
    for (int i : {0, 1}) {
      requests[i] = kv.ping(calling([&, i](auto) {
        ++ready;
        CHECK(test::eventually([&] { return ready == 3; }));
        requests[i ^ other] = {};
        ++returned;
      }));
    }
    ++ready;
    CHECK(test::eventually([&] { return returned == 2; }));
  }
}

TEST(callbacks_may_own_what_cannot_be_copied) {
  ferry::Runtime runtime;
  std::promise<ferry_status> promise;
  std::future<ferry_status> outcome = promise.get_future();
  auto fulfil = [promise = std::move(promise)](ferry::RequestView done) mutable { promise.set_value(done.status()); };
  ferry::Kv kv(runtime, "mem://b");
  kv.exists({{"k"}}, ferry::Submit().on_done(std::move(fulfil))).detach();
  CHECK_STATUS(outcome.get(), FERRY_NOT_FOUND);

  auto fetch = [text = std::make_unique<std::string>("x")](const std::string &, ferry::Fetch &it) { it.found(*text); };
  ferry::ObjectCache cache(runtime, std::move(fetch));
  ferry::Request got = cache.get("k");
  CHECK(got.wait() == FERRY_OK && got.data() == "x");
}

TEST(a_future_gives_the_outcome_whenever_it_is_asked_for) {
  ferry::Kv kv(ferry::Runtime(), "mem://b");
  for (int round = 0; round < 2000; ++round) {
    ferry::Request request = kv.exists({{"k"}});
    if (round % 100 == 0) request.wait();
    CHECK_STATUS(request.future().get(), FERRY_NOT_FOUND);
  }
  ferry::Cluster store = ferry::Cluster::serve(ferry::Runtime(), "");
  ferry::ClusterWatch watch(store, "");
  watch.next().check();
  std::future<ferry_status> dropped;
  {
    ferry::Request next = watch.next();
    dropped = next.future();
    CHECK_STATUS(test::thrown([&] { next.future(); }), FERRY_INVALID);
  }
  CHECK_STATUS(dropped.get(), FERRY_CANCELLED);
}

TEST(a_handle_stays_open_until_its_last_copy_and_request_are_gone) {
  const std::string folder = test::env("FOLDER"), url = "file://" + folder + "/store", text = "{}";
  ferry::Runtime runtime;
  const ferry::Request write = ferry::Fs(runtime, url).write("m/config.json", {ferry::host(text.data(), text.size())});
  const ferry::Request put = ferry::Kv(runtime, url).put({{"chunk", {ferry::host(text.data(), text.size())}}});
  CHECK(write.wait() == FERRY_OK && put.wait() == FERRY_OK);

  std::optional<ferry::Fs> fs(std::in_place, runtime, url);
  ferry_fs *const c_fs = fs->c_handle();
  ferry::Request stat = fs->stat("chunk"), pull = fs->pull_model("m", folder + "/model");
  fs.reset();
  CHECK(stat.wait() == FERRY_OK && pull.wait() == FERRY_OK);
  CHECK(std::ifstream(std::string(pull.data()) + "/config.json").get() == '{');
  stat = {};
  ferry_writer *writer = nullptr;
  ferry::check(ferry_writer_open(c_fs, "w", nullptr, &writer));
  pull = {};
  ferry_request *finish = nullptr;
  CHECK_STATUS(ferry_writer_finish(writer, nullptr, &finish), FERRY_CLOSED);
  ferry_writer_release(writer);
}

TEST(a_detached_request_runs_on_to_its_callback) {
  const ferry::Kv kv(ferry::Runtime(), "file://" + std::string(test::env("FOLDER")));
  std::string bytes = "abc";
  const std::vector<ferry::Item> items{{"k", {ferry::host(bytes.data(), bytes.size())}}};
  kv.put(items).check();
  bytes.replace(0, 3, "...");
  std::promise<ferry::Status> outcome;
  auto callback = [&](ferry::RequestView done) { outcome.set_value(done.status()); };
  kv.get(items, ferry::Submit().on_done(callback)).detach();
  CHECK(outcome.get_future().get() == FERRY_OK && bytes == "abc");
}

TEST(a_request_may_be_destroyed_under_the_lock_of_its_callback) {
  std::mutex mutex;
  int calls = 0;
  const auto cluster = ferry::Cluster::serve(ferry::Runtime({"callback_threads=1"}), "");
  const ferry::ClusterWatch watch(cluster, "");
  watch.next().check();
  const auto counting = ferry::Submit().on_done(mutex, [&](ferry::RequestView) { ++calls; });
  for (int round = 0; round < 50; ++round) {
    const std::lock_guard<std::mutex> lock(mutex);
    // The only callback thread is waiting for the lock, or about to, and the watch has nothing to give.
    const ferry::Request finished = cluster.get("k", counting), unfinished = watch.next(counting);
    CHECK(test::eventually([&] { return finished.done(); }));
  }
  ferry::Request own;
  std::promise<void> returned;
  {
    const std::lock_guard<std::mutex> lock(mutex);
    own = cluster.get("k", ferry::Submit().on_done(mutex, [&](ferry::RequestView) {
      own = {};
      returned.set_value();
    }));
  }
  returned.get_future().wait();
  cluster.get("k", counting).wait();
  CHECK(calls == 1);
}

TEST(heads_are_shared_out_or_replicated) {
  for (uint32_t rank = 0; rank < 8; ++rank) {
    ferry::Slice query = ferry::Slice::heads(0, 32 * 64, 32, rank, 8), key = ferry::Slice::heads(0, 2 * 64, 2, rank, 8);
    CHECK(query.start == rank * 256 && query.stop == query.start + 256);
    CHECK(key.start == rank / 4 * 64 && key.stop == key.start + 64);
  }
  CHECK_STATUS(test::thrown([] { ferry::Slice::heads(0, 3 * 64, 3, 0, 8); }), FERRY_INVALID);
}

TEST(shares_are_whole_units) {
  ferry::Slice first = ferry::Slice::share(0, 5 * 64, 0, 2, 64), second = ferry::Slice::share(0, 5 * 64, 1, 2, 64);
  CHECK(first.start == 0 && first.stop == 192 && second.start == 192 && second.stop == 320);
  CHECK_STATUS(test::thrown([] { ferry::Slice::share(0, 100, 0, 2, 64); }), FERRY_INVALID);
}

TEST(a_watch_names_the_keys_that_are_in_no_cache) {
  ferry::Kv kv(ferry::Runtime(), "mem://watch");
  ferry::Request watch = kv.watch({{"a"}});
  watch.check();
  CHECK(watch.entries().size() == 1 && watch.entries().at(0).name == "a");
}
