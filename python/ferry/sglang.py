"""Ferry as a HiCache storage backend of SGLang. Pages move straight to and from its host pool."""

import functools
from collections.abc import Sequence
from typing import Any

import sglang

from ._engine import EngineCache, fitting
from .buffers import Buffer, Span
from .errors import Status

_fitting = functools.partial(fitting, "SGLang", sglang.__version__, ("1.0",))

with _fitting():
    from sglang.srt.mem_cache.hicache_storage import HiCacheStorage

    from ._sglang_model import prefix_of, weights


class FerryStorage(HiCacheStorage):
    """Its options are under "ferry" in SGLang's extra config: `url`, `namespace`, `runtime`, and those of a Kv."""

    def __init__(self, storage_config: Any, _kwargs: object = None):
        options = {"timeout": "10s"} | (storage_config.extra_config or {}).get("ferry", {})
        if "url" not in options:
            raise ValueError('the extra config needs "ferry": {"url": ...}')
        self._config, self._namespace = storage_config, options.pop("namespace", "")
        self._cache = EngineCache(**options)

    @_fitting()
    def register_mem_pool_host(self, pool: Any) -> None:
        super().register_mem_pool_host(pool)
        config = self._config
        # With MLA every tensor-parallel rank has the same pages, and only one of them writes.
        shard = ["pp_rank", "pp_size", "attn_cp_rank", "attn_cp_size", "dcp_rank", "dcp_size", "logical_page_size"]
        shard += [] if config.is_rank_replicated else ["tp_rank", "tp_size"]
        facts = {name: getattr(config, name) for name in shard}
        facts |= {name: getattr(pool, name) for name in ["layout", "dtype", "page_size", "size_per_token"]}
        facts["format"] = getattr(pool, "storage_format_tag", None)
        facts |= {"pool": type(pool).__name__, "is_flat": not config.extra_config.get("interface_v1")}
        self._prefix = prefix_of(facts, config.model_name or "", self._namespace)

    def register_mem_host_pool_v2(self, pool: Any, name: str) -> None:
        if str(name) != "kv":
            raise NotImplementedError(f"Ferry stores only KV pages, and this model also has the pool '{name}'")
        super().register_mem_host_pool_v2(pool, name)

    def batch_exists(self, keys: Sequence[str], extra_info: object = None) -> int:
        if weights.have_changed:
            return 0
        found = self._cache.submit(self._cache.kv.exists, self._names(keys), prefix=True, prefetch=True).results()
        return [*found, False].index(False)

    def batch_get_v1(self, keys: Sequence[str], host_indices: Any, extra_info: object = None) -> list[bool]:
        return self._get(keys, self._pages(len(keys), host_indices))

    def batch_set_v1(self, keys: Sequence[str], host_indices: Any, extra_info: object = None) -> list[bool]:
        return self._set(keys, self._pages(len(keys), host_indices))

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    # Without "interface_v1", SGLang copies each page through a flat tensor. That order may differ, and so do the keys.

    def batch_get(self, keys: Sequence[str], target_locations: Any = None, target_sizes: object = None) -> list[Any]:
        found = self._get(keys, target_locations)
        return [page if is_found else None for page, is_found in zip(target_locations, found, strict=True)]

    def batch_set(self, keys: Sequence[str], values: Any = None, *_: object, **__: object) -> bool:
        return all(self._set(keys, [value.contiguous() for value in values]))

    def get(self, key: str, target_location: Any = None, target_sizes: object = None) -> Any:
        return self.batch_get([key], [target_location])[0]

    def set(self, key: str, value: Any = None, *_: object, **__: object) -> bool:
        return self.batch_set([key], [value])

    def clear(self) -> None:
        """Removes the pages of this model, layout and rank only."""
        self._cache.kv.delete([entry.name for entry in self._cache.kv.list(self._prefix)], timeout=None).check()

    def close(self) -> None:
        self._cache.close()

    def _names(self, keys: Sequence[str]) -> list[str]:
        return [self._prefix + key for key in keys]

    def _pages(self, count: int, host_indices: Any) -> list[list[Span]]:
        spans = list(map(Span, *self.mem_pool_host.get_page_buffer_meta(host_indices)))
        each, surplus = divmod(len(spans), max(count, 1))
        if surplus:
            raise ValueError(f"the pool gave {len(spans)} buffers for {count} pages")
        return [spans[page * each : (page + 1) * each] for page in range(count)]

    def _get(self, keys: Sequence[str], pages: Sequence[Buffer]) -> list[bool]:
        if weights.have_changed:
            return [False] * len(keys)
        kv, names = self._cache.kv, self._names(keys)
        batch = self._cache.submit(kv.get, list(zip(names, pages, strict=True)), prefix=True)
        statuses = batch.request.statuses if batch.request else []
        # Or a set would skip them for ever.
        if damaged := [name for name, status in zip(names, statuses, strict=False) if status in _DAMAGED]:
            self._cache.submit(kv.delete, damaged).results()
        return batch.results()

    def _set(self, keys: Sequence[str], pages: Sequence[Buffer]) -> list[bool]:
        if weights.have_changed:
            # As if evicted at once. SGLang would log each failure.
            return [True] * len(keys)
        kv, names = self._cache.kv, self._names(keys)
        found = self._cache.submit(kv.exists, names).results()
        missing = [(name, page) for name, page, is_found in zip(names, pages, found, strict=True) if not is_found]
        stored = iter(self._cache.submit(kv.put, missing).results())
        return [is_found or next(stored) for is_found in found]


_DAMAGED = (Status.CORRUPT, Status.SIZE_MISMATCH)
