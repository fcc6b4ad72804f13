"""Decides what each request looks up, loads and saves. It does no I/O, and no call waits for any."""

import contextlib
import itertools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..._engine import EngineCache, intercept
from ...kv import Kv
from ...paged import NO_BLOCK
from ..events import KvEvents
from ..keys import EngineKeys, RequestKeys
from . import worker
from .groups import Group, Groups
from .messages import Chunks, Job, Plan, Report, Result, key_ending
from .saves import Saves

_MOST_LOADS = 2
# Before and after vLLM 0.32. It ignores the hits of such a request, as of one that wants its prompt's logprobs.
_SKIPS = ("skip_reading_prefix_cache", "skip_reading_external_kv")


@dataclass
class _Lookup:
    job: Job
    #: The boundary at which its keys start.
    start: int
    found: int | None = None


@dataclass(eq=False)
class _Prompt:
    request: Any
    keys: RequestKeys
    #: The tokens that vLLM's own cache has.
    local: int = 0
    lookup: _Lookup | None = None
    #: No boundary past this is tried, since a load has failed there, or some rank lacks it.
    limit: int = sys.maxsize
    failed_loads: int = 0
    branch: int = 0
    #: Where its windows and states are yet to be saved, in order.
    stops: list[int] = field(default_factory=list)
    #: How far its full-attention groups are saved. A save from 0 refreshes and mends what vLLM had itself.
    saved: int = 0
    #: The latest boundary among its generated tokens, and the save of its windows and states, which awaits the end.
    tail_at: int = 0
    tail: tuple[Job, list[Any]] | None = None
    #: It may share blocks with the loads up to this number.
    admitted: int = 0


class _Load(NamedTuple):
    prompt: _Prompt
    start: int
    end: int
    #: If it is layer-wise, those that hold its tokens or are computed from them.
    blocks: set[int]


