// Loading tensors from safetensors files and checkpoints. Include ferry.hpp.
#pragma once

#include "fs.hpp"

namespace ferry {
inline namespace FERRY_VARIANT {

using Shape = std::vector<uint64_t>;

// Positions start up to stop along one dimension.
struct Slice {
  uint32_t dim;
  uint64_t start, stop;

  // Rank `rank`'s share of `length` positions, in whole units, such as the rows of one attention head. Shares differ by
  // at most one unit, and the longer ones come first.
  static Slice share(uint32_t dim, uint64_t length, uint32_t rank, uint32_t world_size, uint64_t unit) {
    if (rank >= world_size || unit == 0 || length % unit != 0) {
      detail::raise(FERRY_INVALID, "rank must be below world_size, and length a multiple of unit");
      return {dim, 1, 0};
    }
    const uint64_t units = length / unit;
    auto edge = [&](uint64_t n) { return (units / world_size * n + std::min(n, units % world_size)) * unit; };
    return {dim, edge(rank), edge(rank + 1)};
  }

  // Rank `rank`'s share of `length` positions that make `heads` attention heads. With fewer heads than ranks, as for the
  // K and V of grouped-query attention, each head goes to world_size / heads neighbouring ranks.
  static Slice heads(uint32_t dim, uint64_t length, uint32_t heads, uint32_t rank, uint32_t world_size) {
    if (rank >= world_size || heads == 0 || length % heads != 0 || (heads % world_size && world_size % heads)) {
      detail::raise(FERRY_INVALID, "rank must be below world_size, length a multiple of heads, and one of heads and "
                                   "world_size a multiple of the other");
      return {dim, 1, 0};
    }
    const uint64_t first = uint64_t{rank} * heads / world_size, count = std::max(heads / world_size, 1u);
    return {dim, first * (length / heads), (first + count) * (length / heads)};
  }
};

// A tensor or a slice of it, and the memory that holds it. A save needs the dtype, and the shape of the whole.
// A load checks each of the two that is given.
struct Tensor {
  std::string name;
  std::vector<Span> spans;
  std::optional<Slice> slice = {};
  std::string dtype = {};
  Shape shape = {};
};

struct TensorInfo {
  std::string name, dtype;
  Shape shape;
  uint32_t dtype_bits;

  // The bytes that the tensor, or a slice of it, takes.
  uint64_t size(const std::optional<Slice> &slice = {}) const noexcept {
    uint64_t bits = dtype_bits;
    for (size_t dim = 0; dim < shape.size(); ++dim) {
      bits *= slice && slice->dim == dim ? slice->stop - slice->start : shape[dim];
    }
    return bits / 8;
  }
};

namespace detail {

// The result points into `tensors`.
inline std::vector<ferry_tensor> c_tensors(const std::vector<Tensor> &tensors) {
  std::vector<ferry_tensor> rows;
  rows.reserve(tensors.size());
  for (const auto &[name, spans, slice, dtype, shape] : tensors) {
    ferry_slice part = slice ? ferry_slice{1, slice->dim, slice->start, slice->stop} : ferry_slice{};
    rows.push_back({c_str(name), part, spans.data(), spans.size(), c_str(dtype), shape.data(), shape.size()});
  }
  return rows;
}

}  // namespace detail

class Tensors : public detail::Handle<ferry_tensors, ferry_tensors_release> {
 public:
  // Takes the index of an item that has arrived. It can run on several threads at once, and must not throw.
  using OnReady = std::function<void(size_t index)>;

  // Opens a file, an index, a folder of shards or a checkpoint, and waits.
  explicit Tensors(const Fs &fs, const std::string &path = "", const Options &options = {})
      : Tensors(fs, open(fs, path, options)) {}

  // The same in two steps, for a thread that must not wait: construct once the request is done.
  static Request open(const Fs &fs, const std::string &path = "", const Options &options = {},
                      const Submit &submit = {}) {
    return submit.run(ferry_tensors_open, fs.shared(), detail::c_str(path), options.c_array().data());
  }
  Tensors(const Fs &fs, const RequestView &opened)
      : Handle(fs.shared(), [&](auto out) {
          const Status status = opened.wait();
          return status == FERRY_OK ? ferry_tensors_take(opened.c_handle(), out) : status;
        }) {}

  // Sorted by name.
  std::vector<TensorInfo> list() const {
    std::vector<TensorInfo> all;
    for (size_t i = 0, count = ferry_tensors_count(c_handle()); i < count; ++i) all.push_back(info(i));
    return all;
  }

  std::optional<TensorInfo> find(const std::string &name) const {
    size_t index = 0;
    Status status = ferry_tensors_find(c_handle(), detail::c_str(name), &index);
    if (status == FERRY_NOT_FOUND || !detail::succeeded(status)) return std::nullopt;
    return info(index);
  }

  std::optional<std::string> metadata(const std::string &name) const {
    auto fill = [&](auto... out) { return ferry_tensors_metadata(c_handle(), detail::c_str(name), out...); };
    if (fill(nullptr, 0u, nullptr) == FERRY_NOT_FOUND) return std::nullopt;
    return detail::string_from(fill);
  }

  Request load(const std::vector<Tensor> &items, detail::Callable<OnReady> on_ready = {},
               const Submit &submit = {}) const {
    std::vector<ferry_tensor> rows = detail::c_tensors(items);
    for (size_t i = 0; i < items.size(); ++i) {
      if (!is_as_stored(items[i])) rows[i].name = nullptr;  // Which the call refuses.
    }
    auto start = [&](ferry_tensors *tensors, const ferry_submit *settings, ferry_request **out) {
      ferry_ready_fn call = [](void *user, size_t index) noexcept { (*static_cast<OnReady *>(user))(index); };
      OnReady *user = on_ready.function ? new OnReady(std::move(on_ready.function)) : nullptr;
      return ferry_tensors_load(tensors, rows.data(), rows.size(), user ? call : nullptr, user,
                                detail::destroy<OnReady>, settings, out);
    };
    return submit.run(start, shared());
  }

  Status close() const noexcept { return ferry_tensors_close(c_handle()); }

 private:
  bool is_as_stored(const Tensor &item) const {
    const auto stored = item.dtype.empty() && item.shape.empty() ? std::nullopt : find(item.name);
    const char *other = !stored                                              ? nullptr
                        : !item.dtype.empty() && item.dtype != stored->dtype ? "dtype"
                        : !item.shape.empty() && item.shape != stored->shape ? "shape"
                                                                             : nullptr;
    if (other) detail::raise(FERRY_INVALID, "tensor '" + item.name + "' is stored with another " + other);
    return !other;
  }

  TensorInfo info(size_t index) const {
    ferry_tensor_info row{};
    row.struct_size = sizeof row;
    if (!detail::succeeded(ferry_tensors_info(c_handle(), index, &row))) return {};
    return {row.name, row.dtype, Shape(row.shape, row.shape + row.dim_count), row.dtype_bits};
  }
};

}  // namespace FERRY_VARIANT
}  // namespace ferry
