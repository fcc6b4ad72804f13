"""The requests that are alive: what each holds on to, and the writes that a close or an exit must wait for."""

import logging
import math
import time

from .binding import NULL, ffi, lib
from .errors import FerryError, Status, error_for

logger = logging.getLogger("ferry")

# Python handles a signal only between calls, so a wait is made of short ones.
_WAIT_STEP_MS = 50
_PENDING = lib.FERRY_PENDING

#: The calls that are made for their effect, and so may never be looked at.
WRITES = {
    getattr(lib, f"ferry_{service}_{verb}")
    for service, verbs in {
        "kv": "put delete copy offload flush",
        "fs": "write remove rename copy download upload pull_model pull_lora push_model",
        "checkpoint": "save commit prune",
        "cluster": "set delete expire",
        "mq_client": "call",
    }.items()
    for verb in verbs.split()
}


class Work:
    """A request's C side. Held by the request alone, it would be finalized along with one that is in a cycle."""

    __slots__ = "c", "handles", "borrowed", "is_write", "is_unread"

    def __init__(self, handles: tuple[object, ...], borrowed: object, is_write: bool):
        self.c, self.handles, self.borrowed = NULL, handles, borrowed
        self.is_write = self.is_unread = is_write
        alive.add(self)

    def wait(self, seconds: float = math.inf) -> int:
        deadline = time.monotonic() + seconds
        while seconds * 1000 > _WAIT_STEP_MS:
            if (status := lib.ferry_request_wait(self.c, _WAIT_STEP_MS)) != _PENDING:
                return status
            seconds = deadline - time.monotonic()
        return lib.ferry_request_wait(self.c, math.ceil(max(0, seconds * 1000)))

    def failure(self) -> FerryError | None:
        """That of the first item that failed, once it is complete."""
        if (index := lib.ferry_request_ok_prefix(self.c)) == lib.ferry_request_item_count(self.c):
            return None
        message = ffi.string(lib.ferry_request_item_error(self.c, index)).decode(errors="replace")
        return error_for(Status(lib.ferry_request_item_status(self.c, index)), message)

    def let_go(self) -> None:
        self.handles, self.borrowed = (), None

    def end(self) -> None:
        """It is complete, and nobody can look at it any more."""
        alive.discard(self)
        if self.is_unread and (error := self.failure()):
            self.is_unread = False
            logger.error("a request failed, and its result was never read: %s", error)


alive = set[Work]()


def wait_for_writes(handle: object) -> None:
    """It gives up inside a callback and in a forked child, where the library refuses to wait."""
    for work in list(alive):
        if work.is_write and any(each is handle for each in work.handles):
            work.wait()
