// Payloads that can be told apart, and memory that shows stray and late writes.
#pragma once

#include <cstring>
#include <deque>

#include "checks.hpp"

namespace soak {

constexpr size_t KiB = 1024, MiB = 1024 * KiB;
// More than two parts of the smallest size, so that it goes as a multipart upload.
constexpr size_t largest = 11 * MiB;

inline std::string noise(size_t size, unsigned first, unsigned kinds) {
  std::string bytes(size, '\0');
  std::minstd_rand random;
  for (char &byte : bytes) byte = static_cast<char>(first + (random() >> 8) % kinds);
  return bytes;
}

// Every byte has its top bit set. That is how the relay tells a payload from the HTTP around it.
inline std::string_view payload(Random &random, size_t size) {
  static const std::string all = noise(largest + MiB, 0x80, 0x80);
  return std::string_view(all).substr(random.below(all.size() - size), size);
}

// Printable ASCII, with all that JSON and URLs must escape.
inline std::string_view text(Random &random, size_t size) {
  static const std::string all = noise(MiB, ' ', 95);
  return std::string_view(all).substr(random.below(all.size() - size), size);
}

inline void compare(std::string_view actual, std::string_view expected, const std::string &what) {
  bytes_compared += expected.size();
  if (actual == expected) return;
  size_t at = std::mismatch(actual.begin(), actual.end(), expected.begin(), expected.end()).first - actual.begin();
  findings.add(wrong_bytes, what + ": " + std::to_string(actual.size()) + " bytes for " +
                                std::to_string(expected.size()) + ", which differ from byte " + std::to_string(at));
}

inline bool is_blank(std::string_view bytes) {
  return bytes.empty() || (bytes[0] == 0 && std::memcmp(bytes.data(), bytes.data() + 1, bytes.size() - 1) == 0);
}

// Holds blank memory that Ferry has given back, and looks at it again a while later.
class Quarantine {
 public:
  ~Quarantine() { shrink_to(0); }

  void add(std::vector<char> memory) {
    held_.push_back(std::move(memory));
    shrink_to(16);
  }

 private:
  void shrink_to(size_t count) {
    for (; held_.size() > count; held_.pop_front()) {
      if (!is_blank({held_.front().data(), held_.front().size()})) findings.add(late_write, "a buffer changed");
    }
  }

  std::deque<std::vector<char>> held_;
};

// One to three spans at odd addresses, with a blank gap on each side of each.
class Buffer {
 public:
  Buffer(Random &random, Quarantine &quarantine, size_t size) : quarantine_(quarantine), memory_(size + 4 * gap) {
    char *next = memory_.data();
    for (size_t left = random.between(1, 3); left > 0 && size > 0; --left) {
      size_t len = left == 1 ? size : random.between(1, size);
      spans.push_back(ferry::host(next + gap, len));
      next += gap + len;
      size -= len;
    }
  }
  Buffer(Random &random, Quarantine &quarantine, std::string_view content)
      : Buffer(random, quarantine, content.size()) {
    for (const auto &span : spans) content.remove_prefix(content.copy(static_cast<char *>(span.ptr), span.len));
  }
  Buffer(const Buffer &) = delete;

  ~Buffer() {
    for (const auto &span : spans) std::memset(span.ptr, 0, span.len);
    if (is_blank({memory_.data(), memory_.size()})) {
      quarantine_.add(std::move(memory_));
    } else {
      findings.add(stray_write, "a gap between spans changed");
    }
  }

  std::string content() const {
    std::string all;
    for (const auto &span : spans) all.append(static_cast<const char *>(span.ptr), span.len);
    return all;
  }

  std::vector<ferry::Span> spans;

 private:
  static constexpr size_t gap = 37;
  Quarantine &quarantine_;
  std::vector<char> memory_;
};

}  // namespace soak
