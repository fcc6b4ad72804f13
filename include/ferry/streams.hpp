// Streams, planned reads and rename. Include ferry.hpp.
#pragma once

#include "fs.hpp"

namespace ferry {
inline namespace FERRY_VARIANT {

// Nothing appears until finish. Dropping the last copy before that has completed aborts the stream.
class Writer : public detail::Handle<ferry_writer, ferry_writer_release> {
 public:
  Writer(const Fs &fs, const std::string &path, const Options &options = {})
      : Handle(fs.shared(), [&](auto out) {
          return ferry_writer_open(fs.c_handle(), detail::c_str(path), options.c_array().data(), out);
        }) {}

  Request write(const std::vector<Span> &spans, const Submit &submit = {}) const {
    return submit.run(ferry_writer_write, shared(), spans.data(), spans.size());
  }
  Request finish(const Submit &submit = {}) const { return submit.run(ferry_writer_finish, shared()); }

  Status close() const noexcept { return ferry_writer_close(c_handle()); }
};

class Reader : public detail::Handle<ferry_reader, ferry_reader_release> {
 public:
  // Opens and waits.
  Reader(const Fs &fs, const std::string &path, const Options &options = {}) : Reader(fs, open(fs, path, options)) {}

  // The same in two steps, for a thread that must not wait: construct once the request is done.
  static Request open(const Fs &fs, const std::string &path, const Options &options = {}, const Submit &submit = {}) {
    return submit.run(ferry_reader_open, fs.shared(), detail::c_str(path), options.c_array().data());
  }
  Reader(const Fs &fs, const RequestView &opened)
      : Handle(fs.shared(),
               [&](auto out) {
                 const Status status = opened.wait();
                 return status == FERRY_OK ? ferry_reader_take(opened.c_handle(), out) : status;
               }),
        size_(opened.item_bytes(0)) {}

  // item_bytes(0) says how much was read.
  Request read(const std::vector<Span> &spans, const Submit &submit = {}) const {
    return submit.run(ferry_reader_read, shared(), spans.data(), spans.size());
  }
  uint64_t seek(int64_t offset, uint32_t whence = FERRY_SEEK_SET) const {
    uint64_t position = 0;
    check(ferry_reader_seek(c_handle(), offset, whence, &position));
    return position;
  }
  uint64_t tell() const { return seek(0, FERRY_SEEK_CUR); }
  uint64_t size() const noexcept { return size_; }

  Status close() const noexcept { return ferry_reader_close(c_handle()); }

 private:
  uint64_t size_;
};

struct Range {
  std::string path;
  uint64_t offset;
  std::vector<Span> spans;
};

inline Request read_ranges(const Fs &fs, const std::vector<Range> &ranges, const Options &options = {},
                           const Submit &submit = {}) {
  std::vector<ferry_range> rows;
  rows.reserve(ranges.size());
  for (const Range &range : ranges) {
    rows.push_back({detail::c_str(range.path), range.offset, range.spans.data(), range.spans.size()});
  }
  return submit.run(ferry_fs_read_ranges, fs.shared(), rows.data(), rows.size(), options.c_array().data());
}

// Item 0 is the new name, and item 1 the removal of the old one.
inline Request rename(const Fs &fs, const std::string &from, const std::string &to, const Submit &submit = {}) {
  return submit.run(ferry_fs_rename, fs.shared(), detail::c_str(from), detail::c_str(to));
}

inline std::string join_path(const std::string &base, const std::string &suffix) {
  return detail::string_from(
      [&](auto... out) { return ferry_path_join(detail::c_str(base), detail::c_str(suffix), out...); });
}

}  // namespace FERRY_VARIANT
}  // namespace ferry
