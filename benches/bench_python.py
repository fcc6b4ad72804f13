"""The CPU time of small calls through the Python package, and of a local `ferry cp`, each beside the usual tool."""

import functools
import json
import random
import resource
import shutil
import tempfile
from pathlib import Path

from harness import Figures, report, take_turns
from support import LIBRARY, ROOT, pytorch
from support.cli import FERRY
from support.processes import run
from support.valkey import Valkey


def package(folder: Path) -> None:
    peers = pytorch.packages("python-peers", "--no-deps", "redis==5.2.1", "hiredis==3.1.0", "safetensors==0.8.0")
    env = {"PYTHONPATH": pytorch.path_with_ferry(peers), "FERRY_LIBRARY": LIBRARY}
    with Valkey(folder) as server:
        done = run(pytorch.python(), ROOT / "benches/python/cases.py", folder, server.port, env=env, timeout=600)
    for name, peer, ours, theirs in map(json.loads, done.stdout.splitlines()):
        report(f"Python: {name}", "CPU ms", ours * 1000, peer, theirs * 1000)


def copy(source: Path, *command: object) -> Figures:
    (target := source.with_name("copy")).mkdir()
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    run(*command, source, target)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    shutil.rmtree(target)
    return {"ms": 1000 * (after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime)}


def command(folder: Path) -> None:
    (large := folder / "large").write_bytes(random.Random(0).randbytes(8 << 20) * 64)
    (small := folder / "small").mkdir()
    for number in range(5000):
        (small / str(number)).write_bytes(bytes(4096))
    for name, source in ("one file of 512 MiB", large), ("5,000 files of 4 KiB", small):
        flags = ["-r"] * source.is_dir()
        ours, theirs = take_turns(*(functools.partial(copy, source, *cp, *flags) for cp in ([FERRY, "cp"], ["cp"])))
        report(f"ferry cp, {name}", "CPU ms", ours["ms"], "cp", theirs["ms"])


def main() -> None:
    for part in package, command:
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            part(Path(folder))
