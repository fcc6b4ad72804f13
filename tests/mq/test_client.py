import os
import random
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

from support import ROOT, mq
from support.abi import FerryError, Runtime
from support.mq import echo, pack, write_key
from support.processes import eventually, free_port, run


@pytest.fixture(params=["tcp", "ipc", "inproc"])
def url(request, tmp_path_factory):
    names = {"tcp": f"127.0.0.1:{free_port()}", "ipc": tmp_path_factory.mktemp("s") / "é q", "inproc": "name"}
    return f"{request.param}://{names[request.param]}"


def test_frames_of_any_size_come_back(stage, url):
    client = stage.client(stage.server(url).on("echo", 3, echo).start())
    for size in (1, 1024, 1025, 8 << 20):
        data = random.Random(size).randbytes(size)
        call = client.call("echo", data, b"", b"end").ok()
        assert (call.data, call.sizes) == (data + b"end", [size + 3])
    assert client.call("echo", b"", b"", b"").ok().data is None
    eventually(lambda: stage.runtime.metric("ferry_mq_queued_bytes") == 0)


def test_a_call_to_a_server_that_never_existed_ends_even_without_a_timeout(stage, url):
    call = stage.client(url, timeout="none", connect_timeout="50ms").call("echo")
    assert call.wait() == "UNAVAILABLE"
    assert call.errors == [
        f"echo on {url}: no connection within 50ms (option connect_timeout), so the call was not sent"
    ]


def test_a_call_that_ended_while_unconnected_is_never_sent(stage, url):
    client, got = stage.client(url), []
    cancelled = client.call("note", b"cancelled")
    cancelled.cancel()
    assert (cancelled.wait(), client.call("note", b"late", timeout_ms=20).wait()) == ("CANCELLED", "TIMEOUT")
    waiting = client.call("note", b"waited")
    stage.server(url).on("note", 1, lambda reply, text: (got.append(text), reply.send())).start()
    waiting.ok()
    assert got == [b"waited"]


def test_it_reconnects_to_each_new_server(stage, url):
    client = stage.client(url)
    for round in range(1, 4):
        with mq.Server(stage.runtime, url).on("which", 0, mq.answer(round)).start():
            assert client.call("which").ok().data == pack(round)
        eventually(lambda round=round: stage.runtime.metric("ferry_mq_disconnects_total") == round)


def test_calls_end_when_the_connection_does(stage):
    with mq.Raw() as server:
        calls = [stage.client(server, timeout="none").call("wait") for _ in range(3)]
        for _ in calls:
            server.receive()
    assert [call.wait() for call in calls] == ["UNAVAILABLE"] * 3
    assert "may have run" in calls[0].errors[0]


def test_a_silent_server_ends_in_a_timeout_and_its_late_reply_is_ignored(stage):
    server = stage.raw()
    client = stage.client(server, timeout="100ms")
    assert client.call("ask").wait() == "TIMEOUT"
    first = client.call("ask", b"1", timeout_ms=60_000)
    while (late := server.receive())[3:] != [b"1"]:
        pass
    first.cancel()
    assert first.wait() == "CANCELLED"
    second = client.call("ask", timeout_ms=60_000)
    fresh = server.receive()
    server.send(*late[:3], b"late")
    server.send(*fresh, b"fresh")
    assert second.ok().data == b"fresh"
    assert stage.runtime.metric("ferry_mq_ignored_replies_total") == 1


def test_close_ends_the_calls_under_way(stage):
    for peer in (stage.raw(), f"tcp://127.0.0.1:{free_port()}"):
        client, done = stage.client(peer, timeout="none"), []
        calls = [client.call("wait", b"x" * 100_000, on_done=done.append) for _ in range(200)]
        assert client.close() == "OK"
        assert len(done) == 200 and {call.wait(0) for call in calls} == {"CANCELLED"}
        with pytest.raises(FerryError, match="CLOSED"):
            client.call("wait")


def test_releasing_the_runtime_closes_clients_and_servers():
    runtime, kept = Runtime(), []
    with mq.Server(runtime) as unstarted, mq.Server(runtime) as server, mq.Client(runtime, server.url) as client:
        unstarted.on("never", 0, echo)
        server.on("keep", 0, kept.append).start()
        call = client.call("keep")
        eventually(lambda: kept)
        runtime.release()
        assert call.wait(0) in ("CANCELLED", "UNAVAILABLE") and kept[0].send() == "CLOSED"
        assert (unstarted.destroyed, server.destroyed) == (["never"], ["keep"])
        with pytest.raises(FerryError, match="CLOSED"):
            unstarted.start()


@pytest.mark.parametrize(("option", "limit"), [("queue_size", 4), ("queue_bytes", 4000)])
def test_a_full_queue_gives_busy_until_calls_end(stage, option, limit):
    client = stage.client(f"tcp://127.0.0.1:{free_port()}", **{option: limit})
    calls = [client.call("wait", b"x" * 1000) for _ in range(4)]
    with pytest.raises(FerryError, match=f"BUSY: the queue is full .*option {option}"):
        client.call("wait", b"x" * 1000)
    calls[0].cancel()
    eventually(lambda: stage.runtime.metric("ferry_mq_queued_bytes", side="client") == 3000 and calls[0].wait())
    calls.append(client.call("wait", b"x" * 1000))


