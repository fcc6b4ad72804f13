"""The HTTP client, with servers that misbehave or go away."""

import base64
import json
from pathlib import Path

import pytest

from support.abi import FerryError
from support.cluster import Cluster, Watch
from support.processes import free_port
from support.relay import Relay


@pytest.mark.parametrize(
    "status, body, outcome",
    [
        (200, b'{"result":"v","extra":1}', b"v"),
        (400, b'{"result":""}', b""),
        (200, b'{"result":""}', b""),
        (400, b'{"result":null}', "NOT_FOUND"),
        (200, b'{"result":null}', "NOT_FOUND"),
        (400, b'{"error":"the cause"}', "INVALID"),
        (422, b'{"detail":[{"msg":"the cause"}]}', "INVALID"),
        (403, b"the cause", "DENIED"),
        (404, b"the cause", "UNSUPPORTED"),
        (429, b"the cause", "BUSY"),
        (500, b'{"result":null,"error":"the cause"}', "UNAVAILABLE"),
        (200, b"<html>the cause", "CORRUPT"),
        (200, b'["the cause"]', "CORRUPT"),
        (200, b'{"result":["the cause"]}', "CORRUPT"),
    ],
)
def test_the_result_decides_and_not_the_status(runtime, http_server, status, body, outcome):
    request = Cluster(runtime, http_server(lambda *_: (status, body))).get("k")
    assert (request.data if request.wait() == "OK" else request.wait()) == outcome
    if b"the cause" in body:
        assert "the cause" in request.errors[0] and f"HTTP {status}" in request.errors[0]


def test_requests_are_those_that_tensorrt_llm_serves(runtime, http_server):
    seen = []

    def record(method, target, body, headers):
        seen.append((method, target, body and json.loads(body), headers["Content-Type"]))
        return 200, b'{"result":{"a":null,"b":""}}' if "prefix" in target else b'{"result":true}'

    client = Cluster(runtime, http_server(record) + "/under/")
    client.set("a b", "v", 1.001, create_only=True).ok()
    client.expire("a+b", 0.001).ok()
    client.delete("a&b").ok()
    assert client.listing("", keys_only=True) == {"b": ""}
    assert seen == [
        (
            "POST",
            "/under/set",
            {"key": "a b", "value": "v", "ttl": 2, "overwrite_if_exists": False},
            "application/json",
        ),
        ("GET", "/under/expire?key=a%2Bb&ttl=1", b"", None),
        ("DELETE", "/under/delete?key=a%26b", b"", None),
        ("GET", "/under/get_prefix?key_prefix=&keys_only=1", b"", None),
    ]


def test_only_calls_that_keep_their_answer_are_repeated(runtime, http_server):
    replies = []
    client = Cluster(runtime, http_server(lambda *_: replies.pop(0)))
    for call, outcome in [
        (lambda: client.set("k", "v"), "OK"),
        (lambda: client.expire("k", 60), "OK"),
        (lambda: client.set("k", "v", create_only=True), "UNAVAILABLE"),
        (lambda: client.delete("k"), "UNAVAILABLE"),
    ]:
        replies[:] = [(502, b""), (200, b'{"result":true}')]
        assert call().wait() == outcome


def test_a_reply_is_limited(runtime):
    server = Cluster.serve(runtime)
    server.set("k", "v" * 2000).ok()
    request = Cluster(runtime, server.url, max_reply="1KiB").get_prefix("")
    assert request.wait() == "BUSY" and "max_reply" in request.errors[0]


def test_a_watch_starts_again_after_a_reply_that_is_too_large(runtime):
    port = free_port()
    with Cluster.serve(runtime, f"http://127.0.0.1:{port}") as server, Relay(port) as relay:
        watch = Watch(Cluster(runtime, f"http://127.0.0.1:{relay.port}", max_reply="1KiB"), "", report_after=0)
        assert watch.batch() == []
        relay.cut()
        assert watch.next().wait() == "UNAVAILABLE"
        server.set("k", "v" * 2000).ok()
        server.set("k", "small").ok()
        relay.restore()
        assert watch.next(timeout_ms=30_000).ok().entries[0].data == b"small"

        server.set("k", "v" * 2000).ok()
        assert watch.next().wait() == "BUSY"
        server.delete("k").ok()
        assert watch.take(1) == [("DELETE", "k", "small")]


@pytest.mark.parametrize("option", ["ca_bundle", "cert_file"])
def test_a_key_that_is_passed_in_place_of_a_path_stays_out_of_the_error(runtime, authority, option):
    certificate, key = authority.issue("cluster")
    pem = Path(key).read_text()
    options = {"cert_file": certificate, "key_file": key}
    for value in pem, pem.replace("\n", "\\n"), base64.b64encode(pem.encode()).decode():
        with pytest.raises(FerryError, match=f"INVALID.*{option}.*not a path") as refusal:
            Cluster(runtime, f"etcd://127.0.0.1:{free_port()}", **options | {option: value})
        assert value[80:90] not in str(refusal.value)


def test_many_requests_share_few_connections(runtime):
    server = Cluster.serve(runtime)
    client = Cluster(runtime, server.url, max_connections=2, timeout="90s")
    assert {request.wait() for request in [client.set(n, n) for n in range(300)]} == {"OK"}
    assert runtime.metric("ferry_cluster_connections") <= 2


