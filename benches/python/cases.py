"""Prints each case's CPU seconds, for Ferry and for a peer. Arguments: a folder in RAM, and Valkey's port."""

import gc
import http.client
import itertools
import json
import os
import statistics
import struct
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import redis
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
import zmq
from blake3 import blake3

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


def keys() -> Iterator[Case]:
    tokens = list(range(100_000))

    def theirs() -> list[str]:
        chunks = (struct.pack(">256I", *tokens[at : at + 256]) for at in range(0, len(tokens) - 255, 256))
        hashes = itertools.accumulate(chunks, lambda before, chunk: blake3(before + chunk).digest(), initial=b"")
        return [f"model@{digest.hex()}" for digest in hashes]

    yield "Keys of 100,000 tokens", lambda: ferry.Keys(tokens, model="model"), "blake3 in a loop", theirs


def chunks() -> Iterator[Case]:
    rooms, value = {f"key-{number}": bytearray(1024) for number in range(1000)}, bytes(1024)
    valkey, client = ferry.Kv(f"valkey://127.0.0.1:{PORT}"), redis.Redis("127.0.0.1", PORT)
    cache, ours = ferry.Kv(f"cache://{FOLDER}/cache", max_bytes="32MiB"), dict.fromkeys(rooms, value)
    theirs, paths = {f"peer-{key}": value for key in rooms}, [str(FOLDER / key) for key in rooms]
    cache.put(ours).check()
    for path in paths:
        Path(path).write_bytes(value)

    def one_by_one() -> None:
        for key, room in rooms.items():
            cache.get({key: room}).check()

    def from_files() -> None:
        for path in paths:
            with open(path, "rb") as file:
                file.read()

    yield "1,000 Valkey puts of 1 KiB", lambda: valkey.put(ours).check(), "MSET", lambda: client.mset(theirs)
    yield "1,000 Valkey gets of 1 KiB", lambda: valkey.get(rooms).check(), "MGET", lambda: client.mget(theirs)
    yield "1,000 Valkey fetches of 1 KiB", lambda: valkey.fetch(rooms).entries, "MGET", lambda: client.mget(theirs)
    yield "1,000 single gets of 1 KiB from RAM", one_by_one, "open", from_files


def whole_files(count: int, size: int) -> Iterator[Case]:
    """One request for all of them, and then one for each."""
    (folder := FOLDER / f"files-{count}").mkdir()
    rooms, name = {str(number): bytearray(size) for number in range(count)}, f"{count:,} files of {size >> 10:,} KiB"
    fs, kv = ferry.Fs(f"{folder}-fs"), ferry.Kv(f"{folder}-kv")
    cache = ferry.Kv(f"cache://{folder}-cache", max_bytes="256MiB")

    def write() -> None:
        for key, room in rooms.items():
            with open(f"{folder}/new", "wb") as file:
                file.write(room)
            os.rename(f"{folder}/new", f"{folder}/{key}")

    def read() -> None:
        for key, room in rooms.items():
            with open(f"{folder}/{key}", "rb", buffering=0) as file:
                file.readinto(room)

    def describe() -> list[os.stat_result]:
        return [entry.stat() for entry in os.scandir(folder)]

    yield f"Put to RAM, {name}", lambda: cache.put(rooms).check(), "open", write
    yield f"Get from RAM, {name}", lambda: cache.get(rooms).check(), "open", read
    yield f"Put to file://, {name}", lambda: kv.put(rooms).check(), "open", write
    yield f"Get from file://, {name}", lambda: kv.get(rooms).check(), "open", read
    yield f"Fs.write, {name}", lambda: [fs.write(*item).check() for item in rooms.items()], "open", write
    yield f"Fs.read, {name}", lambda: [fs.read(*item).check() for item in rooms.items()], "open", read
    if count > 100:
        yield f"Fs.list, {name}", lambda: list(fs.list()), "scandir", describe


def pages(tokens: int) -> Iterator[Case]:
    """Of 32 layers, in blocks of 16 tokens and 8 KiB that are in a random order."""
    layers, blocks = torch.randn(32, 512, 16, 2, 64), torch.randperm(512)[: tokens // 16]
    kv, flat = ferry.Kv(f"cache://{FOLDER}/pages", max_bytes="256MiB"), layers[:, blocks]
    cache, names = ferry.PagedCache(list(layers), dims="bth", chunk_tokens=256), ferry.Keys(range(tokens), model="m")
    cache.offload(kv, names, blocks).check()
    yield (
        f"PagedCache.restore, {tokens:,} tokens",
        lambda: cache.restore(kv, names, blocks).check(),
        "index_copy_",
        lambda: [layer.index_copy_(0, blocks, own) for layer, own in zip(layers, flat, strict=True)],
    )


def calls(count: int, size: int) -> Iterator[Case]:
    """One at a time, with both ends in this process."""
    server = ferry.MqServer("tcp://127.0.0.1:0", dialect="plain").add_handler(1, 1, lambda payload: payload).start()
    client, message = ferry.MqClient(server.url, dialect="plain"), bytes(size)
    asking, answering = (zmq.Context.instance().socket(kind) for kind in (zmq.REQ, zmq.REP))
    asking.connect(f"tcp://127.0.0.1:{answering.bind_to_random_port('tcp://127.0.0.1')}")

    def echo() -> None:
        while True:
            answering.send(answering.recv())

    threading.Thread(target=echo, daemon=True).start()
    yield (
        f"{count:,} queue calls of {size:,} bytes",
        lambda: [len(client.call(1, message).data or b"") for _ in range(count)],
        "pyzmq",
        lambda: [asking.send(message) or len(asking.recv()) for _ in range(count)],
    )


def cluster() -> Iterator[Case]:
    """Both ask Ferry's server, in this process."""
    server = ferry.Cluster.serve("http://127.0.0.1:0")
    client, plain = ferry.Cluster(server.url), http.client.HTTPConnection(server.url.removeprefix("http://"))
    for number in range(1000):
        server.set(f"worker/{number}", "x" * 100).check()

    def ask(path: str) -> object:
        plain.request("GET", path)
        return json.loads(plain.getresponse().read())["result"]

    yield (
        "1,000 cluster gets",
        lambda: [client.get(f"worker/{number}").text for number in range(1000)],
        "http.client",
        lambda: [ask(f"/get?key=worker/{number}") for number in range(1000)],
    )
    yield (
        "A cluster prefix of 1,000 keys",
        lambda: client.get_prefix("worker/").entries,
        "http.client",
        lambda: ask("/get_prefix?key_prefix=worker/"),
    )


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
    groups = [files(), keys(), chunks(), whole_files(2000, 3 << 10), whole_files(3, 40 << 20)]
    groups += [pages(256), pages(8192), calls(1000, 100), calls(20, 4 << 20), cluster()]
    for cases in *groups, checkpoints(1000, (32, 32)), checkpoints(8, (2048, 2048)), tensors():
        for name, ours, peer, theirs in cases:
            turns = [(cpu_seconds(ours), cpu_seconds(theirs)) for _ in range(8)][1:]
            print(json.dumps([name, peer, *map(statistics.median, zip(*turns, strict=True))]))