def test_a_server_that_stops_reading_bounds_memory_and_blocks_nothing(stage):
    server = stage.raw(rcvhwm=1, rcvbuf=4096)
    client = stage.client(server, queue_bytes="4MiB")
    first = client.call("ask")
    request = server.receive()
    with pytest.raises(FerryError, match="BUSY.*queue_bytes"):
        for _ in range(1000):
            assert client.call("fill", b"x" * (1 << 20), timeout_ms=5).wait() == "TIMEOUT"
    server.send(*request, b"answer")
    assert first.ok().data == b"answer"


def test_a_server_that_takes_no_bytes_is_given_up_after_dead_after(stage):
    client = stage.client(stage.raw(rcvhwm=1, rcvbuf=4096), dead_after="500ms", timeout="none")
    calls = [client.call("fill", b"x" * (1 << 16)) for _ in range(64)]
    assert calls[0].wait() == "UNAVAILABLE"
    assert "the connection ended" in calls[0].errors[0]


def test_calls_that_libzmq_has_no_room_for_follow_in_order(stage):
    server = stage.raw(rcvhwm=1, rcvbuf=4096)
    client, filler = stage.client(server), b"x" * 1000
    pending = client.call("first")
    server.receive()
    # Cancelled calls leave the client's queue, but stay in libzmq's and the kernel's.
    for _ in range(60):
        batch = [client.call("fill", filler, filler, filler, filler) for _ in range(100)]
        client.call("pause", timeout_ms=1).wait()
        del batch
    calls = [client.call("last", pack(i)) for i in range(100)]
    for i in range(100):
        while (request := server.receive())[2] != pack("last"):
            pass
        assert request[3] == pack(i)
        server.send(*request)
    assert [call.ok().data for call in calls] == [pack(i) for i in range(100)] and pending.wait(0) == "PENDING"


@pytest.mark.parametrize(
    ("dialect", "call", "error"),
    [
        ("0.4.4", ["PING", pack(None)], "INVALID: the payload count of ping is 0, not 1"),
        ("0.5.7", ["22"], "INVALID: the payload count of ping is 1, not 0"),
        ("0.4.4", ["END_SESSION", pack(5)], "INVALID: payload 0 of end_session: expected a string, found an int"),
        ("0.4.4", ["END_SESSION", b"raw"], "INVALID: payload 0 of end_session"),
        ("0.5.7", ["lookup", write_key("0.4.4"), pack(1)], "INVALID: .*field token_bytes is missing"),
        ("0.4.4", ["PNIG"], "INVALID: LMCache 0.4.4 has no operation 'PNIG'; the nearest is 'ping'"),
        ("0.4.4", ["negotiate_chunk_size", pack(1)], "INVALID: LMCache 0.4.4 has no operation"),
        ("0.5.7", ["subscribe_kv_events"], "UNSUPPORTED: .*stream"),
        ("plain", [""], "INVALID: a request type must"),
        ("plain", ["__lmcache_rpc_error__"], "INVALID: a request type must"),
        ("plain", ["9" * 20], "INVALID: request type 9+ is above"),
        ("plain", [None], "INVALID: request_type is NULL"),
        ("plain", ["many", *[b""] * 257], "INVALID: 257 payloads"),
        ("plain", ["large", b"x" * 1000, b"x" * 25], "INVALID: the call has 1025 bytes.*max_message"),
    ],
)
def test_a_bad_call_is_refused_before_anything_is_sent(stage, dialect, call, error):
    server = stage.raw()
    client = stage.client(server, dialect, max_message="1KiB")
    with pytest.raises(FerryError, match=error):
        client.call(*call)
    _pending = client.call("own.type")
    assert server.receive()[1:] == [pack(0), pack("own.type")]


@pytest.mark.parametrize(
    ("frames", "status", "cause"),
    [
        ([], "CORRUPT", "no valid type"),
        ([b"\xc1", pack(1)], "CORRUPT", "no valid type"),
        ([pack(22), pack(True)], "CORRUPT", "the reply is for ping"),
        ([pack(21)], "CORRUPT", "needs a value"),
        ([pack(21), pack("256")], "CORRUPT", "expected an int, found a string"),
        ([pack(21), pack(1) + b"\0"], "CORRUPT", "follow the value"),
        ([pack("__lmcache_rpc_error__")], "CORRUPT", "malformed error"),
        ([pack("__lmcache_rpc_error__"), pack({"code": "ok", "message": "a\nb"})], "INTERNAL", "a\\nb (ok)"),
        ([pack("get_chunk_size"), pack(1), *[b"extra"] * 500], "OK", ""),
    ],
)
def test_an_odd_reply_ends_its_call(stage, frames, status, cause):
    server = stage.raw()
    call = stage.client(server, "0.5.7").call("get_chunk_size")
    server.send(*server.receive()[:2], *frames)
    assert call.wait() == status and cause in call.errors[0]


