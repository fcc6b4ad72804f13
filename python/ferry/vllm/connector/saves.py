"""The scheduler's hold on the blocks that workers are saving, so that vLLM gives them to no other request."""

import sys
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from vllm.v1.request import RequestStatus

from ...paged import NO_BLOCK
from .messages import Job, Plan

# How long a request that needs blocks waits for a slow store.
_PATIENCE_SECONDS = 1


class _Save(NamedTuple):
    request: Any
    blocks: list[Any]
    began: float


class Saves:
    def __init__(self, pool: Any):
        self._pool = pool
        #: Each with the number of the latest load whose blocks it may be computed from.
        self._unsent: list[tuple[Job, int]] = []
        self._running: dict[int, _Save] = {}
        # Some request could not get its blocks in this step.
        self._are_in_the_way = False

    def hold(self, job: Job) -> list[Any]:
        blocks = [self._pool.blocks[each] for chunks in job.chunks for each in chunks.blocks if each != NO_BLOCK]
        self._pool.touch(blocks)
        return blocks

    def release(self, blocks: list[Any]) -> None:
        # So that vLLM evicts a prompt's tail before its head.
        self._pool.free_blocks(reversed(blocks))

    def start(self, request: Any, job: Job, held: list[Any] | None = None, after_load: int = 0) -> None:
        self._running[job.number] = _Save(request, held or self.hold(job), time.monotonic())
        self._unsent.append((job, after_load))

    def finish(self, number: int) -> None:
        if save := self._running.pop(number, None):
            self.release(save.blocks)

    def finish_all(self) -> None:
        self._unsent.clear()
        for number in list(self._running):
            self.finish(number)

    def is_busy(self) -> bool:
        return bool(self._running)

    def hurry(self) -> bool:
        """True if blocks will soon be free, so that vLLM need preempt nobody."""
        self._are_in_the_way = True
        return bool(self._sole_holders())

    def take_unsent(self, loads: Iterable[int]) -> list[Job]:
        """Those that come after none of these unfinished loads."""
        oldest, unsent = min(loads, default=sys.maxsize), self._unsent
        self._unsent = [(job, load) for job, load in unsent if load >= oldest]
        return [job for job, load in unsent if load < oldest]

    def drop_after(self, failed_load: int) -> None:
        for job, load in self._unsent:
            if load >= failed_load:
                self.finish(job.number)
        self._unsent = [(job, load) for job, load in self._unsent if load < failed_load]

    def add_to(self, plan: Plan, loads: Iterable[int]) -> None:
        plan.saves = self.take_unsent(loads)
        if self._are_in_the_way:
            long_ago = time.monotonic() - _PATIENCE_SECONDS
            plan.cancels += (number for number in self._sole_holders() if self._running[number].began < long_ago)
        self._are_in_the_way = False

    def _sole_holders(self) -> list[int]:
        return [number for number, save in self._running.items() if save.request.status != RequestStatus.RUNNING]
