"""Replays real traffic through a cache in RAM, beside an LRU of raw chunks in the same bytes.

FERRY_TRACE names a copy of Mooncake's conversation_trace.jsonl. FERRY_AGENT_TRACE names an xz file of coding agents'
requests, one on each line, as pairs of a first block and a count. It needs 12 GiB of /dev/shm.
"""

import json
import lzma
import os
import tempfile
from collections import OrderedDict
from pathlib import Path

from harness import compile_program, figures, report
from support import ROOT
from support.kv import KIB

BLOCK_TOKENS = 512
REAL_KV = ROOT / "tests" / "support" / "smollm2-kv.bf16"
Prompts = list[list[int]]


def mooncake(path: str) -> Prompts:
    requests = map(json.loads, Path(path).read_text().splitlines())
    return [request["hash_ids"][: request["input_length"] // BLOCK_TOKENS] for request in requests]


def agents(path: str) -> Prompts:
    def blocks(line: str) -> list[int]:
        numbers = [int(word) for word in line.split()]
        runs = zip(numbers[::2], numbers[1::2], strict=True)
        return [block for first, count in runs for block in range(first, first + count)]

    return [blocks(line) for line in lzma.decompress(Path(path).read_bytes()).decode().splitlines()]


def lru_hits(prompts: Prompts, capacity: int) -> int:
    """It evicts a prompt's tail before its head."""
    hits, lru = 0, OrderedDict[int, None]()
    for prompt in prompts:
        hits += next((index for index, block in enumerate(prompt) if block not in lru), len(prompt))
        for block in reversed(prompt):
            lru[block] = None
            lru.move_to_end(block)
        while len(lru) > capacity:
            lru.popitem(last=False)
    return hits


def ferry_hits(prompts: Prompts, block: bytes, capacity: int, *options: str) -> float:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        Path(folder, "block").write_bytes(block)
        Path(folder, "prompts").write_text("".join(" ".join(map(str, prompt)) + "\n" for prompt in prompts))
        cache = (f"cache://{folder}/cache", f"max_bytes={capacity * len(block)}", *options)
        return figures(compile_program("cache/replay.cpp"), f"{folder}/prompts", f"{folder}/block", *cache)["hits"]


def main() -> None:
    traces = (
        ("Agents", "FERRY_AGENT_TRACE", agents, {4_000: (0.39, None), 8_000: (0, 1 / 1.7), 16_000: (0, None)}),
        ("Mooncake", "FERRY_TRACE", mooncake, {3_000: (0.125, None), 10_000: (0, None), 30_000: (0, None)}),
    )
    for name, variable, read, sizes in traces:
        if variable not in os.environ:
            print(f"{name}: not measured, since {variable} is not set")
            continue
        prompts = read(os.environ[variable])
        blocks = sum(map(len, prompts))
        for capacity, (least_rate, most_recomputed) in sizes.items():
            case, theirs = f"{name}, {capacity:,} blocks", lru_hits(prompts, capacity)
            ours, least = ferry_hits(prompts, bytes(16 * KIB), capacity), max(least_rate, theirs / blocks - 0.025)
            at_least = round(least * blocks / theirs, 3)
            report(f"{case}, hit rate, raw", "%", 100 * ours / blocks, "LRU", 100 * theirs / blocks, at_least)
            ours = ferry_hits(prompts, REAL_KV.read_bytes(), capacity, "compress=true")
            own, other = ((blocks - hits) * BLOCK_TOKENS / 1e6 for hits in (ours, theirs))
            report(f"{case}, recomputed, compressed", "M tokens", own, "raw LRU", other, at_most=most_recomputed)
