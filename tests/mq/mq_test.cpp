#include "check.hpp"

using ferry::Frames;
using ferry::pack;
using ferry::unpack;
using ferry::Value;

namespace {

struct Pair {
  ferry::Runtime runtime;
  ferry::MqServer server;
  ferry::MqClient client;

  explicit Pair(const std::string &dialect = "plain")
      : server(runtime, "tcp://127.0.0.1:0", {"dialect=" + dialect}),
        client(runtime, server.url(), {"dialect=" + dialect}) {}
};

bool holds(std::string_view text, std::string_view part) { return text.find(part) != text.npos; }

}  // namespace

TEST(mq_values_survive_packing) {
  std::string binary("a\0\xff", 3);
  std::vector<std::vector<int>> blocks{{7, 8}, {}};
  Value value = unpack(pack(Value::list({nullptr, true, -5, UINT64_MAX, 1.5, "é", Value::bytes(binary), blocks,
                                         Value::map({{"k", 1}, {2, "v"}}), Value::extension(1, binary),
                                         std::optional<int>(), std::string(1000, 'x')})));
  const auto &items = value.items();
  CHECK(items.size() == 12 && items[0].is_nil() && items[1].as_bool() && items[2].as_int() == -5);
  CHECK(items[3].as_uint() == UINT64_MAX && items[4].as_float() == 1.5 && items[5].as_string() == "é");
  CHECK(items[6].as_bytes() == binary && items[7].items()[0].items()[1].as_int() == 8);
  CHECK(items[8].find("k")->as_int() == 1 && !items[8].find("v"));
  CHECK(items[9].extension_type() == 1 && items[9].as_bytes() == binary);
  CHECK(items[10].is_nil() && items[11].as_string().size() == 1000);
  CHECK(pack(Value::list({1})) == "\x91\x01" && pack(Value::list({})) == "\x90" && pack(0) == std::string(1, '\0'));

  int64_t sum = 0;
  for (const Value &item : unpack(pack(std::vector<int>{1, 2, 3})).items()) sum += item.as_int();
  CHECK(sum == 6 && unpack({}).is_nil());

  CHECK_STATUS(test::thrown([&] { items[3].as_int(); }), FERRY_INVALID);
  CHECK_STATUS(test::thrown([&] { items[2].as_uint(); }), FERRY_INVALID);
  CHECK_STATUS(test::thrown([&] { items[6].as_string(); }), FERRY_INVALID);
  CHECK_STATUS(test::thrown([&] { pack(binary); }), FERRY_INVALID);
  CHECK_STATUS(test::thrown([] { unpack("\x92\x01"); }), FERRY_CORRUPT);
  CHECK_STATUS(test::thrown([] { unpack(std::string(100000, '\x91')); }), FERRY_CORRUPT);
}

TEST(mq_a_cache_key_reaches_its_handler) {
  for (std::string dialect : {"0.4.4", "0.5.7"}) {
    ferry::CacheKey key, got;
    key.model_name = "org/m";
    key.worker_id = 3;
    key.tokens.assign(500, 70000);
    key.end = 500;
    key.request_id = "r1";
    key.cache_salt = "tenant";
    if (dialect == "0.5.7") key.request_configs = pack(Value::map({{"tag", 1}}));

    Pair pair(dialect);
    pair.server.add_inline("lookup", 2, [&](const Frames &payloads) {
      got = ferry::CacheKey::unpack(payloads[0]);
      return std::string();
    });
    pair.server.start();
    ferry::Request call = pair.client.call("LOOKUP", {key.pack(dialect), pack(1)});
    call.check();
    CHECK(call.data().empty() && got.tokens == key.tokens && got.worker_id == 3u && got.cache_salt == "tenant");
    CHECK(got.pack(dialect) == key.pack(dialect));
  }
}

TEST(mq_a_deferred_call_is_answered_from_a_kv_callback) {
  Pair pair;
  ferry::Kv kv(pair.runtime, "mem://deferred");
  std::string chunk = "cached bytes";
  kv.put({{"present", {ferry::host(chunk.data(), chunk.size())}}}).check();
  pair.server.add_deferred("load", 1, [&](const Frames &payloads, const ferry::MqReply &reply) {
    auto into = std::make_shared<std::string>(chunk.size(), '\0');
    auto answer = [reply, into](ferry::RequestView done) {
      done.status() == FERRY_OK ? reply.send(*into) : reply.fail(done.status(), "no such chunk");
    };
    kv.get({{std::string(payloads[0]), {ferry::host(into->data(), into->size())}}}, ferry::Submit().on_done(answer))
        .detach();
  });
  pair.server.start();
  ferry::Request hit = pair.client.call("load", {"present"}), miss = pair.client.call("load", {"absent"});
  CHECK_STATUS(hit.wait(), FERRY_OK);
  CHECK(hit.data() == chunk);
  CHECK_STATUS(miss.wait(), FERRY_NOT_FOUND);
  pair.server.close();
}

