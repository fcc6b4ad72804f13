"""A secondary tier of vLLM's offloading connector. Chunks move straight to and from its CPU tier, and no call waits."""

import inspect
import time
from typing import Any, NamedTuple

from .._engine import Batch, EngineCache
from . import fitting_vllm

with fitting_vllm():
    from vllm.v1.kv_offload.base import LookupResult, Medium, OffloadPolicy, RequestOffloadingContext, make_offload_key
    from vllm.v1.kv_offload.tiering.base import JobResult, SecondaryTierManager
    from vllm.v1.request import Request

    from .events import KvEvents
    from .keys import EngineKeys, RequestKeys, from_callers
    from .metrics import Reporter, receive_tier_stats

_HIT, _MISS, _RETRY = LookupResult.HIT, LookupResult.MISS, LookupResult.RETRY
_MOST_UNREADABLE = 1 << 16


class _Request(NamedTuple):
    keys: RequestKeys
    #: What is known of each chunk.
    answers: dict[bytes, LookupResult]


class _Job(NamedTuple):
    job: Any
    keys: list[bytes]
    batch: Batch
    began: float


class _Store(NamedTuple):
    """A store that waits to learn which of its chunks are missing."""

    job: Any
    names: dict[bytes, str]
    missing: list[bytes]
    unknown: list[bytes]
    batch: Batch


class _Lookup(NamedTuple):
    answers: dict[bytes, LookupResult]
    keys: list[bytes]
    batch: Batch


