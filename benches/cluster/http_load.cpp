// Sends `count` requests of one `op` (get or set) to 127.0.0.1:`port`, one at a time on each of `connections`.
// Every reply must have status 200 and end with `expect`.
#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <sys/epoll.h>
#include <unistd.h>

#include "../kv/load.hpp"

namespace {

// The keys are spread as a registry's are, and each write changes its value and its deadline.
std::string request(bool is_set, size_t n) {
  const std::string key = "/trtllm-disagg/bench/workers/w" + std::to_string(n % 1000);
  if (!is_set) return "GET /get?key=" + key + " HTTP/1.1\r\nHost: bench\r\n\r\n";
  const std::string body = R"({"key": ")" + key + R"(", "value": "{\"worker_id\": \"w)" + std::to_string(n) +
                           R"(\", \"host\": \"10.0.0.5\", \"port\": 8001, \"role\": 0}", "expire_time": -1, )" +
                           R"("ttl": 600, "overwrite_if_exists": true})";
  return "POST /set HTTP/1.1\r\nHost: bench\r\nContent-Type: application/json\r\nContent-Length: " +
         std::to_string(body.size()) + "\r\n\r\n" + body;
}

int connect_to(size_t port) {
  sockaddr_in address{};
  address.sin_family = AF_INET;
  address.sin_port = htons(port);
  address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
  const int fd = socket(AF_INET, SOCK_STREAM, 0), on = 1;
  if (connect(fd, reinterpret_cast<sockaddr *>(&address), sizeof address) != 0) load::die("cannot connect");
  setsockopt(fd, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  return fd;
}

}  // namespace

int main(int argc, char **argv) {
  const load::Args args(argc, argv);
  const size_t count = args.number("count");
  const bool is_set = args.text("op") == "set";
  const std::string expect = args.text("expect");

  const int poller = epoll_create1(0);
  std::map<int, std::string> replies;
  for (size_t i = 0; i < args.number("connections"); ++i) {
    epoll_event event{EPOLLIN, {}};
    event.data.fd = connect_to(args.number("port"));
    epoll_ctl(poller, EPOLL_CTL_ADD, event.data.fd, &event);
    replies[event.data.fd];
  }
  size_t sent = 0, answered = 0;
  auto send_next = [&](int fd) {
    if (sent == count) return;
    const std::string text = request(is_set, sent++);
    if (send(fd, text.data(), text.size(), 0) != ssize_t(text.size())) load::die("cannot send");
  };

  const double began = load::now();
  for (const auto &connection : replies) send_next(connection.first);
  while (answered < count) {
    epoll_event ready[256];
    const int ready_count = epoll_wait(poller, ready, 256, 30'000);
    if (ready_count <= 0) load::die("no complete reply came");
    for (int i = 0; i < ready_count; ++i) {
      char buffer[4096];
      const int fd = ready[i].data.fd;
      const ssize_t len = recv(fd, buffer, sizeof buffer, 0);
      if (len <= 0) load::die("the server closed a connection");
      std::string &reply = replies[fd].append(buffer, len);
      if (reply.size() >= 12 && reply.compare(9, 3, "200") != 0) load::die("a bad reply: " + reply);
      if (reply.size() < expect.size() || reply.compare(reply.size() - expect.size(), expect.size(), expect)) continue;
      reply.clear();
      ++answered;
      send_next(fd);
    }
  }
  std::printf("{\"per_s\": %g}\n", count / (load::now() - began));
}
