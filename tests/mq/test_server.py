import random
import re
import socket
import threading
import time
from collections import Counter, defaultdict
from urllib.parse import urlsplit

import pytest

from support import mq
from support.abi import FerryError, captured_log, lib
from support.mq import answer, echo, pack, unpack
from support.processes import eventually

AFFINITY = lib.FERRY_MQ_POOL_AFFINITY


def dropped(stage, reason):
    return stage.runtime.metric("ferry_mq_dropped_messages_total", reason=reason)


@pytest.mark.parametrize("url", ["tcp://127.0.0.1:0", "tcp://127.0.0.1:*", "TCP://localhost:0"])
def test_binding_port_zero_reports_the_port(stage, url):
    server = stage.server(url).on("echo", 1, echo).start()
    port = re.fullmatch(r"tcp://127\.0\.0\.1:([1-9]\d*)", server.url)[1]
    assert stage.client(f"tcp://localhost:{port}").call("echo", b"hi").ok().data == b"hi"


def test_an_address_is_held_until_close_returns(stage, tmp_path_factory):
    for url in (mq.ANY_PORT, f"ipc://{tmp_path_factory.mktemp('s')}/q", "inproc://held"):
        first = stage.server(url)
        with pytest.raises(FerryError, match="CONFLICT: .*in use"):
            stage.server(first.url)
        assert first.close() == "OK"
        stage.server(first.url)


@pytest.mark.parametrize("host", ["*", "0.0.0.0"])
def test_an_open_bind_needs_consent(stage, host):
    # The port is taken, so a bind that the guard lets through fails, and nothing ever listens beyond loopback.
    with mq.Server(stage.runtime, "tcp://127.0.0.1:0") as holder:
        url = holder.url.replace("127.0.0.1", host)
        with pytest.raises(FerryError, match="INVALID.*not a loopback address.*allow_unauthenticated"):
            mq.Server(stage.runtime, url)
        with pytest.raises(FerryError, match="in use"):
            mq.Server(stage.runtime, url, allow_unauthenticated=True)


def test_binding_does_not_delete_a_file(stage, tmp_path_factory):
    file = tmp_path_factory.mktemp("s") / "weights"
    file.write_text("precious")
    with pytest.raises(FerryError, match="CONFLICT: .*not a socket"):
        stage.server(f"ipc://{file}")
    with pytest.raises(FerryError, match="IO: .*Not a directory"):
        stage.server(f"ipc://{file}/q")
    assert file.read_text() == "precious"


def test_the_set_up_is_validated_and_can_be_amended(stage):
    server = stage.server(dialect="0.4.4").pool("cpu")

    def refused(error, step, *arguments):
        with pytest.raises(FerryError, match=error):
            step(*arguments)

    refused("INVALID: the server has no handlers", server.start)
    refused("CONFLICT: there already is a pool 'cpu'", server.pool, "cpu")
    refused("INVALID: a pool has 1 to 1024 threads", server.pool, "none", 0)
    refused("INVALID: kind is 2", server.pool, "odd", 1, 2)
    refused("INVALID: the payload count of lookup is 2, not 1", server.on, "LOOKUP", 1, echo)
    refused("INVALID: .*nearest is 'lookup'", server.on, "LOKUP", 2, echo)
    server.on("PING", 0, answer(True), "gpu")
    refused("CONFLICT: ping already has a handler", server.on, "12", 0, echo)
    refused("INVALID: the handler of ping needs pool 'gpu'", server.start)
    early = stage.client(server, "0.4.4").call("PING")
    server.pool("gpu").start()
    assert early.ok().data == pack(True)
    refused("INVALID: the server has already started", server.start)
    refused("INVALID: the server has already started", server.on, "NOOP", 0, echo)
    assert server.close() == "OK"
    assert server.destroyed == ["LOOKUP", "LOKUP", "12", "NOOP", "PING"]


