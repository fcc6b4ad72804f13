#include "check.hpp"

#include <filesystem>

TEST(fs_reads_writes_and_lists) {
  ferry::Fs fs(ferry::Runtime(), "mem://fs");
  std::string text = "0123456789", back(10, '.');
  fs.write("d/sub/f", {ferry::host(text.data(), text.size())}).check();
  fs.read("d/sub/f", {ferry::host(back.data(), back.size())}).check();
  fs.read_at("d/sub/f", 7, {ferry::host(back.data(), 3)}).check();
  CHECK(back == "7893456789");
  ferry::Request whole = fs.fetch("d/sub/f"), part = fs.fetch_at("d/sub/f", 8, 5);
  CHECK(whole.wait() == FERRY_OK && part.wait() == FERRY_OK && whole.data() == text && part.data() == "89");
  CHECK(fs.exists("d/sub/f") && fs.subfolders("d") == std::vector<std::string>{"sub"});
  fs.remove("d/sub/f").check();
  CHECK(!fs.exists("d/sub/f"));
  CHECK_STATUS(test::thrown([&] { fs.exists(""); }), FERRY_INVALID);
  ferry::Url url("gs://anonymous@bucket/a@b");
  CHECK(url.scheme == "gs" && url.bucket == "bucket" && url.path == "a@b" && url.anonymous && url.account.empty());
}

TEST(fs_moves_trees_and_models) {
  const std::string scratch = test::env("SCRATCH");
  ferry::Fs fs(ferry::Runtime(), "mem://fs");
  fs.write("m/config.json", {ferry::host("{}", 2)}).check();
  fs.download("m", scratch + "/tree", {"include=config"}).check();
  fs.upload(scratch + "/tree", "extra").check();
  fs.push_model(scratch + "/tree", "pushed").check();
  const std::string root = ferry::model_folder("org/m", {"cache=" + scratch});
  ferry::Request pull = fs.pull_model("pushed", root, {{fs, "extra", scratch + "/extra"}}, {"mode=tokenizer"}, {});
  pull.check();
  CHECK(pull.data() == ferry::model_folder("org/m", {"cache=" + scratch, "snapshot=true"}));
  CHECK(std::filesystem::file_size(scratch + "/extra/config.json") == 2);
  CHECK(ferry::lora_folder("mem://fs", "base:a", {"remote=true"}) == "a");
  ferry::Request adapter = fs.pull_lora("base:m", {"cache=" + scratch});
  adapter.check();
  CHECK(std::filesystem::file_size(std::filesystem::path(adapter.data()) / "config.json") == 2);
}

TEST(a_models_identity_follows_its_bytes_and_settings) {
  const std::string scratch = test::env("SCRATCH");
  const ferry::Runtime runtime;
  const ferry::Fs local(runtime, scratch), store(runtime, "mem://identity");
  local.write("a/w.gguf", {ferry::host("one", 3)}).check();
  local.copy("a/w.gguf", local, "b/w.gguf").check();
  local.copy("a/w.gguf", store, "m/w.gguf").check();
  const auto identity = [&](const std::string &place) { return ferry::model_identity(runtime, place, {"bf16"}); };
  const std::string first = identity(scratch + "/a");
  CHECK(first.size() == 32 && first == identity(std::filesystem::relative(scratch + "/b")));
  CHECK(first != ferry::model_identity(runtime, scratch + "/a", {"fp8"}));
  CHECK(identity(scratch + "/a/w.gguf") == identity("file://" + scratch + "/b/w.gguf"));
  CHECK(identity("mem://identity/m") == identity("mem://identity/m/"));
  local.write("a/w.gguf", {ferry::host("two", 3)}).check();
  CHECK(first != identity(scratch + "/a"));
  CHECK_STATUS(test::thrown([&] { identity("org/a-name-is-not-a-model"); }), FERRY_NOT_FOUND);
}

TEST(object_cache_takes_any_kind_of_answer_and_frees_its_function) {
  auto alive = std::make_shared<int>();
  std::promise<ferry::Fetch> later, never;
  {
    ferry::ObjectCache cache(ferry::Runtime(), [&, alive](const std::string &key, ferry::Fetch &fetch) {
      if (key == "now") fetch.found("at once");
      if (key == "gone") fetch.missing();
      if (key == "later") later.set_value(std::move(fetch));
      if (key == "never") never.set_value(std::move(fetch));
      if (key == "throws") throw ferry::Error(FERRY_DENIED, "no entry");
    });
    ferry::Request slow = cache.get("later"), now = cache.get("now");
    CHECK(now.wait() == FERRY_OK && now.data() == "at once");
    later.get_future().get().found("in the end");
    CHECK(slow.wait() == FERRY_OK && slow.data() == "in the end");
    CHECK_STATUS(cache.get("gone").wait(), FERRY_NOT_FOUND);
    CHECK_STATUS(cache.get("throws").wait(), FERRY_DENIED);
    CHECK_STATUS(cache.get("forgotten").wait(), FERRY_INTERNAL);
    CHECK(cache.size() == 3);
    cache.invalidate("now");
    CHECK(cache.size() == 2);
    cache.clear();
    CHECK(cache.size() == 0);

    ferry::Request abandoned = cache.get("never");
    ferry::Fetch owed = never.get_future().get();
    CHECK_STATUS(cache.close(), FERRY_OK);
    CHECK_STATUS(abandoned.wait(), FERRY_CANCELLED);
    owed.found("too late");
  }
  CHECK(alive.use_count() == 1);
}