def test_no_reply_stops_the_client(stage):
    server, rng = stage.raw(), random.Random(1)
    client = stage.client(server, max_message="1KiB")
    call = client.call("ask")
    identity, *request = server.receive()
    for _ in range(2000):
        noise = [rng.randbytes(rng.randrange(12)) for _ in range(rng.randrange(5))]
        server.send(identity, rng.choice([b"", pack("0"), pack(2**63), pack(-99), b"\xcf\0"]), *noise)
    server.send(identity, *request, b"fine")
    assert call.ok().data == b"fine"

    for size, status in [(1025, "INVALID"), (1 << 20, "INVALID"), (1024, "OK")]:
        call = client.call("large")
        while (request := server.receive())[2] != pack("large"):
            pass
        server.send(*request, b"x" * size)
        assert call.wait() == status and (status == "OK" or "max_message" in call.errors[0])


def test_a_peer_that_is_not_zeromq_ends_in_unavailable(stage):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        call = stage.client(f"tcp://127.0.0.1:{listener.getsockname()[1]}", connect_timeout="200ms").call("ask")
        listener.accept()[0].close()
        assert call.wait() == "UNAVAILABLE"


@pytest.mark.parametrize("kind", [mq.Client, mq.Server])
@pytest.mark.parametrize(
    ("address", "options", "error"),
    [
        *((f"{scheme}://127.0.0.1:1", {}, "UNSUPPORTED: transport") for scheme in ("udp", "ws", "pgm", "http")),
        *((f"tcp://{rest}", {}, "INVALID: the URL") for rest in ("", "127.0.0.1", ":1", "::1:1", "127.0.0.1:65536")),
        *((bad, {}, "INVALID: the URL") for bad in ("", "127.0.0.1:1", "ipc://", "ipc://*", "ipc://" + "x" * 108)),
        ("tcp://127.0.0.1:0;127.0.0.1:1", {}, "INVALID: the URL"),
        ("inproc://x", {"dialect": None}, "INVALID: option dialect is required"),
        ("inproc://x", {"dialect": None, "dialekt": "plain"}, "INVALID: .*nearest valid one is 'dialect'"),
        ("inproc://x", {"spin": "2ms"}, "INVALID: option spin must be at most 1ms"),
        ("inproc://x", {"dialect": "0.4.6"}, "INVALID: .*must be one of 0.4.4, 0.5.7, plain"),
    ],
)
def test_a_bad_url_or_option_is_refused(runtime, kind, address, options, error):
    with pytest.raises(FerryError, match=error):
        kind(runtime, address, **options)


def test_a_url_may_end_with_a_slash(runtime):
    assert mq.Server(runtime, "tcp://127.0.0.1:0/").url.rsplit(":", 1)[1].isdigit()


def test_a_client_cannot_use_a_wildcard(runtime):
    with pytest.raises(FerryError, match="INVALID: .*wildcard"):
        mq.Client(runtime, mq.ANY_PORT)


def test_threads_are_named_block_signals_sleep_when_idle_and_go_with_their_descriptors_on_close():
    run(sys.executable, __file__, env={"PYTHONPATH": ROOT / "tests"})


def test_a_program_that_the_host_starts_inherits_no_descriptor():
    def inherited():
        return subprocess.run(["ls", "/proc/self/fd"], close_fds=False, capture_output=True, check=True).stdout

    before = inherited()
    with Runtime() as runtime, mq.Server(runtime).on("echo", 0, echo).start() as server:
        client = mq.Client(runtime, server.url)
        client.call("echo").ok()
        assert inherited() == before


def check_resources():
    def held():
        return len(os.listdir("/proc/self/fd")), len(os.listdir("/proc/self/task"))

    def is_asleep():
        def activity():
            return {
                task: Path(f"/proc/self/task/{task}/schedstat").read_text()
                for task in set(os.listdir("/proc/self/task")) - {str(os.getpid())}
            }

        before = activity()
        time.sleep(0.05)
        return activity() == before

    with Runtime() as runtime:
        before = held()
        for address in [mq.ANY_PORT, "inproc://leak"] * 3:
            with mq.Server(runtime, address).pool("pool", 2).on("echo", 0, echo).start() as server:
                client = mq.Client(runtime, server.url)
                for _ in range(100):
                    client.call("echo").ok()
                eventually(is_asleep)
                for task in set(os.listdir("/proc/self/task")) - {str(os.getpid())}:
                    blocked = Path(f"/proc/self/task/{task}/status").read_text().split("SigBlk:")[1].split()[0]
                    assert Path(f"/proc/self/task/{task}/comm").read_text().startswith("ferry-")
                    assert int(blocked, 16) & 0x5002 == 0x5002, "SIGINT, SIGPIPE and SIGTERM must be blocked"
                client.release()
            eventually(lambda: held() == before)


if __name__ == "__main__":
    check_resources()