@pytest.mark.parametrize("dialect", ["0.4.4", "0.5.7", "plain"])
@pytest.mark.parametrize("pool", [None, "pool"])
def test_every_failure_reaches_our_client_with_its_cause(stage, dialect, pool):
    server = stage.server(dialect=dialect, max_message="1KiB").pool("pool")
    server.on("my.drop", 0, lambda _: None, pool).on("my.echo", 1, echo, pool)
    server.on("my.large", 0, lambda reply: reply.send(b"x" * 1025), pool)
    for name in ("get_chunk_size", "noop", "my.fail", "700"):
        server.on(name, 0, lambda reply: reply.fail("DENIED", "not you"), pool)
    client = stage.client(server.start(), dialect)
    cases = [
        *(([name], "DENIED", "the server says: not you") for name in ("get_chunk_size", "noop", "my.fail", "700")),
        (["my.drop"], "INTERNAL", "without answering"),
        (["my.large"], "INTERNAL", "the reply has 1025 bytes"),
        (["my.unknown"], "UNSUPPORTED", "no handler for my.unknown"),
        (["701"], "UNSUPPORTED", "no handler for type 701"),
        (["my.echo"], "INVALID", "the payload count of my.echo is 1, not 0"),
        (["my.echo", b"x" * 1025], "INVALID", "the call has 1025 bytes"),
    ]
    for arguments, status, cause in cases:
        call = client.call(*arguments)
        assert (call.wait(), call.data) == (status, None) and cause in call.errors[0]
    assert client.call("my.echo", b"still here").ok().data == b"still here"
    assert stage.runtime.metric("ferry_mq_failed_calls_total") == len(cases)


def test_an_old_client_gets_a_typed_failure_for_a_wrong_payload_count(stage):
    client = stage.raw(stage.server(dialect="0.4.4").on("PING", 0, answer(True)).start())
    client.send(pack(5), pack(12), pack("extra"))
    error = {"code": "invalid", "operation": "ping", "message": "the payload count of ping is 0, not 1"}
    assert [unpack(frame) for frame in client.receive()] == [5, 12, False, error]


def test_a_client_of_the_wrong_dialect_is_told_so(stage):
    server = stage.server(dialect="0.5.7").on("ping", 1, answer(True)).start()
    with captured_log(lib.FERRY_LOG_WARN) as log:
        call = stage.client(server, "0.4.4").call("ping")
        hint = "looks like LMCache 0.4.4, but the server's dialect is 0.5.7"
        assert call.wait() == "UNSUPPORTED" and hint in call.errors[0] and hint in log[0]


def test_deferred_calls_are_answered_in_any_order_and_only_once(stage):
    kept = []
    client = stage.client(stage.server().on("later", 0, kept.append).start())
    calls = [client.call("later") for _ in range(50)]
    eventually(lambda: len(kept) == 50)
    kept[0].release()
    assert calls[0].wait() == "INTERNAL"
    for i in range(49, 0, -1):
        assert calls[i].wait(0) == "PENDING" and kept[i].fail("OK", "not a failure") == "INVALID"
        assert (kept[i].send(pack(i)), kept[i].send(b"again"), kept[i].fail("IO", None)) == ("OK", "INVALID", "INVALID")
        assert calls[i].ok().data == pack(i)


def test_a_normal_pool_runs_as_many_handlers_at_once_as_it_has_threads(stage):
    entered = []
    server = stage.server().pool("pool", 3).on("block", 1, stage.stuck(entered), "pool").on("echo", 0, echo)
    client = stage.client(server.start())
    calls = [client.call("block", pack(i)) for i in range(10)]
    client.call("echo").ok()
    eventually(lambda: len(entered) >= 3)
    assert client.call("echo").ok() and len(entered) == 3
    stage.gate.set()
    assert [call.ok().data for call in calls] == [pack(i) for i in range(10)]


def test_an_affinity_pool_keeps_each_client_on_one_thread_in_order_and_spreads_them(stage):
    seen = defaultdict(list)

    def note(reply, client, number):
        seen[client].append((threading.get_native_id(), unpack(number)))
        reply.send()

    server = stage.server().pool("pool", 4, AFFINITY).on("a", 2, note, "pool").on("b", 2, note, "pool").start()
    clients = [stage.client(server) for _ in range(8)]
    calls = [client.call("ab"[n % 2], pack(i), pack(n)) for n in range(50) for i, client in enumerate(clients)]
    assert {call.wait() for call in calls} == {"OK"}
    for notes in seen.values():
        assert notes == [(notes[0][0], n) for n in range(50)]
    assert list(Counter(notes[0][0] for notes in seen.values()).values()) == [2] * 4


