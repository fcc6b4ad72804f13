// The cloud filesystem. Include ferry.hpp.
#pragma once

#include <cstdlib>

#include "object_cache.hpp"
#include "request.hpp"

namespace ferry {
inline namespace FERRY_VARIANT {

// The parts of a store's URL. The constructor throws if it is not one.
struct Url {
  explicit Url(const std::string &url) {
    auto part = [&](uint32_t which) {
      return detail::string_from([&](auto... out) { return ferry_url_parse(detail::c_str(url), which, out...); });
    };
    scheme = part(FERRY_URL_SCHEME);
    bucket = part(FERRY_URL_BUCKET);
    path = part(FERRY_URL_PATH);
    account = part(FERRY_URL_ACCOUNT);
    anonymous = !part(FERRY_URL_USER).empty();
  }

  std::string scheme, bucket, path, account;
  bool anonymous;
};

inline std::string model_folder(const std::string &model_id, const Options &options = {}) {
  return detail::string_from(
      [&](auto... out) { return ferry_model_folder(detail::c_str(model_id), options.c_array().data(), out...); });
}

inline std::string lora_folder(const std::string &url, const std::string &lora_id, const Options &options = {}) {
  return detail::string_from([&](auto... out) {
    return ferry_lora_folder(detail::c_str(url), detail::c_str(lora_id), options.c_array().data(), out...);
  });
}

struct ExtraFiles;

class Fs : public detail::Handle<ferry_fs, ferry_fs_release> {
 public:
  Fs(const Runtime &runtime, const std::string &url, const Options &options = {})
      : Handle(runtime.shared(), [&](auto out) {
          return ferry_fs_open(runtime.c_handle(), detail::c_str(url), options.c_array().data(), out);
        }) {}

  // FERRY_NOT_FOUND, or the size in item_bytes(0) and the rest in entries()[0].
  Request stat(const std::string &path, const Submit &submit = {}) const {
    return submit.run(ferry_fs_stat, shared(), detail::c_str(path));
  }
  Request read(const std::string &path, const std::vector<Span> &spans, const Submit &submit = {}) const {
    return read_at(path, FERRY_WHOLE_FILE, spans, submit);
  }
  Request read_at(const std::string &path, uint64_t offset, const std::vector<Span> &spans,
                  const Submit &submit = {}) const {
    return submit.run(ferry_fs_read, shared(), detail::c_str(path), offset, spans.data(), spans.size());
  }
  // The bytes are in data().
  Request fetch(const std::string &path, uint64_t max_len = UINT64_MAX, const Submit &submit = {}) const {
    return fetch_at(path, FERRY_WHOLE_FILE, max_len, submit);
  }
  Request fetch_at(const std::string &path, uint64_t offset, uint64_t max_len, const Submit &submit = {}) const {
    return submit.run(ferry_fs_fetch, shared(), detail::c_str(path), offset, max_len);
  }
  Request write(const std::string &path, const std::vector<Span> &spans, const Submit &submit = {}) const {
    return submit.run(ferry_fs_write, shared(), detail::c_str(path), spans.data(), spans.size());
  }
  Request remove(const std::string &path, const Submit &submit = {}) const {
    return submit.run(ferry_fs_remove, shared(), detail::c_str(path));
  }
  Request copy(const std::string &path, const Fs &target, const std::string &new_path,
               const Submit &submit = {}) const {
    return submit.run(ferry_fs_copy, shared(), detail::c_str(path), target.shared(), detail::c_str(new_path));
  }
  // One page, in entries(). Unless data() is empty, it is the token for the next.
  Request list(const std::string &folder = "", const std::string &token = "", const Submit &submit = {}) const {
    return submit.run(ferry_fs_list, shared(), detail::c_str(folder), detail::c_str(token));
  }

  Request download(const std::string &folder, const std::string &directory, const Options &options = {},
                   const Submit &submit = {}) const {
    return tree(ferry_fs_download, folder, directory, options, submit);
  }
  Request upload(const std::string &directory, const std::string &folder, const Options &options = {},
                 const Submit &submit = {}) const {
    return tree(ferry_fs_upload, directory, folder, options, submit);
  }
  // The snapshot's path is in data().
  Request pull_model(const std::string &folder, const std::string &directory, const Options &options = {},
                     const Submit &submit = {}) const;
  Request pull_model(const std::string &folder, const std::string &directory, const std::vector<ExtraFiles> &extras,
                     const Options &options, const Submit &submit) const;
  // The adapter's directory is in data().
  Request pull_lora(const std::string &lora_id, const Options &options = {}, const Submit &submit = {}) const {
    return submit.run(ferry_fs_pull_lora, shared(), detail::c_str(lora_id), options.c_array().data());
  }
  Request push_model(const std::string &directory, const std::string &folder, const Options &options = {},
                     const Submit &submit = {}) const {
    return tree(ferry_fs_push_model, directory, folder, options, submit);
  }
  // The identity is in data().
  Request model_identity(const std::string &path = "", const Options &options = {}, const Submit &submit = {}) const {
    return submit.run(ferry_fs_model_identity, shared(), detail::c_str(path), options.c_array().data());
  }

  // These two wait, and throw on any error.
  bool exists(const std::string &path) const {
    Request request = stat(path);
    if (request.wait() == FERRY_NOT_FOUND) return false;
    return detail::succeeded(request.wait());
  }
  std::vector<std::string> subfolders(const std::string &folder = "") const {
    std::vector<std::string> names;
    std::string token;
    do {
      Request page = list(folder, token, Submit().flags(FERRY_FLAG_FOLDERS_ONLY));
      if (!detail::succeeded(page.wait())) return {};
      if (names.size() > 10'000'000) return detail::raise(FERRY_UNAVAILABLE, "the listing has no end"), names;
      for (const Entry &entry : page.entries()) names.emplace_back(entry.name);
      token = page.data();
    } while (!token.empty());
    return names;
  }

  Status close() const noexcept { return ferry_fs_close(c_handle()); }

 private:
  Request tree(decltype(ferry_fs_download) *function, const std::string &from, const std::string &to,
               const Options &options, const Submit &submit) const {
    return submit.run(function, shared(), detail::c_str(from), detail::c_str(to), options.c_array().data());
  }
};

// The value for the keys' option `model`, of the model in a local folder or file or at a URL. `settings` are all else
// that changes the engine's KV, such as its dtype and RoPE scaling. It waits, and throws on any error.
inline std::string model_identity(const Runtime &runtime, const std::string &place,
                                  const std::vector<std::string> &settings) {
  Options options;
  for (const std::string &setting : settings) options.set("setting", setting);
  const bool is_url = place.find("://") != std::string::npos;
  const std::unique_ptr<char, void (*)(void *)> path(is_url ? nullptr : ::realpath(place.c_str(), nullptr), std::free);
  if (!is_url && !path) return detail::raise(FERRY_NOT_FOUND, "there is no model at " + place), std::string();
  const std::string url = (is_url ? place : "file://" + std::string(path.get())) + "/";
  const size_t inside = url.find('/', url.find("://") + 3) + 1;
  const Request request = Fs(runtime, url.substr(0, inside)).model_identity(url.substr(inside), options);
  return detail::succeeded(request.wait()) ? std::string(request.data()) : std::string();
}

struct ExtraFiles {
  Fs fs;
  std::string folder, directory;
};

inline Request Fs::pull_model(const std::string &folder, const std::string &directory, const Options &options,
                              const Submit &submit) const {
  return pull_model(folder, directory, {}, options, submit);
}

inline Request Fs::pull_model(const std::string &folder, const std::string &directory,
                              const std::vector<ExtraFiles> &extras, const Options &options,
                              const Submit &submit) const {
  std::vector<ferry_extra_files> c_extras;
  for (const ExtraFiles &extra : extras) {
    c_extras.push_back({extra.fs.c_handle(), detail::c_str(extra.folder), detail::c_str(extra.directory)});
  }
  Request pull = submit.run(ferry_fs_pull_model, shared(), detail::c_str(folder), detail::c_str(directory),
                            c_extras.data(), c_extras.size(), options.c_array().data());
  for (const ExtraFiles &extra : extras) pull.keep(extra.fs.shared());
  return pull;
}

}  // namespace FERRY_VARIANT
}  // namespace ferry
