// Credentials from the host. Include ferry.hpp.
#pragma once

#include <optional>

#include "core.hpp"

namespace ferry {
inline namespace FERRY_VARIANT {

struct Credentials {
  std::string access_key_id;
  std::string secret_access_key;
  std::string session_token = {};
  // Leave it out if they do not expire.
  std::chrono::system_clock::time_point expires = {};
};

// Returns nothing to leave `url` to the usual sources. If it throws, the fetch has failed: a ferry::Error keeps its
// status, so that UNAVAILABLE is retried, and anything else means DENIED.
using CredentialsProvider = std::function<std::optional<Credentials>(const std::string &url)>;

// For handles that are opened from now on. An empty function removes it. It must not hold a copy of `runtime`, which
// would then never be released.
inline void set_credentials(const Runtime &runtime, detail::Callable<CredentialsProvider> given) {
  CredentialsProvider &provide = given.function;
  if (!provide) return check(ferry_runtime_set_credentials(runtime.c_handle(), nullptr, nullptr, nullptr));
  auto call = [](void *user, const char *url, ferry_credentials *out) noexcept -> Status {
    Status outcome = FERRY_NOT_FOUND;
    auto fetch = [&] {
      auto found = (*static_cast<CredentialsProvider *>(user))(url);
      if (!found) return;
      auto expires = std::chrono::duration_cast<std::chrono::milliseconds>(found->expires.time_since_epoch());
      outcome = ferry_credentials_set(out, detail::c_str(found->access_key_id), detail::c_str(found->secret_access_key),
                                      detail::c_str(found->session_token), expires.count());
    };
    // A secret that is missing is a failure, not leave to act as someone else.
    detail::catching(fetch, FERRY_DENIED, [&](Status status, const char *) {
      outcome = status == FERRY_NOT_FOUND ? Status{FERRY_DENIED} : status;
    });
    return outcome;
  };
  check(ferry_runtime_set_credentials(runtime.c_handle(), call, new CredentialsProvider(std::move(provide)),
                                      detail::destroy<CredentialsProvider>));
}

}  // namespace FERRY_VARIANT
}  // namespace ferry
