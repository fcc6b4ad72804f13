// The KV-cache connector. Include ferry.hpp.
#pragma once

#include "request.hpp"

namespace ferry {
inline namespace FERRY_VARIANT {

// One chunk: its key, and the memory that holds its bytes, in order.
struct Item {
  std::string key;
  std::vector<Span> spans = {};
  // The tokens that the key covers, if Keys made it. A restore and an offload check it against the cache.
  uint32_t tokens = 0;
};

// An engine's paged KV cache. Set the fields of ferry_paged_cache that this leaves at 0.
struct PagedCache : ferry_paged_cache {
  // The address of block 0 in each layer's K, and in each layer's V. A latent has no `v_bases`.
  PagedCache(uint32_t memory_kind, std::vector<void *> k_bases, const std::vector<void *> &v_bases = {})
      : ferry_paged_cache{} {
    if (!v_bases.empty() && v_bases.size() != k_bases.size()) {
      detail::raise(FERRY_INVALID, "K and V differ in their layers");
      return;
    }
    struct_size = sizeof(ferry_paged_cache);
    memory = memory_kind;
    layers = static_cast<uint32_t>(k_bases.size());
    planes = v_bases.empty() ? 1 : 2;
    k_bases.insert(k_bases.end(), v_bases.begin(), v_bases.end());
    owned_bases_ = std::make_shared<std::vector<void *>>(std::move(k_bases));
    bases = owned_bases_->data();
  }

 private:
  std::shared_ptr<std::vector<void *>> owned_bases_;
};

class Kv : public detail::Handle<ferry_kv, ferry_kv_release> {
 public:
  // Takes a layer, and the number of leading chunks that are good in it. It must not throw.
  using OnLayer = std::function<void(uint32_t layer, size_t good_chunks)>;

  Kv(const Runtime &runtime, const std::string &url, const Options &options = {})
      : Handle(runtime.shared(), [&](auto out) {
          return ferry_kv_open(runtime.c_handle(), detail::c_str(url), options.c_array().data(), out);
        }) {}

  Request get(const std::vector<Item> &items, const Submit &submit = {}) const {
    return batch(ferry_kv_get, items, submit);
  }
  // A get that needs no sizes: entries()[i].data has the bytes of key i.
  Request fetch(const std::vector<Item> &keys, const Submit &submit = {}) const {
    return batch(ferry_kv_fetch, keys, submit);
  }
  Request put(const std::vector<Item> &items, const Submit &submit = {}) const {
    return batch(ferry_kv_put, items, submit);
  }
  Request exists(const std::vector<Item> &items, const Submit &submit = {}) const {
    return batch(ferry_kv_exists, items, submit);
  }
  Request remove(const std::vector<Item> &items, const Submit &submit = {}) const {
    return batch(ferry_kv_delete, items, submit);
  }
  // Adds to the watched keys. entries() names those that are now in no cache:// store, and are watched no more.
  Request watch(const std::vector<Item> &keys = {}, const Submit &submit = {}) const {
    return batch(ferry_kv_watch, keys, submit);
  }

  // `blocks` is the prompt's block table. See ferry_kv_restore for what to do if `good_chunks` falls.
  Request restore(const PagedCache &cache, const std::vector<Item> &keys, const std::vector<uint32_t> &blocks,
                  detail::Callable<OnLayer> on_layer = {}, const Submit &submit = {}) const {
    std::vector<ferry_item> rows = c_items(keys);
    const ferry_paged_cache described = for_keys(cache, keys);
    auto start = [&](ferry_kv *kv, const ferry_submit *settings, ferry_request **out) {
      ferry_layer_fn call = [](void *user, uint32_t layer, size_t good) noexcept {
        (*static_cast<OnLayer *>(user))(layer, good);
      };
      OnLayer *user = on_layer.function ? new OnLayer(std::move(on_layer.function)) : nullptr;
      return ferry_kv_restore(kv, &described, rows.data(), rows.size(), blocks.data(), blocks.size(),
                              user ? call : nullptr, user, detail::destroy<OnLayer>, settings, out);
    };
    return submit.run(start, shared());
  }
  // Its item_bytes(0) is the number of good chunks.
  Request await_layer(const RequestView &restore, uint32_t layer, const Submit &submit = {}) const {
    return submit.run(ferry_kv_await_layer, shared(), restore.c_handle(), layer);
  }
  Request offload(const PagedCache &cache, const std::vector<Item> &keys, const std::vector<uint32_t> &blocks,
                  const Submit &submit = {}) const {
    const ferry_paged_cache described = for_keys(cache, keys);
    return submit.run(ferry_kv_offload, shared(), &described, c_items(keys).data(), keys.size(), blocks.data(),
                      blocks.size());
  }

  // With write=behind, completes when the puts so far have reached the last store. entries() names any that were lost.
  Request flush(const Submit &submit = {}) const { return submit.run(ferry_kv_flush, shared()); }

  // One page, in entries(). Unless data() is empty, it is the token for the next.
  Request list(const std::string &prefix = "", const std::string &token = "", const Submit &submit = {}) const {
    return submit.run(ferry_kv_list, shared(), detail::c_str(prefix), detail::c_str(token));
  }
  Request ping(const Submit &submit = {}) const { return submit.run(ferry_kv_ping, shared()); }

  Status close() const noexcept { return ferry_kv_close(c_handle()); }

 private:
  static std::vector<ferry_item> c_items(const std::vector<Item> &items) {
    std::vector<ferry_item> rows(items.size());
    ferry_item *row = rows.data();
    for (const Item &item : items) *row++ = {item.key.data(), item.key.size(), item.spans.data(), item.spans.size()};
    return rows;
  }

  static ferry_paged_cache for_keys(ferry_paged_cache cache, const std::vector<Item> &keys) {
    for (const Item &key : keys) {
      if (key.tokens != 0 && key.tokens != cache.chunk_tokens) cache.key_tokens = key.tokens;
    }
    return cache;
  }

  Request batch(decltype(ferry_kv_get) *function, const std::vector<Item> &items, const Submit &submit) const {
    return submit.run(function, shared(), c_items(items).data(), items.size());
  }
};

}  // namespace FERRY_VARIANT
}  // namespace ferry
