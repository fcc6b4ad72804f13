"""The CPU time of the Python package and of the command, each case beside the usual tool."""

import functools
import json
import random
import resource
import tempfile
from pathlib import Path

from harness import Figures, report, take_turns
from support import LIBRARY, ROOT, pytorch
from support.cli import FERRY
from support.processes import run
from support.valkey import Valkey

PEERS = ["redis==5.2.1", "hiredis==3.1.0", "safetensors==0.8.0", "blake3==1.0.12", "pyzmq==27.3.0"]
# The case, Ferry's arguments, the usual command, and what comes before each.
COMMANDS = [
    ("cp, one file of 512 MiB", "cp large out", "cp large out", "true"),
    ("cp of it to a pipe", "cp large - | cat", "cat large | cat", "true"),
    ("cp, 5,000 files of 4 KiB", "cp -r small out", "cp -r small out", "true"),
    ("cp of them again", "cp -r small out", "cp -ru small/. out", '"$ferry" cp -r small out'),
    ("ls of them", "ls -r small", "ls -lR small", "true"),
    ("du of them", "du small", "du -s small", "true"),
    ("rm of them", "rm -r out", "rm -r out", "cp -r small out"),
    ("verify of them in a cache", 'verify "cache://$PWD/cache"', "cksum small/*", "true"),
]


def package(folder: Path) -> None:
    peers = pytorch.packages("python-peers", "--no-deps", *PEERS)
    env = {"PYTHONPATH": pytorch.path_with_ferry(peers), "FERRY_LIBRARY": LIBRARY}
    with Valkey(folder) as server:
        done = run(pytorch.python(), ROOT / "benches/python/cases.py", folder, server.port, env=env, timeout=600)
    for name, peer, ours, theirs in map(json.loads, done.stdout.splitlines()):
        report(f"Python: {name}", "CPU ms", ours * 1000, peer, theirs * 1000)


def cpu_time(command: str, folder: Path, preparation: str) -> Figures:
    def shell(line: str) -> None:
        run("sh", "-c", f'cd "$1" && ferry="$2" && {line} >/dev/null', "sh", folder, FERRY)

    shell(f"rm -rf out && {preparation}")
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    shell(command)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return {"ms": 1000 * (after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime)}


def command(folder: Path) -> None:
    (folder / "large").write_bytes(random.Random(0).randbytes(8 << 20) * 64)
    (small := folder / "small").mkdir()
    for number in range(5000):
        (small / str(number)).write_bytes(bytes(4096))
    run(FERRY, "cp", "-r", small, f"cache://{folder}/cache", "-O", "max_bytes=128MiB")
    for name, ours, theirs, preparation in COMMANDS:
        lines = f'"$ferry" {ours}', theirs
        own, peer = take_turns(*(functools.partial(cpu_time, line, folder, preparation) for line in lines), rounds=5)
        report(f"ferry {name}", "CPU ms", own["ms"], theirs.split()[0], peer["ms"])


def main() -> None:
    for part in package, command:
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            part(Path(folder))
