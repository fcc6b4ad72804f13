// Waits for a long request, with a progress bar if stderr is a terminal. Ctrl-C cancels it.
#pragma once

#include <unistd.h>

#include <csignal>
#include <cstdio>

#include <ferry.hpp>

namespace example {

inline volatile std::sig_atomic_t interrupted = 0;

inline double mebibytes(uint64_t bytes) { return static_cast<double>(bytes) / (1 << 20); }

inline void draw(const ferry_progress &progress, bool succeeded) {
  constexpr size_t width = 30;
  double share = progress.bytes_total ? mebibytes(progress.bytes_done) / mebibytes(progress.bytes_total) : succeeded;
  std::string bar(static_cast<size_t>(share * width), '#');
  bar.resize(width, '.');
  std::fprintf(stderr, "\r[%s] %3.0f%%  %.1f/%.1f MiB  %llu/%llu files", bar.c_str(), share * 100,
               mebibytes(progress.bytes_done), mebibytes(progress.bytes_total),
               static_cast<unsigned long long>(progress.files_done),
               static_cast<unsigned long long>(progress.files_total));
}

// Throws unless the request succeeds.
inline void follow(const ferry::Request &request) {
  for (int signal : {SIGINT, SIGTERM}) std::signal(signal, [](int) { interrupted = 1; });
  const bool on_terminal = isatty(STDERR_FILENO);
  for (ferry::Status status = FERRY_PENDING; status == FERRY_PENDING;) {
    if (interrupted) request.cancel();
    status = request.wait(std::chrono::milliseconds(100));
    if (on_terminal) draw(request.progress(), status == FERRY_OK);
  }
  if (on_terminal) std::fputc('\n', stderr);
  request.check();
}

}  // namespace example
