"""A secondary tier of vLLM's offloading connector. Chunks move straight to and from its CPU tier, and no call waits."""

import inspect
import time
from typing import Any, NamedTuple

from .._engine import Batch, EngineCache
from . import fitting_vllm

with fitting_vllm():
    from vllm.v1.kv_offload.base import LookupResult, Medium, RequestOffloadingContext
    from vllm.v1.kv_offload.tiering.base import JobResult, SecondaryTierManager
    from vllm.v1.request import Request

    from .keys import EngineKeys, RequestKeys, from_callers


class _Request(NamedTuple):
    keys: RequestKeys
    #: What is known of each chunk.
    answers: dict[bytes, LookupResult]


class _Job(NamedTuple):
    job: Any
    batch: Batch
    began: float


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
        options.setdefault("timeout", "10s")
        self._cache, self._rows = EngineCache(**options), self._primary_kv_view.cast("B")
        # Otherwise a chunk may be of use after one that is missing.
        first, *others = config.groups
        self._is_prefix = not others and not getattr(first, "sliding_window_size_in_chunks", None)
        self._requests: dict[str, _Request] = {}
        # By request, the keys that have yet to be looked up.
        self._unasked: dict[str, list[bytes]] = {}
        self._lookups: list[_Lookup] = []
        self._jobs: list[_Job] = []
        self._skipped: list[JobResult] = []

    def on_new_request(self, req_context: Any) -> Any:
        # vLLM passes on neither the request nor its LoRA.
        request = from_callers(Request)
        is_ours = request is not None and request.request_id == req_context.req_id
        self._requests[req_context.req_id] = _Request(self._keys.begin(request if is_ours else None), {})
        return super().on_new_request(req_context) or RequestOffloadingContext()

    def lookup(self, key: bytes, req_context: Any) -> LookupResult:
        answers = self._requests[req_context.req_id].answers
        if key not in answers:
            answers[key] = LookupResult.RETRY
            self._unasked.setdefault(req_context.req_id, []).append(key)
        return answers[key]

    def on_schedule_end(self, context: object) -> None:
        """The keys that a request asked for in this step make one lookup."""
        for name in [name for name in self._unasked if self._requests[name].keys.is_ready()]:
            request, keys = self._requests[name], self._unasked.pop(name)
            if names := request.keys.names(keys):
                batch = self._cache.submit(self._cache.kv.exists, names, prefix=self._is_prefix)
                self._lookups.append(_Lookup(request.answers, keys, batch))
            else:
                request.answers.update(dict.fromkeys(keys, LookupResult.MISS))

    def on_request_finished(self, req_context: Any) -> None:
        self._requests.pop(req_context.req_id, None)
        self._unasked.pop(req_context.req_id, None)

    def submit_store(self, job_metadata: Any) -> None:
        if names := self._names(job_metadata):
            self._submit(job_metadata, names, self._cache.kv.put)
        else:
            self._skipped.append(JobResult(job_metadata.job_id, True))

    def submit_load(self, job_metadata: Any) -> None:
        # From 0.36 the tier asks for the room, and there may be none.
        if hasattr(job_metadata, "materialize") and not job_metadata.materialize() or not job_metadata.keys:
            self._skipped.append(JobResult(job_metadata.job_id, True))
        elif names := self._names(job_metadata):
            self._submit(job_metadata, names, self._cache.kv.get, prefix=self._is_prefix)
        else:
            self._jobs.append(_Job(job_metadata, Batch(self._cache, None, len(job_metadata.keys)), time.monotonic()))

    def get_finished_jobs(self) -> list[JobResult]:
        for answers, keys, batch in _take_done(self._lookups):
            answers.update(
                zip(keys, (LookupResult.HIT if hit else LookupResult.MISS for hit in batch.results()), strict=True)
            )
        skipped, self._skipped = self._skipped, []
        return skipped + [self._result(*job) for job in _take_done(self._jobs)]

    def has_pending_work(self) -> bool:
        return bool(self._lookups or self._unasked)

    def drain_jobs(self) -> None:
        for job in self._jobs:
            job.batch.results()

    def shutdown(self) -> None:
        self.drain_jobs()
        self._keys.close()
        self._cache.close()
        # vLLM can unmap its CPU tier only when no view of it is left.
        self._jobs.clear()
        self._rows.release()

    def _names(self, job: Any) -> list[str] | None:
        request = self._requests.get(job.req_context.req_id)
        return request.keys.names(job.keys) if request else None

    def _submit(self, job: Any, names: list[str], call: Any, **flags: bool) -> None:
        size = self.block_size_bytes
        rows = (self._rows[int(row) * size : (int(row) + 1) * size] for row in job.chunk_ids)
        items = list(zip(names, rows, strict=True))
        self._jobs.append(_Job(job, self._cache.submit(call, items, **flags), time.monotonic()))

    def _result(self, job: Any, batch: Batch, began: float) -> JobResult:
        results = dict(zip(job.keys, batch.results(), strict=True))
        good = [key for key, is_good in results.items() if is_good]
        result = JobResult(job.job_id, len(good) == len(results))
        result.transfer_time, result.transfer_bytes = time.monotonic() - began, len(good) * self.block_size_bytes
        if job.is_promotion and not result.success:
            result.successful_keys = good
            # So that they are computed again, and not asked for again. Storing them then mends a damaged one.
            for _, answers in self._requests.values():
                answers.update((key, LookupResult.MISS) for key in results.keys() - good if key in answers)
        return result


def _take_done(work: list[Any]) -> list[Any]:
    running, done = list[Any](), list[Any]()
    for each in work:
        (done if each.batch.done() else running).append(each)
    work[:] = running
    return done
