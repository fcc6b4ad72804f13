"""What the engines' adapters share."""

import contextlib
import functools
import inspect
import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from ._convert import Duration, seconds
from .errors import FerryError, Status
from .kv import Kv
from .request import Request
from .runtime import Runtime, logger

_ANSWERS = (Status.OK, Status.NOT_FOUND, Status.CANCELLED)
_FLUSH_SECONDS = 10


def _name_ferry(record: logging.LogRecord) -> bool:
    """The engines' formats leave out the logger's name. A process that has no engine keeps the messages as they are."""
    if "Ferry" not in str(record.msg) and any(engine in sys.modules for engine in ("vllm", "sglang", "lmcache")):
        record.msg = f"Ferry: {record.msg}"
    return True


logger.addFilter(_name_ferry)


@contextlib.contextmanager
def fitting(engine: str, version: str, tested: Sequence[str]) -> Iterator[None]:
    """An error that may come from a change in the engine's interface names the version, unless that is a tested one."""
    try:
        yield
    except (AttributeError, ImportError, KeyError, RuntimeError, TypeError) as error:
        if ".".join(version.split(".")[:2]) in tested:
            raise
        known = " and ".join(tested)
        raise RuntimeError(f"Ferry does not fit {engine} {version}, and is tested with {known}: {error}") from error


def intercept(owner: object, name: str, hook: Callable[..., Any]) -> None:
    """In place of the method, runs hook(call, **arguments), where call() runs the method."""
    method = getattr(owner, name)
    signature = inspect.signature(method)

    @functools.wraps(method)
    def intercepted(*args: Any, **kwargs: Any) -> Any:
        return hook(lambda: method(*args, **kwargs), **signature.bind(*args, **kwargs).arguments)

    setattr(owner, name, intercepted)


class EngineCache:
    """A Kv on which every failure is a miss. The first of each run of failures is logged."""

    def __init__(
        self, url: str, runtime: Mapping[str, object] | None = None, lookup_timeout: Duration = "500ms", **options: Any
    ):
        #: In seconds. A request waits for its lookup even if that finds nothing, so it must cost less than a prefill.
        self.lookup_timeout = seconds("lookup_timeout", lookup_timeout)
        self.kv = Kv(url, runtime=Runtime(**runtime or {}), **{"timeout": "10s"} | options)
        self._is_failing = False

    def submit(self, call: Callable[..., Request], items: list[Any], **flags: Any) -> "Batch":
        try:
            return Batch(self, call(items, **flags), len(items))
        except FerryError as error:
            self.report(str(error))
            return Batch(self, None, len(items), str(error))

    def look_up(self, keys: list[str], **flags: bool) -> "Batch":
        """At the deadline, what has been found so far stands."""
        return self.submit(self.kv.exists, keys, timeout=self.lookup_timeout, **flags)

    def report(self, error: str) -> None:
        if error and not self._is_failing:
            logger.warning("%s", error)
        self._is_failing = bool(error)

    def close(self) -> None:
        flush = self.submit(lambda _: self.kv.flush(timeout=_FLUSH_SECONDS), [None])
        flush.results()
        self.kv.runtime.close(cancel=True)


class Batch:
    """A request, or Ferry's refusal of one."""

    def __init__(self, cache: EngineCache, request: Request | None, count: int, error: str = ""):
        self.cache, self.request, self.count, self.error = cache, request, count, error

    def done(self) -> bool:
        return self.request is None or self.request.done()

    def results(self) -> list[bool]:
        """Waits, and says which items succeeded."""
        if self.request is None:
            return [False] * self.count
        statuses = self.request.statuses
        if (failed := next((at for at, status in enumerate(statuses) if status not in _ANSWERS), None)) is not None:
            self.error = self.request.errors[failed]
        self.cache.report(self.error)
        return [status == Status.OK for status in statuses]
