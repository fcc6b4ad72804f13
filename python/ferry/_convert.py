"""Python's values as C's: text, options and callbacks."""

import datetime
import itertools
import math
import numbers
import os
import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from .binding import NULL, ffi, lib, native
from .errors import InvalidError, check

StrPath = str | os.PathLike[str]
#: A number is seconds, and text is as in an option: "250ms".
Duration = float | str | datetime.timedelta


def c_text(text: StrPath | None) -> Any:
    if text is None:
        return NULL
    try:
        encoded = os.fsencode(text) if isinstance(text, bytes | os.PathLike) else str.encode(text)
    except TypeError:
        hint = ": pass its .text" if hasattr(type(text), "text") else ""
        raise TypeError(f"expected text or a path, not {reprlib.repr(text)}{hint}") from None
    if b"\0" in encoded:
        raise ValueError("text that is passed to Ferry cannot hold a NUL")
    return ffi.new("char[]", encoded)


def c_url(url: StrPath) -> Any:
    """A Path is a local folder, also if it is relative. So is text that no mistyped URL could be, such as "./kv"."""
    is_path = isinstance(url, os.PathLike) and ":/" not in os.fspath(url)
    is_path = is_path or (isinstance(url, str) and bool(re.match(r"(\.\.?|~)(/|$)", url)))
    return c_text(os.path.join(os.getcwd(), os.path.expanduser(url)) if is_path else url)


def c_integers(name: str, values: Any) -> Any:
    try:
        return ffi.from_buffer("uint32_t[]", native.integers(values))
    except (TypeError, OverflowError) as error:
        given = (
            f"{values.dtype} of the shape {tuple(values.shape)}" if hasattr(values, "shape") else reprlib.repr(values)
        )
        raise type(error)(f"{name} must be a flat sequence of integers from 0 to 2**32 - 1, not {given}") from None


def integer(name: str, value: Any) -> int:
    """cffi's own error would not name the argument."""
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    return value


def seconds(name: str, duration: Duration | None) -> float:
    """None means no limit."""
    if isinstance(duration, datetime.timedelta):
        return duration.total_seconds()
    if isinstance(duration, str):
        microseconds = ffi.new("uint64_t *")
        try:
            check(lib.ferry_duration_parse(c_text(duration), microseconds))
        except InvalidError as error:
            raise InvalidError(str(error).replace("option duration", name, 1)) from None
        return math.inf if microseconds[0] == 2**64 - 1 else microseconds[0] / 1e6
    if duration is not None and not isinstance(duration, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, a timedelta or text such as '5s', not {duration!r}")
    return math.inf if duration is None else float(duration)


def _pairs(name: str, value: object) -> Iterator[str]:
    if isinstance(value, Mapping):
        for inner, setting in value.items():
            yield from _pairs(name if inner == "url" else f"{name}.{inner}", setting)
    elif isinstance(value, str | bytes | os.PathLike):
        if name == "tier":
            raise InvalidError('tier takes a dictionary of names, as in {"ram": {"url": ..., "max_bytes": ...}}')
        yield f"{name}={os.fsdecode(value)}"
    elif isinstance(value, datetime.timedelta):
        yield f"{name}={value // datetime.timedelta(microseconds=1)}us"
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        # After `:=`, the library reads a duration's number as seconds.
        digits = str(value) if isinstance(value, numbers.Integral) else f"{float(value):f}".rstrip("0").rstrip(".")
        yield f"{name}:={'none' if value == math.inf else digits}"
    elif isinstance(value, Iterable) and getattr(value, "ndim", None) != 0:
        for each in value:
            yield from _pairs(name, each)
    elif value is not None:
        yield f"{name}={value}"


def c_options(options: Mapping[str, object]) -> Any:
    pairs = [c_text(pair) for name, value in options.items() for pair in _pairs(name, value)]
    return ffi.gc(ffi.new("char *[]", [*pairs, NULL]), lambda _: pairs)


def text_from(function: Any, *arguments: Any) -> str:
    """The result of a function that ends in (buffer, capacity, len)."""
    length = ffi.new("size_t *", 1024)
    while True:
        buffer = ffi.new("char[]", 2 * length[0])
        if (status := function(*arguments, buffer, len(buffer), length)) != lib.FERRY_SIZE_MISMATCH:
            check(status)
            return os.fsdecode(ffi.unpack(buffer, length[0]))


_users: dict[int, Any] = {}
_numbers = itertools.count(1)


def c_user(value: object) -> Any:
    """A callback's `user` pointer. The value lives until FORGET is called with that."""
    _users[number := next(_numbers)] = value
    return ffi.cast("void *", number)


def user_value(user: Any) -> Any:
    return _users[int(ffi.cast("uintptr_t", user))]


def forget(user: Any) -> None:
    del _users[int(ffi.cast("uintptr_t", user))]


FORGET = ffi.callback("ferry_destroy_fn", forget)
