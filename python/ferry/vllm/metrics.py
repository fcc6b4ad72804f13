"""Puts Ferry's metrics on vLLM's /metrics, by way of the statistics that a connector sends to the API server.

A connector returns `Reporter.stats()` from get_kv_connector_stats, in the scheduler and in each worker, and builds
`FerryStats` and `FerryPromMetrics` in build_kv_connector_stats and build_prom_metrics.
"""

import functools
import time
from collections.abc import Callable
from typing import Any

from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorPromMetrics, KVConnectorStats
from vllm.distributed.kv_transfer.kv_connector.v1.offloading.metrics import OffloadingConnectorStats, OffloadPromMetrics

from .._engine import intercept
from .._metrics import SECONDS, Change, Changes, record
from ..runtime import Runtime

_KEY = "ferry"


class Reporter:
    def __init__(self, runtime: Runtime):
        self._changes, self._due = Changes(runtime), 0.0

    def stats(self, is_last: bool) -> "FerryStats | None":
        """vLLM asks in every step, and never while it is idle. So say `is_last` if no other step may follow."""
        return FerryStats({_KEY: changes}) if (changes := self._take(is_last)) else None

    def tier_stats(self, is_last: bool) -> OffloadingConnectorStats | None:
        """The same for a secondary tier, which may send only the metrics that it declared before it was opened."""
        # So they ride as the type of a metric with no values, which vLLM passes on and does not log.
        changes = self._take(is_last)
        return OffloadingConnectorStats({"types": {_KEY: changes}, "data": {_KEY: {}}}) if changes else None

    def _take(self, is_last: bool) -> list[Change]:
        if not is_last and time.monotonic() < self._due:
            return []
        self._due = time.monotonic() + SECONDS
        return self._changes.take()


class FerryStats(KVConnectorStats):
    def reset(self) -> None:
        self.data: dict[str, Any] = {}

    def aggregate(self, other: KVConnectorStats) -> "FerryStats":
        return FerryStats({_KEY: [*self.data.get(_KEY, ()), *other.data.get(_KEY, ())]})

    def reduce(self) -> dict[str, float]:
        """For vLLM's periodic log line."""
        moved = {"loaded": 0.0, "stored": 0.0}
        for name, _, _, labels, _, amounts in self.data.get(_KEY, ()):
            if name == "ferry_item_bytes" and (direction := _DIRECTIONS.get(labels["operation"])):
                moved[direction] += amounts[0]
        return {f"Ferry {direction} MiB": round(size / (1 << 20), 1) for direction, size in moved.items()}

    def is_empty(self) -> bool:
        return not self.data.get(_KEY)


_DIRECTIONS = {"get": "loaded", "restore": "loaded", "put": "stored", "offload": "stored"}


def _record(owner: KVConnectorPromMetrics, changes: Any, engine: int) -> None:
    record(changes, dict(zip(owner._labelnames, owner.per_engine_labelvalues[engine], strict=True)))


class FerryPromMetrics(KVConnectorPromMetrics):
    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        _record(self, transfer_stats_data.get(_KEY, ()), engine_idx)


@functools.cache
def receive_tier_stats() -> None:
    """In the API server."""

    def observe(call: Callable[[], None], self: Any, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        if transfer_stats_data.get("data", {}).pop(_KEY, None) is not None:
            _record(self, transfer_stats_data["types"].pop(_KEY), engine_idx)
        call()

    intercept(OffloadPromMetrics, "observe", observe)
