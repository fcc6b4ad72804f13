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

  Status close() const noexcept { return ferry_fs_close(c_handle()); }
};

}  // namespace ferry