def test_a_new_client_takes_the_place_of_one_that_has_gone(stage):
    server = stage.server("inproc://churn").pool("pool", 2, AFFINITY)
    server.on("where", 0, lambda reply: reply.send(pack(threading.get_native_id())), "pool").start()
    resident = stage.client(server)
    home = resident.call("where").ok().data

    def visit():
        with mq.Client(stage.runtime, server.url) as visitor:
            worker = visitor.call("where").ok().data
        time.sleep(0.02)
        return worker

    # If departed clients still counted, visitors would take turns. libzmq closes in the background, so some may.
    eventually(lambda: all(visit() != home for _ in range(6)))
    assert resident.call("where").ok().data == home


def test_a_burst_at_a_small_queue_is_answered_in_full(stage):
    client = stage.client(stage.server(queue_size=1).pool("pool").on("echo", 0, echo, "pool").start())
    assert {call.wait() for call in [client.call("echo") for _ in range(5000)]} <= {"OK", "BUSY"}


def test_a_stuck_pool_refuses_its_overflow_and_holds_up_nothing_else(stage):
    server = stage.server(queue_size=5).pool("stuck").pool("free").on("block", 0, stage.stuck([]), "stuck")
    client = stage.client(server.on("pooled", 0, echo, "free").on("inline", 0, echo).start())
    calls = [client.call("block") for _ in range(8)]
    assert [call.wait() for call in calls[5:]] == ["BUSY"] * 3 and "queue_size" in calls[5].errors[0]
    assert client.call("pooled").ok() and client.call("inline").ok()
    stage.gate.set()
    assert [call.wait() for call in calls[:5]] == ["OK"] * 5


def test_a_stuck_affinity_worker_does_not_fill_the_others_queues(stage):
    server = stage.server(queue_size=2).pool("pool", 2, AFFINITY)
    server.on("block", 0, stage.stuck([]), "pool").on("echo", 0, echo, "pool").start()
    hog = stage.client(server)
    calls = [hog.call("block") for _ in range(3)]
    assert calls[2].wait() == "BUSY"
    stage.client(server).call("echo").ok()


def test_a_slow_inline_handler_holds_up_only_other_inline_handlers(stage):
    entered, kept = [], []
    server = stage.server().pool("pool").on("pooled", 0, echo, "pool").on("later", 0, kept.append)
    client = stage.client(server.on("slow", 0, stage.stuck(entered)).on("quick", 0, echo).start())
    for _ in range(2):
        stage.gate.clear(), entered.clear(), kept.clear()
        deferred, slow, quick = client.call("later"), client.call("slow"), client.call("quick")
        eventually(lambda: entered)
        kept[0].send()
        assert deferred.ok() and client.call("pooled").ok() and client.call("unknown").wait() == "UNSUPPORTED"
        assert (slow.wait(0), quick.wait(0)) == ("PENDING", "PENDING")
        stage.gate.set()
        assert slow.ok() and quick.ok()


@pytest.mark.parametrize("size", [1000, 1 << 20])
def test_a_client_that_never_reads_is_bounded_and_holds_up_nobody(stage, size):
    server = stage.server(max_unread=1000, queue_bytes="8MiB", linger="10ms")
    server.on("get", 0, lambda reply: reply.send(bytes(size))).start()
    deaf, client = stage.raw(server, rcvhwm=1, rcvbuf=4096), stage.client(server)

    def overflow():
        for uid in range(200):
            deaf.send(pack(uid), pack("get"))
        return dropped(stage, "unread")

    eventually(overflow, 90)
    eventually(lambda: stage.runtime.metric("ferry_mq_queued_calls") == 0)
    assert stage.runtime.metric("ferry_mq_queued_bytes") <= 8 << 20
    assert client.call("get").ok().data == bytes(size)
    assert server.close() == "OK"
    eventually(lambda: stage.runtime.metric("ferry_mq_queued_bytes") == 0)


