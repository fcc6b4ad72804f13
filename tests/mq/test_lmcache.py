"""Against the real LMCache 0.4.4 and 0.5.7, in both directions."""

import functools
import json
import random
import re
import signal
from pathlib import Path

import pytest

from support import lmcache, processes
from support.abi import FerryError
from support.mq import Ext, answer, pack, unpack
from support.processes import accepts, eventually, example, free_port, run

PEER = Path(__file__).with_name("lmcache_peer.py")
OTHER = {"0.4.4": "0.5.7", "0.5.7": "0.4.4"}


def peer(version, *arguments):
    return json.loads(run(*lmcache.command(PEER, *arguments), env=lmcache.environment(version)).stdout.splitlines()[-1])


@functools.cache
def operations(version):
    """name: (payloads, reply), from the release's own type annotations."""
    return {
        name: ([bytes.fromhex(payload) for payload in frames["payloads"]], bytes.fromhex(frames["reply"]))
        for name, frames in peer(version, "describe").items()
    }


def real_client(version, url, calls):
    """What each call gave: its value, or the text of the RuntimeError. The peer checks that its threads survive."""
    calls = json.dumps([(name, [payload.hex() for payload in payloads]) for name, payloads in calls])
    return [o.get("raised") or unpack(bytes.fromhex(o["value"])) for o in peer(version, "client", url, calls)]


def start_real_server(version):
    port = free_port()
    url = f"tcp://127.0.0.1:{port}"
    server = processes.Server(lmcache.command(PEER, "server", url), lambda: accepts(port), lmcache.environment(version))
    server.url = url
    return server


@pytest.fixture(scope="module", params=OTHER)
def version(request):
    return request.param


@pytest.fixture(scope="module")
def real_server(version):
    with start_real_server(version) as server:
        yield server


def test_their_client_calls_every_operation(stage, version):
    table, got = operations(version), {}
    assert len(table) == {"0.4.4": 22, "0.5.7": 36}[version]
    server = stage.server(dialect=version).pool("normal", 2).pool("affine", 2, 1)
    for index, (name, (payloads, value)) in enumerate(table.items()):

        def handler(reply, *frames, name=name, value=value):
            got[name] = list(frames)
            reply.send(value)

        server.on(name.upper(), len(payloads), handler, [None, "normal", "affine"][index % 3])
    outcomes = real_client(version, server.start().url, [(name, payloads) for name, (payloads, _) in table.items()])
    assert outcomes == [unpack(value) for _, value in table.values()]
    assert got == {name: payloads for name, (payloads, _) in table.items()}


def test_our_client_calls_every_operation(stage, version, real_server):
    client = stage.client(real_server, version)
    for name, (payloads, value) in operations(version).items():
        if name != "clear":
            assert unpack(client.call(name, *payloads).ok().data or pack(None)) == unpack(value), name


def failure_in_the_old_dialect(name, value):
    if name in ("get_chunk_size", "noop", "ping"):
        return {"get_chunk_size": None, "noop": "", "ping": False}[name]
    if name.startswith("query"):
        return 0
    return [] if "lookup_pre" in name else value and [b"", False]


@pytest.mark.parametrize("fault", ["fails", "drops the reply", "answers with a wrong type", "is missing"])
def test_their_client_gets_a_prompt_failure_and_survives_a_handler_that(stage, version, fault):
    table = operations(version)
    handlers = {
        "fails": lambda reply, *_: reply.fail("IO", "disk on fire"),
        "drops the reply": lambda *_: None,
        "answers with a wrong type": answer(Ext(9, b"?")),
    }
    server = stage.server(dialect=version).on("own.type", 0, answer(1))
    for name, (payloads, _) in table.items() if fault in handlers else ():
        server.on(name, len(payloads), handlers[fault])
    outcomes = real_client(version, server.start().url, [(name, payloads) for name, (payloads, _) in table.items()])
    if version == "0.4.4":
        assert outcomes == [failure_in_the_old_dialect(name, unpack(value)) for name, (_, value) in table.items()]
    else:
        cause = {"fails": "(io): disk on fire", "is missing": "(operation_not_enabled)"}.get(fault, "(internal)")
        assert all(f"{name!r} {cause}" in outcome for name, outcome in zip(table, outcomes, strict=True)), outcomes


