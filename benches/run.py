"""Runs the benchmarks named on the command line, or all of them. Each is a bench_NAME.py with a main()."""

import importlib
import sys
import time
from pathlib import Path

import chart
from harness import RESULTS, describe_machine


def main() -> None:
    available = sorted(path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py"))
    chosen = sys.argv[1:] or available
    if unknown := set(chosen) - set(available):
        sys.exit(f"no benchmark named {', '.join(sorted(unknown))}; there are {', '.join(available)}")
    print(describe_machine())
    for name in chosen:
        print(f"\n== {name} ==", flush=True)
        began = time.monotonic()
        importlib.import_module(f"bench_{name}").main()
        print(f"({name} took {time.monotonic() - began:.0f} s)", flush=True)
    if RESULTS.exists():
        chart.draw(picture := RESULTS.with_name("ratios.svg"))
        print(f"\nThe headline ratios are drawn in {picture}")


if __name__ == "__main__":
    main()
