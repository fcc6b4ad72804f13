// The cloud filesystem. Include ferry.hpp.
#pragma once

#include "request.hpp"

namespace ferry {

class Fs : public detail::Handle<ferry_fs, ferry_fs_release> {
 public:
  Fs(const Runtime &runtime, const std::string &url, const Options &options = {})
      : Handle(runtime.shared(), [&](auto out) {
          return ferry_fs_open(runtime.c_handle(), detail::c_str(url), options.c_array().data(), out);
        }) {}

  // FERRY_NOT_FOUND, or the size in item_bytes(0) and the rest in entries()[0].
  Request stat(const std::string &path, const Submit &submit = {}) const {
    return submit.run(ferry_fs_stat, c_handle(), detail::c_str(path));
  }
  Request read(const std::string &path, const std::vector<Span> &spans, const Submit &submit = {}) const {
    return read_at(path, FERRY_WHOLE_FILE, spans, submit);
  }
  Request read_at(const std::string &path, uint64_t offset, const std::vector<Span> &spans,
                  const Submit &submit = {}) const {
    return submit.run(ferry_fs_read, c_handle(), detail::c_str(path), offset, spans.data(), spans.size());
  }
  // The bytes are in data().
  Request fetch(const std::string &path, uint64_t max_len = UINT64_MAX, const Submit &submit = {}) const {
    return fetch_at(path, FERRY_WHOLE_FILE, max_len, submit);
  }
  Request fetch_at(const std::string &path, uint64_t offset, uint64_t max_len, const Submit &submit = {}) const {
    return submit.run(ferry_fs_fetch, c_handle(), detail::c_str(path), offset, max_len);
  }
  Request write(const std::string &path, const std::vector<Span> &spans, const Submit &submit = {}) const {
    return submit.run(ferry_fs_write, c_handle(), detail::c_str(path), spans.data(), spans.size());
  }
  Request remove(const std::string &path, const Submit &submit = {}) const {
    return submit.run(ferry_fs_remove, c_handle(), detail::c_str(path));
  }
  // One page, in entries(). Unless data() is empty, it is the token for the next.
  Request list(const std::string &folder = "", const std::string &token = "", const Submit &submit = {}) const {
    return submit.run(ferry_fs_list, c_handle(), detail::c_str(folder), detail::c_str(token));
  }

  // These two wait, and throw on any error.
  bool exists(const std::string &path) const {
    Request request = stat(path);
    if (request.wait() == FERRY_NOT_FOUND) return false;
    request.check();
    return true;
  }
  std::vector<std::string> subfolders(const std::string &folder = "") const {
    std::vector<std::string> names;
    std::string token;
    do {
      Request page = list(folder, token, Submit().flags(FERRY_FLAG_FOLDERS_ONLY));
      page.check();
      for (const Entry &entry : page.entries()) names.emplace_back(entry.name);
      token = page.data();
    } while (!token.empty());
    return names;
  }

  Status close() const noexcept { return ferry_fs_close(c_handle()); }
};

}  // namespace ferry