def test_their_client_is_told_of_a_wrong_payload_type(stage, version):
    server = stage.server(dialect=version).on("query_prefetch_status", 1, answer(7)).start()
    wrong, right = real_client(version, server.url, [("query_prefetch_status", [pack(v)]) for v in (5, "r1")])
    assert right == 7
    assert wrong == 0 if version == "0.4.4" else "expected a string, found an int" in wrong


def test_their_client_of_the_other_release_survives_and_runs_nothing(stage, version):
    ran = []
    server = stage.server(dialect=OTHER[version])
    for name, (payloads, _) in operations(OTHER[version]).items():
        server.on(name, len(payloads), lambda *_, name=name: ran.append(name))
    calls = [(name, operations(version)[name][0]) for name in ("ping", "get_chunk_size", "noop", "clear", "lookup")]
    assert real_client(version, server.start().url, calls) == [None] * 5
    assert not ran


def test_their_client_is_released_when_our_server_closes(stage, version):
    server, kept = stage.server(dialect=version), []
    server.on("noop", 0, lambda reply: (kept.append(reply), server.close())).start()
    [outcome] = real_client(version, server.url, [("noop", [])])
    assert outcome == "" if version == "0.4.4" else "(unavailable)" in outcome


def test_their_silence_ends_as_a_timeout(stage, version, real_server):
    client = stage.client(real_server, version)
    assert client.call("end_session", pack("raise"), timeout_ms=200).wait() == "TIMEOUT"
    if version == "0.4.4":
        assert client.call("clear", timeout_ms=200).wait() == "TIMEOUT"
    else:
        for missing in (client.call("clear", pack(True)), client.call("own.type")):
            assert missing.wait() == "UNSUPPORTED" and "is not enabled on this server" in missing.errors[0]
    client.call("noop").ok()


def test_whatever_our_client_lets_through_their_server_decodes(stage, version, real_server):
    client, rng, sent = stage.client(real_server, version, timeout="30s"), random.Random(1), []
    for name, (payloads, _) in operations(version).items():
        # Only LMCache can judge the inside of an IPC wrapper or an object key.
        if payloads and name != "clear" and not re.search("^(cb_)?register_kv_cache$|p2p", name):
            for _ in range(60):
                frames = [bytearray(payload) for payload in payloads]
                victim = rng.choice(frames)
                victim[rng.randrange(len(victim))] = rng.randrange(256)
                try:
                    sent.append(client.call(name, *frames))
                except FerryError as error:
                    assert error.status == "INVALID"
    assert len(sent) > 100
    for call in sent:
        call.ok()


def test_calls_end_when_their_server_is_killed_and_resume_when_it_is_back(stage, version):
    with start_real_server(version) as server:
        client = stage.client(server, version, timeout="none")
        lost = client.call("end_session", pack("raise"))
        client.call("noop").ok()
        server.stop()
        assert lost.wait() == "UNAVAILABLE"
        waiting = client.call("noop")
        server.start()
        waiting.ok()


def test_the_example_client_calls_their_server(version, real_server):
    done = run(example("mq_client"), real_server.url, "--dialect", version)
    assert done.stdout == "PING: true\nGET_CHUNK_SIZE: 300\nNOOP: text\n"


def test_the_example_server_serves_their_client_and_ours(version):
    port, dialect = free_port(), [] if version == "0.4.4" else ["--dialect", version]
    url = f"tcp://127.0.0.1:{port}"
    with processes.Server([example("mq_server"), url, *dialect], lambda: accepts(port)) as server:
        calls = [(name, operations(version)[name][0]) for name in ("ping", "get_chunk_size", "noop", "end_session")]
        assert real_client(version, url, calls) == [True, 256, "OK", None]
        assert run(example("mq_client"), url, *dialect).stdout == "PING: true\nGET_CHUNK_SIZE: 256\nNOOP: OK\n"
        server.process.send_signal(signal.SIGTERM)
        eventually(lambda: server.process.poll() is not None)
        assert (server.process.returncode, server.output()) == (0, f"listening on {url}\nended session text\n")