@pytest.mark.parametrize("dialect", ["0.4.4", "0.5.7"])
def test_no_message_stops_the_server(stage, dialect):
    server = stage.server(dialect=dialect, max_message="64KiB").on("lookup", 2, answer(None))
    client, rng = stage.raw(server.on("my.echo", 1, echo).start(), rcvhwm=0), random.Random(1)
    parts = [b"", b"\xc1", b"\xdd\xff\xff\xff\xff", b"\x91" * 5000, mq.write_key(dialect), pack(None), pack(-(2**63))]
    for _ in range(3000):
        frames = [rng.choice([*parts, rng.randbytes(3), *[pack(rng.randrange(40))] * 5]) for _ in range(6)]
        client.send(*frames[: rng.randrange(1, 7)])
    client.send(pack("many"), pack("my.echo"), *[b""] * 5000)
    client.send(pack("last"), pack("my.echo"), b"alive")
    replies = {}
    while pack("last") not in replies:
        uid, *replies[uid] = client.receive()
    assert replies[pack("last")][1] == b"alive" and unpack(replies[pack("many")][1])["code"] == "invalid"
    assert dropped(stage, "malformed") > 100

    port = urlsplit(server.url).port
    greeting = b"\xff" + bytes(8) + b"\x7f\x03\x01" + b"NULL".ljust(52, b"\0")
    ready = b"\x04\x1c\x05READY\x0bSocket-Type\0\0\0\x06DEALER"
    for start in [b"", b"GET / HTTP/1.1\r\n\r\n", greeting, greeting + ready, greeting + ready + b"\x02\x7f"] * 10:
        with socket.create_connection(("127.0.0.1", port)) as connection:
            connection.sendall(start + rng.randbytes(200))

    ours = stage.client(server, dialect)
    large = ours.call("my.echo", bytes(1 << 20))
    assert large.wait() == "INVALID" and "the call has 1048576 bytes" in large.errors[0]
    assert ours.call("my.echo", b"alive").ok().data == b"alive"


def test_close_lets_running_handlers_answer_and_fails_the_rest(stage):
    entered, kept = [], []
    server = stage.server().pool("pool").on("block", 1, stage.stuck(entered), "pool").on("later", 0, kept.append)
    client = stage.client(server.start())
    running, queued, deferred = client.call("block", b"done"), client.call("block", b"never"), client.call("later")
    eventually(lambda: entered and kept)
    closer = threading.Thread(target=server.close)
    closer.start()
    for refused in (queued, queued.wait() and client.call("later")):
        assert refused.wait() == "UNAVAILABLE" and "it is closing" in refused.errors[0]
    assert closer.is_alive() and not server.destroyed
    stage.gate.set()
    closer.join()
    assert running.ok().data == b"done" and len(entered) == 1 and sorted(server.destroyed) == ["block", "later"]
    assert deferred.wait() == "UNAVAILABLE" and "it is closing" in deferred.errors[0]
    assert kept[0].send(b"late") == "CLOSED"


@pytest.mark.parametrize("pool", [None, "pool"])
def test_close_inside_a_handler_is_pending(stage, pool):
    server = stage.server().pool("pool")
    server.on("quit", 0, lambda reply: reply.send(server.close().encode()), pool).start()
    assert stage.client(server).call("quit").ok().data == b"PENDING"
    assert server.close() == "OK"


@pytest.mark.parametrize(("pool", "outcome"), [(None, b"WOULD_DEADLOCK"), ("pool", b"OK")])
def test_only_a_pool_handler_may_wait_for_a_request(stage, pool, outcome):
    server, inner = stage.server().pool("pool").on("echo", 0, echo), []
    client = stage.client(server)

    def relay(reply):
        inner.append(client.call("echo"))
        reply.send(inner[0].wait().encode())

    server.on("relay", 0, relay, pool).start()
    assert client.call("relay").ok().data == outcome
    inner[0].ok()


def test_a_reply_to_a_client_that_has_gone_is_counted(stage):
    kept = []
    server = stage.server().on("later", 0, kept.append).start()
    with mq.Client(stage.runtime, server.url) as client:
        _calls = [client.call("later") for _ in range(3000)]
        eventually(lambda: len(kept) == 3000)
    eventually(lambda: kept.pop().send() == "OK" and dropped(stage, "gone"))