class FerryTier(SecondaryTierManager):
    """Its config has `url`, and may have `namespace`, `runtime` and the options of a Kv."""

    medium = Medium.STORAGE

    def __init__(self, namespace: str = "", **options: Any):
        with fitting_vllm():
            self._open(namespace, options)

    def _open(self, namespace: str, options: dict[str, Any]) -> None:
        inherited = options.keys() & inspect.signature(super().__init__).parameters.keys()
        super().__init__(**{name: options.pop(name) for name in inherited})
        config = self._offloading_spec.config
        layout = {name: getattr(config, name) for name in ("kv_cache_layout", "canonical_layout", "replicated_layout")}
        layout |= {
            "rank": config.parallel.rank,
            "dtype": config.model.dtype,
            "chunk": (config.cache.tokens_per_hash, config.cache.blocks_per_chunk, self.block_size_bytes),
            "groups": [(group.tokens_per_block, group.layer_names) for group in config.groups],
        }
        self._keys = EngineKeys(namespace, layout)
        self._cache, self._rows = EngineCache(**options), self._primary_kv_view.cast("B")
        # Otherwise a chunk may be of use after one that is missing.
        first, *others = config.groups
        self._is_prefix = not others and not getattr(first, "sliding_window_size_in_chunks", None)
        self._requests: dict[str, _Request] = {}
        # By request, the keys that have yet to be looked up.
        self._unasked: dict[str, list[bytes]] = {}
        self._lookups: list[_Lookup] = []
        # A lookup may find these, but their load failed, so the next store writes them.
        self._unreadable: set[bytes] = set()
        self._stores: list[_Store] = []
        self._jobs: list[_Job] = []
        self._skipped: list[JobResult] = []
        sizes = {group.group_id: group.tokens_per_block * config.cache.blocks_per_chunk for group in config.groups}
        self._reporter, self._events = Reporter(self._cache.kv.runtime), KvEvents(lambda: self._cache.kv, sizes)

    @classmethod
    def build_metric_definitions(cls, extra_config: object) -> dict[str, Any]:
        receive_tier_stats()
        return {}

    def get_stats(self) -> Any:
        return self._reporter.tier_stats(is_last=not (self._requests or self._stores or self._jobs))

    def on_new_request(self, req_context: Any) -> Any:
        # vLLM passes on neither the request nor its LoRA.
        request = from_callers(Request)
        is_ours = request is not None and request.request_id == req_context.req_id
        keys = self._keys.begin(request if is_ours else None)
        self._requests[req_context.req_id] = _Request(keys, {})
        if is_ours:
            self._events.follow(request, lambda group, hashes: keys.names(make_offload_key(it, group) for it in hashes))
        context = super().on_new_request(req_context) or RequestOffloadingContext()
        # Otherwise Ferry would see no use of what vLLM's own caches serve, and would evict a conversation's start.
        context.policy = OffloadPolicy.REQUEST_LEVEL
        return context

    def lookup(self, key: bytes, req_context: Any) -> LookupResult:
        answers = self._requests[req_context.req_id].answers
        if key not in answers:
            answers[key] = _RETRY
            self._unasked.setdefault(req_context.req_id, []).append(key)
        return answers[key]

    def on_schedule_end(self, context: object) -> None:
        """The keys that a request asked for in this step make one lookup."""
        for name in [name for name in self._unasked if self._requests[name].keys.is_ready()]:
            request, keys = self._requests[name], self._unasked.pop(name)
            if names := request.keys.names(keys):
                batch = self._cache.look_up(names, prefix=self._is_prefix)
                self._lookups.append(_Lookup(request.answers, keys, batch))
            else:
                request.answers.update(dict.fromkeys(keys, _MISS))

    def on_request_finished(self, req_context: Any) -> None:
        self._requests.pop(req_context.req_id, None)
        self._unasked.pop(req_context.req_id, None)

    def submit_store(self, job_metadata: Any) -> None:
        if not (names := self._names(job_metadata)):
            self._skipped.append(JobResult(job_metadata.job_id, True))
            return
        # A lookup counts as a use, and saves sending what is there. The request may have made one already.
        answers = self._requests[job_metadata.req_context.req_id].answers
        known = {key: _MISS if key in self._unreadable else answers.get(key, _RETRY) for key in names}
        missing, unknown = ([key for key in names if known[key] is each] for each in (_MISS, _RETRY))
        self._unreadable.difference_update(missing)
        if unknown:
            batch = self._cache.submit(self._cache.kv.exists, [names[key] for key in unknown])
            self._stores.append(_Store(job_metadata, names, missing, unknown, batch))
        else:
            self._put(job_metadata, names, missing)

    def submit_load(self, job_metadata: Any) -> None:
        # From 0.36 the tier asks for the room, and there may be none.
        if hasattr(job_metadata, "materialize") and not job_metadata.materialize() or not job_metadata.keys:
            self._skipped.append(JobResult(job_metadata.job_id, True))
        elif names := self._names(job_metadata):
            self._submit(job_metadata, names, self._cache.kv.get, prefix=self._is_prefix)
        else:
            keys = list(job_metadata.keys)
            self._jobs.append(_Job(job_metadata, keys, Batch(self._cache, None, len(keys)), time.monotonic()))

    def get_finished_jobs(self) -> list[JobResult]:
        for answers, keys, batch in _take_done(self._lookups):
            answers.update(zip(keys, (_HIT if hit else _MISS for hit in batch.results()), strict=True))
        self._put_missing(_take_done(self._stores))
        skipped, self._skipped = self._skipped, []
        return skipped + [self._result(*job) for job in _take_done(self._jobs)]

    def has_pending_work(self) -> bool:
        return bool(self._lookups or self._unasked)

    def drain_jobs(self) -> None:
        stores, self._stores = self._stores, []
        self._put_missing(stores)
        for job in self._jobs:
            job.batch.results()

    def shutdown(self) -> None:
        self.drain_jobs()
        self._events.close()
        self._keys.close()
        self._cache.close()
        # vLLM can unmap its CPU tier only when no view of it is left.
        self._jobs.clear()
        self._rows.release()

    def _names(self, job: Any) -> dict[bytes, str]:
        request = self._requests.get(job.req_context.req_id)
        return dict(zip(job.keys, request and request.keys.names(job.keys) or (), strict=False))

    def _put_missing(self, stores: list[_Store]) -> None:
        for job, names, missing, unknown, batch in stores:
            self._put(job, names, missing + [key for key, hit in zip(unknown, batch.results(), strict=True) if not hit])

    def _put(self, job: Any, names: dict[bytes, str], keys: list[bytes]) -> None:
        if wanted := set(keys):
            self._submit(job, {key: name for key, name in names.items() if key in wanted}, self._cache.kv.put)
        else:
            self._skipped.append(JobResult(job.job_id, True))

    def _submit(self, job: Any, names: dict[bytes, str], call: Any, **flags: bool) -> None:
        size, rows = self.block_size_bytes, dict(zip(job.keys, map(int, job.chunk_ids), strict=True))
        items = [(name, self._rows[rows[key] * size : (rows[key] + 1) * size]) for key, name in names.items()]
        self._jobs.append(_Job(job, list(names), self._cache.submit(call, items, **flags), time.monotonic()))

    def _result(self, job: Any, keys: list[bytes], batch: Batch, began: float) -> JobResult:
        results = dict(zip(keys, batch.results(), strict=True))
        good = [key for key, is_good in results.items() if is_good]
        result = JobResult(job.job_id, len(good) == len(results))
        result.transfer_time, result.transfer_bytes = time.monotonic() - began, len(good) * self.block_size_bytes
        if job.is_promotion and not result.success:
            result.successful_keys = good
            if len(self._unreadable) > _MOST_UNREADABLE:
                self._unreadable.clear()
            self._unreadable |= (failed := results.keys() - good)
            # So that they are computed again, and not asked for again.
            for _, answers in self._requests.values():
                answers.update((key, _MISS) for key in failed if key in answers)
        return result


def _take_done(work: list[Any]) -> list[Any]:
    running, done = list[Any](), list[Any]()
    for each in work:
        (done if each.batch.done() else running).append(each)
    work[:] = running
    return done
