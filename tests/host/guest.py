"""What runs inside a limited process: guest.py SCENARIO SETTINGS_AS_JSON. It prints its result as JSON."""

import contextlib
import ctypes
import json
import os
import re
import resource
import signal
import socket
import sys
from pathlib import Path

from support import mq
from support.abi import FerryError, Runtime
from support.checkpoint import Checkpoint, Reader, Tensor, Writer
from support.cluster import Cluster
from support.fs import Fs, ObjectCache, write_tree
from support.kv import KIB, MIB, Kv, noise
from support.processes import eventually
from support.tokens import Keys

CHUNK = noise(64 * KIB)


def knob(name):
    return ctypes.c_int.in_dll(ctypes.CDLL(None), name)


def limit(kind, value):
    resource.setrlimit(kind, (value, resource.getrlimit(kind)[1]))


def leave_address_space(size):
    used = re.search(r"VmSize:\s*(\d+)", Path("/proc/self/status").read_text())
    limit(resource.RLIMIT_AS, int(used[1]) * KIB + size)


LIMITS = {
    "descriptors": lambda left: limit(resource.RLIMIT_NOFILE, len(os.listdir("/proc/self/fd")) + left),
    "threads": lambda left: setattr(knob("threads_left"), "value", left),
    "memory": leave_address_space,
    "disk": lambda size: limit(resource.RLIMIT_FSIZE, size),
}


class FailedError(Exception):
    pass


def done(*requests):
    for request in requests:
        if request.wait() != "OK":
            raise FailedError(next(f"{s}: {e}" for s, e in zip(request.statuses, request.errors, strict=True) if e))
    return requests[0]


def use_kv(runtime, url, **options):
    with Kv(runtime, url, **options) as kv:
        rooms = {f"k{i}": bytearray(len(CHUNK)) for i in range(100)}
        done(*[kv.put({key: CHUNK}) for key in rooms])
        done(*[kv.get({key: room}) for key, room in rooms.items()])
        assert all(room == CHUNK for room in rooms.values())


def use_models(runtime, folder, url, **options):
    with Fs(runtime, url, **options) as fs:
        done(fs.push_model(folder / "model", "m"))
        snapshot = done(fs.pull_model("m", folder / f"pulled-{url[0]}")).data.decode()
        assert Path(snapshot, "99.bin").read_bytes() == CHUNK * 5
        with ObjectCache(runtime, url, **options) as cache:
            assert done(cache.get("m/0.bin")).data == CHUNK * 5


def use_checkpoints(runtime, url, **options):
    with Fs(runtime, url, **options) as fs:
        done(fs.write("first", b""))
        checkpoint, room = Checkpoint(fs, "run"), bytearray(len(CHUNK))
        generation = checkpoint.begin()
        done(checkpoint.save(generation, [Tensor("w", CHUNK, None, "U8", (len(CHUNK),))]))
        done(checkpoint.commit(generation))
        with checkpoint.open() as tensors, Writer(fs, "stream") as writer:
            done(tensors.load([Tensor("w", room)]), writer.write(CHUNK), writer.finish())
        with Reader(fs, "stream") as reader:
            assert room == CHUNK == reader.read(len(CHUNK))


def use_mq(runtime, url):
    with mq.Server(runtime, url) as server:
        server.pool("pool", 2).on("echo", 1, mq.echo, "pool").start()
        with mq.Client(runtime, server.url, connect_timeout="2s") as client:
            assert done(client.call("echo", CHUNK)).data == CHUNK


def use_cluster(runtime):
    with Cluster.serve(runtime) as server, Cluster(runtime, server.url, max_connections=4, timeout="5s") as client:
        done(*[client.set(f"k{i}", "v") for i in range(100)])
        assert len(done(client.get_prefix("k")).entries) == 100


def every_service(folder, s3, s3_options, valkey, kind, amount):
    """The error of each service that failed."""
    folder, errors = Path(folder), {}
    write_tree(folder / "model", {f"{i}.bin": CHUNK * 5 for i in range(100)})
    uses = {
        "kv on S3": lambda: use_kv(runtime, s3, **s3_options),
        "kv on files": lambda: use_kv(runtime, f"file://{folder}/kv"),
        "kv on Valkey": lambda: use_kv(runtime, valkey),
        "kv on a cache": lambda: use_kv(runtime, f"cache://{folder}/cache", max_bytes="16MiB"),
        "models on S3": lambda: use_models(runtime, folder, s3, **s3_options),
        "models on files": lambda: use_models(runtime, folder, f"file://{folder}/fs"),
        "checkpoints on S3": lambda: use_checkpoints(runtime, s3, **s3_options),
        "checkpoints on files": lambda: use_checkpoints(runtime, f"file://{folder}/fs"),
        "queue on tcp": lambda: use_mq(runtime, mq.ANY_PORT),
        "queue on inproc": lambda: use_mq(runtime, "inproc://queue"),
        "cluster": lambda: use_cluster(runtime),
    }
    LIMITS[kind](amount)
    try:
        # Idle disk threads stay for a while, and count against the limit.
        runtime = Runtime(**{"file_threads": 3} if kind == "threads" else {})
    except FerryError as error:
        return {"runtime": str(error)}
    for name, use in uses.items():
        try:
            use()
        except (FerryError, FailedError) as error:
            errors[name] = str(error)
    return errors


