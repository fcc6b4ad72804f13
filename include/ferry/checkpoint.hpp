// Atomic checkpoints. Include ferry.hpp.
#pragma once

#include "streams.hpp"
#include "tensors.hpp"

namespace ferry {
inline namespace FERRY_VARIANT {

// The checkpoint in one folder. One rank begins, every rank saves, and then one commits. Tensors loads it.
class Checkpoint {
 public:
  explicit Checkpoint(Fs fs, std::string path = "") : fs_(std::move(fs)), path_(std::move(path)) {}

  // data() is the generation, which every rank needs.
  Request begin(const Submit &submit = {}) const { return run(submit, ferry_checkpoint_begin); }

  Request save(const std::string &generation, uint32_t rank, uint32_t world_size, const std::vector<Tensor> &tensors,
               const Options &options = {}, const Submit &submit = {}) const {
    return run(submit, ferry_checkpoint_save, detail::c_str(generation), rank, world_size,
               detail::c_tensors(tensors).data(), tensors.size(), options.c_array().data());
  }

  // FERRY_CONFLICT if another save was committed first.
  Request commit(const std::string &generation, const Options &options = {}, const Submit &submit = {}) const {
    return run(submit, ferry_checkpoint_commit, detail::c_str(generation), options.c_array().data());
  }

  // entries() names the generations that were removed.
  Request prune(const Options &options = {}, const Submit &submit = {}) const {
    return run(submit, ferry_checkpoint_prune, options.c_array().data());
  }

  static bool is_valid_id(const std::string &id) noexcept {
    return id.find('\0') == std::string::npos && ferry_checkpoint_validate_id(id.c_str()) == FERRY_OK;
  }

  static std::string prefix(uint32_t rank, uint32_t world_size, const Options &strategy = {}) {
    return detail::string_from(
        [&](auto... out) { return ferry_checkpoint_prefix(rank, world_size, strategy.c_array().data(), out...); });
  }

 private:
  template <class Function, class... Args>
  Request run(const Submit &submit, Function function, Args... args) const {
    return submit.run(function, fs_.shared(), detail::c_str(path_), args...);
  }

  Fs fs_;
  std::string path_;
};

}  // namespace FERRY_VARIANT
}  // namespace ferry