TEST(mq_an_exception_fails_the_call_with_its_text) {
  Pair pair;
  pair.server.add_pool("pool", 1);
  pair.server.add_inline("own", 0, [](const Frames &) -> std::string { throw ferry::Error(FERRY_NOT_FOUND, "gone"); });
  pair.server.add_inline("odd", 0, [](const Frames &) -> std::string { throw ferry::Error(FERRY_PARTIAL, "half"); });
  pair.server.add_blocking("std", 0, "pool", [](const Frames &) -> std::string { throw std::logic_error("b\xff"); });
  pair.server.add_deferred("any", 0, [](const Frames &, const ferry::MqReply &) { throw 1; });
  CHECK_STATUS(test::thrown([&] { pair.server.add_inline("empty", 0, nullptr); }), FERRY_INVALID);
  pair.server.start();
  using Case = std::tuple<const char *, ferry_status, const char *>;
  for (auto [type, status, text] : {Case{"own", FERRY_NOT_FOUND, "gone"}, Case{"odd", FERRY_INTERNAL, "half"},
                                    Case{"std", FERRY_INTERNAL, "says: b"}, Case{"any", FERRY_INTERNAL, "exception"}}) {
    ferry::Request call = pair.client.call(type);
    CHECK_STATUS(call.wait(), status);
    CHECK(holds(call.item_error(0), text));
  }
}

TEST(mq_a_completion_callback_answers_a_deferred_call) {
  Pair back;
  back.server.add_inline("twice", 1, [](const Frames &in) { return std::string(in[0]) + std::string(in[0]); });
  back.server.start();
  Pair front;
  front.server.add_deferred("relay", 1, [&](const Frames &in, const ferry::MqReply &reply) {
    auto answer = [reply, payload = in[0]](ferry::RequestView done) {
      reply.send(std::string(payload) + std::string(done.data()));
    };
    back.client.call("twice", in, ferry::Submit().on_done(answer)).detach();
  });
  front.server.start();
  for (size_t size : {1, 100, 100000}) {
    ferry::Request call = front.client.call("relay", {std::string(size, 'x')});
    call.check();
    CHECK(call.data() == std::string(3 * size, 'x'));
  }
}

TEST(mq_a_reply_outlives_its_server_and_runtime) {
  std::promise<std::pair<ferry::MqReply, std::string_view>> kept;
  auto pair = std::make_unique<Pair>();
  pair->server.add_deferred("keep", 1, [&](const Frames &in, const ferry::MqReply &reply) {
    kept.set_value({reply, in[0]});
  });
  pair->server.start();
  pair->client.call("keep", {std::string(5000, 'p')}).detach();
  auto [reply, payload] = kept.get_future().get();
  pair.reset();
  CHECK(payload == std::string(5000, 'p'));
  CHECK_STATUS(reply.send("late"), FERRY_CLOSED);
}

TEST(mq_a_handler_may_release_its_own_server_and_runtime) {
  for (bool pooled : {false, true}) {
    auto alive = std::make_shared<int>();
    std::weak_ptr<int> handler_alive = alive;
    ferry::Options options{"dialect=plain"};
    auto server = std::make_unique<ferry::MqServer>(ferry::Runtime(), "tcp://127.0.0.1:0", options);
    auto quit = [&, alive = std::move(alive)](const Frames &) {
      server.reset();
      return std::string("bye");
    };
    server->add_pool("pool", 1);
    pooled ? server->add_blocking("quit", 0, "pool", std::move(quit)) : server->add_inline("quit", 0, std::move(quit));
    server->start();
    ferry::MqClient client(ferry::Runtime(), server->url(), options);
    ferry::Request call = client.call("quit");
    call.check();
    CHECK(call.data() == "bye" && test::eventually([&] { return handler_alive.expired(); }));
  }
}

TEST(mq_many_threads_share_a_client_and_each_gets_its_own_reply) {
  Pair pair;
  pair.server.add_pool("pool", 3);
  auto echo = [](const Frames &in) { return std::string(in[0]); };
  pair.server.add_blocking("0", 1, "pool", echo);
  pair.server.add_inline("1", 1, echo);
  pair.server.start();
  std::vector<std::thread> threads;
  for (int thread = 0; thread < 8; ++thread) {
    threads.emplace_back([&, thread] {
      std::vector<ferry::Request> calls;
      for (int i = 0; i < 500; ++i) calls.push_back(pair.client.call(std::to_string(i % 2), {pack(thread * 1000 + i)}));
      for (int i = 0; i < 500; ++i) CHECK(calls[i].wait() == FERRY_OK && calls[i].data() == pack(thread * 1000 + i));
    });
  }
  for (auto &thread : threads) thread.join();
}

TEST(mq_close_races_with_calls_and_each_completes_once) {
  std::mt19937 random(1);
  for (int round = 0; round < 40; ++round) {
    ferry::Runtime runtime;
    ferry::Options options{"dialect=plain", "timeout=none", "connect_timeout=20ms", "queue_size=200"};
    ferry::MqServer server(runtime, round % 2 ? "inproc://race" : "tcp://127.0.0.1:0", {"dialect=plain"});
    ferry::MqClient client(runtime, server.url(), options);
    server.add_pool("pool", 2, FERRY_MQ_POOL_AFFINITY);
    server.add_blocking("echo", 1, "pool", [](const Frames &in) { return std::string(in[0]); });
    server.start();
    std::atomic<int> started{0}, completed{0};
    std::atomic<bool> stop{false};
    std::thread caller([&] {
      auto count = ferry::Submit().on_done([&](ferry::RequestView) { ++completed; });
      while (!stop) {
        started += test::thrown([&] { client.call("echo", {std::string(2000, 'x')}, count).detach(); }) == FERRY_OK;
      }
    });
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 10000));
    CHECK_STATUS(round % 4 < 2 ? client.close() : server.close(), FERRY_OK);
    stop = true;
    caller.join();
    CHECK(test::eventually([&] { return completed == started; }));
  }
}
