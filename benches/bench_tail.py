"""Tail latency on an origin with S3's latency and per-connection cap."""

import json
import os
from collections.abc import Callable

import origin
from bench_kv import PEER
from harness import Figures, compile_program, report, take_turns
from origin import MIB, Arguments, Files, aws, ferry
from support.processes import run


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


def interference(files: Files) -> None:
    chunks = files.chunks(3 * MIB, 32)
    (files.bucket / "model").mkdir()
    for shard in range(8):
        (files.bucket / "model" / f"{shard}.safetensors").write_bytes(os.urandom(MIB) * 128)
    program = compile_program("kv/busy_client.cpp")
    with origin.like_s3(files) as access:
        load = access | chunks | {"in_flight": 4, "count": 400, "memory": 96 * MIB, "directory": files.root / "pulled"}

        def measure(bulk: int) -> Figures:
            lines = run(program, *origin.words(load | {"bulk": bulk})).stdout.splitlines()
            return {name: value for line in lines for name, value in json.loads(line).items()}

        idle, busy = take_turns(lambda: measure(0), lambda: measure(1), rounds=3)
    report("GET 3 MiB during bulk work", "p99 ms", busy["p99_ms"], "idle", idle["p99_ms"], at_most=1.5)
    print(f"  meanwhile the checkpoint went up at {busy['upload']:.2f} GiB/s, the model came at {busy['download']:.2f}")


def main() -> None:
    with origin.files() as files:
        stalls(files)
        interference(files)
