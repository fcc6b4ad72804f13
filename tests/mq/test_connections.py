"""What a connection can make either side hold, and what it cannot make them do."""

import os
import re
import resource
import socket
import struct
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from urllib.parse import urlsplit

import pytest

from support import mq, processes
from support.abi import captured_log, lib
from support.mq import echo, pack, unpack
from support.processes import accepts, eventually, example, free_port

MORE, LONG, COMMAND = 1, 2, 4
GREETING = b"\xff" + bytes(8) + b"\x7f\x03\x01" + b"NULL".ljust(52, b"\0")
GET_CHUNK_SIZE = pack(11)


def frame(body, flags=0):
    return struct.pack(">BQ", flags | LONG, len(body)) + body


def message(*frames):
    return b"".join(frame(body, MORE) for body in frames[:-1]) + frame(frames[-1])


def hello(kind=b"DEALER"):
    return GREETING + frame(b"\x05READY\x0bSocket-Type" + struct.pack(">I", len(kind)) + kind, COMMAND)


class Peer:
    """Writes and reads ZMTP on a plain socket, so that it can stop anywhere."""

    def __init__(self, connection, first=None):
        connection.settimeout(60)
        self.socket, self.input, self.send = connection, connection.makefile("rb"), connection.sendall
        self.send(hello() if first is None else first)

    @classmethod
    def of(cls, url, first=None):
        return cls(socket.create_connection(("127.0.0.1", urlsplit(url).port)), first)

    def greeted(self):
        assert self.input.read(64)[10:16] == b"\x03\x01NULL" and self.receive()[0].startswith(b"\x05READY")
        return self

    def receive(self):
        flags = self.input.read(1)[0]
        body = self.input.read(int.from_bytes(self.input.read(8 if flags & LONG else 1)))
        return [body, *(self.receive() if flags & MORE else [])]

    def wait_for_the_end(self):
        with suppress(ConnectionResetError):
            self.input.read()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self.input.close()
        self.socket.close()


@pytest.fixture
def process():
    """A server in a process of its own, whose memory can be measured and whose death can be seen."""
    port = free_port()
    with processes.Server([example("mq_server"), f"tcp://127.0.0.1:{port}"], lambda: accepts(port)) as server:
        server.url, server.proc = f"tcp://127.0.0.1:{port}", Path(f"/proc/{server.process.pid}")
        yield server
        assert server.process.poll() is None, server.output()


def arriving(stage):
    return stage.runtime.metric("ferry_mq_queued_bytes", side="server")


def refused(stage):
    return stage.runtime.metric("ferry_mq_refused_connections_total")


