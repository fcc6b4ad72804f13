"""Work under way, and then its results."""

import asyncio
import contextlib
import math
import time
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future
from typing import Any, NamedTuple, Self, TypedDict, Unpack

from ._convert import c_user, forget, user_value
from .binding import NULL, ffi, lib
from .buffers import Borrowed
from .errors import FerryError, Status, check, error_for

# Python handles a signal only between calls, so a wait is made of short ones.
_WAIT_STEP_MS = 50
_NO_TIMEOUT = 2**32 - 1


class Settings(TypedDict, total=False):
    """What every call that makes a request takes."""

    #: In seconds, in place of the handle's. None means no limit.
    timeout: float | None
    #: 1 to 100, and lower runs first.
    priority: int
    #: The CUDA stream whose queued work comes first. It defaults to PyTorch's current one, or to the array's.
    stream: Any


class Entry(NamedTuple):
    name: str
    #: A key's value, or an object's version.
    data: bytes
    size: int
    modified_ms: int
    is_folder: bool
    is_deleted: bool


class Progress(NamedTuple):
    bytes_done: int
    bytes_total: int
    files_done: int
    files_total: int


def split_settings(options: dict[str, Any]) -> Any:
    """Takes the request's settings out of a call's options."""
    return {name: options.pop(name) for name in Settings.__annotations__ if name in options}


def _c_submit(flags: int, streams: set[int], settings: Settings) -> Any:
    if unknown := settings.keys() - Settings.__annotations__.keys():
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    submit = ffi.new("ferry_submit *", {"struct_size": ffi.sizeof("ferry_submit"), "flags": flags})
    submit.priority = settings.get("priority", 0)
    if "timeout" in settings:
        seconds = settings["timeout"]
        submit.timeout_ms = _NO_TIMEOUT if seconds is None else max(1, math.ceil(min(seconds * 1000, _NO_TIMEOUT)))
    if (stream := settings.get("stream")) is not None:
        streams = {getattr(stream, "cuda_stream", stream)}
    if len(streams) > 1:
        raise ValueError("the buffers belong to several CUDA streams: pass `stream`, or make a request for each")
    for stream in streams:
        submit.flags, submit.cuda_stream = flags | lib.FERRY_FLAG_CUDA_STREAM, ffi.cast("void *", stream)
    return submit


def _call_once(user: Any, _request: Any) -> None:
    try:
        user_value(user)()
    finally:
        forget(user)


_ON_DONE = ffi.callback("ferry_done_fn", _call_once)
# What each request uses. Held by the request itself, it would be finalized along with one that is in a cycle.
_in_use: dict[object, object] = {}


