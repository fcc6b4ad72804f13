"""Carries a runtime's metrics into an engine's prometheus_client, which may be in another process.

They travel as changes, which add up over any number of workers and API servers.
"""

import contextlib
import functools
import itertools
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import prometheus_client
from prometheus_client.parser import text_string_to_metric_families

from .errors import FerryError
from .runtime import Runtime

#: How often to ask for changes.
SECONDS = 1.0


class Change(NamedTuple):
    name: str
    kind: str
    help: str
    labels: dict[str, str]
    #: For a histogram, each bucket's upper bound. Its amounts are those of the buckets, and then the sum's.
    bounds: list[str]
    amounts: list[float]


@functools.lru_cache(256)
def _parse(header: str, samples: tuple[str, ...]) -> list[Change]:
    """A family's series, with no amounts. Parsing takes milliseconds, which an engine's step cannot spare."""
    [family] = text_string_to_metric_families(header + "".join(f"{sample} 0\n" for sample in samples))
    found: list[Change] = []
    for sample in family.samples:
        # Only some series of a family may have a handle, and Prometheus takes an empty label for none.
        labels = {"handle": ""} | sample.labels
        bound = labels.pop("le", None)
        if not found or found[-1].labels != labels:
            found.append(Change(family.name, family.type, family.documentation, labels, [], []))
        found[-1].bounds.extend([bound] if bound else [])
    return found


def _series(family: str) -> Iterator[Change]:
    help, kind, *lines = family.rstrip("\n").split("\n")
    samples, _, numbers = zip(*(line.rpartition(" ") for line in lines), strict=True)
    values = map(float, numbers)
    for series in _parse(f"# HELP {help}\n{kind}\n", samples):
        counts = itertools.pairwise([0.0, *itertools.islice(values, len(series.bounds))])
        yield series._replace(amounts=[high - low for low, high in counts] + [next(values)])
        if series.bounds:
            # The count, which the buckets imply.
            next(values)


class Changes:
    def __init__(self, runtime: Runtime):
        self._runtime, self._families, self._known = runtime, set[str](), dict[object, list[float]]()

    def take(self) -> list[Change]:
        """Since the last call. A new series is among them even if it is 0."""
        before, self._families = self._families, set(f"\n{self._runtime.metrics()}".split("\n# HELP ")[1:])
        changes = []
        for series in itertools.chain.from_iterable(map(_series, self._families - before)):
            key = series.name, frozenset(series.labels.items())
            if (old := self._known.get(key)) != series.amounts:
                self._known[key], pairs = series.amounts, itertools.zip_longest(series.amounts, old or [], fillvalue=0)
                changes.append(series._replace(amounts=[now - then for now, then in pairs]))
        return changes


@functools.cache
def _metric(name: str, kind: str, help: str, labels: tuple[str, ...], bounds: tuple[str, ...]) -> Any:
    if kind == "histogram":
        return prometheus_client.Histogram(name, help, labels, buckets=bounds)
    if kind == "gauge":
        return prometheus_client.Gauge(name, help, labels, multiprocess_mode="sum")
    return prometheus_client.Counter(name, help, labels)


def record(changes: Iterable[Any], engine_labels: Mapping[str, object]) -> None:
    """A change may have become a list on its way."""
    for name, kind, help, own_labels, bounds, amounts in changes:
        labels = {**engine_labels, **own_labels}
        series = _metric(name, kind, help, tuple(sorted(labels)), tuple(bounds)).labels(**labels)
        # A histogram's only public way in is one observation at a time.
        for value, amount in zip([*series._buckets, series._sum] if bounds else [series], amounts, strict=True):
            value.inc(amount)


class Recorder:
    """For an engine whose processes all share their prometheus_client."""

    def __init__(self, runtime: Runtime, engine_labels: Mapping[str, object]):
        self._is_closed = threading.Event()
        self._thread = threading.Thread(
            target=self._run, args=[runtime, engine_labels], name="ferry-metrics", daemon=True
        )
        self._thread.start()

    def close(self) -> None:
        """Before the runtime is closed."""
        self._is_closed.set()
        self._thread.join()

    def _run(self, runtime: Runtime, engine_labels: Mapping[str, object]) -> None:
        changes, is_last = Changes(runtime), False
        # A process that exits closes its runtimes first.
        with contextlib.suppress(FerryError):
            while not is_last:
                is_last = self._is_closed.wait(SECONDS)
                record(changes.take(), engine_labels)
