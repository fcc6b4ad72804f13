"""Looks up and moves one rank's chunks. Lookups are here too, since each node has caches of its own."""

import functools
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from vllm.v1.kv_cache_interface import group_kernel_blocks

from ..._engine import Batch, EngineCache
from ...paged import NO_BLOCK, Match, PagedCache, Restore
from ..metrics import FerryStats, Reporter
from .groups import Group, Groups
from .messages import Job, Plan, Report, Result, key_ending

# With nothing to compute, the engine would sleep this long, or spin, before it asked again.
_IDLE_SECONDS = 0.001
# Enough to pin some 600 GB. The rest would be pinned while serving.
_PREPARATION_SECONDS = 60


class _Part(NamedTuple):
    """The layers of a group whose tensors are alike."""

    cache: PagedCache
    tensors: list[Any]
    key_ending: str


class _Move(NamedTuple):
    part: _Part
    blocks: list[int]
    batch: Batch


class Worker:
    def __init__(self, config: Any, kv_cache_config: Any, groups: Groups, options: dict[str, Any]):
        self._kv_cache_config, self._groups = kv_cache_config, groups
        # Ranks that hold the same KV, as with MLA, share one copy.
        self._shard = config.parallel_config.rank % config.parallel_config.world_size // kv_cache_config.kv_tp_replicas
        self._cache = EngineCache(**options)
        self._reporter = Reporter(self._cache.kv.runtime)
        self._parts: dict[int, list[_Part]] = {group.number: [] for group in groups}
        self._layers: dict[str, int] = {}
        self._lookups: dict[int, Batch] = {}
        self._loads: dict[int, tuple[str, list[_Move]]] = {}
        self._saves: dict[int, list[_Move]] = {}
        self._plan, self._has_awaited = Plan(), False
        self._results: list[Result] = []
        self._bad_blocks: set[int] = set()
        _workers.append(self)

    def register(self, tensors: dict[str, Any]) -> None:
        for group in self._groups:
            kinds = defaultdict[object, dict[int, Any]](dict)
            for name in self._kv_cache_config.kv_cache_groups[group.number].layer_names:
                tensor = group_kernel_blocks(tensors[name], self._kv_cache_config.num_blocks)
                # Layers may share their KV.
                (alike := kinds[tensor.shape, tensor.stride(), tensor.dtype]).setdefault(tensor.data_ptr(), tensor)
                self._layers[name] = list(alike).index(tensor.data_ptr())
            for number, alike in enumerate(kinds.values()):
                layers = list(alike.values())
                cache = _describe(group, layers)
                # A layout that Ferry cannot serve stops the start.
                cache.offload(self._cache.kv, [], [], timeout=None).check()
                self._parts[group.number].append(_Part(cache, layers, key_ending(self._shard, group.number, number)))
        devices = {part.tensors[0].device for parts in self._parts.values() for part in parts}
        for stream in (torch.cuda.current_stream(device) for device in devices if device.type == "cuda"):
            # Pinning the RAM tier later would stall the model. A store that is down does not stop the start.
            self._cache.report(self._cache.kv.ping(stream=stream, timeout=_PREPARATION_SECONDS).errors[0])

    def close(self) -> None:
        if self in _workers:
            _workers.remove(self)
            self.await_saves()
            self._cache.close()

    def begin_step(self, plan: Plan) -> None:
        """Lookups start before the forward pass, to be answered by its end."""
        self._plan = plan
        for job in plan.lookups:
            groups = [part.cache.group(keys) for part, keys, _ in self._each_part(job)]
            match = functools.partial(Match, self._cache.kv, timeout=self._cache.lookup_timeout)
            self._lookups[job.number] = self._cache.submit(match, groups)
        for number in plan.cancels:
            for move in self._loads[number][1] if number in self._loads else self._saves.get(number, ()):
                if move.batch.request is not None:
                    move.batch.request.cancel()

    def start_loads(self) -> None:
        for job in self._plan.loads:
            self._loads[job.number] = job.request_id, self._start(job, PagedCache.restore)
        self._has_awaited = False
        if self._groups.is_layerwise and len(self._parts[0]) > 1:
            # vLLM says when it needs an attention layer, but not when it needs an indexer's cache.
            self._await_loads()
            self._has_awaited = True

    def await_layer(self, name: str) -> None:
        if not self._groups.is_layerwise or name not in self._layers:
            return
        for _, moves in self._loads.values():
            restore = moves[0].batch.request
            if isinstance(restore, Restore) and not restore.done():
                wait = functools.partial(restore.layer, self._layers[name], timeout=None)
                if not all(self._cache.submit(lambda _, wait=wait: wait(), [name]).results()):
                    restore.wait()
        self._has_awaited = True

    def start_saves(self, jobs: list[Job]) -> None:
        for job in jobs:
            self._saves[job.number] = self._start(job, PagedCache.offload)

    def await_saves(self) -> None:
        for moves in self._saves.values():
            for move in moves:
                move.batch.results()

    def collect(self) -> tuple[set[str], set[str]]:
        """The requests whose asynchronous loads have ended, and those of them that failed."""
        ended, failed = set[str](), set[str]()
        if self._groups.is_layerwise:
            self._await_loads()
        if self._plan.is_idle:
            self._pause()
        for number in [number for number, batch in self._lookups.items() if batch.done()]:
            (batch := self._lookups.pop(number)).results()
            self._results.append(Result(number, *((0, 0) if batch.request is None else batch.request.sizes)))
        for number in [number for number, (_, moves) in self._loads.items() if _are_done(moves)]:
            name, moves = self._loads.pop(number)
            usable = min((tokens for move in moves if (tokens := self._check(move)) is not None), default=None)
            self._results.append(Result(number, usable))
            if not self._groups.is_layerwise:
                ended.add(name)
                failed.update([] if usable is None else [name])
        for number in [number for number, moves in self._saves.items() if _are_done(moves)]:
            for move in self._saves.pop(number):
                move.batch.results()
            self._results.append(Result(number))
        return ended, failed

    def take_bad_blocks(self) -> set[int]:
        bad, self._bad_blocks = self._bad_blocks, set()
        return bad

    def take_report(self) -> Report | None:
        results, self._results = self._results, []
        return Report(results) if results else None

    def stats(self) -> FerryStats | None:
        return self._reporter.stats(self._plan.may_be_last and not (self._saves or self._loads))

    def _each_part(self, job: Job) -> Iterator[tuple[_Part, list[str], list[int]]]:
        for group, keys, blocks in job.chunks:
            for part in self._parts[group]:
                yield part, [key + part.key_ending for key in keys], blocks

    def _start(self, job: Job, call: Callable[..., Any]) -> list[_Move]:
        moves = []
        for part, keys, blocks in self._each_part(job):
            move = functools.partial(call, part.cache, self._cache.kv, blocks=blocks)
            moves.append(_Move(part, blocks, self._cache.submit(move, keys)))
        return moves

    def _await_loads(self) -> None:
        for _, moves in self._loads.values():
            for move in moves:
                move.batch.results()

    def _pause(self) -> None:
        deadline = time.monotonic() + _IDLE_SECONDS
        for batch in (*self._lookups.values(), *(move.batch for _, moves in self._loads.values() for move in moves)):
            if batch.request is not None and (left := deadline - time.monotonic()) > 0:
                batch.request.wait(left)

    def _check(self, move: _Move) -> int | None:
        """None if it has loaded, or else the furthest boundary that is still worth trying."""
        results, cache = move.batch.results(), move.part.cache
        if self._groups.is_layerwise and not self._has_awaited:
            self._cache.report("The model did not wait for its layers, so the tokens are computed: turn layerwise off")
            results = [False] * len(results)
        if all(results):
            return None
        good = results.index(False) * cache.chunk_tokens
        bad = [block for block in move.blocks[good // cache.block_tokens :] if block != NO_BLOCK]
        # Kernels mask a block's unused slots in ways that a NaN gets through.
        for tensor in move.part.tensors:
            for block in bad:
                tensor[block].zero_()
        self._bad_blocks.update(bad if self._groups.is_layerwise else ())
        return len(results) * cache.chunk_tokens - 1 if cache.window_tokens else good


_workers: list[Worker] = []


def finish_saves(_: object, jobs: list[Job]) -> None:
    """The scheduler has vLLM run this in each worker's process, between two steps."""
    for worker in _workers:
        worker.start_saves(jobs)
        worker.await_saves()


def _are_done(moves: list[_Move]) -> bool:
    return all(move.batch.done() for move in moves)


def _describe(group: Group, tensors: list[Any]) -> PagedCache:
    """vLLM's tensors are [block, head, token, K and V], unless its kernels have other blocks or compress the tokens."""
    is_by_token = not group.is_state and tensors[0].dim() == 4 and tensors[0].shape[2] == group.block_tokens
    return PagedCache(
        tensors,
        dims="bht" if is_by_token else "b",
        block_tokens=group.entry_tokens,
        chunk_tokens=group.chunk_tokens,
        window_tokens=group.window_tokens,
    )
