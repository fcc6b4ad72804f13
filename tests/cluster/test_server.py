"""The embedded server, as an HTTP client sees it."""

import contextlib
import http.client
import json
import random
import select
import socket
import ssl
import time
from pathlib import Path

import pytest

from support.abi import FerryError
from support.cluster import Cluster, Watch
from support.processes import accepts, eventually, first_quick_result, free_port

JSON = "application/json"


def port_of(server):
    return int(server.url.rsplit(":", 1)[1])


def ask(server, method, target, body=b"", content_type=JSON, **headers):
    """The status and JSON of a reply, from the listener if there is one."""
    if not server.url:
        status, reply = server.answer(method, target, body, content_type, headers.get("Authorization"))
        return status, json.loads(reply or "null")
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port_of(server), timeout=60)) as connection:
        connection.request(method, target, body, headers | ({"Content-Type": content_type} if content_type else {}))
        response = connection.getresponse()
        assert (response.getheader("Content-Type"), response.getheader("Cache-Control")) == (JSON, "no-store")
        return response.status, json.loads(response.read() or "null")


def post(server, **members):
    return ask(server, "POST", "/set", json.dumps(members).encode())


def connect(server):
    return socket.create_connection(("127.0.0.1", port_of(server)), timeout=60)


def read_to_end(connection):
    received = b""
    with contextlib.suppress(ConnectionResetError):
        while data := connection.recv(1 << 20):
            received += data
    return received


def mounted(runtime, **options):
    return Cluster.serve(runtime, None, allow_unauthenticated=True, **options)


@pytest.fixture(params=["http://127.0.0.1:0", None], ids=["listening", "mounted"])
def serve(runtime, request):
    return lambda **options: Cluster.serve(runtime, request.param, allow_unauthenticated=True, **options)


def test_replies_match_those_recorded_from_tensorrt_llm(runtime):
    servers = Cluster.serve(runtime), mounted(runtime)
    exchanges = json.loads((Path(__file__).parent / "exchanges.json").read_text())
    assert len(exchanges) == 82
    for exchange in exchanges:
        time.sleep(exchange.get("sleep_before_ms", 0) / 1000)
        sent, expected = exchange["request"], exchange["response"]
        target, body = f"{sent['path']}?{sent['query']}", (sent["body"] or "").encode()
        for server in servers:
            reply = ask(server, sent["method"], target, body, sent.get("content_type"))
            assert reply == (expected["status"], expected["body"]), exchange["note"]


def test_malformed_input_gets_a_4xx_without_a_result_and_changes_nothing(serve):
    server = serve()
    bodies = [
        "",
        "{",
        "[]",
        '["k"]',
        "null",
        '{"key":"k"}x',
        "{}",
        '{"key":1}',
        '{"key":null}',
        '{"key":""}',
        "[" * 9999,
    ]
    members = ['"value":1', '"ttl":1.5', '"ttl":"soon"', '"ttl":[]', f'"ttl":{10**400}', '"overwrite_if_exists":2']
    # The server's clock is its own business, and a lone surrogate could not be listed afterwards.
    members += ['"expire_time":0', '"expire_time":1900000000', '"value":"\\ud800"', '"key":"\\udc00"']
    bodies += [f'{{"key":"k",{member}}}' for member in members]
    cases = [(422, "POST", "/set", body.encode(), JSON) for body in bodies]
    cases += [(422, "POST", "/set", b'{"key":"\xff"}', JSON)]
    cases += [(422, "POST", "/set", b'{"key":"k"}', kind) for kind in (None, "text/plain")]
    queries = ["/get", "/get?key=", "/expire?key=k", "/expire?key=k&ttl=x", "/expire?key=k&ttl=nan", "/get_prefix"]
    queries += [f"/get_prefix?key_prefix=&keys_only={word}" for word in ("", "2", "-1", "1.0", "null")]
    cases += [(422, "GET", query, b"", None) for query in queries] + [(422, "DELETE", "/delete", b"", None)]
    cases += [
        (405, "GET", "/set", b"", None),
        (405, "POST", "/get?key=k", b"", None),
        (405, "GET", "/delete", b"", None),
    ]
    cases += [(404, "GET", path, b"", None) for path in ("/", "/watch", "//get", "/get/")]
    for expected, *request in cases:
        status, reply = ask(server, *request)
        assert (status, list(reply)) == (expected, ["error"]), request
    assert ask(server, "GET", "/get_prefix?key_prefix=") == (400, {"result": {}})


