"""Tail latency on an origin with S3's latency and per-connection cap."""

from collections.abc import Callable

import origin
from bench_kv import PEER
from harness import Figures, report
from origin import MIB, Arguments, Files, aws, ferry


def stalls(files: Files) -> None:
    chunks = files.chunks(3 * MIB, 32)
    with origin.like_s3(files, stall_one_in=100) as access:
        load = access | chunks | {"batch": 32, "count": 100, "warm_up": 4}

        def counted(client: Callable[[Arguments], Callable[[], Figures]]) -> Figures:
            before = origin.requests_seen(access)
            return client(load)() | {"requests": origin.requests_seen(access) - before}

        ours, peer = counted(ferry), counted(aws)
    case = "32 x 3 MiB with 1% of replies stalled"
    report(case, "p99 ms", ours["p99_ms"], PEER, peer["p99_ms"], at_most=1 / 3)
    report(case, "requests", ours["requests"], PEER, peer["requests"], at_most=1.05)


def main() -> None:
    with origin.files() as files:
        stalls(files)
