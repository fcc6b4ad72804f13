// A TCP relay on loopback that damages traffic on demand. It runs in a child process, so that its threads, descriptors
// and memory are not counted as Ferry's.
#pragma once

#include <arpa/inet.h>
#include <netinet/tcp.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <system_error>

#include "checks.hpp"

namespace soak {

enum Damage { reset, cut, stall, flip_up, flip_down, damage_kinds };
constexpr const char *damage_names[damage_kinds] = {"connection reset", "connection cut short", "connection stalled",
                                                    "byte corrupted, sent", "byte corrupted, received"};

// Where a corrupted byte can be noticed: nowhere, in a payload that has a checksum, or anywhere under TLS.
enum class Flips { none, payload, anywhere };

class Relay {
 public:
  // Call it before the process has threads.
  Relay(std::string name, uint16_t target, Flips flips, uint64_t seed)
      : name(std::move(name)), flips(flips), target_(target) {
    void *shared = mmap(nullptr, sizeof(Counts), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    sockaddr_in address = loopback(0);
    socklen_t len = sizeof address;
    auto *generic = reinterpret_cast<sockaddr *>(&address);
    if (shared == MAP_FAILED || bind(listener, generic, len) || listen(listener, 1024) ||
        getsockname(listener, generic, &len)) {
      throw std::system_error(errno, std::generic_category(), "starting a relay");
    }
    counts_ = new (shared) Counts;
    host = "127.0.0.1:" + std::to_string(ntohs(address.sin_port));
    if ((child_ = fork()) < 0) throw std::system_error(errno, std::generic_category(), "fork");
    if (child_ == 0) {
      prctl(PR_SET_PDEATHSIG, SIGKILL);
      for (;;) {
        int client = accept(listener, nullptr, nullptr);
        if (client >= 0) std::thread(&Relay::serve, this, client, seed += 2).detach();
      }
    }
    close(listener);
  }
  Relay(const Relay &) = delete;
  ~Relay() {
    kill(child_, SIGKILL);
    waitpid(child_, nullptr, 0);
  }

  // It strikes the next traffic that it fits.
  void arm(Damage damage) { counts_->armed[damage] = true; }
  uint64_t take_fired(Damage damage) { return counts_->fired[damage].exchange(0); }

  const std::string name;
  const Flips flips;
  std::string host;

 private:
  struct Counts {
    std::atomic<bool> armed[damage_kinds] = {};
    std::atomic<uint64_t> fired[damage_kinds] = {};
  };

  static sockaddr_in loopback(uint16_t port) { return {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}, {}}; }

  bool fires(Damage damage) {
    if (!counts_->armed[damage] || !counts_->armed[damage].exchange(false)) return false;
    ++counts_->fired[damage];
    return true;
  }

  void serve(int client, uint64_t seed) {
    int server = socket(AF_INET, SOCK_STREAM, 0), yes = 1;
    sockaddr_in address = loopback(target_);
    if (connect(server, reinterpret_cast<sockaddr *>(&address), sizeof address) == 0) {
      for (int end : {client, server}) setsockopt(end, IPPROTO_TCP, TCP_NODELAY, &yes, sizeof yes);
      std::thread replies(&Relay::copy, this, server, client, flip_down, seed + 1);
      copy(client, server, flip_up, seed);
      replies.join();
    }
    close(client);
    close(server);
  }

  void copy(int from, int to, Damage flip, uint64_t seed) {
    Random random(seed);
    char data[1 << 16];
    for (ssize_t len; (len = recv(from, data, sizeof data, 0)) > 0;) {
      size_t at = random.below(len);
      if ((flips == Flips::anywhere || data[at] & 0x80) && fires(flip)) data[at] ^= 1 << random.below(7);
      // By chance, or a request would always be struck before its reply.
      bool is_chosen = random.one_in(3), is_reset = is_chosen && fires(reset);
      if (is_reset || (is_chosen && fires(cut))) {
        send(to, data, at, MSG_NOSIGNAL);
        linger abortive{is_reset, 0};
        for (int end : {from, to}) setsockopt(end, SOL_SOCKET, SO_LINGER, &abortive, sizeof abortive);
        if (!is_reset) break;
        // This wakes the other direction and sends no FIN.
        shutdown(to, SHUT_RD);
        return;
      }
      size_t sent = 0;
      if (is_chosen && fires(stall)) {
        if (send(to, data, sent = at, MSG_NOSIGNAL) < 0) break;
        std::this_thread::sleep_for(1ms * random.between(20, 300));
      }
      if (send(to, data + sent, len - sent, MSG_NOSIGNAL) < 0) break;
    }
    linger ending{};
    socklen_t size = sizeof ending;
    getsockopt(to, SOL_SOCKET, SO_LINGER, &ending, &size);
    shutdown(to, ending.l_onoff ? SHUT_RD : SHUT_RDWR);
  }

  uint16_t target_;
  Counts *counts_;
  pid_t child_;
};

}  // namespace soak
