// Scenarios for streams, planned reads and checkpoints.
#pragma once

#include "objects.hpp"

namespace soak {

// A call on a stream throws once its filesystem is closed, and a file left in mem:// would pass for a leak.
struct Finally {
  ~Finally() { clean_up(); }
  std::function<void()> clean_up;
};

inline bool write_stream(Caller &caller, const Fs &fs, const std::string &path, std::string_view content) {
  ferry::Writer writer(fs.handle, path);
  while (!content.empty()) {
    auto piece = content.substr(0, caller.random.between(1, content.size()) + 4 * KiB);
    content.remove_prefix(piece.size());
    auto source = caller.buffer(piece);
    const auto &from = source->spans;
    if (!caller.run(fs, "stream write", ferry_writer_write, writer.c_handle(), from.data(), from.size())) return false;
  }
  return bool(caller.run(fs, "stream finish", ferry_writer_finish, writer.c_handle()));
}

inline void read_stream(Caller &caller, const Fs &fs, const std::string &path, std::string_view content) {
  auto opened = caller.run(fs, "stream open", ferry_reader_open, fs.c(), path.c_str(), nullptr);
  if (!opened) return;
  ferry::Reader reader(fs.handle, opened);
  for (size_t position = 0, left = 8; left > 0; --left) {
    if (caller.random.one_in(3)) position = reader.seek(caller.random.below(content.size()));
    const size_t size = caller.random.between(1, content.size() / 3 + 1);
    const std::string_view expected = content.substr(position, size);
    position += expected.size();
    auto room = caller.buffer(size);
    auto read =
        caller.run(fs, "stream read", ferry_reader_read, reader.c_handle(), room->spans.data(), room->spans.size());
    if (read) compare(room->content().substr(0, read.item_bytes(0)), expected, fs.place.name + " stream read");
  }
}

inline void read_ranges(Caller &caller, const Fs &fs, const std::string &path, std::string_view content) {
  std::vector<std::unique_ptr<Buffer>> rooms;
  std::vector<ferry_range> ranges;
  for (size_t left = caller.random.between(1, 6); left > 0; --left) {
    const size_t offset = caller.random.below(content.size());
    rooms.push_back(caller.buffer(caller.random.between(1, content.size() - offset)));
    ranges.push_back({path.c_str(), offset, rooms.back()->spans.data(), rooms.back()->spans.size()});
  }
  if (!caller.run(fs, "read ranges", ferry_fs_read_ranges, fs.c(), ranges.data(), ranges.size(), nullptr)) return;
  for (size_t i = 0; i < ranges.size(); ++i) {
    const std::string actual = rooms[i]->content();
    compare(actual, content.substr(ranges[i].offset, actual.size()), fs.place.name + " read ranges");
  }
}

// Nothing checks a part of a plain file, so this is not for a place that corrupts.
inline void stream_a_file(Caller &caller, const Fs &fs, const Fs &steady) {
  const std::string draft = Caller::fresh_name(), path = Caller::fresh_name();
  const std::string_view content = payload(caller.random, caller.random.one_in(20) ? largest : caller.object_size());
  const Finally finally{[&] {
    for (const auto &name : {draft, path}) remove_file(caller, steady, name);
  }};
  if (write_stream(caller, fs, draft, content) &&
      caller.run(fs, "rename", ferry_fs_rename, fs.c(), draft.c_str(), path.c_str())) {
    read_stream(caller, fs, path, content);
    read_ranges(caller, fs, path, content);
  }
}

// A matrix of bytes that two ranks save, half of the rows each.
struct Matrix {
  explicit Matrix(Random &random)
      : shape{2 * random.up_to_bits(7), random.up_to_bits(10)}, content(payload(random, shape[0] * shape[1])) {}

  std::string slice(const ferry_slice &slice) const {
    const size_t count = slice.stop - slice.start;
    if (slice.dim == 0) return std::string(content.substr(slice.start * shape[1], count * shape[1]));
    std::string columns;
    for (size_t row = 0; row < shape[0]; ++row) columns += content.substr(row * shape[1] + slice.start, count);
    return columns;
  }

  ferry_tensor item(const ferry_slice &slice, const Buffer &buffer) const {
    return {"matrix", slice, buffer.spans.data(), buffer.spans.size(), "U8", shape, 2};
  }

  const uint64_t shape[2];
  const std::string_view content;
};

inline bool save(Caller &caller, const Fs &fs, const std::string &folder, const Matrix &matrix) {
  auto begun = caller.run(fs, "checkpoint begin", ferry_checkpoint_begin, fs.c(), folder.c_str());
  if (!begun) return false;
  const std::string generation(begun.data());
  for (uint32_t rank = 0; rank < 2; ++rank) {
    const ferry_slice half{1, 0, rank * matrix.shape[0] / 2, (rank + 1) * matrix.shape[0] / 2};
    auto source = caller.buffer(std::string_view(matrix.slice(half)));
    const ferry_tensor item = matrix.item(half, *source);
    if (!caller.run(fs, "checkpoint save", ferry_checkpoint_save, fs.c(), folder.c_str(), generation.c_str(), rank, 2,
                    &item, 1, nullptr)) {
      return false;
    }
  }
  return bool(caller.run(fs, "checkpoint commit", ferry_checkpoint_commit, fs.c(), folder.c_str(), generation.c_str(),
                         nullptr));
}

inline void load(Caller &caller, const Fs &fs, const std::string &folder, const Matrix &matrix) {
  auto opened = caller.run(fs, "tensors open", ferry_tensors_open, fs.c(), folder.c_str(), nullptr);
  if (!opened) return;
  ferry::Tensors tensors(fs.handle, opened);
  for (int left = 12; left > 0; --left) {
    const uint32_t dim = caller.random.below(2);
    const uint64_t start = caller.random.below(matrix.shape[dim]);
    const ferry_slice slice{1, dim, start, caller.random.between(start + 1, matrix.shape[dim])};
    const std::string expected = matrix.slice(slice);
    auto room = caller.buffer(expected.size());
    const ferry_tensor item = matrix.item(slice, *room);
    std::atomic<int> ready{0};
    ferry_ready_fn count = [](void *ready, size_t) { ++*static_cast<std::atomic<int> *>(ready); };
    if (caller.run(fs, "tensors load", ferry_tensors_load, tensors.c_handle(), &item, 1, count, &ready, nullptr)) {
      compare(room->content(), expected, fs.place.name + " tensors load");
      require(ready == 1, fs, "on_ready was not called once");
    }
  }
}

inline void checkpoint_twice(Caller &caller, const Fs &fs, const Fs &steady) {
  const std::string folder = Caller::fresh_name();
  const Finally finally{[&] { remove_folder(caller, steady, folder); }};
  const Matrix older(caller.random), newer(caller.random);
  if (save(caller, fs, folder, older) && save(caller, fs, folder, newer)) {
    const char *options[] = {"keep=1", nullptr};
    auto pruned = caller.run(fs, "checkpoint prune", ferry_checkpoint_prune, fs.c(), folder.c_str(), options);
    require(!pruned || pruned.entries().size() == 1, fs, "a prune did not remove just the older generation");
    load(caller, fs, folder, newer);
  }
}

}  // namespace soak
