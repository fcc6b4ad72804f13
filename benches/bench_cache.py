"""The node cache and file://, beside a plain copy, LMCache's native client, Mooncake and fio.

CASES names functions to run.
"""

import json
import os
import random
import tempfile
from collections.abc import Callable
from pathlib import Path

import mooncake_peer
from harness import Figures, compile_program, figures, report, take_turns
from support import BUILD, lmcache, pytorch, tools
from support.abi import Runtime
from support.kv import KIB, MIB, Kv
from support.processes import run

LARGE, SMALL = (8 * MIB, 128), (64 * KIB, 8192)
# The chunks here repeat one byte, which would flatter a disk.
RAW = "compress=false"
Shape = tuple[int, int]


def ferry(operation: str, shape: Shape, url: str, *options: str) -> Callable[[], Figures]:
    return lambda: figures(compile_program("cache/cache_client.cpp"), operation, *shape, url, *options)


def native_client(operation: str, shape: Shape, folder: str) -> Callable[[], Figures]:
    release = pytorch.packages("lmcache-native", "--no-deps", f"lmcache=={lmcache.RELEASES['0.5.7']}")
    command = (pytorch.python(), mooncake_peer.CLIENT, "lmcache", operation, *shape, folder)
    return lambda: figures(*command, env={"PYTHONPATH": release})


def in_ram() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(dir="/dev/shm")


def ram() -> None:
    for shape, name in ((LARGE, "8 MiB"), (SMALL, "64 KiB")):
        with in_ram() as ours, in_ram() as theirs:
            # One pass fills it, so every timed put evicts.
            cache = (f"cache://{ours}", f"max_bytes={shape[0] * shape[1]}")
            put, their_put = take_turns(ferry("put", shape, *cache), native_client("put", shape, theirs))
            peers = (native_client("get", shape, theirs), ferry("copy", shape, *cache))
            get, their_get, copy = take_turns(ferry("get", shape, *cache), *peers)
            factor = 2 if shape == LARGE else 1
            report(f"RAM put into a full cache, {name}", "GiB/s", put["gib_s"], "LMCache", their_put["gib_s"], factor)
            report(f"RAM get, {name}", "GiB/s", get["gib_s"], "LMCache", their_get["gib_s"], at_least=1)
            if shape == LARGE:
                report("RAM get, 8 MiB, to a copy", "GiB/s", get["gib_s"], "memcpy", copy["gib_s"], at_least=0.8)


def mooncake() -> None:
    with in_ram() as ours:
        cache = (f"cache://{ours}", "max_bytes=1GiB")
        ferry("put", LARGE, *cache)()
        get, theirs = take_turns(ferry("get", LARGE, *cache), lambda: mooncake_peer.measure("get", *LARGE))
        report("RAM get, 8 MiB, between processes", "GiB/s", get["gib_s"], "Mooncake", theirs["gib_s"], at_least=3)


def disk() -> None:
    with tempfile.TemporaryDirectory(dir=BUILD) as folder:
        cache = (f"cache://{folder}/cache", "max_bytes=1GiB", RAW)
        ferry("put", LARGE, *cache)()
        job = [
            "--name=read",
            f"--filename={folder}/fio",
            "--size=512M",
            "--offset_increment=512M",
            "--numjobs=2",
            "--loops=3",
        ]
        how = ["--rw=read", "--direct=1", "--ioengine=libaio", "--bs=1M", "--iodepth=16", "--group_reporting"]
        Path(folder, "fio").write_bytes(b"\1" * (1 << 30))
        os.sync()

        def fio() -> Figures:
            done = run(tools.conda("fio", "fio") / "bin" / "fio", *job, *how, "--output-format=json")
            return {"gib_s": json.loads(done.stdout)["jobs"][0]["read"]["bw_bytes"] / (1 << 30)}

        get, theirs = take_turns(ferry("get", LARGE, *cache), fio)
        report("Disk get, 8 MiB", "GiB/s", get["gib_s"], "fio", theirs["gib_s"], at_least=0.85)


def age(url: str) -> None:
    """Small chunks once, and then any sizes from 16 KiB to 80 MiB, all of them used in no order."""
    rng, zeros = random.Random(1), memoryview(bytes(80 * MIB))
    mixes: list[Callable[[], int]] = [
        lambda: 16 * KIB,
        lambda: rng.choice([MIB, 720 * KIB]),
        lambda: int(16 * KIB * 5120 ** rng.random()),
        lambda: rng.choice([16 * KIB, 48 * KIB, 720 * KIB]),
    ]
    with Runtime() as runtime, Kv(runtime, url, max_bytes="1GiB", compress="false") as kv:
        for mix, (size, turnovers) in enumerate(zip(mixes, (1, 10, 5, 1), strict=True)):
            keys, written = list[str](), 0
            while written < turnovers << 30:
                chunks = {f"{mix} {len(keys) + i}": zeros[: size()] for i in range(32)}
                kv.put(chunks).ok()
                keys, written = keys + list(chunks), written + sum(map(len, chunks.values()))
                kv.exists(*rng.choices(keys, k=32)).wait()


def aged() -> None:
    """The timed chunks take 7/8 of the cache, since an aged one keeps a little room free."""
    shape = (LARGE[0], LARGE[1] * 7 // 8)
    for parent, name in (("/dev/shm", "RAM"), (str(BUILD), "disk")):
        with tempfile.TemporaryDirectory(dir=parent) as folder:
            urls = [f"cache://{folder}/{kind}" for kind in ("aged", "new")]
            age(urls[0])
            for operation in ("put", "get"):
                old, new = take_turns(*(ferry(operation, shape, url, "max_bytes=1GiB", RAW) for url in urls))
                report(f"Aged {name} {operation}, 8 MiB", "GiB/s", old["gib_s"], "new", new["gib_s"], at_least=0.85)


def files() -> None:
    for parent, name in (("/dev/shm", "on tmpfs"), (str(BUILD), "in the page cache")):
        with tempfile.TemporaryDirectory(dir=parent) as ours, tempfile.TemporaryDirectory(dir=parent) as other:
            ferry("put", LARGE, f"file://{ours}")()
            native_client("put", LARGE, other)()
            os.sync()
            get, theirs = take_turns(ferry("get", LARGE, f"file://{ours}"), native_client("get", LARGE, other))
            report(f"file:// get, 8 MiB, {name}", "GiB/s", get["gib_s"], "LMCache", theirs["gib_s"], at_least=0.8)


def entries() -> None:
    """It needs 17 GiB of /dev/shm."""

    def among(count: int) -> Figures:
        with in_ram() as folder:
            cost = ferry("random", (16 * KIB, count), f"cache://{folder}", f"max_bytes={16 * count}KiB")()
            return cost | ferry("exists", (0, 1), f"cache://{folder}")()

    many, few = take_turns(lambda: among(1_000_000), lambda: among(100_000))
    for name in ("get", "put"):
        report(f"A {name} among a million", "us", many[f"{name}_us"], "among 100,000", few[f"{name}_us"], at_most=1.5)
    report("Reopening a million", "ms", many["open_ms"], "100,000", few["open_ms"])


def main() -> None:
    for case in (ram, mooncake, disk, aged, files, entries):
        if case.__name__ in os.environ.get("CASES", case.__name__).split():
            case()
