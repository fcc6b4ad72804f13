#include "check.hpp"

namespace {

ferry_status ping(const ferry::Runtime &runtime, const std::string &folder) {
  ferry::Kv kv(runtime, test::env("URL") + "/" + folder, {"max_attempts=1"});
  return kv.put({{"key"}}).wait();
}

}  // namespace

TEST(a_credentials_provider_signs_declines_or_throws) {
  auto calls = std::make_shared<std::atomic<int>>(0);
  {
    ferry::Runtime runtime;
    ferry::set_credentials(runtime, [calls](const std::string &url) -> std::optional<ferry::Credentials> {
      ++*calls;
      std::string folder = url.substr(url.rfind('/') + 1);
      if (folder == "declined") return std::nullopt;
      if (folder == "down") throw ferry::Error(FERRY_UNAVAILABLE, "the vault is down");
      if (folder == "broken") throw std::runtime_error("broken");
      return ferry::Credentials{test::env("ID"), test::env("SECRET"), "", std::chrono::system_clock::now() + 1h};
    });
    CHECK_STATUS(ping(runtime, "signed"), FERRY_OK);
    CHECK_STATUS(ping(runtime, "declined"), FERRY_DENIED);
    CHECK_STATUS(ping(runtime, "down"), FERRY_UNAVAILABLE);
    CHECK_STATUS(ping(runtime, "broken"), FERRY_DENIED);
    ferry::set_credentials(runtime, nullptr);
    CHECK_STATUS(ping(runtime, "signed"), FERRY_DENIED);
    CHECK(*calls == 4);
  }
  CHECK(test::eventually([&] { return calls.use_count() == 1; }));
}