def test_input_is_coerced_as_tensorrt_llm_does(serve):
    server = serve()
    for ttl, overwrite in ("500", "true"), (500.0, 1), (2**70, "on"), (None, True):
        assert post(server, key="k", value=str(ttl), ttl=ttl, expire_time=None, overwrite_if_exists=overwrite)[0] == 200
        assert ask(server, "GET", "/get?key=other&key=k") == (200, {"result": str(ttl)})
    assert ask(server, "POST", "/set", b'{"key":"a","key":"%zz","value":null}')[0] == 200
    assert ask(server, "GET", "/get?key=%zz") == (400, {"result": ""})
    assert ask(server, "HEAD", "/expire?key=k&ttl=0")[0] == 405
    assert ask(server, "GET", f"/expire?key=k&ttl={-(10**30)}") == (200, {"result": True})
    assert server.value("k") is None


def test_mangled_requests_never_give_a_5xx(runtime):
    server, rng = mounted(runtime), random.Random(3)
    samples = [
        (b"POST", b"/set", b'{"key":"a\\u00e9","value":"v","ttl":50,"expire_time":-1,"overwrite_if_exists":true}'),
        (b"GET", b"/expire?key=a%C3%A9&ttl=50", b""),
        (b"GET", b"/ferry/v1/watch?key_prefix=a&cursor=1f-18446744073709551615", b""),
    ]

    def mangle(data):
        data = bytearray(data)
        for _ in range(rng.choice([0, 0, 0, 1, 3])):
            at = rng.randrange(len(data) + 1)
            data[at : at + rng.randrange(3)] = rng.choice([b"", b"9" * 30, b"-", b"%", bytes([rng.randrange(1, 256)])])
        return bytes(data)

    replies = [server.answer(*map(mangle, rng.choice(samples)), JSON) for _ in range(2000)]
    assert {status for status, _ in replies} == {200, 400, 404, 405, 422}
    assert all(len(json.loads(body)) == 1 for _, body in replies)


def test_an_expired_key_is_absent_for_whichever_operation_comes_first(runtime):
    server = mounted(runtime)
    probes = {
        "get": lambda key: server.get(key).wait() == "NOT_FOUND",
        "list": lambda key: server.listing(key) == {},
        "expire": lambda key: server.expire(key, 60).wait() == "NOT_FOUND",
        "delete": lambda key: server.delete(key).wait() == "NOT_FOUND",
        "create": lambda key: server.set(key, "new", create_only=True).wait() == "OK",
    }
    with Watch(server, "") as watch:
        assert watch.batch() == []
        for key, is_absent in probes.items():
            server.set(key, "v", 0.001).ok()
            time.sleep(0.001)
            assert is_absent(key), key
        expected = [(kind, key, "v") for key in probes for kind in ("SET", "DELETE")]
        assert watch.batch() == [*expected, ("SET", "create", "new")]
    assert runtime.metric("ferry_cluster_expired_total") == 5


def test_keys_and_bytes_are_limited(runtime, serve):
    server = serve(max_keys=2, max_bytes=100, max_body="1KiB")
    assert post(server, key="a", value="x" * 49)[0] == post(server, key="b", value="x" * 49)[0] == 200
    assert (runtime.metric("ferry_cluster_keys"), runtime.metric("ferry_cluster_bytes")) == (2, 100)
    for expected, option, key, size in (
        (429, "max_keys", "c", 0),
        (429, "max_bytes", "a", 50),
        (413, "max_body", "a", 1024),
    ):
        status, reply = post(server, key=key, value="y" * size, overwrite_if_exists=True)
        assert status == expected and option in reply["error"]
    assert server.set("c", "").wait() == "BUSY"
    assert server.listing("") == dict.fromkeys("ab", "x" * 49)
    server.set("a", "y" * 49, 0.001).ok()
    eventually(lambda: post(server, key="c", value="x" * 49)[0] == 200)
    server.release()
    assert (runtime.metric("ferry_cluster_keys"), runtime.metric("ferry_cluster_bytes")) == (0, 0)


