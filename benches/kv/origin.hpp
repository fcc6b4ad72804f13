// An origin that serves and lists the files under `root`, and accepts uploads only to drop them. GET /requests counts
// the others. It can take the shape of real S3: a wait before the first byte, a cap on each connection, a link that
// all connections share, and now and then a stall. A Wire moves the bytes of one connection.
#pragma once

#include <arpa/inet.h>
#include <fcntl.h>
#include <netinet/tcp.h>
#include <sys/stat.h>
#include <unistd.h>

#include <csignal>
#include <filesystem>
#include <mutex>
#include <random>
#include <set>
#include <sstream>
#include <thread>

#include "load.hpp"

namespace origin {

using Clock = std::chrono::steady_clock;
constexpr size_t kBurst = 256 << 10, kLinkTurn = 64 << 10;

struct Origin {
  std::string root;
  std::chrono::milliseconds latency;
  double bytes_per_second;
  size_t stall_one_in;
  double link_bytes_per_second;
  std::atomic<size_t> requests{0};
  std::mutex lock{};
  std::mt19937 random{1};
  Clock::time_point link_is_free{};
  std::set<std::string> claimed{};

  // Connections take turns on the link, as TCP flows roughly do. Gives how many of `size` bytes may go now.
  size_t cross_link(size_t size) {
    if (link_bytes_per_second == 0) return size;
    size = std::min(size, kLinkTurn);
    std::chrono::nanoseconds takes(long(size * 1e9 / link_bytes_per_second));
    std::unique_lock guard(lock);
    auto done = link_is_free = std::max(link_is_free, Clock::now()) + takes;
    guard.unlock();
    std::this_thread::sleep_until(done);
    return size;
  }

  // Only the first `If-None-Match: *` put of a name succeeds, which an atomic checkpoint checks before it saves.
  bool claim(const std::string &name) {
    std::lock_guard guard(lock);
    return claimed.insert(name).second;
  }

  bool stalls() {
    std::lock_guard guard(lock);
    return stall_one_in != 0 && random() % stall_one_in == 0;
  }
};

// The text after `name` in `text`, up to one of `ends`.
inline std::string after(const std::string &text, const std::string &name, const char *ends) {
  const char *found = strcasestr(text.c_str(), name.c_str());
  return found ? std::string(found + name.size(), std::strcspn(found + name.size(), ends)) : "";
}

template <class Wire>
class Connection {
 public:
  Connection(Origin &origin, Wire &wire) : origin_(origin), wire_(wire) {}

  bool serve_one() {
    size_t end;
    while ((end = input_.find("\r\n\r\n")) == std::string::npos) {
      char buffer[4096];
      ssize_t count = wire_.receive(buffer, sizeof buffer);
      if (count <= 0) return false;
      input_.append(buffer, count);
    }
    std::string head = input_.substr(0, end + 2), method, target;
    input_.erase(0, end + 4);
    std::istringstream(head) >> method >> target;
    // The AWS SDK for C++ sends the whole URL.
    if (target.rfind("http://", 0) == 0) target.erase(0, target.find('/', 7));
    if (target == "/requests") return reply("200 OK", std::to_string(origin_.requests));

    ++origin_.requests;
    if (!drop_body(std::atoll(after(head, "\ncontent-length:", "\r").c_str()))) return false;
    std::this_thread::sleep_for(origin_.latency + std::chrono::seconds(origin_.stalls()));
    if (target.find("list-type=2") != std::string::npos) return list(target);
    if (method == "GET" || method == "HEAD") return get(origin_.root + target, head, method == "GET");
    if (method == "PUT" && after(head, "\nif-none-match: ", "\r") == "*" && !origin_.claim(target)) {
      return reply("412 Precondition Failed", "<Error><Code>PreconditionFailed</Code></Error>");
    }
    if (method != "POST") return reply("200 OK", "");
    std::string root = target.find("uploadId") == std::string::npos ? "Initiate" : "Complete";
    root += "MultipartUploadResult";
    return reply("200 OK", "<?xml version=\"1.0\"?><" + root + "><UploadId>1</UploadId></" + root + ">");
  }

 private:
  bool send_head(const std::string &status, size_t length, const std::string &more) {
    std::string head = "HTTP/1.1 " + status + "\r\nETag: \"1\"\r\nContent-Length: " + std::to_string(length) + "\r\n";
    return wire_.send(head + more + "\r\n");
  }