@pytest.mark.parametrize(("size", "count"), [(0, 2_000_000), (4 << 20, 200)])
def test_a_message_that_goes_on_and_on_takes_bounded_memory_and_is_answered(stage, process, size, count):
    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", (process.proc / "status").read_text())[1]) << 10

    other = stage.client(process, "0.4.4")
    other.call("ping").ok()
    before = peak()
    with Peer.of(process.url).greeted() as peer:
        peer.send(frame(pack(1), MORE) + frame(GET_CHUNK_SIZE, MORE))
        for _ in range(200):
            peer.send(frame(bytes(size), MORE) * (count // 200))
        other.call("ping").ok()
        peer.send(frame(b""))
        assert unpack(peer.receive()[3])["code"] == "invalid"
    max_message, libzmq_reads_ahead, slack = 256 << 20, 16 << 20, 8 << 20
    assert peak() - before < min(size * count, max_message) + libzmq_reads_ahead + slack


def test_heartbeats_on_overloaded_connections_that_are_reset_do_no_harm(stage, process):
    client = stage.client(process, "0.4.4")
    client.call("ping").ok()
    before = len(os.listdir(process.proc / "fd"))
    flood = (b"\x01\x01\x01\x00\x01" + GET_CHUNK_SIZE + b"\x04\x07\x04PING\0\0") * 20_000
    for start in [b"", hello()] * 10:
        with Peer.of(process.url, start) as peer, suppress(ConnectionError):
            if start:
                peer.greeted()
            peer.send(flood)
    client.call("ping").ok()
    eventually(lambda: len(os.listdir(process.proc / "fd")) == before)


def test_heartbeats_are_answered_even_inside_a_message(stage):
    with Peer.of(stage.server().on("echo", 1, echo).start().url).greeted() as peer:
        peer.send(frame(pack(1), MORE) + frame(b"\x04PING\0\5context", COMMAND) + frame(b"\x03ODD", COMMAND))
        assert peer.receive() == [b"\x04PONGcontext"]
        peer.send(message(pack("echo"), b"whole"))
        assert peer.receive() == [pack(1), pack("echo"), b"whole"]


def test_a_libzmq_server_that_sends_heartbeats_keeps_our_client(stage):
    server = stage.raw(heartbeat_ivl=20, heartbeat_timeout=1000)
    call = stage.client(server).call("ask")
    request = server.receive()
    time.sleep(1.5)
    server.send(*request, b"still here")
    assert call.ok().data == b"still here"


def test_a_reply_that_goes_on_and_on_is_not_kept_and_holds_up_no_timeout(stage):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        client = stage.client(f"tcp://127.0.0.1:{listener.getsockname()[1]}", max_message="1MiB")
        call = client.call("ask")
        with Peer(listener.accept()[0], hello(b"ROUTER")).greeted() as server:
            server.send(b"".join(frame(part, MORE) for part in server.receive()))
            other, sent = client.call("other", timeout_ms=100), 0
            while other.wait(0) == "PENDING" or sent < 64 << 20:
                server.send(frame(bytes(1 << 19), MORE))
                sent += 1 << 19
            assert stage.runtime.metric("ferry_mq_queued_bytes", side="client") == 1 << 20
            server.send(frame(b""))
            assert (other.wait(), call.wait()) == ("TIMEOUT", "INVALID") and "max_message" in call.errors[0]


def test_large_calls_share_one_budget_while_they_arrive_and_small_ones_need_none(stage):
    server = stage.server(max_message="1MiB", queue_bytes="1MiB").on("echo", 1, echo).start()
    client, large = stage.client(server), message(pack(1), pack("echo"), bytes(1 << 20))
    with Peer.of(server.url).greeted() as slow:
        slow.send(large[:-1])
        eventually(lambda: arriving(stage) == 1 << 20)
        call = client.call("echo", bytes(1 << 19))
        assert call.wait() == "BUSY" and "queue_bytes" in call.errors[0]
        client.call("echo", bytes(60_000)).ok()
        slow.send(large[-1:])
        assert slow.receive()[2] == bytes(1 << 20)
        slow.send(large[:-1])
        eventually(lambda: arriving(stage) == 1 << 20)
    eventually(lambda: arriving(stage) == 0)
    client.call("echo", bytes(1 << 20)).ok()


def test_a_call_that_stalls_gives_its_room_back_and_is_refused_in_the_end(stage):
    server = stage.server(dead_after="1s").on("echo", 1, echo).start()
    client, large = stage.client(server), message(pack(1), pack("echo"), bytes(1 << 20))
    with Peer.of(server.url).greeted() as slow:
        slow.send(large[:-1])
        eventually(lambda: arriving(stage) == 1 << 20)
        eventually(lambda: client.call("echo", b"").ok() and arriving(stage) == 0)
        slow.send(large[-1:] + message(pack(2), pack("echo"), b"next"))
        assert unpack(slow.receive()[2])["code"] == "busy" and slow.receive()[2] == b"next"


@pytest.mark.parametrize("url", [mq.ANY_PORT, "inproc://few"])
def test_a_client_over_the_limit_is_let_in_when_another_leaves(stage, url):
    server = stage.server(url, max_clients=2).on("echo", 0, echo).start()
    first, second = stage.client(server), stage.client(server)
    assert first.call("echo").ok() and second.call("echo").ok()
    with captured_log(lib.FERRY_LOG_WARN) as log:
        waiting = stage.client(server, dead_after="1s").call("echo")
        eventually(lambda: log)
    assert "option max_clients" in log[0] and refused(stage) and waiting.wait(0) == "PENDING"
    first.close()
    assert waiting.ok() and second.call("echo").ok()


def test_a_connection_that_never_greets_loses_its_place(stage):
    server = stage.server(max_clients=1, dead_after="1s").on("echo", 0, echo).start()
    with Peer.of(server.url, b"").greeted() as silent:
        stage.client(server).call("echo").ok()
        silent.wait_for_the_end()


BAD_STARTS = [
    (b"GET / HTTP/1.1\r\n\r\n", "does not speak ZeroMQ 4's protocol"),
    (GREETING[:10] + b"\x01\x05", "does not speak ZeroMQ 4's protocol"),
    (GREETING.replace(b"NULL\0", b"CURVE"), "security mechanism"),
    (hello(b"PUB"), "kind of ZeroMQ socket"),
    (GREETING + frame(b"data"), "did not complete ZeroMQ's handshake"),
    (GREETING + frame(b"\x05READY\x0bSocket-Type\xff\xff\xff\xff", COMMAND), "did not complete ZeroMQ's handshake"),
]


@pytest.mark.parametrize(("start", "cause"), BAD_STARTS)
def test_the_server_ends_a_bad_handshake_and_says_why(stage, start, cause):
    server = stage.server().on("echo", 0, echo).start()
    with captured_log(lib.FERRY_LOG_WARN) as log, Peer.of(server.url, start) as peer:
        peer.wait_for_the_end()
    assert cause in log[0] and refused(stage) == 1


@pytest.mark.parametrize(("start", "cause"), [*BAD_STARTS, (b"", "may not have started")])
def test_the_client_ends_a_bad_handshake_and_says_why(stage, start, cause):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"tcp://127.0.0.1:{listener.getsockname()[1]}"
        client = stage.client(url, connect_timeout="10ms", dead_after="60s" if start else "1s")
        with Peer(listener.accept()[0], start) as peer:
            peer.wait_for_the_end()
        call = client.call("ask")
        assert call.wait() == "UNAVAILABLE" and cause in call.errors[0]


def test_both_ends_of_an_idle_connection_are_probed(stage):
    server = stage.server().on("echo", 0, echo).start()
    stage.client(server).call("echo").ok()
    port = f":{urlsplit(server.url).port:04X}"

    def timers():
        rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()]
        return [row[5][:2] for row in rows if port in row[1] + row[2] and row[3] == "01"]

    # The kernel's code for the keepalive timer.
    eventually(lambda: timers() == ["02", "02"])


def test_an_ipc_server_outlives_running_out_of_descriptors(stage, tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "q"
    with processes.Server([example("mq_server"), f"ipc://{path}"], path.exists) as server, ExitStack() as crowd:
        resident, pid = stage.client(f"ipc://{path}", "0.4.4", connect_timeout="10s"), server.process.pid
        resident.call("ping").ok()
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (64, 64))
        for _ in range(100):
            crowd.enter_context(socket.socket(socket.AF_UNIX)).connect(str(path))
        eventually(lambda: server.process.poll() or len(os.listdir(f"/proc/{pid}/fd")) == 56)
        # Now the accept itself fails.
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (56, 64))
        for _ in range(20):
            crowd.enter_context(socket.socket(socket.AF_UNIX)).connect(str(path))
            assert resident.call("ping").wait() == "OK", server.output()
        crowd.close()
        stage.client(f"ipc://{path}", "0.4.4").call("ping").ok()