def test_a_body_of_unstated_length_and_a_head_are_limited(runtime):
    server = Cluster.serve(runtime, max_body="1KiB")
    chunked = b"POST /set HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n" + (b"400\r\n" + b" " * 1024 + b"\r\n") * 2
    for request, status in (
        (chunked, b"413"),
        (b"GET / HTTP/1.1\r\nX: " + b"x" * 200_000, b"431"),
        (b"\1\2\r\n", b"400"),
    ):
        with connect(server) as connection:
            with contextlib.suppress(ConnectionError):
                connection.sendall(request)
            assert connection.recv(12).split()[1] == status


def test_idle_and_slow_connections_are_closed(runtime):
    server = Cluster.serve(runtime, idle_timeout="1s")
    server.set("big", "x" * 2**20).ok()
    silent, idle, half_body, deaf, dripping = (connect(server) for _ in range(5))
    idle.sendall(b"GET /get?key=k HTTP/1.1\r\n\r\n")
    half_body.sendall(b"POST /set HTTP/1.1\r\nContent-Length: 10\r\n\r\n{")
    deaf.sendall(b"GET /get?key=big HTTP/1.1\r\n\r\n" * 100)
    with pytest.raises(ConnectionError):
        dripping.sendall(b"GET /get?key=")
        for _ in range(2000):
            dripping.sendall(b"k")
            time.sleep(0.02)
    eventually(lambda: runtime.metric("ferry_cluster_connections") == 0)
    assert read_to_end(silent) == b""
    assert read_to_end(half_body).startswith(b"HTTP/1.1 408")
    assert len(read_to_end(deaf)) < 100 * 2**20
    for connection in silent, idle, half_body, deaf, dripping:
        connection.close()


def test_a_long_poll_outlasts_the_idle_timeout_and_other_prefixes_traffic(runtime):
    server = Cluster.serve(runtime, idle_timeout="1s", max_history=200)
    first = ask(server, "GET", "/ferry/v1/watch?key_prefix=a")[1]["result"]
    assert (first["snapshot"], first["events"]) == (True, [])
    target = f"/ferry/v1/watch?key_prefix=a&cursor={first['cursor']}&wait_ms=60000"
    with connect(server) as connection:
        connection.sendall(f"GET {target} HTTP/1.1\r\nConnection: close\r\n\r\n".encode())
        eventually(lambda: runtime.metric("ferry_cluster_http_requests_total") == 2)
        time.sleep(1.2)
        for n in range(20):
            server.set("b", n).ok()
        server.set("a", "v").ok()
        update = json.loads(read_to_end(connection).split(b"\r\n\r\n")[1])["result"]
    assert (update["snapshot"], update["events"]) == (False, [["a", "v"]])
    assert ask(server, "GET", target)[1]["result"] == update | {"snapshot": True}


def test_connections_are_limited(runtime):
    server = Cluster.serve(runtime, max_connections=1)
    with connect(server):
        eventually(lambda: runtime.metric("ferry_cluster_connections") == 1)
        with connect(server) as second:
            assert b"max_connections" in read_to_end(second)
    eventually(lambda: runtime.metric("ferry_cluster_connections") == 0)
    assert post(server, key="k")[0] == 200


def test_the_refusal_of_a_connection_waits_for_its_request(runtime):
    server = Cluster.serve(runtime, max_connections=1, idle_timeout="1h")
    with connect(server):
        eventually(lambda: runtime.metric("ferry_cluster_connections") == 1)

        def ask_late():
            with connect(server) as second:
                is_early = bool(select.select([second], [], [], 0.2)[0])
                second.sendall(b"GET /get?key=k HTTP/1.1\r\n\r\n")
                return is_early, read_to_end(second)[:12]

        # A client that is silent for a second gets the reply in any case.
        assert first_quick_result(ask_late, seconds=1) == (False, b"HTTP/1.1 429")
        client = Cluster(runtime, server.url, timeout="90s")
        assert {client.set("k", "v" * 100_000, create_only=True).wait() for _ in range(20)} == {"BUSY"}


def test_a_mounted_long_poll_replies_before_its_request_times_out(runtime):
    server = mounted(runtime, timeout="4s")
    first = ask(server, "GET", "/ferry/v1/watch?key_prefix=")[1]["result"]
    target = f"/ferry/v1/watch?key_prefix=&cursor={first['cursor']}&wait_ms=60000"
    assert ask(server, "GET", target) == (200, {"result": first | {"snapshot": False}})


