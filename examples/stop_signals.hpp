// Lets a program end cleanly on SIGINT and SIGTERM.
#pragma once

#include <csignal>

// Blocks both signals, so that they wait to be asked for. Make it before any thread starts.
class StopSignals {
 public:
  StopSignals() {
    sigemptyset(&signals_);
    sigaddset(&signals_, SIGINT);
    sigaddset(&signals_, SIGTERM);
    sigprocmask(SIG_BLOCK, &signals_, nullptr);
  }

  void wait() const {
    int signal = 0;
    sigwait(&signals_, &signal);
  }

  bool arrives_within_ms(long ms) const {
    const timespec limit{ms / 1000, ms % 1000 * 1'000'000};
    return sigtimedwait(&signals_, nullptr, &limit) >= 0;
  }

 private:
  sigset_t signals_;
};