  bool reply(const std::string &status, const std::string &body) {
    return send_head(status, body.size(), "") && (body.empty() || wire_.send(body));
  }

  // Moves `size` bytes with move(at most), never ahead of the cap.
  template <class Move>
  bool paced(size_t size, Move move) {
    auto began = Clock::now();
    for (size_t moved = 0; moved < size;) {
      ssize_t count = move(origin_.cross_link(std::min(kBurst, size - moved)));
      if (count <= 0) return false;
      moved += count;
      if (origin_.bytes_per_second == 0) continue;
      std::this_thread::sleep_until(began + std::chrono::duration<double>(moved / origin_.bytes_per_second));
    }
    return true;
  }

  bool drop_body(size_t size) {
    size_t buffered = std::min(size, input_.size());
    input_.erase(0, buffered);
    std::vector<char> unused(size ? kBurst : 0);
    return paced(size - buffered, [&](size_t most) { return wire_.drop(unused.data(), most); });
  }

  bool get(const std::string &path, const std::string &head, bool with_body) {
    std::unique_ptr<FILE, int (*)(FILE *)> file(std::fopen(path.c_str(), "r"), std::fclose);
    if (!file) return reply("404 Not Found", "");
    long size = std::filesystem::file_size(path), first = 0, last = size - 1;
    bool is_range = std::sscanf(after(head, "\nrange: bytes=", "\r").c_str(), "%ld-%ld", &first, &last) > 0;
    last = std::min(last, size - 1);
    std::string more, checksum;
    if (is_range) {
      more = "Content-Range: bytes " + std::to_string(first) + "-" + std::to_string(last) + "/" + std::to_string(size);
      more += "\r\n";
    }
    if (std::ifstream(path + ".crc") >> checksum) more += "x-amz-meta-ferry-crc: " + checksum + "\r\n";
    size_t length = last + 1 - first;
    if (!send_head(is_range ? "206 Partial Content" : "200 OK", length, more)) return false;
    off_t offset = first;
    return !with_body || paced(length, [&](size_t most) { return wire_.send_file(fileno(file.get()), offset, most); });
  }

  // One page with the files of one folder, which is all that a flat model needs.
  bool list(const std::string &target) {
    std::string folder = after(target, "prefix=", "%&"), bucket = target.substr(0, target.find_first_of("/?", 1));
    std::string xml = "<?xml version=\"1.0\"?><ListBucketResult><IsTruncated>false</IsTruncated>";
    std::error_code missing;
    for (const auto &file : std::filesystem::directory_iterator(origin_.root + bucket + "/" + folder, missing)) {
      xml += "<Contents><Key>" + folder + "/" + file.path().filename().string() + "</Key><ETag>\"1\"</ETag>";
      xml += "<Size>" + std::to_string(file.file_size()) + "</Size></Contents>";
    }
    return reply("200 OK", xml + "</ListBucketResult>");
  }

  Origin &origin_;
  Wire &wire_;
  std::string input_;
};

// Gives each connection a thread, and a Wire that is made from its socket and `shared`.
template <class Wire, class... Shared>
void serve(const load::Args &args, Shared &...shared) {
  Origin origin{args.text("root"), std::chrono::milliseconds(args.number("latency_ms", 0)),
                double(args.number("bytes_per_second", 0)), args.number("stall_one_in", 0),
                double(args.number("link_bytes_per_second", 0))};
  std::signal(SIGPIPE, SIG_IGN);
  sockaddr_in address{AF_INET, htons(args.number("port")), {htonl(INADDR_LOOPBACK)}, {}};
  int listener = socket(AF_INET, SOCK_STREAM, 0), on = 1;
  setsockopt(listener, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  if (args.has("congestion")) {
    const std::string &name = args.text("congestion");
    if (setsockopt(listener, IPPROTO_TCP, TCP_CONGESTION, name.data(), name.size()) != 0) load::die("no " + name);
  }
  if (bind(listener, reinterpret_cast<sockaddr *>(&address), sizeof address) != 0 || listen(listener, 1024) != 0) {
    load::die("cannot listen");
  }
  for (int accepted; (accepted = accept(listener, nullptr, nullptr)) >= 0;) {
    std::thread([&, accepted] {
      Wire wire(accepted, shared...);
      Connection<Wire> connection(origin, wire);
      while (connection.serve_one()) {
      }
      close(accepted);
    }).detach();
  }
}

}  // namespace origin
