"""Prints each case's CPU seconds, for Ferry and for a peer. Arguments: a folder in RAM, and Valkey's port."""

import gc
import json
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import redis
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import ferry
from ferry.dcp import FerryReader, FerryWriter

Case = tuple[str, Callable[[], object], str, Callable[[], object]]
FOLDER, PORT = Path(sys.argv[1]), int(sys.argv[2])
LINE, LINES = b"x" * 59 + b"\n", 300_000


def files() -> Iterator[Case]:
    fs = ferry.Fs(FOLDER)

    def write(file: Any) -> None:
        with file:
            for _ in range(LINES):
                file.write(LINE)

    def read(file: Any) -> None:
        with file:
            assert sum(map(len, file)) == LINES * len(LINE)

    yield "Writes of 60 bytes", lambda: write(fs.writer("a")), "open", lambda: write((FOLDER / "b").open("wb"))
    yield "Lines of 60 bytes", lambda: read(fs.reader("a")), "open", lambda: read((FOLDER / "b").open("rb"))


def chunks() -> Iterator[Case]:
    rooms, value = {f"key-{number}": bytearray(1024) for number in range(1000)}, bytes(1024)
    valkey, client = ferry.Kv(f"valkey://127.0.0.1:{PORT}"), redis.Redis("127.0.0.1", PORT)
    cache, keys = ferry.Kv(f"cache://{FOLDER}/cache", max_bytes="32MiB"), list(rooms)
    for kv in valkey, cache:
        kv.put(dict.fromkeys(rooms, value)).check()
    client.mset({f"peer-{key}": value for key in keys})
    for key in keys:
        (FOLDER / key).write_bytes(value)
    theirs, paths = [f"peer-{key}" for key in keys], [str(FOLDER / key) for key in keys]

    def one_by_one() -> None:
        for key, room in rooms.items():
            cache.get({key: room}).check()

    def from_files() -> None:
        for path in paths:
            with open(path, "rb") as file:
                file.read()

    yield "1,000 Valkey gets of 1 KiB", lambda: valkey.get(rooms).check(), "MGET", lambda: client.mget(theirs)
    yield "1,000 single gets of 1 KiB from RAM", one_by_one, "open", from_files


def checkpoints(count: int, shape: tuple[int, int]) -> Iterator[Case]:
    state, name = {f"t{number}": torch.randn(shape) for number in range(count)}, f"{count:,} tensors of {shape}"
    ours, theirs = f"file://{FOLDER}/ferry-{count}", FOLDER / f"torch-{count}"
    yield (
        f"dcp.save, {name}",
        lambda: dcp.save(state, storage_writer=FerryWriter(ours)),
        "PyTorch",
        lambda: dcp.save(state, storage_writer=dcp.FileSystemWriter(theirs)),
    )
    yield (
        f"dcp.load, {name}",
        lambda: dcp.load(state, storage_reader=FerryReader(ours)),
        "PyTorch",
        lambda: dcp.load(state, storage_reader=dcp.FileSystemReader(theirs)),
    )


def tensors() -> Iterator[Case]:
    state, fs = {f"t{number}": torch.randn(32, 32) for number in range(2000)}, ferry.Fs(FOLDER)
    path, checkpoint = FOLDER / "model.safetensors", ferry.Checkpoint(fs, "run")

    def save() -> None:
        generation = checkpoint.begin().text
        checkpoint.save(generation, state).check()
        checkpoint.commit(generation).check()

    def load() -> None:
        with ferry.Tensors(fs, path.name) as stored:
            stored.load(state).check()

    def load_theirs() -> None:
        """Its tensors are views of a mapping until they are copied."""
        for name, tensor in safetensors.torch.load_file(path).items():
            state[name].copy_(tensor)

    yield "Saving 2,000 tensors of 4 KiB", save, "safetensors", lambda: safetensors.torch.save_file(state, path)
    yield "Loading 2,000 tensors of 4 KiB", load, "safetensors", load_theirs


def cpu_seconds(work: Callable[[], object]) -> float:
    # Or a full collection, which PyTorch makes slow, falls on the same side in every turn.
    gc.collect()
    start = time.process_time()
    work()
    return time.process_time() - start


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    gc.freeze()
    torch.set_num_threads(1)
    for cases in files(), chunks(), checkpoints(1000, (32, 32)), checkpoints(8, (2048, 2048)), tensors():
        for name, ours, peer, theirs in cases:
            turns = [(cpu_seconds(ours), cpu_seconds(theirs)) for _ in range(8)][1:]
            print(json.dumps([name, peer, *map(statistics.median, zip(*turns, strict=True))]))