def test_a_connection_that_has_gone_dead_is_replaced(runtime):
    port = free_port()
    with Cluster.serve(runtime, f"http://127.0.0.1:{port}"), Relay(port) as relay:
        client = Cluster(runtime, f"http://127.0.0.1:{relay.port}")
        client.set("k", "v", 600).ok()
        relay.cut()
        relay.restore()
        assert client.set("k", "v", create_only=True).wait() == "CONFLICT"
        relay.mute()
        client.expire("k", 2).ok()


@pytest.mark.parametrize("history", ["4MiB", 0])
def test_a_watch_reports_an_outage_and_then_catches_up(runtime, history):
    port = free_port()
    with Cluster.serve(runtime, f"http://127.0.0.1:{port}", max_history=history) as server, Relay(port) as relay:
        server.set("same", "1").ok()
        server.set("gone", "1").ok()
        client = Cluster(runtime, f"http://127.0.0.1:{relay.port}")
        watch = Watch(client, "", report_after=0)
        assert len(watch.batch()) == 2
        relay.cut()
        assert watch.next().wait() == "UNAVAILABLE"
        relay.restore()
        assert watch.batch() == []

        relay.cut()
        assert watch.next().wait() == "UNAVAILABLE"
        server.set("brief", "1").ok()
        server.delete("brief").ok()
        server.delete("gone").ok()
        relay.restore()
        brief = [("SET", "brief", "1"), ("DELETE", "brief", "1")] if history else []
        assert watch.batch() == [*brief, ("DELETE", "gone", "1")]


def test_a_watch_does_not_mistake_a_new_server_for_the_old_one(runtime):
    port = free_port()
    with Relay(port) as relay, Cluster(runtime, f"http://127.0.0.1:{relay.port}") as client:
        with Cluster.serve(runtime, f"http://127.0.0.1:{port}") as server:
            server.set("same", "1").ok()
            server.set("old", "1").ok()
            watch = Watch(client, "", report_after="90s")
            assert len(watch.batch()) == 2
            relay.cut()
        with Cluster.serve(runtime, f"http://127.0.0.1:{port}") as server:
            server.set("new", "1").ok()
            server.set("same", "1").ok()
            relay.restore()
            assert watch.batch() == [("DELETE", "old", "1"), ("SET", "new", "1")]


def test_a_failed_poll_is_not_an_empty_listing(runtime, http_server):
    replies = [(200, b'{"result":{"k":"v"}}'), (400, b'{"error":"bad"}')]
    url = http_server(lambda _, target, *__: (404, b"") if "watch" in target else replies[0])
    client = Cluster(runtime, url, poll_interval="10ms")
    watch = Watch(client, "")
    assert watch.batch() == [("SET", "k", "v")]
    replies.reverse()
    assert watch.next().wait() == "INVALID"
    replies.reverse()
    assert watch.batch() == []


def test_a_refused_watch_says_so_at_once(runtime):
    server = Cluster.serve(runtime, token="t")
    client = Cluster(runtime, server.url)
    with Watch(client, "", report_after="1h") as watch:
        assert watch.next().wait() == "DENIED"
    assert runtime.metric("ferry_cluster_http_denied_total") >= 1


@pytest.mark.parametrize(
    "url, options, cause",
    [
        ("127.0.0.1:1", {}, "starts with"),
        ("redis://127.0.0.1:1", {}, "not redis://"),
        ("http://", {}, "host:port"),
        ("http://127.0.0.1:port", {}, "host:port"),
        ("etcd://127.0.0.1:1,", {}, "host:port"),
        ("etcd://::1:2379", {}, "IPv6"),
        ("etcd://root:s3cret@127.0.0.1:1", {}, "pass them as options"),
        ("http://127.0.0.1:1", {"token": "s3cret\r\nX: y"}, "printable"),
        ("etcd://root:s3cret", {}, "host:port"),
        ("http://127.0.0.1:1/a b;password=s3cret", {}, "URL"),
        ("http://127.0.0.1:1", {"shared_lease": True}, "unknown cluster option"),
        ("etcd://127.0.0.1:1", {"password": "s3cret"}, "go together"),
        ("etcd://127.0.0.1:1", {"ca_bundle": "/missing"}, "ca_bundle"),
    ],
)
def test_a_bad_url_or_option_is_refused(runtime, url, options, cause):
    with pytest.raises(FerryError, match=f"INVALID.*{cause}") as refusal:
        Cluster(runtime, url, **options)
    assert "s3cret" not in str(refusal.value)


def test_a_token_that_was_meant_for_tls_is_not_sent_in_the_clear(runtime, authority):
    with pytest.raises(FerryError, match="INVALID.*ca_bundle.*https://"):
        Cluster(runtime, "http://127.0.0.1:1", ca_bundle=authority.bundle, token="t")


def test_only_a_server_answers_requests(runtime):
    with pytest.raises(FerryError, match="UNSUPPORTED"):
        Cluster(runtime, f"http://127.0.0.1:{free_port()}").answer("GET", "/get?key=k")
