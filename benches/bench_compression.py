"""Compression of real KV: the codec beside memcpy, zstd and lz4, and whole loads beside uncompressed ones.

CASES names functions to run.
"""

import os
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import origin
from harness import Figures, report, take_turns
from support import BUILD, ROOT
from support.abi import Request, Runtime
from support.compression import SAMPLE, real_kv
from support.kv import MIB, Kv
from support.processes import run

SIZE = 12 * MIB
# The least ratio, and the least share of memcpy's speed when encoding and when decoding.
RATIOS = {"bf16": 1.40, "fp16": 1.10, "e4m3": 1.10, "e5m2": 1.10}
SPEEDS = {"AVX-512": (0.40, 0.60), "AVX2": (0.30, 0.45)}


def codecs() -> None:
    folder, manifest = BUILD / "benches" / "codec", ROOT / "benches" / "codec" / "Cargo.toml"
    run("cargo", "build", "--locked", "--release", "--manifest-path", manifest, "--target-dir", folder, timeout=600)
    for dtype, least in RATIOS.items():
        # Each value once, since zstd and lz4 would find a repetition within a segment.
        (path := folder / dtype).write_bytes(real_kv(SAMPLE.stat().st_size // (1 if "16" in dtype else 2), dtype))
        lines = run(folder / "release" / "codec-bench", path, timeout=600).stdout.splitlines()
        rows = {name: [float(word) for word in words] for name, *words in (line.split(",") for line in lines)}
        report(f"Compression of {dtype}", "ratio", rows["plain"][0], "none", 1, at_least=least)
        for name, (ratio, encode, decode, copy) in rows.items():
            if dtype == "bf16" and name in SPEEDS:
                report(f"Encoding bf16 with {name}", "GiB/s", encode, "memcpy", copy, at_least=SPEEDS[name][0])
                report(f"Decoding bf16 with {name}", "GiB/s", decode, "memcpy", copy, at_least=SPEEDS[name][1])
            else:
                print(f"  {name}: {ratio:.2f}x, encodes {encode:.1f} GiB/s, decodes {decode:.1f}, memcpy {copy:.1f}")


def timed(call: Callable[[Any], Request], chunks: dict[str, bytearray]) -> Callable[[], Figures]:
    def measure() -> Figures:
        began = time.perf_counter()
        call(chunks).ok()
        return {"gib_s": len(chunks) * SIZE / (1 << 30) / (time.perf_counter() - began)}

    return measure


def compare(case: str, calls: list[Callable[[Any], Request]], chunks: dict[str, bytearray], least: Any = None) -> None:
    """`calls` are those of a compressed store and of a raw one."""
    ours, raw = take_turns(*(timed(call, chunks) for call in calls), rounds=5)
    report(case, "GiB/s", ours["gib_s"], "uncompressed", raw["gib_s"], at_least=least)


def loads(case: str, stores: list[Kv], chunks: dict[str, bytearray], least: float) -> None:
    for kv in stores:
        kv.get(buffers := {key: bytearray(SIZE) for key in chunks}).ok()
        assert buffers == chunks
    compare(case, [kv.get for kv in stores], buffers, least)


def real_chunks(count: int) -> dict[str, bytearray]:
    return {str(number): bytearray(real_kv(SIZE, seed=number)) for number in range(count)}


def in_caches(parent: Path, name: str, least: float) -> None:
    with ExitStack() as stack:
        folder, runtime = stack.enter_context(tempfile.TemporaryDirectory(dir=parent)), stack.enter_context(Runtime())
        stores = [Kv(runtime, f"cache://{folder}/{on}", max_bytes="1GiB", compress=on) for on in ("true", "false")]
        noise = {str(number): bytearray(os.urandom(SIZE)) for number in range(64)}
        compare(f"{name} put of noise, compress=true", [kv.put for kv in stores], noise)
        compare(f"Compressed {name} put", [kv.put for kv in stores], chunks := real_chunks(64))
        loads(f"Compressed {name} get", stores, chunks, least)


def ram() -> None:
    in_caches(Path("/dev/shm"), "RAM", 0.5)


def disk() -> None:
    in_caches(BUILD, "disk", 1.3)


def link() -> None:
    chunks = real_chunks(32)
    with origin.files() as served, Runtime() as runtime:
        for on in "true", "false":
            Kv(runtime, f"file://{served.bucket}/{on}", compress=on).put(chunks).ok()
        for path in list(served.bucket.glob("*/[0-9]*")):
            Path(f"{path}.crc").write_bytes(os.getxattr(path, "user.ferry-crc"))
        with origin.like_s3(served, link_bytes_per_second=312_500_000) as access:
            bucket = access.pop("bucket")
            stores = [Kv(runtime, f"s3://{bucket}/{on}", **access) for on in ("true", "false")]
            loads("Compressed get over a link of 2.5 Gbit/s", stores, chunks, 1.3)


def main() -> None:
    for case in (codecs, ram, disk, link):
        if case.__name__ in os.environ.get("CASES", case.__name__).split():
            case()