class Scheduler:
    def __init__(self, config: Any, groups: Groups, namespace: str, options: dict[str, Any]):
        self.groups, self.keys = groups, EngineKeys(namespace, groups.layout)
        self._role, self._ranks = config.kv_transfer_config, config.parallel_config.world_size
        # vLLM reads it next. Its default fails the request.
        self.keys.core.vllm_config.kv_transfer_config.kv_load_failure_policy = "recompute"
        # A draft's states pass a boundary before it is known to be right.
        self._saves_tails = not (groups.has_states and config.speculative_config)
        self._prompts: dict[str, _Prompt] = {}
        #: The request that has its answer, but has got no blocks in this step.
        self._unplaced: _Prompt | None = None
        self._lookups: dict[int, _Prompt] = {}
        self._loads: dict[int, _Load] = {}
        self._results: dict[int, list[Result]] = defaultdict(list)
        self._numbers, self._plan = itertools.count(1), Plan()
        self._to_close = contextlib.ExitStack()
        self._events = KvEvents(lambda: self._open(options), {group.number: group.chunk_tokens for group in groups})

    def bind(self, manager: Any) -> None:
        self._manager, self._hash_tokens = manager, manager.block_pool.hash_block_size
        self.saves = Saves(manager.block_pool)
        intercept(manager, "reset_prefix_cache", self._reset)

    def close(self) -> None:
        self._events.close()
        self._to_close.close()
        self.keys.close()

    def begin(self, request: Any) -> None:
        self._prompts[request.request_id] = _Prompt(request, keys := self.keys.begin(request))
        # The first rank is on the scheduler's node, and stands for the others.
        self._events.follow(
            request, lambda group, hashes: [name + key_ending(0, group, 0) for name in keys.names(hashes) or ()]
        )

    def match(self, request: Any, local: int) -> int | None:
        """How many more tokens can be loaded, or None until every rank has answered."""
        prompt = self._prompts[request.request_id]
        if (found := self._find(prompt, local)) is None:
            return None
        prompt.local, self._unplaced = local, prompt
        if self.groups.windows:
            junction, end = request.shared_prefix_boundary, self._boundary(prompt, request.num_tokens - 1)
            stops = {junction, self._boundary(prompt, junction), prompt.branch, end}
            prompt.stops = sorted(stop for stop in stops if stop > max(found, local))
            self._stop_prefill(prompt)
            if local >= max(found, 1):
                # vLLM's own hits keep them from being evicted, too.
                prompt.stops.insert(0, local)
        return max(0, found - local)

    def admit(self, request: Any, tokens: int) -> None:
        """The request has its blocks, of which those for `tokens` are ours to load."""
        prompt = self._prompts[request.request_id]
        lookup, prompt.lookup, prompt.admitted = prompt.lookup, None, next(self._numbers)
        self._unplaced = None
        if not (tokens and lookup):
            prompt.limit, prompt.failed_loads = sys.maxsize, 0
            return
        chunks, end = [], prompt.local + tokens
        for group, (_, keys, _) in zip(self.groups, lookup.job.chunks, strict=True):
            # Other requests may be reading the blocks of vLLM's own hit.
            blocks, kept = self._blocks(prompt, group, lookup.start, end), prompt.local - lookup.start
            blocks[: kept // group.entry_tokens] = [NO_BLOCK] * (kept // group.entry_tokens)
            chunks.append(Chunks(group.number, keys[: -((lookup.start - end) // group.chunk_tokens)], blocks))
        unverified = self._blocks(prompt, self.groups[0], prompt.local, sys.maxsize) if self.groups.is_layerwise else ()
        self._loads[prompt.admitted] = _Load(prompt, lookup.start, end, set(unverified))
        self._plan.loads.append(Job(prompt.admitted, request.request_id, chunks))

    def plan(self, output: Any) -> Plan:
        if self._unplaced:
            self._make_room(self._unplaced)
        for name in output.preempted_req_ids or ():
            if prompt := self._prompts.get(name):
                self._save_tail(prompt)
        if self._role.is_kv_producer:
            for name, count in output.num_scheduled_tokens.items():
                prompt = self._prompts[name]
                # Tokens past num_tokens are drafts.
                end = min(prompt.request.num_computed_tokens + count, prompt.request.num_tokens)
                if end >= prompt.saved + self.groups.step:
                    self._save_full(prompt, end)
                if self.groups.windows:
                    self._save_windows(prompt, end)
        plan, self._plan = self._plan, Plan()
        plan.is_idle, plan.may_be_last = not output.num_scheduled_tokens, not self._prompts
        self.saves.add_to(plan, self._loads)
        return plan

    def take(self, report: Report) -> None:
        for result in report.results:
            self._results[result.job].append(result)
            if len(self._results[result.job]) < self._ranks:
                continue
            results = self._results.pop(result.job)
            tokens = [each.tokens for each in results if each.tokens is not None]
            if prompt := self._lookups.pop(result.job, None):
                self._looked_up(prompt, result.job, tokens, min(each.branch for each in results))
            elif (load := self._loads.pop(result.job, None)) and tokens:
                self._failed(load, result.job, min(tokens))
            elif load and load.start == 0:
                load.prompt.saved = max(load.prompt.saved, load.end)
            self.saves.finish(result.job)

    def end(self, request: Any) -> None:
        if prompt := self._prompts.pop(request.request_id, None):
            self._save_tail(prompt)
            self._plan.cancels += (number for number, load in self._loads.items() if load.prompt is prompt)

    def _open(self, options: dict[str, Any]) -> Kv:
        return self._to_close.enter_context(contextlib.closing(EngineCache(**options))).kv

    def _find(self, prompt: _Prompt, local: int) -> int | None:
        request = prompt.request
        end = self._boundary(prompt, min(request.num_tokens - 1, prompt.limit))
        if end <= local or any(getattr(request, name, False) for name in _SKIPS) or not self._role.is_kv_consumer:
            return 0
        if not prompt.keys.is_ready():
            return None
        if prompt.keys.names(()) is None:
            return 0
        if prompt.lookup is None or prompt.lookup.start > local:
            start = self._boundary(prompt, local)
            chunks = [Chunks(group.number, self._keys(prompt, group, start, end), []) for group in self.groups]
            prompt.lookup = _Lookup(job := Job(next(self._numbers), request.request_id, chunks), start)
            self._lookups[job.number] = prompt
            self._plan.lookups.append(job)
        return prompt.lookup.found

    def _make_room(self, prompt: _Prompt) -> None:
        self._unplaced, pool = None, self._manager.block_pool
        self.saves.hurry()
        # vLLM keeps blocks in reserve for a load that has failed, so another load may never fit where a prefill does.
        if prompt.failed_loads or pool.get_num_free_blocks() == pool.num_gpu_blocks - 1:
            prompt.limit = 0

    def _looked_up(self, prompt: _Prompt, number: int, tokens: list[int], branch: int) -> None:
        if not (lookup := prompt.lookup) or lookup.job.number != number:
            return
        prompt.branch = max(prompt.branch, self._boundary(prompt, lookup.start + branch))
        least = self._boundary(prompt, lookup.start + min(tokens))
        if self.groups.windows and lookup.start + max(tokens) > least:
            # A rank that has a deeper window or state need not have this one.
            prompt.lookup, prompt.limit = None, least
        else:
            lookup.found = least

    def _failed(self, load: _Load, number: int, usable: int) -> None:
        """vLLM asks again, unless the load was layer-wise: then it has computed on the blocks, and does that again."""
        load.prompt.failed_loads += 1
        load.prompt.limit = load.start + usable if load.prompt.failed_loads < _MOST_LOADS else 0
        # With this, vLLM 0.36 would not take the next boundary down.
        load.prompt.request.has_failed_kv_load = self.groups.is_layerwise
        if self.groups.is_layerwise:
            self._manager.evict_blocks(load.blocks)
            self.saves.drop_after(number)
            for prompt in self._prompts.values():
                if prompt.admitted > number:
                    # It may share blocks that have yet to be computed again.
                    prompt.saved = sys.maxsize
                elif prompt is load.prompt and prompt.saved != sys.maxsize:
                    prompt.saved = 0

    def _save_full(self, prompt: _Prompt, end: int) -> None:
        end = self._boundary(prompt, end)
        if end > prompt.saved and prompt.keys.is_ready():
            if job := self._save_job(prompt, self.groups.full, end, prompt.saved):
                # What is computed while a layer-wise load runs is good only once that has succeeded on every rank.
                self.saves.start(prompt.request, job, after_load=prompt.admitted if self.groups.is_layerwise else 0)
            prompt.saved = end

    def _save_windows(self, prompt: _Prompt, end: int) -> None:
        request, groups = prompt.request, self.groups
        while prompt.stops and prompt.stops[0] <= end:
            stop = prompt.stops.pop(0)
            # There is a state only where a step begins or ends.
            has_all = not groups.has_states or stop in (request.num_computed_tokens, end)
            if has_all and stop % groups.step == 0 and (job := self._save_job(prompt, groups.windows, stop)):
                self.saves.start(request, job)
            self._stop_prefill(prompt)
        done = request.num_computed_tokens - request.num_in_flight_tokens
        tail_at = self._boundary(prompt, done)
        if tail_at > prompt.tail_at and tail_at >= request.num_prompt_tokens and self._saves_tails:
            prompt.tail_at = tail_at
            if (done == tail_at or not groups.has_states) and (job := self._save_job(prompt, groups.windows, tail_at)):
                earlier, prompt.tail = prompt.tail, (job, self.saves.hold(job))
                self.saves.release(earlier[1] if earlier else [])

    def _stop_prefill(self, prompt: _Prompt) -> None:
        """Has vLLM end a step at the next stop, and keep the state there."""
        if self.groups.has_states and prompt.stops:
            prompt.request.shared_prefix_boundary = prompt.stops[0]

    def _save_tail(self, prompt: _Prompt) -> None:
        if prompt.tail:
            self.saves.start(prompt.request, *prompt.tail)
        prompt.tail = None

    def _save_job(self, prompt: _Prompt, groups: Iterable[Group], end: int, start: int = 0) -> Job | None:
        chunks = []
        for group in groups:
            size = group.chunk_tokens
            first = max(0, (end - group.window_tokens) // size * size) if group.window_tokens else start
            keys, blocks = self._keys(prompt, group, first, end), self._blocks(prompt, group, first, end)
            if len(keys) * size != end - first or group.window_tokens and NO_BLOCK in blocks:
                return None
            chunks.append(Chunks(group.number, keys, blocks))
        return Job(next(self._numbers), prompt.request.request_id, chunks) if chunks else None

    def _reset(self, call: Callable[[], bool]) -> bool:
        """vLLM empties its cache, as it does before a sleep, only if no block is held."""
        for prompt in self._prompts.values():
            self._save_tail(prompt)
        if self.saves.is_busy():
            self.keys.core.model_executor.collective_rpc(
                worker.finish_saves, args=(self.saves.take_unsent(self._loads),)
            )
            self.saves.finish_all()
        return call()

    def _boundary(self, prompt: _Prompt, tokens: int) -> int:
        return min(tokens, len(prompt.request.block_hashes) * self._hash_tokens) // self.groups.step * self.groups.step

    def _keys(self, prompt: _Prompt, group: Group, start: int, end: int) -> list[str]:
        """vLLM's hash of a block covers all before it, with the images and the cache's salt."""
        start, end, stride = (tokens // self._hash_tokens for tokens in (start, end, group.chunk_tokens))
        return prompt.keys.names(prompt.request.block_hashes[start + stride - 1 : end : stride]) or []

    def _blocks(self, prompt: _Prompt, group: Group, start: int, end: int) -> list[int]:
        table = self._manager.get_blocks(prompt.request.request_id).blocks[group.number]
        start, end, stride = (tokens // group.block_tokens for tokens in (start, end, group.entry_tokens))
        return [NO_BLOCK if block.is_null else block.block_id for block in table[start + stride - 1 : end : stride]]
