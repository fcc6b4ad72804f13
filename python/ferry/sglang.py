"""Ferry as a HiCache storage backend of SGLang. Pages move straight to and from its host pools."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import sglang

from ._engine import EngineCache, fitting
from ._key_prefix import digest, relevant
from .buffers import Buffer
from .errors import Status
from .runtime import logger

_fitting = functools.partial(fitting, "SGLang", sglang.__version__, ("1.0",))

with _fitting():
    from sglang.srt import runtime_context
    from sglang.srt.mem_cache.hicache_storage import HiCacheStorage, PoolHitPolicy, PoolTransferResult

    from . import _sglang_pool as pools
    from ._sglang_model import prefix_of, weights

_DAMAGED = (Status.CORRUPT, Status.SIZE_MISMATCH)
_NODES_OWN, _QUICK = ("cache", "file"), ("cache", "file", "mem", "valkey", "valkeys", "redis", "rediss")


class _Pool(NamedTuple):
    host: Any
    #: Of its keys.
    suffix: str = ""
    is_copied: bool = False


class FerryStorage(HiCacheStorage):
    """Its options are under "ferry" in SGLang's extra config: `url`, `namespace`, `runtime`, and those of a Kv."""

    rank_keyed_mha_drafts = True

    @_fitting()
    def __init__(self, storage_config: Any, _kwargs: object = None):
        options = dict((storage_config.extra_config or {}).get("ferry", {}))
        if "url" not in options:
            raise ValueError('the extra config needs "ferry": {"url": ...}')
        self._config, self._namespace = storage_config, options.pop("namespace", "")
        self._cache, self._pools, self._recorder = EngineCache(**options), dict[str, _Pool](), None
        scheme, has_scheme, _ = options["url"].strip().lower().partition("://")
        self._scheme = scheme if has_scheme else "file"
        # Of ranks with the same pages only one writes, unless the others could not read them.
        has_other_nodes = runtime_context.get_server_args().nnodes > 1
        self.requires_rank_local_backup = scheme == "mem" or (has_other_nodes and self._scheme in _NODES_OWN)
        if storage_config.enable_storage_metrics:
            # SGLang must have set prometheus_client up before that is imported.
            from ._metrics import Recorder

            labels = {"model_name": runtime_context.get_serving().served_model_name}
            self._recorder = Recorder(self._cache.kv.runtime, labels)

    @_fitting()
    def register_mem_pool_host(self, pool: Any) -> None:
        super().register_mem_pool_host(pool)
        config = self._config
        # With MLA every tensor-parallel rank has the same pages.
        shard = ["pp_rank", "pp_size", "attn_cp_rank", "attn_cp_size", "dcp_rank", "dcp_size", "logical_page_size"]
        shard += [] if config.is_rank_replicated else ["tp_rank", "tp_size"]
        facts = {name: getattr(config, name) for name in shard} | pools.layout_of(pool)
        facts["is_flat"] = not config.extra_config.get("interface_v1")
        self._prefix, self._pools["kv"] = prefix_of(facts, config.model_name or "", self._namespace), _Pool(pool)
        self._warn_of_small_pages(pool.page_size, pool.size_per_token)

    @_fitting()
    def register_mem_host_pool_v2(self, pool: Any, name: str) -> None:
        super().register_mem_host_pool_v2(pool, name)
        if (name := str(name)) != "kv":
            facts = pools.layout_of(pool) | {"name": name, "is_flat": not pools.gives_addresses(pool)}
            facts["rank"] = self._config.tp_rank if pools.is_split_between_ranks(pool) else None
            self._pools[name] = _Pool(pool, f".{name}-{digest(relevant(facts, ()))[:16]}", bool(facts["is_flat"]))

    def batch_exists(self, keys: Sequence[str], extra_info: object = None) -> int:
        if weights.have_changed:
            return 0
        return [*self._cache.look_up(self._names(keys), prefix=True, prefetch=True).results(), False].index(False)

    def batch_get_v1(self, keys: Sequence[str], host_indices: Any, extra_info: object = None) -> list[bool]:
        return self._get(self._names(keys), pools.spans_of(self.mem_pool_host, len(keys), host_indices))

    def batch_set_v1(self, keys: Sequence[str], host_indices: Any, extra_info: object = None) -> list[bool]:
        return self._set(self._names(keys), pools.spans_of(self.mem_pool_host, len(keys), host_indices))

    def batch_exists_v2(self, keys: Sequence[str], pool_transfers: Any = None, extra_info: object = None) -> Any:
        """Gives every boundary, and not only the deepest, since the ranks must find one that they all have."""
        keys, lookups = keys[: self.batch_exists(keys)], []
        for transfer in pool_transfers or ():
            # The last windows and states come first, since they are the ones to find in time, and to keep.
            order = -1 if transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES else 1
            lookups.append((transfer, order, self._cache.look_up(self._names(keys, transfer.name)[::order])))
        common, reaches = set(range(1, len(keys) + 1)), {"kv": len(keys)}
        for transfer, order, batch in lookups:
            own = pools.boundaries(transfer, batch.results()[::order])
            common, reaches[transfer.name] = common.intersection(own), max(own, default=0)
        return PoolTransferResult(max(common, default=0), reaches, sorted(common))

    def batch_get_v2(self, transfers: Sequence[Any], extra_info: object = None) -> dict[str, list[bool]]:
        return self._move(transfers, is_get=True)

    def batch_set_v2(self, transfers: Sequence[Any], extra_info: object = None) -> dict[str, list[bool]]:
        return self._move(transfers, is_get=False)

    def exists(self, key: str) -> bool:
        return self.batch_exists([key]) == 1

    # Without "interface_v1", SGLang copies each page through a flat tensor. That order may differ, and so do the keys.

    def batch_get(self, keys: Sequence[str], target_locations: Any = None, target_sizes: object = None) -> list[Any]:
        found = self._get(self._names(keys), target_locations)
        return [page if is_found else None for page, is_found in zip(target_locations, found, strict=True)]

    def batch_set(self, keys: Sequence[str], values: Any = None, *_: object, **__: object) -> bool:
        return all(self._set(self._names(keys), [value.contiguous() for value in values]))

    def get(self, key: str, target_location: Any = None, target_sizes: object = None) -> Any:
        return self.batch_get([key], [target_location])[0]

    def set(self, key: str, value: Any = None, *_: object, **__: object) -> bool:
        return self.batch_set([key], [value])

    def clear(self) -> None:
        """Removes the pages of this model, layout and rank only."""
        self._cache.kv.delete([entry.name for entry in self._cache.kv.list(self._prefix)], timeout=None).check()

    def close(self) -> None:
        if self._recorder:
            self._recorder.close()
        self._cache.close()

    def _warn_of_small_pages(self, tokens: int, token_bytes: int) -> None:
        least_bytes = 1 << 16 if self._scheme in _QUICK else 1 << 20
        enough = next((each for each in (16, 32, 64, 128) if each * token_bytes >= least_bytes), 256)
        if token_bytes and tokens < enough:
            logger.warning(
                f"With --page-size {tokens}, Ferry needs a key and a request for every {tokens * token_bytes:,} bytes, "
                f"which is slow on {self._scheme}://. Use --page-size {enough} or more"
            )

    def _names(self, keys: Sequence[str], pool: str = "kv") -> list[str]:
        return [self._prefix + key + self._pools[pool].suffix for key in keys]

    def _move(self, transfers: Sequence[Any], is_get: bool) -> dict[str, list[bool]]:
        results: dict[str, list[bool]] = {}
        for transfer in transfers:
            moved = results.setdefault(transfer.name, [])
            if transfer.keys:
                pool, names = self._pools[transfer.name], self._names(transfer.keys, transfer.name)
                moved += self._move_pages(pool, names, transfer.host_indices, is_get)
        return results

    def _move_pages(self, pool: _Pool, names: list[str], host_indices: Any, is_get: bool) -> list[bool]:
        firsts = pools.first_indices(pool.host, len(names), host_indices)
        if not pool.is_copied:
            return (self._get if is_get else self._set)(names, pools.spans_of(pool.host, len(names), host_indices))
        if not is_get:
            return self._set(names, [pool.host.get_data_page(first, flat=True).contiguous() for first in firsts])
        found = self._get(names, pages := [pool.host.get_dummy_flat_data_page() for _ in firsts])
        for first, page, is_found in zip(firsts, pages, found, strict=True):
            if is_found:
                pool.host.set_from_flat_data_page(first, page)
        return found

    def _get(self, names: list[str], pages: Sequence[Buffer]) -> list[bool]:
        if weights.have_changed:
            return [False] * len(names)
        kv = self._cache.kv
        batch = self._cache.submit(kv.get, list(zip(names, pages, strict=True)), prefix=True)
        statuses = [] if batch.request is None else batch.request.statuses
        # Or a set would skip them for ever.
        if damaged := [name for name, status in zip(names, statuses, strict=False) if status in _DAMAGED]:
            self._cache.submit(kv.delete, damaged).results()
        return batch.results()

    def _set(self, names: list[str], pages: Sequence[Buffer]) -> list[bool]:
        if weights.have_changed:
            # As if evicted at once. SGLang would log each failure.
            return [True] * len(names)
        kv = self._cache.kv
        found = self._cache.submit(kv.exists, names).results()
        missing = [(name, page) for name, page, is_found in zip(names, pages, found, strict=True) if not is_found]
        stored = iter(self._cache.submit(kv.put, missing).results())
        return [is_found or next(stored) for is_found in found]
