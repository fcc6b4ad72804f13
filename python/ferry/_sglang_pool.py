"""One of SGLang's host pools: what its pages are called, and where their bytes are."""

from collections.abc import Sequence
from typing import Any

import torch
from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, l3_page_span
from sglang.srt.mem_cache.pool_host.mamba import MambaPoolHost
from sglang.srt.mem_cache.pool_host.mha import MHATokenToKVPoolHost

from .buffers import Span


def layout_of(pool: Any) -> dict[str, object]:
    facts = {name: getattr(pool, name) for name in ["layout", "dtype", "page_size", "size_per_token"]}
    return facts | {"format": getattr(pool, "storage_format_tag", None), "pool": type(pool).__name__}


def is_split_between_ranks(pool: Any) -> bool:
    """Even beside the KV of MLA, which is the same in every rank."""
    return isinstance(pool, MambaPoolHost | MHATokenToKVPoolHost)


def gives_addresses(pool: Any) -> bool:
    try:
        pool.get_page_buffer_meta(torch.empty(0, dtype=torch.int64))
    except (NotImplementedError, ValueError):
        return False
    return True


def first_indices(pool: Any, count: int, host_indices: Any) -> list[int]:
    """Of each of `count` pages."""
    if len(host_indices) != count * l3_page_span(pool):
        raise ValueError(f"SGLang gave {len(host_indices)} indices for {count} pages of a {type(pool).__name__}")
    return host_indices[:: l3_page_span(pool)].tolist()


def spans_of(pool: Any, count: int, host_indices: Any) -> list[list[Span]]:
    """Of each of `count` pages. They are empty in a pool that only numbers the pages of others."""
    spans: list[Span] = []
    for address, size in zip(*pool.get_page_buffer_meta(host_indices) or ((), ()), strict=True):
        spans += map(Span, address, size) if isinstance(address, list) else [Span(address, size)]
    each, surplus = divmod(len(spans), max(count, 1))
    if surplus:
        raise ValueError(f"the pool gave {len(spans)} buffers for {count} pages")
    return [spans[page * each : (page + 1) * each] for page in range(count)]


def boundaries(transfer: Any, found: Sequence[bool]) -> list[int]:
    """The numbers of leading pages that a pool can restore, given which of a prompt's pages it has."""
    if transfer.hit_policy == PoolHitPolicy.TRAILING_PAGES:
        window, run, ends = len(transfer.keys or [None]), 0, []
        for end, is_found in enumerate(found, 1):
            run = run + 1 if is_found else 0
            ends += [end] * (run >= min(window, end))
        return ends
    step = max(transfer.block_pages, 1) if transfer.hit_policy == PoolHitPolicy.BLOCK_GROUPS else 1
    return list(range(step, step * [*found[step - 1 :: step], False].index(False) + 1, step))
