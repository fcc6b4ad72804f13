// Serves LMCache's PING, GET_CHUNK_SIZE, NOOP and END_SESSION, with a handler of each kind, until it is interrupted.
//
//   mq_server URL [--dialect 0.4.4|0.5.7]
#include <signal.h>

#include <condition_variable>
#include <deque>
#include <iostream>
#include <mutex>
#include <thread>

#include <ferry.hpp>

// Stands in for an engine, which finishes work on a thread of its own.
class Engine {
 public:
  ~Engine() {
    post(nullptr);
    thread_.join();
  }

  void post(std::function<void()> work) {
    std::lock_guard lock(mutex_);
    queue_.push_back(std::move(work));
    wake_.notify_one();
  }

 private:
  std::function<void()> next() {
    std::unique_lock lock(mutex_);
    wake_.wait(lock, [&] { return !queue_.empty(); });
    auto work = std::move(queue_.front());
    queue_.pop_front();
    return work;
  }

  std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<std::function<void()>> queue_;
  std::thread thread_{[this] {
    while (auto work = next()) work();
  }};
};

int main(int argc, char **argv) try {
  if (argc != 2 && !(argc == 4 && std::string(argv[2]) == "--dialect")) {
    std::cerr << "usage: mq_server URL [--dialect 0.4.4|0.5.7]\n";
    return 2;
  }
  std::string dialect = argc == 4 ? argv[3] : "0.4.4";

  sigset_t stop;
  sigemptyset(&stop);
  sigaddset(&stop, SIGINT);
  sigaddset(&stop, SIGTERM);
  pthread_sigmask(SIG_BLOCK, &stop, nullptr);

  // Declared before the server, whose handlers use it.
  Engine engine;
  ferry::Runtime runtime;
  ferry::MqServer server(runtime, argv[1], {"dialect=" + dialect});

  // Inline: quick work, on the server's own thread.
  server.add_inline("GET_CHUNK_SIZE", 0, [](const ferry::Frames &) { return ferry::pack(256); });

  // Blocking, on a normal pool. From 0.5, PING carries an instance id.
  server.add_pool("cpu", 2);
  size_t ping_payloads = dialect == "0.4.4" ? 0 : 1;
  server.add_blocking("PING", ping_payloads, "cpu", [](const ferry::Frames &) { return ferry::pack(true); });

  // Blocking, on an affinity pool: each client's calls run on one thread, in order.
  server.add_pool("gpu", 2, FERRY_MQ_POOL_AFFINITY);
  server.add_blocking("END_SESSION", 1, "gpu", [](const ferry::Frames &payloads) {
    std::cout << "ended session " + ferry::unpack(payloads[0]).as_string() + "\n" << std::flush;
    return std::string();
  });

  // Deferred: the handler returns at once, and another thread answers.
  server.add_deferred("NOOP", 0, [&](const ferry::Frames &, const ferry::MqReply &reply) {
    engine.post([reply] { reply.send(ferry::pack("OK")); });
  });

  server.start();
  std::cout << "listening on " << server.url() << std::endl;
  int received = 0;
  sigwait(&stop, &received);
} catch (const std::exception &error) {
  std::cerr << "mq_server: " << error.what() << "\n";
  return 1;
}
