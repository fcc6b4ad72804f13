"""Ferry as a native plugin of LMCache: an L2 cache on any KV URL.

LMCache submits while it holds a lock, polls one descriptor, and expects every submission to complete exactly once.
"""

import itertools
import os
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

from ._engine import Batch, EngineCache
from .errors import Status


class Completion(NamedTuple):
    id: int
    ok: bool
    error: str
    # Never None, which LMCache would read as a hit for every key.
    results: list[bool]


class FerryConnector:
    """`flatten` turns each / in a key into _, for a model that is named by a path which the store would refuse."""

    def __init__(self, url: str, flatten: bool = False, **options: Any):
        if not isinstance(flatten, bool):
            raise TypeError(f"flatten is {flatten!r}, but must be true or false, without quotes")
        self._slash, self._cache = "_" if flatten else "/", EngineCache(url, **options)
        self._lock, self._ids, self._is_closed = threading.Lock(), itertools.count(1), False
        self._finished: list[tuple[int, str, Batch]] = []
        self._event = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
        # Held from a submit until its callback is set, so that a close misses none.
        self._submitting = threading.Lock()

    def event_fd(self) -> int:
        return self._event

    def submit_batch_set(self, keys: Sequence[str], buffers: Sequence[Any]) -> int:
        return self._submit("put", keys, buffers)

    def submit_batch_get(self, keys: Sequence[str], buffers: Sequence[Any]) -> int:
        return self._submit("get", keys, buffers)

    def submit_batch_exists(self, keys: Sequence[str]) -> int:
        return self._submit("exists", keys)

    def submit_batch_delete(self, keys: Sequence[str]) -> int:
        return self._submit("delete", keys)

    def drain_completions(self) -> list[Completion]:
        with self._lock:
            finished, self._finished = self._finished, []
            if finished and not self._is_closed:
                os.eventfd_read(self._event)
        return [_completion(*each) for each in finished]

    def close(self) -> None:
        """Cancels what is under way. When it returns no buffer is in use, and a last drain gives the outcomes."""
        with self._submitting:
            if not self._is_closed:
                self._cache.close()
                with self._lock:
                    self._is_closed = True
                    os.close(self._event)

    def _submit(self, verb: str, keys: Sequence[str], buffers: Sequence[Any] | None = None) -> int:
        names = [key.replace("/", self._slash) for key in keys]
        items = names if buffers is None else list(zip(names, buffers, strict=True))
        with self._submitting:
            if self._is_closed:
                raise RuntimeError("the connector is closed")
            number, batch = next(self._ids), self._cache.submit(getattr(self._cache.kv, verb), items)

            def finish(_: object = None) -> None:
                with self._lock:
                    self._finished.append((number, verb, batch))
                    os.eventfd_write(self._event, 1)

            batch.request.add_done_callback(finish) if batch.request is not None else finish()
        return number


def _completion(number: int, verb: str, batch: Batch) -> Completion:
    results = batch.results()
    is_cut_short = batch.request is not None and batch.request.wait() == Status.CANCELLED
    error = batch.error or ("the connector was closed" if is_cut_short else "")
    # LMCache drops every hit of a lookup that is not ok, and one failed key should not cost the others.
    return Completion(number, not error or (verb == "exists" and any(results)), error, results)