class Request(Coroutine[Any, None, "Request"]):
    """It keeps its buffers and its handle alive until it completes, even if nothing refers to it.

    Its results wait for completion. `await request` waits too, and gives the request.

    It is a coroutine, and not just awaitable, because asyncio tells nothing else of a task that is cancelled before its
    first step.
    """

    _c: Any = NULL
    _token: object = None

    def __init__(
        self,
        function: Any,
        handle: Any,
        *arguments: Any,
        borrowed: Borrowed | None = None,
        flags: int = 0,
        **settings: Unpack[Settings],
    ):
        submit, out = _c_submit(flags, borrowed.streams if borrowed else set(), settings), ffi.new("ferry_request **")
        self._token = object()
        _in_use[self._token] = handle, borrowed
        self._futures: dict[str, Future[None]] = {}
        self._waits: dict[object, Generator[Any, None, Request]] = {}
        self._fills_buffers = borrowed is not None and borrowed.writable
        try:
            check(function(handle._c, *arguments, submit, out))
        finally:
            # Also if Ctrl-C comes just after the call.
            self._c = out[0]

    def __del__(self) -> None:
        token = self._token
        if self._c and not self.done():
            self._on_done(lambda: _in_use.pop(token, None))
        else:
            _in_use.pop(token, None)
        request, self._c = self._c, NULL
        lib.ferry_request_release(request)

    def _on_done(self, function: Callable[[], object]) -> None:
        user = c_user(function)
        if lib.ferry_request_on_done(self._c, _ON_DONE, user) != Status.PENDING:
            _call_once(user, NULL)

    def done(self) -> bool:
        return bool(lib.ferry_request_done(self._c))

    def cancel(self) -> None:
        """Only asks. The buffers are in use until it completes."""
        lib.ferry_request_cancel(self._c)

    def wait(self, timeout: float | None = None) -> Status:
        """The outcome, or PENDING after `timeout` seconds. Ctrl-C ends the wait, and not the request."""
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        while True:
            left_ms = max(0, (deadline - time.monotonic()) * 1000)
            status = Status(lib.ferry_request_wait(self._c, math.ceil(min(left_ms, _WAIT_STEP_MS))))
            if status in (Status.WOULD_DEADLOCK, Status.FORKED):
                check(status)
            if status != Status.PENDING:
                _in_use.pop(self._token, None)
            if status != Status.PENDING or left_ms <= _WAIT_STEP_MS:
                return status

    def check(self) -> Self:
        """Waits, and raises the error of the first item that failed. Once it raises, no buffer is written to."""
        try:
            outcome = self.wait()
        except BaseException as error:
            if self._fills_buffers and not isinstance(error, FerryError):
                self.close()
            raise
        if outcome != Status.OK:
            failures = zip(self.statuses, self.errors, strict=True)
            raise error_for(*next((failure for failure in failures if failure[0] != Status.OK), (outcome, "")))
        return self

    def add_done_callback(self, function: Callable[[Self], object]) -> None:
        """Calls `function` on one of Ferry's threads, where it must not wait, or at once if the request is complete."""
        own = Future[None]()
        future = self._futures.setdefault("done", own)

        def finish() -> None:
            # A future keeps its callbacks, which would hold the request in a cycle.
            self._futures.clear()
            _in_use.pop(self._token, None)
            own.set_result(None)

        if future is own:
            self._on_done(finish)
        future.add_done_callback(lambda _: function(self))

    def __await__(self) -> Generator[Any, None, Self]:
        """A task that is cancelled cancels the request, and ends once the buffers are free."""
        loop, finished = asyncio.get_running_loop(), asyncio.Event()

        def wake(_: Self) -> None:
            # The loop may have been closed.
            with contextlib.suppress(RuntimeError):
                loop.call_soon_threadsafe(finished.set)

        self.add_done_callback(wake)
        try:
            yield from finished.wait().__await__()
        except asyncio.CancelledError:
            self.cancel()
            while not finished.is_set():
                with contextlib.suppress(asyncio.CancelledError):
                    yield from finished.wait().__await__()
            raise
        return self

    def send(self, value: None) -> Any:
        return self._step(None)

    def throw(self, error: Any, value: Any = None, traceback: Any = None) -> Any:
        return self._step(error if value is None else value)

    def close(self) -> None:
        """Cancels it, and returns when its buffers are free."""
        self.cancel()
        self.wait()

    def _step(self, error: BaseException | None) -> Any:
        """Each task that runs this request has a wait of its own."""
        task = asyncio.current_task()
        if (wait := self._waits.pop(task, None)) is None:
            wait = self.__await__()
            if error is not None:
                next(wait)
        awaited = next(wait) if error is None else wait.throw(error)
        self._waits[task] = wait
        return awaited

    def _each(self, function: Any) -> list[Any]:
        self.wait()
        return [function(self._c, index) for index in range(lib.ferry_request_item_count(self._c))]

    @property
    def statuses(self) -> list[Status]:
        return list(map(Status, self._each(lib.ferry_request_item_status)))

    @property
    def sizes(self) -> list[int]:
        return self._each(lib.ferry_request_item_bytes)

    @property
    def errors(self) -> list[str]:
        return [ffi.string(error).decode(errors="replace") for error in self._each(lib.ferry_request_item_error)]

    @property
    def ok_prefix(self) -> int:
        """How many leading items succeeded."""
        self.wait()
        return lib.ferry_request_ok_prefix(self._c)

    @property
    def data(self) -> bytes | None:
        """The value that it brought back. It raises if the request failed."""
        length = ffi.new("size_t *")
        start = lib.ferry_request_data(self.check()._c, length)
        return ffi.buffer(start, length[0])[:] if start else None

    @property
    def text(self) -> str:
        return (self.data or b"").decode(errors="surrogateescape")

    @property
    def entries(self) -> list[Entry]:
        """It raises if the request failed and brought none."""
        self.wait()
        count = ffi.new("size_t *")
        rows = lib.ferry_request_entries(self._c, count)
        if not count[0]:
            self.check()
        return [
            Entry(
                ffi.unpack(row.name, row.name_len).decode(errors="surrogateescape"),
                ffi.buffer(row.data, row.data_len)[:],
                row.size,
                row.modified_ms,
                row.kind == lib.FERRY_ENTRY_FOLDER,
                row.kind == lib.FERRY_ENTRY_DELETED,
            )
            for row in (rows[index] for index in range(count[0]))
        ]

    def progress(self) -> Progress:
        now = ffi.new("ferry_progress *", {"struct_size": ffi.sizeof("ferry_progress")})
        check(lib.ferry_request_progress(self._c, now))
        return Progress(*(getattr(now, name) for name in Progress._fields))


def pages(fetch: Callable[[str | None], Request]) -> Generator[Entry, None, None]:
    """The entries of every page of a listing."""
    token = None
    while True:
        page = fetch(token).check()
        yield from page.entries
        if not (token := page.text):
            return
