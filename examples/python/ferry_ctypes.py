"""The core of Ferry's C API in ctypes: the library, spans, requests and completion queues.

The library is $FERRY_LIBRARY, or else libferry.so.1 on the loader's path. ctypes drops the GIL during each call.
"""

import ctypes
import enum
import os
from collections.abc import Iterable, Mapping
from ctypes import POINTER, byref, c_char_p, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any, Self

ABI_MAJOR = 1
MEMORY_HOST, MEMORY_CUDA = 0, 1

lib = ctypes.CDLL(os.environ.get("FERRY_LIBRARY", f"libferry.so.{ABI_MAJOR}"))


class Status(enum.IntEnum):
    """The statuses that callers act on. The others stay plain numbers."""

    OK = 0
    PENDING = 1
    NOT_FOUND = 3
    BUSY = 6
    CLOSED = 7
    INVALID = 8
    SIZE_MISMATCH = 9
    CONFLICT = 18


class Span(ctypes.Structure):
    _fields_ = [("ptr", c_void_p), ("len", c_uint64), ("memory", c_uint32), ("reserved", c_uint32)]


class Item(ctypes.Structure):
    _fields_ = [("key", c_char_p), ("key_len", c_size_t), ("spans", POINTER(Span)), ("span_count", c_size_t)]


class Submit(ctypes.Structure):
    _fields_ = [
        ("struct_size", c_uint32),
        ("flags", c_uint32),
        ("priority", c_uint32),
        ("timeout_ms", c_uint32),
        ("user", c_void_p),
        ("on_done", c_void_p),
        ("queue", c_void_p),
        ("cuda_stream", c_void_p),
    ]


OUT = POINTER(c_void_p)
OPTIONS = POINTER(c_char_p)


def declare(name: str, result: Any, *arguments: Any) -> None:
    """Gives lib.NAME its signature."""
    function = getattr(lib, name)
    function.restype, function.argtypes = result, arguments


def declare_request(name: str, *arguments: Any) -> None:
    """The same for a function that ends in (submit, out), which `arguments` leaves out."""
    declare(name, c_int32, *arguments, POINTER(Submit), OUT)


declare("ferry_abi_version", c_uint32)
declare("ferry_last_error", c_char_p)
declare("ferry_status_name", c_char_p, c_int32)
declare("ferry_runtime_new", c_int32, OPTIONS, OUT)
declare("ferry_request_wait", c_int32, c_void_p, c_int64)
declare("ferry_request_cancel", None, c_void_p)
declare("ferry_request_user", c_void_p, c_void_p)
declare("ferry_request_item_count", c_size_t, c_void_p)
declare("ferry_request_item_status", c_int32, c_void_p, c_size_t)
declare("ferry_request_item_bytes", c_uint64, c_void_p, c_size_t)
declare("ferry_request_item_error", c_char_p, c_void_p, c_size_t)
declare("ferry_queue_new", c_int32, OUT)
declare("ferry_queue_fd", c_int32, c_void_p)
declare("ferry_queue_pop", c_int32, c_void_p, c_int64, OUT)

if lib.ferry_abi_version() >> 16 != ABI_MAJOR:
    raise ImportError(f"this module needs version {ABI_MAJOR} of Ferry's ABI")


class FerryError(OSError):
    """What this thread's last call reported."""

    def __init__(self, status: int):
        super().__init__(f"{lib.ferry_status_name(status).decode()}: {lib.ferry_last_error().decode()}")
        self.status = status

    def __reduce__(self) -> tuple[Any, ...]:
        # The text cannot be fetched again in another process.
        return OSError, self.args, self.__dict__


def check(status: int) -> None:
    if status != Status.OK:
        raise FerryError(status)


def c_text(text: object) -> bytes:
    """Bytes for a const char * argument, which would end at a NUL."""
    if "\0" in str(text):
        raise ValueError(f"{text!r} holds a NUL")
    return str(text).encode()


def c_options(options: Mapping[str, object] | None) -> ctypes.Array[c_char_p]:
    """A list value repeats its option."""
    listed = {name: value if isinstance(value, list) else [value] for name, value in (options or {}).items()}
    pairs = [c_text(f"{name}={value}") for name, values in listed.items() for value in values]
    return (c_char_p * (len(pairs) + 1))(*pairs, None)


def c_spans(buffers: Iterable[Any]) -> ctypes.Array[Span]:
    """A span array over writable, contiguous buffers, or over Spans. The caller keeps the memory alive."""

    def span(buffer: Any) -> Span:
        if isinstance(buffer, Span):
            return buffer
        size = memoryview(buffer).nbytes
        return Span(ctypes.addressof((ctypes.c_char * size).from_buffer(buffer)), size, MEMORY_HOST, 0)

    spans = [span(buffer) for buffer in buffers]
    return (Span * len(spans))(*spans)


class Handle:
    """Owns a handle of C type `kind`, made by function(*arguments, out). Pass it where C takes that pointer."""

    _as_parameter_: c_void_p | None = None

    def __init__(self, kind: str, function: Any, *arguments: Any):
        out = c_void_p()
        declare(f"{kind}_release", None, c_void_p)
        self._release = getattr(lib, f"{kind}_release")
        check(function(*arguments, byref(out)))
        self._as_parameter_ = out

    def release(self) -> None:
        handle, self._as_parameter_ = self._as_parameter_, None
        if handle:
            self._release(handle)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()

    def __del__(self) -> None:
        self.release()


class Runtime(Handle):
    def __init__(self, options: Mapping[str, object] | None = None):
        super().__init__("ferry_runtime", lib.ferry_runtime_new, c_options(options))


class Queue(Handle):
    def __init__(self) -> None:
        super().__init__("ferry_queue", lib.ferry_queue_new)

    def fileno(self) -> int:
        """Readable while pop has something to give."""
        return lib.ferry_queue_fd(self)

    def pop(self, timeout_ms: int = 0) -> int | None:
        """The `user` number of the oldest completed request, or None if there is none in time."""
        out = c_void_p()
        status = lib.ferry_queue_pop(self, timeout_ms, byref(out))
        if status == Status.PENDING:
            return None
        check(status)
        user = lib.ferry_request_user(out) or 0
        lib.ferry_request_release(out)
        return user


class Request(Handle):
    """Made by function(*arguments, submit, out). `settings` are fields of Submit.

    It keeps `keep`, the owner of its spans' memory, until it is released, which cancels it and waits for it.
    """

    def __init__(
        self, function: Any, *arguments: Any, keep: object = None, queue: Queue | None = None, **settings: int
    ):
        submit = Submit(struct_size=ctypes.sizeof(Submit), queue=queue._as_parameter_ if queue else None, **settings)
        self._keep = keep
        super().__init__("ferry_request", function, *arguments, byref(submit))

    def wait(self) -> int:
        """The outcome. The wait is in short steps, so that Ctrl-C gets through."""
        while (status := lib.ferry_request_wait(self, 100)) == Status.PENDING:
            pass
        return status

    def ok(self) -> Self:
        """Waits, and raises unless every item succeeded."""
        check(self.wait())
        return self

    def statuses(self) -> list[int]:
        return [lib.ferry_request_item_status(self, i) for i in range(lib.ferry_request_item_count(self))]

    def item_bytes(self, i: int = 0) -> int:
        return lib.ferry_request_item_bytes(self, i)

    def item_error(self, i: int = 0) -> str:
        return lib.ferry_request_item_error(self, i).decode()

    def release(self) -> None:
        if self._as_parameter_:
            lib.ferry_request_cancel(self)
            lib.ferry_request_wait(self, -1)
        super().release()
        self._keep = None