def many_handles(s3, s3_options):
    """The fewest descriptors that the host could have opened, while each of 17 handles is used in turn."""
    limit(resource.RLIMIT_NOFILE, 256)
    runtime, least = Runtime(), 256
    handles = [Kv(runtime, s3, **s3_options) for _ in range(17)]
    for kv in handles:
        kv.put({f"k{i}": b"x" for i in range(64)}).ok()
        least = min(least, 256 - len(os.listdir("/proc/self/fd")))
    return least


def many_peers(service):
    """The descriptors that are left to the host while a peer holds as many connections as it can."""
    go, says = os.pipe()
    limit(resource.RLIMIT_NOFILE, 256)
    runtime = Runtime()
    server = Cluster.serve(runtime) if service == "cluster" else mq.Server(runtime).on("echo", 1, mq.echo).start()
    port, (held, holds) = int(server.url.rsplit(":", 1)[1]), os.pipe()
    if os.fork() == 0:
        os.close(says)
        limit(resource.RLIMIT_NOFILE, 1024)
        sockets = [socket.create_connection(("127.0.0.1", port)) for _ in range(400)]
        sockets[-1].sendall(b"GET /get?key=k HTTP/1.1\r\n\r\n")
        sockets[-1].settimeout(20)
        with contextlib.suppress(OSError):
            while sockets[-1].recv(1000):
                pass
        os.write(holds, b"!")
        os.read(go, 1)
        os._exit(0)
    os.read(held, 1)
    return 256 - len(os.listdir("/proc/self/fd"))


def large_fetches(folder):
    fs = Fs(Runtime(), f"file://{folder}")
    with open(f"{folder}/large", "wb") as file:
        file.truncate(200 * MIB)
    fs.fetch("large").ok()
    leave_address_space(600 * MIB)
    fetches = [fs.fetch("large") for _ in range(8)]
    return [(fetch.wait(), fetch.errors[0]) for fetch in fetches]


def stuck_disk(folder, s3, s3_options):
    runtime = Runtime()
    stuck, sound = Fs(runtime, f"file://{folder}/stuck"), Fs(runtime, f"file://{folder}/sound")
    waiting = [stuck.write(f"f{i}", b"x") for i in range(40)]
    eventually(lambda: knob("opens_begun").value >= 16)
    by_name = s3_options | {"endpoint": s3_options["endpoint"].replace("127.0.0.1", "localhost")}
    results = [sound.write("f", b"x").wait(20_000), Kv(runtime, s3, **by_name).ping().wait(20_000)]
    for request in waiting:
        request.cancel()
    results += {request.wait(20_000) for request in waiting}
    knob("hangs").value = 0
    return results


def stuck_tree(folder):
    runtime, tree = Runtime(), {str(number): b"x" for number in range(300)}
    knob("hangs").value = 0
    stuck, source = (write_tree(Path(folder, name), tree) for name in ("stuck", "source"))
    knob("hangs").value, knob("opens_begun").value = 1, 0
    fs, soon = Fs(runtime, f"file://{stuck}"), {"timeout_ms": 500}
    requests = [fs.download("", f"{folder}/a", settings=soon), fs.upload(source, "up", settings=soon)]
    results = [request.wait(20_000) for request in requests]
    assert knob("opens_begun").value > 0
    results.append(Fs(runtime, f"file://{source}").download("", f"{folder}/b").wait(20_000))
    knob("hangs").value = 0
    return results


def slow_dns(s3, s3_options):
    options = s3_options | {"endpoint": s3_options["endpoint"].replace("127.0.0.1", "slow.test")}
    kv = Kv(Runtime(), s3, **options, connect_timeout="20ms", retry_delay="1ms", breaker_failures=0)
    failed = {kv.exists("a", "b", "c").wait() for _ in range(3)}
    begun, knob("hangs").value = knob("lookups_begun").value, 0
    eventually(lambda: kv.ping().wait() == "OK")
    return [*failed, begun]


def forks(folder):
    """The exit status of each child."""

    def in_child():
        if (child := os.fork()) == 0:
            signal.alarm(60)
            with Runtime() as own:
                use_kv(own, f"cache://{folder}/cache", max_bytes="16MiB")
                use_mq(own, "inproc://queue")
                os._exit(kv.close() != "FORKED" or len(Keys([1] * 256, model="m").names) != 1)
        return os.waitpid(child, 0)[1]

    with Runtime() as runtime, mq.Server(runtime, "inproc://queue"):
        kv, statuses = Kv(runtime, f"file://{folder}/kv"), []
        for _ in range(30):
            puts = kv.put({f"k{i}": CHUNK for i in range(200)})
            statuses.append(in_child())
            puts.ok()
    return [*statuses, in_child()]


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](**json.loads(sys.argv[2]))), flush=True)
    os._exit(0)
