"""Statuses, and an exception for each that callers act on."""

import builtins
import concurrent.futures
import enum
import errno

from .binding import ffi, lib


class Status(enum.IntEnum):
    OK = lib.FERRY_OK
    PENDING = lib.FERRY_PENDING
    PARTIAL = lib.FERRY_PARTIAL
    NOT_FOUND = lib.FERRY_NOT_FOUND
    CANCELLED = lib.FERRY_CANCELLED
    TIMEOUT = lib.FERRY_TIMEOUT
    BUSY = lib.FERRY_BUSY
    CLOSED = lib.FERRY_CLOSED
    INVALID = lib.FERRY_INVALID
    SIZE_MISMATCH = lib.FERRY_SIZE_MISMATCH
    DENIED = lib.FERRY_DENIED
    UNAVAILABLE = lib.FERRY_UNAVAILABLE
    CORRUPT = lib.FERRY_CORRUPT
    DEVICE = lib.FERRY_DEVICE
    UNSUPPORTED = lib.FERRY_UNSUPPORTED
    WOULD_DEADLOCK = lib.FERRY_WOULD_DEADLOCK
    FORKED = lib.FERRY_FORKED
    INTERNAL = lib.FERRY_INTERNAL
    CONFLICT = lib.FERRY_CONFLICT
    IO = lib.FERRY_IO

    def __str__(self) -> str:
        return self.name

    def __bool__(self) -> bool:
        # OK is 0, so either answer would mislead someone.
        raise TypeError("a status is neither true nor false: compare it with Status.OK")


class FerryError(OSError):
    status = Status.INTERNAL


class NotFoundError(FerryError, FileNotFoundError):
    status, errno = Status.NOT_FOUND, errno.ENOENT


class TimeoutError(FerryError, builtins.TimeoutError):
    status, errno = Status.TIMEOUT, errno.ETIMEDOUT


class CancelledError(FerryError, concurrent.futures.CancelledError):
    status, errno = Status.CANCELLED, errno.ECANCELED


class BusyError(FerryError):
    status = Status.BUSY


class InvalidError(FerryError, ValueError):
    status, errno = Status.INVALID, errno.EINVAL


class DeniedError(FerryError, PermissionError):
    status, errno = Status.DENIED, errno.EACCES


class UnavailableError(FerryError, ConnectionError):
    status = Status.UNAVAILABLE


class CorruptError(FerryError):
    status = Status.CORRUPT


class ConflictError(FerryError):
    status = Status.CONFLICT


_CLASSES = {kind.status: kind for kind in FerryError.__subclasses__()}


def error_for(status: Status, message: str) -> FerryError:
    error = _CLASSES.get(status, FerryError)(f"{status.name}: {message}")
    error.status = status
    return error


def check(status: int) -> None:
    """Raises what this thread's last call reported."""
    if status != 0:
        raise error_for(Status(status), ffi.string(lib.ferry_last_error()).decode(errors="replace"))
