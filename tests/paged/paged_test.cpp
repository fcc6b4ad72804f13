#include "check.hpp"

namespace {

// Two layers of four blocks, with one byte for each of a block's two tokens.
struct Engine {
  std::vector<char> bytes;
  ferry::PagedCache cache;

  explicit Engine(const std::string &content)
      : bytes(content.begin(), content.end()),
        cache(FERRY_MEMORY_HOST, {&bytes[0], &bytes[16]}, {&bytes[8], &bytes[24]}) {
    cache.block_count = cache.chunk_tokens = 4;
    cache.block_stride = cache.block_tokens = 2;
    cache.token_stride = cache.heads = cache.head_bytes = 1;
  }
  std::string text() const { return {bytes.begin(), bytes.end()}; }
};

const std::string computed = "abcdefghABCDEFGHijklmnopIJKLMNOP", empty(32, '.');

}  // namespace

TEST(paged_prompts_are_offloaded_and_restored) {
  ferry::Kv kv(ferry::Runtime(), "mem://paged");
  Engine source(computed), target(empty);
  kv.offload(source.cache, {{"head"}}, {3, 0}).check();

  std::vector<std::pair<uint32_t, size_t>> calls;
  auto on_layer = [&](uint32_t layer, size_t good) { calls.emplace_back(layer, good); };
  ferry::Request restore = kv.restore(target.cache, {{"head"}, {"tail"}}, {1, 2, 0, 3}, on_layer);
  ferry::Request layer = kv.await_layer(restore, 1);
  layer.check();
  CHECK(layer.item_bytes(0) == 1 && target.text() == "..ghab....GHAB....opij....OPIJ..");
  CHECK_STATUS(restore.wait(), FERRY_PARTIAL);
  CHECK(restore.ok_prefix() == 1 && calls == decltype(calls){{0, 1}, {1, 1}});
}

TEST(paged_callbacks_are_destroyed_by_completion_and_on_refusal) {
  ferry::Kv kv(ferry::Runtime(), "mem://paged");
  Engine target(empty);
  auto held = std::make_shared<int>();
  auto restore = [&](uint32_t block) {
    return kv.restore(target.cache, {{"absent"}}, {0, block}, [held](uint32_t, size_t) { ++*held; }).wait();
  };
  CHECK_STATUS(restore(1), FERRY_NOT_FOUND);
  CHECK(held.use_count() == 1 && *held == 2);
  CHECK_STATUS(test::thrown([&] { restore(4); }), FERRY_INVALID);
  kv.close();
  CHECK_STATUS(test::thrown([&] { restore(1); }), FERRY_CLOSED);
  CHECK(held.use_count() == 1 && *held == 2);
}

TEST(paged_callbacks_may_close_their_handle) {
  ferry::Kv kv(ferry::Runtime(), "mem://paged");
  Engine target(empty);
  std::vector<ferry::Status> closes;
  kv.restore(target.cache, {{"absent"}}, {0, 1}, [&](uint32_t, size_t) { closes.push_back(kv.close()); }).wait();
  CHECK(closes == decltype(closes){FERRY_PENDING, FERRY_PENDING});
}

TEST(paged_caches_have_one_plane_or_two_alike) {
  char bytes[2];
  ferry::PagedCache copy(FERRY_MEMORY_HOST, {});
  copy = ferry::PagedCache(FERRY_MEMORY_HOST, {bytes, bytes + 1});
  CHECK(copy.planes == 1 && copy.layers == 2 && copy.bases[1] == bytes + 1);
  CHECK_STATUS(test::thrown([&] { ferry::PagedCache(FERRY_MEMORY_HOST, {bytes, bytes + 1}, {bytes}); }), FERRY_INVALID);
}

TEST(paged_keys_must_have_the_caches_chunk_size) {
  ferry::Kv kv(ferry::Runtime(), "mem://paged");
  Engine engine(computed);
  auto items = [](const std::string &size) {
    return ferry::Keys(std::vector<int>(8), {"model=m", "chunk_size=" + size}).items();
  };
  CHECK_STATUS(test::thrown([&] { kv.offload(engine.cache, items("8"), {0, 1, 2, 3}).wait(); }), FERRY_INVALID);
  CHECK_STATUS(test::thrown([&] { kv.restore(engine.cache, items("8"), {0, 1, 2, 3}).wait(); }), FERRY_INVALID);
  auto of_all = ferry::Keys(std::vector<int>(4), {"model=m", "chunk_size=4", "world_size=2", "worker_id=all"}).items();
  CHECK_STATUS(test::thrown([&] { kv.offload(engine.cache, of_all, {0, 1, 2, 3}).wait(); }), FERRY_INVALID);
  kv.offload(engine.cache, items("4"), {0, 1, 2, 3}).check();
}

TEST(paged_chunks_can_be_fetched_with_no_size) {
  ferry::Kv kv(ferry::Runtime(), "mem://paged");
  Engine source(computed);
  kv.offload(source.cache, {{"head"}}, {3, 0}).check();
  ferry::Request fetch = kv.fetch({{"head"}}, ferry::Submit().flags(FERRY_FLAG_LOCAL));
  fetch.check();
  CHECK(fetch.entries().at(0).data == "ghabopijGHABOPIJ");
}

TEST(paged_hybrids_restore_the_deepest_boundary_that_has_a_state) {
  ferry::Kv kv(ferry::Runtime(), "mem://paged");
  Engine full(computed), states(computed), new_full(empty), new_states(empty);
  for (Engine *engine : {&states, &new_states}) {
    engine->cache.block_tokens = 4;
    engine->cache.block_bytes = 2;
    engine->cache.window_tokens = 1;
  }
  ferry::HybridCache source{{full.cache, states.cache}}, target{{new_full.cache, new_states.cache}};
  ferry::HybridCache::Prompt prompt = {{{{"full-0"}, {"full-1"}}, {0, 1, 2, 3}}, {{{"state-0"}, {"state-1"}}, {3, 2}}};
  for (const ferry::Request &request : source.offload(kv, prompt, 4, true)) request.check();
  for (const ferry::Request &request : source.offload(kv, prompt, 8, false)) request.check();

  ferry::Match match = target.match(kv, prompt);
  match.check();
  CHECK(match.tokens() == 4 && match.branch() == 8);
  for (const ferry::Request &request : target.restore(kv, prompt, match.tokens())) request.check();
  CHECK(new_full.text() == "abcd....ABCD....ijkl....IJKL...." && new_states.text() == "......gh......GH......op......OP");
  CHECK_STATUS(test::thrown([&] { target.restore(kv, prompt, 6); }), FERRY_INVALID);
  CHECK_STATUS(test::thrown([&] { target.match(kv, {}).wait(); }), FERRY_INVALID);
}
