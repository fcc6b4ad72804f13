// Both ends of the message queue benchmark, through Ferry or through bare libzmq.
//
//   mq_bench ferry|no-spin|bare server|client URL
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <deque>

#include <ferry.hpp>

extern "C" {
void *zmq_ctx_new();
void *zmq_socket(void *context, int type);
int zmq_bind(void *socket, const char *url);
int zmq_connect(void *socket, const char *url);
int zmq_send(void *socket, const void *data, size_t len, int flags);
int zmq_recv(void *socket, void *data, size_t len, int flags);
}

namespace {

using Clock = std::chrono::steady_clock;
constexpr int kInFlight = 64, kDealer = 5, kRouter = 6, kMore = 2;
// GET_CHUNK_SIZE in 0.4.4, and its reply of 256.
constexpr std::string_view kType = "\x0b", kReply("\xcd\x01\x00", 3);

ferry::Options options{"dialect=0.4.4"};

double seconds_since(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

// `finish` waits for the oldest call and returns its reply. lmcache_bench.py follows the same steps.
template <class Start, class Finish>
void measure(Start start, Finish finish) {
  auto finish_checked = [&] {
    if (finish() != kReply) throw std::runtime_error("wrong reply");
  };
  for (int i = 0; i < 200; ++i) start(), finish_checked();

  std::vector<double> trips;
  for (auto began = Clock::now(); seconds_since(began) < 0.5;) {
    auto sent = Clock::now();
    start(), finish_checked();
    trips.push_back(seconds_since(sent));
  }
  std::sort(trips.begin(), trips.end());

  auto began = Clock::now();
  long calls = kInFlight;
  for (int i = 0; i < kInFlight; ++i) start();
  for (; seconds_since(began) < 1; ++calls) finish_checked(), start();
  for (int i = 0; i < kInFlight; ++i) finish_checked();
  std::printf("{\"calls\": %f, \"median_us\": %f}\n", calls / seconds_since(began), trips[trips.size() / 2] * 1e6);
}

void ferry_server(const char *url) {
  ferry::MqServer server(ferry::Runtime(), url, options);
  server.add_inline("GET_CHUNK_SIZE", 0, [](const ferry::Frames &) { return ferry::pack(256); });
  server.start();
  pause();
}

void ferry_client(const char *url) {
  ferry::MqClient client(ferry::Runtime(), url, options);
  std::deque<ferry::Request> calls;
  measure([&] { calls.push_back(client.call("GET_CHUNK_SIZE")); },
          [&] {
            ferry::Request call = std::move(calls.front());
            calls.pop_front();
            call.check();
            return std::string(call.data());
          });
}

std::string receive(void *socket) {
  char frame[32];
  int len = zmq_recv(socket, frame, sizeof frame, 0);
  if (len < 0 || len > int{sizeof frame}) throw std::runtime_error("zmq_recv failed");
  return {frame, static_cast<size_t>(len)};
}

void send(void *socket, std::string_view frame, int flags) { zmq_send(socket, frame.data(), frame.size(), flags); }

void bare_server(const char *url) {
  void *socket = zmq_socket(zmq_ctx_new(), kRouter);
  if (zmq_bind(socket, url) != 0) throw std::runtime_error("zmq_bind failed");
  while (true) {
    std::string head[] = {receive(socket), receive(socket), receive(socket)};
    for (const auto &frame : head) send(socket, frame, kMore);
    send(socket, kReply, 0);
  }
}

void bare_client(const char *url) {
  void *socket = zmq_socket(zmq_ctx_new(), kDealer);
  zmq_connect(socket, url);
  measure([&] { send(socket, "\x01", kMore), send(socket, kType, 0); },
          [&] { return receive(socket), receive(socket), receive(socket); });
}

}  // namespace

int main(int argc, char **argv) {
  if (argc != 4) return 2;
  if (std::string(argv[1]) == "no-spin") options.set("spin", "0");
  bool ferry = std::string(argv[1]) != "bare", server = std::string(argv[2]) == "server";
  (ferry ? (server ? ferry_server : ferry_client) : (server ? bare_server : bare_client))(argv[3]);
}
