"""Downloads of a model and of many small files, beside s5cmd and pyarrow, and a model's identity."""

import filecmp
import os
import random
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from harness import Figures, figures, report, take_turns
from support import tools
from support.abi import Runtime
from support.fs import Fs
from support.minio import Minio
from support.processes import example, run

KIB, MIB = 1 << 10, 1 << 20
SNAPSHOT = "snapshots/*"
MEMORY_LIMIT_MIB = 128

# A small parent, because a child's peak memory starts at that of the process that forked it.
MEASURE = """
import resource, subprocess, sys, time
started = time.perf_counter()
said = subprocess.run(sys.argv[1:], check=True, stdout=subprocess.PIPE).stdout
took, used = time.perf_counter() - started, resource.getrusage(resource.RUSAGE_CHILDREN)
took = float(said) if said[:1].isdigit() else took
print('{"s": %f, "MiB": %f, "cpu": %f}' % (took, used.ru_maxrss / 1024, used.ru_utime + used.ru_stime))
"""


def fill(folder: Path, sizes: Mapping[str, int]) -> Path:
    rng = random.Random(1)
    for name, size in sizes.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with open(folder / name, "wb") as file:
            for offset in range(0, size, 16 * MIB):
                file.write(rng.randbytes(min(16 * MIB, size - offset)))
    return folder


def small_files(count: int, size: int) -> dict[str, int]:
    return {f"{index % 100:02}/{index}.json": size for index in range(count)}


def contender(command: list[Any], env: Mapping[str, Any], source: Path, out: Path, inner: str) -> Callable[[], Figures]:
    """Each turn starts with no `out`. The first one's files, in out/inner, are compared with the source."""
    unchecked = [str(path.relative_to(source)) for path in source.rglob("*") if path.is_file()]

    def turn() -> Figures:
        os.sync()
        measured = figures(sys.executable, "-S", "-c", MEASURE, *command, env=env)
        (folder,) = out.glob(inner) if inner else [out]
        assert filecmp.cmpfiles(source, folder, unchecked, shallow=False)[0] == unchecked
        unchecked.clear()
        shutil.rmtree(out)
        return measured

    return turn


def with_server_cpu(turn: Callable[[], Figures], pid: int) -> Figures:
    def cpu_seconds() -> float:
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    before = cpu_seconds()
    return turn() | {"server_cpu": cpu_seconds() - before}


@contextmanager
def on_minio(sizes: Mapping[str, int]) -> Iterator[list[Callable[[], Figures]]]:
    """Ferry, s5cmd and pyarrow, each ready to download these files."""
    s5cmd = tools.conda("s5cmd", "s5cmd=2.3.0") / "bin" / "s5cmd"
    pyarrow = tools.pip("pyarrow", "pyarrow==27.0.0")
    with tempfile.TemporaryDirectory() as scratch, Minio(Path(scratch, "minio")) as minio:
        source, out, path = fill(Path(scratch, "source"), sizes), Path(scratch, "out"), f"{minio.new_bucket()}/model"
        env = minio.client_env | {"PYTHONPATH": str(pyarrow)}
        run(example("model_push"), source, f"s3://{path}", env=env, timeout=600)
        # A pull is synced.
        then_sync = ["sh", "-c", '"$@" && sync -f "$0"', out]
        with_s5cmd = [s5cmd, "--endpoint-url", minio.endpoint, "--log", "error", "cp", f"s3://{path}/*", f"{out}/"]
        commands: list[tuple[list[Any], str]] = [
            ([example("model_pull"), f"s3://{path}", out], SNAPSHOT),
            ([*then_sync, *with_s5cmd], ""),
            ([sys.executable, Path(__file__).parent / "fs" / "pyarrow_pull.py", path, out], ""),
        ]
        turns = [contender(command, env, source, out, inner) for command, inner in commands]
        yield [partial(with_server_cpu, turn, minio.process.pid) for turn in turns]


def report_memory(case: str, ferry: Figures) -> None:
    report(case, "peak MiB", ferry["MiB"], "the limit", MEMORY_LIMIT_MIB, at_most=1)


def model() -> None:
    shards = {f"model-{index}-of-4.safetensors": 256 * MIB for index in range(1, 5)}
    with on_minio(shards | {"config.json": KIB, "tokenizer.json": 2 * MIB}) as contenders:
        ferry, s5cmd, pyarrow = take_turns(*contenders, rounds=7)
    case = "1 GiB model from MinIO"
    report(f"{case}, beside s5cmd", "s", ferry["s"], "s5cmd and sync", s5cmd["s"], at_most=1.2)
    for name, each in {"Ferry": ferry, "s5cmd": s5cmd}.items():
        share = each["server_cpu"] / (each["server_cpu"] + each["cpu"])
        print(f"  CPU seconds: {name} {each['cpu']:.2f}, and MinIO {each['server_cpu']:.2f}, which is {share:.0%}")
    report(f"{case}, beside pyarrow", "s", ferry["s"], "pyarrow", pyarrow["s"], at_most=0.5)
    report_memory(case, ferry)


def tree() -> None:
    with on_minio(small_files(10_000, 4 * KIB)) as contenders:
        ferry, s5cmd = take_turns(*contenders[:2], rounds=3)
    report("10,000 files of 4 KiB from MinIO", "s", ferry["s"], "s5cmd and sync", s5cmd["s"], at_most=1.2)


def growth() -> None:
    """From a local folder, since it would take MinIO minutes just to store them."""
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "out")
        sources = [fill(Path(scratch, str(count)), small_files(count, 64)) for count in (10_000, 100_000)]
        pulls = [contender([example("model_pull"), f"file://{each}", out], {}, each, out, SNAPSHOT) for each in sources]
        few, many = take_turns(*pulls)
    case = "100,000 files from a folder"
    report(case, "µs a file", many["s"] * 10, "with 10,000", few["s"] * 100, at_most=1.5)
    report_memory(case, many)


def identity() -> None:
    """From the page cache. BLAKE3's own Python package maps each file, and hashes it on all cores."""
    blake3 = tools.pip("blake3", "blake3==1.0.12")
    script = (
        "import blake3, sys, time; started = time.perf_counter()\n"
        "for path in sys.argv[1:]: blake3.blake3(max_threads=-1).update_mmap(path).digest()\n"
        "print(time.perf_counter() - started)"
    )
    with tempfile.TemporaryDirectory() as scratch, Runtime() as runtime:
        model = fill(Path(scratch, "model"), {f"model-{index}-of-4.safetensors": 512 * MIB for index in range(1, 5)})
        os.environ["XDG_CACHE_HOME"], fs = scratch, Fs(runtime, model)

        def timed() -> float:
            started = time.perf_counter()
            fs.model_identity().ok()
            return time.perf_counter() - started

        def ours() -> Figures:
            shutil.rmtree(Path(scratch, "ferry"), ignore_errors=True)
            return {"first": timed(), "later": timed()}

        command = [sys.executable, "-c", script, *model.iterdir()]
        ferry, peer = take_turns(ours, lambda: {"s": float(run(*command, env={"PYTHONPATH": blake3}).stdout)}, rounds=5)
    report("Identity of a 2 GiB model", "GiB/s", 2 / ferry["first"], "BLAKE3 on all cores", 2 / peer["s"], at_least=0.8)
    print(f"  A later start takes {ferry['later'] * 1000:.2f} ms")


def main() -> None:
    for case in (model, tree, growth, identity):
        if case.__name__ in os.environ.get("CASES", case.__name__).split():
            case()
