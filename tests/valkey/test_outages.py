"""One server that is slow, frozen, dead or not Valkey at all."""

import contextlib
import re
import socket
import sys
import threading

import pytest

from support import ROOT
from support.kv import KIB, MIB, Kv, noise
from support.processes import eventually, free_port, run
from support.relay import Relay


def test_cancel_deadline_and_close_end_requests_to_a_frozen_server(runtime, valkey):
    kv = Kv(runtime, valkey.url, breaker_failures=0, stall_timeout="10min")
    kv.put({"k": noise(MIB)}).ok()
    buffer, source = bytearray(MIB), bytes(32 * MIB)
    with valkey.frozen():
        assert kv.get({"k": buffer}, timeout_ms=50).wait() == "TIMEOUT"
        put = kv.put({"k": source})
        assert put.wait(50) == "PENDING"
        put.cancel()
        assert put.wait() == "CANCELLED"
    assert kv.read("k", MIB) == noise(MIB) and buffer == bytes(MIB)
    with valkey.frozen():
        lookup = kv.exists("k")
        kv.close()
        assert lookup.wait(0) == "CANCELLED"


def test_a_stall_names_its_option(runtime, valkey):
    kv = Kv(runtime, valkey.url, stall_timeout="50ms", max_attempts=2, retry_delay="1ms")
    with valkey.frozen():
        request = kv.exists("k")
        assert request.wait() == "TIMEOUT" and "stall_timeout" in request.errors[0]


def test_the_breaker_opens_and_closes_by_itself(runtime, valkey):
    kv = Kv(runtime, valkey.url, retry_delay="1ms", breaker_probe_interval="20ms")
    kv.put({"k": b"x"}).ok()
    valkey.stop()
    errors = [kv.exists("k").errors[0] for _ in range(4)]
    assert ["circuit breaker" in error for error in errors] == [False, False, False, True]
    assert runtime.metric("ferry_kv_breakers_open") == 1
    valkey.start()
    eventually(lambda: kv.exists("k").wait() == "NOT_FOUND")
    eventually(lambda: runtime.metric("ferry_kv_breakers_open") == 0)


def test_connections_that_the_server_closed_cost_no_attempt(runtime, valkey):
    kv = Kv(runtime, valkey.url, max_attempts=1)
    kv.put({f"k{i}": noise(MIB) for i in range(8)}).ok()
    valkey.call("CLIENT", "KILL", "TYPE", "normal")
    assert kv.read("k0", MIB) == noise(MIB)


def test_small_commands_pass_large_ones_and_the_urgent_go_first(runtime, valkey):
    held, release, order = threading.Event(), threading.Event(), []

    def inspect(data, _):
        order.extend(name for name in ("late", "urgent") if name.encode() in data)
        if b"first" in data:
            held.set()
            release.wait(90)

    with Relay(valkey.port) as relay:
        relay.inspect = inspect
        kv = Kv(runtime, f"valkey://127.0.0.1:{relay.port}", max_connections=1, stall_timeout="10min")
        requests = [kv.put({"first": noise(MIB)})]
        assert held.wait(90)
        kv.put({"small": noise(64 * KIB)}).ok()
        assert (kv.read("small", 64 * KIB), kv.exists("small").wait()) == (noise(64 * KIB), "OK")
        # The urgent one queues first too, since the other would otherwise age past it on a slow machine.
        for waiters, (key, priority) in enumerate([("urgent", 1), ("late", 100)], 1):
            requests.append(kv.get({key: bytearray(MIB)}, priority=priority))
            eventually(lambda waiters=waiters: runtime.metric("ferry_resource_waiters") == waiters)
        release.set()
        assert [request.wait() for request in requests] == ["OK", "NOT_FOUND", "NOT_FOUND"]
        assert order == ["urgent", "late"]


@contextlib.contextmanager
def impostor(answer, commands=(b"MGET",), repeats=False):
    """A server that greets as Valkey does, and then gives `answer` to one of the commands and hangs up."""

    def serve(link):
        with link, contextlib.suppress(OSError):
            while asked := link.recv(1 << 16):
                for command in re.split(rb"\*\d+\r\n", asked)[1:]:
                    if not any(name in command for name in commands):
                        link.sendall(b"+PONG\r\n" if b"PING" in command else b"-ERR no cluster\r\n")
                        continue
                    link.sendall(answer.replace(b"PORT", b"%d" % port))
                    if not repeats:
                        return

    def accept():
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=serve, args=(listener.accept()[0],), daemon=True).start()

    with socket.create_server(("127.0.0.1", port := free_port())) as listener:
        threading.Thread(target=accept, daemon=True).start()
        yield f"valkey://127.0.0.1:{port}"
        listener.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize(
    "answer",
    [
        b"HTTP/1.1 400 Bad Request\r\n\r\n",
        b"*2\r\n$-1\r\n$4\r\nab",
        b"*2\r\n$-1\r\n$4\r\nabcdefgh\r\n",
        b"*2\r\n$-1\r\n$9223372036854775807\r\n",
        b"*2\r\n$9223372036854775807\r\n" + bytes(9 * MIB),
        b"*2\r\n" + b"*1\r\n" * 100_000,
    ],
    ids=range(6),
)
def test_a_malformed_reply_is_an_error_and_writes_nothing_outside_the_spans(runtime, answer):
    memory = bytearray(12)
    with impostor(answer) as url, Kv(runtime, url, retry_delay="1ms", max_attempts=2) as kv:
        assert kv.get({"k": memoryview(memory)[4:8]}).wait() == "UNAVAILABLE"
    assert memory[:4] + memory[8:] == bytes(8)


@pytest.mark.parametrize(
    ("answer", "status", "cause"),
    [
        (b"-MOVED 1 127.0.0.1:PORT", "BUSY", "being moved"),
        (b"-ASK 1 not a host", "BUSY", "being moved"),
        (b"-ERR Out of memory", "BUSY", "--cache_mode"),
        (b"-ERR unknown command 'MGET'", "UNSUPPORTED", "not a proxy or a Sentinel"),
    ],
)
def test_a_refusal_is_explained_and_is_no_outage(runtime, answer, status, cause):
    with impostor(answer + b"\r\n", repeats=True) as url, Kv(runtime, url, max_attempts=1, breaker_failures=1) as kv:
        request = kv.get({"k": bytearray(1)})
        assert (request.wait(), runtime.metric("ferry_kv_breakers_open")) == (status, 0) and cause in request.errors[0]


def test_a_proxy_that_hangs_up_on_transactions_is_named(runtime):
    """twemproxy closes the connection at any command that it does not forward."""
    with impostor(b"", commands=(b"CLUSTER", b"MULTI")) as url, Kv(runtime, url, retry_delay="1ms") as kv:
        eventually(lambda: kv.ping().wait() == "UNSUPPORTED")
        request = kv.put({"k": b"v"})
        assert request.wait() == "UNSUPPORTED" and "twemproxy" in request.errors[0]


MEASURE_MEMORY = """
import resource, sys
from support.abi import Runtime
from support.kv import MIB, Kv
kv, buffer = Kv(Runtime(), sys.argv[1]), memoryview(bytearray(b"x") * (128 * MIB))
for size in MIB, len(buffer):
    kv.put({"k": buffer[:size]}).ok()
    kv.get({"k": buffer[:size]}).ok()
    print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)
"""


def test_memory_does_not_grow_with_a_chunks_size(valkey):
    done = run(sys.executable, "-c", MEASURE_MEMORY, valkey.url, env={"PYTHONPATH": ROOT / "tests"})
    small, large = map(int, done.stdout.split())
    assert large - small < 16
