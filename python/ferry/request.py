"""Work under way, and then its results."""

import asyncio
import contextlib
import itertools
import math
import sys
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import Future
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, Self, TypedDict, Unpack

from ._convert import Duration, c_user, forget, seconds, user_value
from ._work import WRITES, Work
from .binding import NULL, ffi, lib, native, quick
from .buffers import Borrowed, address_of
from .errors import FerryError, Status, TimeoutError, check, error_for

_NO_TIMEOUT = 2**32 - 1
_OUT, _SUBMIT, _SUBMIT_SIZE = ffi.typeof("ferry_request **"), ffi.typeof("ferry_submit *"), ffi.sizeof("ferry_submit")
# Calling an enum is slow.
_STATUSES = {status.value: status for status in Status}
_REFUSED_WAITS = Status.WOULD_DEADLOCK, Status.FORKED


class Settings(TypedDict, total=False):
    """What every call that makes a request takes."""

    #: In place of the handle's. None means no limit.
    timeout: Duration | None
    #: 1 to 100, and lower runs first.
    priority: int
    #: The CUDA stream whose queued work comes first. It defaults to PyTorch's current one, or to the array's.
    stream: Any


class Entry(NamedTuple):
    name: str
    #: A key's value, or an object's version. None for a key that `Kv.fetch` did not get.
    data: bytes | None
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
    try:
        submit = quick.new(_SUBMIT, (_SUBMIT_SIZE, flags, settings.get("priority", 0)))
    except (TypeError, OverflowError) as error:
        raise type(error)(f"priority must be an integer from 1 (first) to 100, not {settings['priority']!r}") from None
    if "timeout" in settings:
        submit.timeout_ms = max(1, math.ceil(min(seconds("timeout", settings["timeout"]) * 1000, _NO_TIMEOUT)))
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
_FUTURE_FIELDS = vars(Future()).keys()
_ENDED = Work((), None, is_write=False)


class Request(Future["Request"], Coroutine[Any, None, "Request"]):
    """It keeps its buffers and its handle alive until it completes, even if nothing refers to it.

    Its results wait for completion. `await request` waits too, and gives the request.

    It is a coroutine, and not just awaitable, because asyncio tells nothing else of a task that is cancelled before its
    first step.
    """

    _c: Any = NULL
    _work = _ENDED

    def __init__(
        self,
        function: Any,
        handle: Any,
        *arguments: Any,
        borrowed: Borrowed | None = None,
        flags: int = 0,
        **settings: Unpack[Settings],
    ):
        streams, out = borrowed.streams if borrowed else set(), quick.new(_OUT)
        submit = _c_submit(flags, streams, settings) if flags or streams or settings else NULL
        work = self._work = Work((handle,), borrowed, function in WRITES)
        self._waits: dict[object, Generator[Any, None, Request]] = {}
        self._fills_buffers = borrowed is not None and borrowed.writable
        try:
            check(function(handle._c, *arguments, submit, out))
        finally:
            # Also if Ctrl-C comes just after the call.
            self._c = work.c = quick.gc(out[0], lib.ferry_request_release)
        if work.is_write:
            handle._has_written = True

    def __del__(self) -> None:
        work = self._work
        if work.handles and self._c and not self.done():
            self._on_done(work.end)
        else:
            work.end()
        # Another finalizer in the same cycle may still use this.
        self._c, self._work = NULL, _ENDED

    def __bool__(self) -> bool:
        # concurrent.futures.wait tests a failed future for truth.
        if sys._getframe(1).f_globals.get("__name__") == Future.__module__:
            return True
        raise TypeError("a request is neither true nor false: look at its ok_prefix or statuses, or call check()")

    def __repr__(self) -> str:
        return f"<ferry.Request {Status(self._work.wait(0)).name}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a request cannot be copied or sent to another process: send its results")

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            """A Future's state is made at its first use, since keeping it takes a callback."""
            if name not in _FUTURE_FIELDS:
                return object.__getattribute__(self, name)
            fresh = vars(Future())
            kept = [vars(self).setdefault(field, value) is value for field, value in fresh.items()]
            if kept[0]:
                self._on_done(self._finish)
            return vars(self)[name]

    def _on_done(self, function: Callable[[], object]) -> None:
        user = c_user(function)
        if lib.ferry_request_on_done(self._c, _ON_DONE, user) != Status.PENDING:
            _call_once(user, NULL)

    def _finish(self) -> None:
        self._work.let_go()
        if error := self._work.failure():
            self.set_exception(error)
        else:
            # As its own result, the request would be in a cycle.
            self.set_result(None)  # type: ignore[arg-type]

    def done(self) -> bool:
        return bool(lib.ferry_request_done(self._c))

    def running(self) -> bool:
        return not self.done()

    def cancel(self) -> bool:
        """Only asks, and says whether it was still running. The buffers are in use until it completes."""
        if is_running := self.running():
            self._work.is_unread = False
            lib.ferry_request_cancel(self._c)
        return is_running

    def cancelled(self) -> bool:
        return self.done() and self._work.wait(0) == Status.CANCELLED

    def wait(self, timeout: Duration | None = None) -> Status:
        """The outcome, or PENDING after `timeout`. Ctrl-C ends the wait, and not the request."""
        work = self._work
        status = _STATUSES[work.wait(math.inf if timeout is None else seconds("timeout", timeout))]
        if status in _REFUSED_WAITS:
            check(status)
        if status != lib.FERRY_PENDING:
            work.is_unread = False
            work.let_go()
        return status

    def exception(self, timeout: Duration | None = None) -> FerryError | None:
        """The error of the first item that failed. After `timeout` it raises TimeoutError, and the request goes on."""
        try:
            outcome = self.wait(timeout)
        except BaseException as error:
            if self._fills_buffers and not isinstance(error, FerryError):
                self.close()
            raise
        if outcome == lib.FERRY_PENDING:
            raise TimeoutError("the request is still running")
        return None if outcome == lib.FERRY_OK else self._work.failure() or error_for(outcome, "")

    def result(self, timeout: Duration | None = None) -> Self:
        """As `check`, with a limit on the wait."""
        if (error := self.exception(timeout)) is None:
            return self
        try:
            raise error
        finally:
            # Its traceback holds this frame.
            del error

    def check(self) -> Self:
        """Waits, and raises the error of the first item that failed. Once it raises, no buffer is written to."""
        return self.result()

    def __await__(self) -> Generator[Any, None, Self]:
        """A task that is cancelled cancels the request, and ends once the buffers are free."""
        loop, finished = asyncio.get_running_loop(), asyncio.Event()

        def wake(_: object) -> None:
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
        return list(map(function, itertools.repeat(self._c), range(lib.ferry_request_item_count(self._c))))

    @property
    def statuses(self) -> list[Status]:
        return [_STATUSES[status] for status in self._each(lib.ferry_request_item_status)]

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
            return []
        return native.entries(address_of(rows), count[0], Entry)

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
