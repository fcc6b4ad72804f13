"""Ferry's threads, the handles that use them, and their end at exit."""

import asyncio
import atexit
import contextlib
import logging
import os
import queue
import sys
import threading
import weakref
from typing import Any, Self

from . import _work
from ._convert import c_options, text_from
from ._work import logger as logger
from .binding import NULL, ffi, lib
from .errors import Status, check, error_for

_LEVELS = {
    lib.FERRY_LOG_ERROR: logging.ERROR,
    lib.FERRY_LOG_WARN: logging.WARNING,
    lib.FERRY_LOG_INFO: logging.INFO,
    lib.FERRY_LOG_DEBUG: logging.DEBUG,
}


class Handle:
    """Owns a handle of the C type `_kind`."""

    _kind: str
    _c: Any = None
    _has_written = False

    def __init__(self, function: Any, *arguments: Any, parent: object = None):
        out = ffi.new(f"{self._kind} **")
        check(function(*arguments, out))
        self._c, self._parent = out[0], parent

    def close(self, *, cancel: bool = False) -> None:
        """Waits for the writes under way, unless `cancel` is set. Then it cancels the rest, and frees their buffers."""
        try:
            if not cancel:
                self._finish_writes()
        finally:
            self._close()

    def _finish_writes(self) -> None:
        _work.wait_for_writes(self)

    def _close(self) -> None:
        getattr(lib, f"{self._kind}_close")(self._c)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self.close(cancel=not isinstance(error, SystemExit | None))

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        try:
            await asyncio.to_thread(self.__exit__, None, error, None)
        except asyncio.CancelledError:
            self.close(cancel=True)
            raise

    def __del__(self) -> None:
        # Another finalizer in the same cycle may still use this.
        handle, self._c = self._c, NULL
        if handle:
            getattr(lib, f"{self._kind}_release")(handle)

    def __reduce__(self) -> str:
        raise TypeError(f"a {type(self).__name__} cannot be copied or sent to another process: open one there")


class Runtime(Handle):
    """The threads and budgets that handles share. A handle that is given none uses the process's default one.

    Closing it closes every handle that was opened on it.
    """

    _kind = "ferry_runtime"

    def __init__(self, **options: object):
        _process.start_log()
        super().__init__(lib.ferry_runtime_new, c_options(options))
        # Its C handle has no close but the release, which must be the last call.
        self._lock, self._pid = threading.RLock(), os.getpid()
        self._services = weakref.WeakValueDictionary[int, Service]()
        _process.runtimes.add(self)

    @staticmethod
    def default() -> "Runtime":
        with _process.lock:
            if not (_process.default and _process.default._c):
                _process.default = Runtime()
            return _process.default

    def metrics(self) -> str:
        """In Prometheus's text format."""
        return text_from(self._call, lib.ferry_runtime_metrics)

    def _finish_writes(self) -> None:
        for reference in self._services.valuerefs():
            if (service := reference()) is not None:
                service._finish_writes()

    def _close(self) -> None:
        if self._pid == os.getpid():
            with self._lock:
                handle, self._c = self._c, NULL
            lib.ferry_runtime_release(handle)

    def _call(self, function: Any, *arguments: Any) -> int:
        if self._pid != os.getpid():
            raise error_for(Status.FORKED, "the runtime belongs to the parent process")
        with self._lock:
            if not self._c:
                raise error_for(Status.CLOSED, "the runtime is closed")
            return function(self._c, *arguments)


class Service(Handle):
    """A handle that is opened on a URL."""

    def _open(self, function: Any, url: Any, runtime: Runtime | None, options: dict[str, object]) -> None:
        if not isinstance(runtime, Runtime | None):
            raise TypeError("runtime must be a Runtime, as in runtime=ferry.Runtime(io_threads=4)")
        self.runtime = runtime or Runtime.default()
        super().__init__(self.runtime._call, function, url, c_options(options))
        self.runtime._services[id(self)] = self


class _Process:
    """What a forked child must not inherit."""

    def __init__(self) -> None:
        self.lock, self.runtimes = threading.RLock(), weakref.WeakSet[Runtime]()
        self.default: Runtime | None = None
        self.log = queue.SimpleQueue[tuple[int, str] | None]()
        self.log_writer = threading.Thread(target=_write_log, args=[self.log], name="ferry-log", daemon=True)

    def start_log(self) -> None:
        if "FERRY_LOG" not in os.environ:
            least = min(logger.getEffectiveLevel(), logging.ERROR)
            level = max(ours for ours, theirs in _LEVELS.items() if theirs >= least)
            lib.ferry_set_log(level, _ON_LOG, NULL, NULL)
            with self.lock:
                if not self.log_writer.ident:
                    self.log_writer.start()


def _log(_user: Any, level: int, message: Any) -> None:
    # A handler can block, and this may be an I/O thread.
    _process.log.put((_LEVELS[level], ffi.string(message).decode(errors="replace")))


def _write_log(lines: "queue.SimpleQueue[tuple[int, str] | None]") -> None:
    for level, line in iter(lines.get, None):
        logger.log(level, "%s", line)


def _after_fork() -> None:
    global _process
    _process = _Process()


def _finish_writes() -> None:
    """Unless the program is ending in an exception. Ctrl-C ends the wait."""
    if hasattr(sys, "ps1") or not hasattr(sys, "last_value"):
        for runtime in list(_process.runtimes):
            runtime._finish_writes()


@atexit.register
def _stop() -> None:
    """No thread of Ferry's may call Python, or write to its memory, once the interpreter is being torn down."""
    for runtime in list(_process.runtimes):
        runtime.close(cancel=True)
    for work in list(_work.alive):
        work.end()
    if _process.log_writer.ident:
        lib.ferry_set_log(0, NULL, NULL, NULL)
        _process.log.put(None)
        _process.log_writer.join(timeout=1)


_ON_LOG = ffi.callback("ferry_log_fn", _log)
_process = _Process()
os.register_at_fork(after_in_child=_after_fork)
atexit.register(_finish_writes)
# As concurrent.futures does, since a child of multiprocessing runs these functions and not atexit's.
with contextlib.suppress(AttributeError, RuntimeError):
    threading._register_atexit(_finish_writes)  # type: ignore[attr-defined]
