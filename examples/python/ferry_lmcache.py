"""Ferry as a native plugin of LMCache: an L2 cache on any of Ferry's stores. docs/lmcache.md has the configuration.

LMCache submits while it holds a lock, polls one descriptor, and expects every submission to complete exactly once.
"""

import itertools
import logging
import os
import select
import threading
from collections.abc import Mapping, Sequence
from ctypes import POINTER, c_char_p, c_int32, c_size_t, c_void_p
from typing import Any, NamedTuple

import ferry_ctypes as ferry
from ferry_ctypes import Status, lib

logger = logging.getLogger(__name__)

ferry.declare("ferry_kv_open", c_int32, c_void_p, c_char_p, ferry.OPTIONS, ferry.OUT)
for _verb in ("get", "put", "exists", "delete"):
    ferry.declare_request(f"ferry_kv_{_verb}", c_void_p, POINTER(ferry.Item), c_size_t)


class Completion(NamedTuple):
    id: int
    ok: bool
    error: str
    # Never None, which LMCache would read as a hit for every key.
    results: list[bool]


class FerryConnector:
    """`options` are those of ferry_kv_open, and `runtime` holds those of ferry_runtime_new.

    `flatten` turns each / in a key into _, for a model that is named by a path which the store would refuse.
    """

    def __init__(self, url: str, runtime: Mapping[str, object] | None = None, flatten: bool = False, **options: object):
        if not isinstance(flatten, bool):
            raise TypeError(f"flatten is {flatten!r}, but must be true or false, without quotes")
        self._slash = "_" if flatten else "/"
        self._runtime, self._queue = ferry.Runtime(runtime), ferry.Queue()
        self._kv = ferry.Handle(
            "ferry_kv", lib.ferry_kv_open, self._runtime, ferry.c_text(url), ferry.c_options(options)
        )
        self._lock, self._ids, self._closed, self._failing = threading.Lock(), itertools.count(1), False, False
        self._running: dict[int, tuple[str, ferry.Request]] = {}
        # A batch that Ferry refuses never reaches its queue, so it has a signal of its own, and LMCache polls both.
        self._finished: list[Completion] = []
        self._refused_fd, self._either = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK), select.epoll()
        for descriptor in (self._queue.fileno(), self._refused_fd):
            self._either.register(descriptor, select.EPOLLIN)

    def event_fd(self) -> int:
        return self._either.fileno()

    def submit_batch_set(self, keys: Sequence[str], buffers: Sequence[Any]) -> int:
        # ctypes gives no address for read-only memory. The views of LMCache's own allocator are writable.
        return self._submit("put", keys, [bytearray(b) if memoryview(b).readonly else b for b in buffers])

    def submit_batch_get(self, keys: Sequence[str], buffers: Sequence[Any]) -> int:
        return self._submit("get", keys, buffers)

    def submit_batch_exists(self, keys: Sequence[str]) -> int:
        return self._submit("exists", keys, [bytearray()] * len(keys))

    def submit_batch_delete(self, keys: Sequence[str]) -> int:
        return self._submit("delete", keys, [bytearray()] * len(keys))

    def drain_completions(self) -> list[Completion]:
        with self._lock:
            if not self._closed:
                if self._finished:
                    os.eventfd_read(self._refused_fd)
                while (batch := self._queue.pop()) is not None:
                    self._finish(batch)
            finished, self._finished = self._finished, []
            self._report(finished)
        return finished

    def close(self) -> None:
        """Cancels what is under way. When it returns no buffer is in use, and a last drain gives the outcomes."""
        with self._lock:
            if self._closed:
                return
            self._closed = True
            self._kv.release()
            for batch in list(self._running):
                self._finish(batch)
            self._either.close()
            os.close(self._refused_fd)
            self._queue.release()
            self._runtime.release()

    def _submit(self, verb: str, keys: Sequence[str], buffers: Sequence[Any]) -> int:
        names = [key.replace("/", self._slash).encode() for key in keys]
        # A view keeps its memory alive, and keeps a bytearray from moving.
        views = [memoryview(buffer) for buffer in buffers]
        rows = [ferry.Item(name, len(name), ferry.c_spans([view]), 1) for name, view in zip(names, views, strict=True)]
        function, items = getattr(lib, f"ferry_kv_{verb}"), (ferry.Item * len(rows))(*rows)
        with self._lock:
            if self._closed:
                raise RuntimeError("the connector is closed")
            batch = next(self._ids)
            try:
                request = ferry.Request(function, self._kv, items, len(rows), keep=views, queue=self._queue, user=batch)
                self._running[batch] = verb, request
            except ferry.FerryError as error:
                self._finished.append(Completion(batch, False, str(error), [False] * len(rows)))
                os.eventfd_write(self._refused_fd, 1)
        return batch

    def _finish(self, batch: int) -> None:
        verb, request = self._running.pop(batch)
        with request:
            request.wait()
            statuses = request.statuses()
            answers = (Status.OK,) if verb == "put" else (Status.OK, Status.NOT_FOUND)
            error = next((request.item_error(i) for i, status in enumerate(statuses) if status not in answers), "")
        results = [status == Status.OK for status in statuses]
        # LMCache drops every hit of a lookup that is not ok, and one failed key should not cost the others.
        self._finished.append(Completion(batch, not error or (verb == "exists" and any(results)), error, results))

    def _report(self, completions: Sequence[Completion]) -> None:
        """LMCache ignores the error text, so the first of each run of failures is logged here."""
        for completion in completions:
            if completion.error and not self._failing:
                logger.warning("Ferry: %s", completion.error)
            self._failing = bool(completion.error)