def test_a_token_guards_every_route(serve):
    server = serve(token="s3cret")
    server.set("k", "v").ok()
    routes = [("POST", "/set"), ("GET", "/get"), ("DELETE", "/delete"), ("GET", "/expire"), ("GET", "/get_prefix")]
    for method, path in *routes, ("GET", "/ferry/v1/watch"):
        for headers in {}, *({"Authorization": given} for given in ("Bearer s3cre", "Bearer S3CRET", "Basic s3cret")):
            assert ask(server, method, f"{path}?key=k&ttl=0&key_prefix=", **headers)[0] == 401
    assert ask(server, "GET", "/get?key=k", Authorization="bearer s3cret") == (200, {"result": "v"})


def test_tls(runtime, authority):
    certificate, key = authority.issue("cluster")
    server = Cluster.serve(runtime, "https://127.0.0.1:0", cert_file=certificate, key_file=key, token="s3cret")
    client = Cluster(runtime, server.url, ca_bundle=authority.bundle, token="s3cret")
    with Watch(client, "") as watch:
        client.set("k", "v").ok()
        assert watch.take(1) == [("SET", "k", "v")]
    context = ssl.create_default_context(cafile=authority.bundle)
    with contextlib.closing(http.client.HTTPSConnection("127.0.0.1", port_of(server), context=context)) as python:
        python.request("GET", "/get?key=k", headers={"Authorization": "Bearer s3cret"})
        assert python.getresponse().read() == b'{"result":"v"}'
    untrusting = Cluster(runtime, server.url, token="s3cret").get("k")
    assert untrusting.wait() == "UNAVAILABLE" and "ca_bundle" in untrusting.errors[0]
    denied = Cluster(runtime, server.url, ca_bundle=authority.bundle, token="wr0ng").get("k")
    assert denied.wait() == "DENIED" and "wr0ng" not in denied.errors[0]
    with pytest.raises(FerryError, match="INVALID.*not a usable pair"):
        Cluster.serve(runtime, "https://127.0.0.1:0", cert_file=certificate, key_file=authority.issue("other")[1])


def test_an_open_bind_needs_a_token_or_consent(runtime):
    # The port is taken, so a bind that the guard lets through fails, and nothing ever listens beyond loopback.
    with Cluster.serve(runtime) as holder:
        url = f"http://0.0.0.0:{port_of(holder)}"
        with pytest.raises(FerryError, match="INVALID.*not a loopback address.*token"):
            Cluster.serve(runtime, url)
        with pytest.raises(FerryError, match="INVALID.*token.*not empty"):
            Cluster.serve(runtime, url, token="")
        for options in {"token": "t"}, {"allow_unauthenticated": True}:
            with pytest.raises(FerryError, match="IO.*in use"):
                Cluster.serve(runtime, url, **options)


@pytest.mark.parametrize("url", [None, "http://127.0.0.1:0"])
def test_mounted_routes_need_a_token_or_consent(runtime, url):
    server = Cluster.serve(runtime, url)
    with pytest.raises(FerryError, match="INVALID.*token.*allow_unauthenticated"):
        server.answer("POST", "/set", b'{"key": "k"}', JSON)
    assert server.value("k") is None


@pytest.mark.parametrize(
    "url, cause",
    [
        ("127.0.0.1:0", "starts with http"),
        ("etcd://127.0.0.1:0", "not etcd://"),
        ("https://127.0.0.1:0", "cert_file"),
        ("http://router:0", "IP address or localhost"),
        ("http://127.0.0.1:99999", "host:port"),
        ("http://127.0.0.1:0/path", "host:port"),
    ],
)
def test_a_bad_url_is_refused(runtime, url, cause):
    with pytest.raises(FerryError, match=f"INVALID.*{cause}"):
        Cluster.serve(runtime, url)


def test_close_frees_the_port_and_ends_connections(runtime):
    port = free_port()
    server = Cluster.serve(runtime, f" HTTP://localhost:{port}/ ", allow_unauthenticated=True)
    assert server.url == f"http://127.0.0.1:{port}"
    with connect(server) as connection:
        eventually(lambda: runtime.metric("ferry_cluster_connections") == 1)
        assert server.close() == "OK"
        assert (read_to_end(connection), accepts(port)) == (b"", False)
    with pytest.raises(FerryError, match="CLOSED"):
        server.answer("GET", "/get?key=k")
    assert post(Cluster.serve(runtime, server.url), key="k")[0] == 200
