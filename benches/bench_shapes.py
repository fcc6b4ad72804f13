"""Lookups, small chunks and small pages in RAM, where the cost of each item counts."""

import tempfile
from collections.abc import Callable

import mooncake_peer
from harness import Figures, compile_program, figures, report, take_turns
from support.kv import KIB


def ferry(case: str, threads: int = 2, is_tier: bool = False) -> Callable[[], Figures]:
    def measure() -> Figures:
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            store = [f"cache://{folder}/ram", "max_bytes=320MiB"]
            if is_tier:
                store = [f"file://{folder}/files", f"tier.ram={store[0]}", f"tier.ram.{store[1]}"]
            return figures(compile_program("cache/shapes_client.cpp"), case, threads, *store)

    return measure


def main() -> None:
    print(f"A round trip between the cores takes {ferry('distance')()['round_trip_ns']:.0f} ns")
    peer = lambda: mooncake_peer.measure("exists", 64 * KIB, 128)  # noqa: E731
    alone, tier, mooncake = take_turns(ferry("lookups"), ferry("lookups", is_tier=True), peer)
    for name, own in (("RAM", alone), ("a RAM tier", tier)):
        report(f"Lookup of 128 keys in {name}", "us", own["some"], "Mooncake", mooncake["us"], at_most=0.12)
        report(f"Lookup of 2,048 whose first is not in {name}", "us", own["miss"], "all hits", own["hit"], at_most=0.2)
        report(f"Lookup of one key in {name}", "us", own["one"], "a tmpfs file", own["file"], at_most=3 / own["file"])
        report(f"Get of 1 KiB from {name}", "us", own["get"], "a tmpfs file", own["file"], at_most=3 / own["file"])
    [busy] = take_turns(ferry("busy", is_tier=True))
    report("Lookup of 128 keys during restores, p99", "us", busy["busy"], "idle", busy["idle"], at_most=3)

    one, two, tier = take_turns(ferry("chunks", 1), ferry("chunks"), ferry("chunks", is_tier=True))
    report("Gets of 16 KiB through a RAM tier", "GiB/s", tier["get"], "memcpy", tier["copy"], at_least=0.7)
    report("Puts of 16 KiB into a full cache", "GiB/s", two["put"], "memcpy", two["copy"])
    report("Gets of 16 KiB on two threads", "GiB/s", two["get"], "one", one["get"], at_least=1.7)
    for case, name in (("pages", "pages of 512 bytes"), ("tokens", "chunks of 16 tokens")):
        [own] = take_turns(ferry(case))
        report(f"Restore with {name}", "GiB/s", own["restore"], "a plain scatter", own["scatter"], at_least=0.7)
        report(f"Offload with {name}", "GiB/s", own["offload"], "a plain gather", own["gather"], at_least=0.7)
