"""Proxies, certificates, addresses and throttling."""

import base64
import contextlib
import select
import socket
import threading
import time

import pytest

from support.abi import FerryError
from support.certs import Authority
from support.minio import DOMAIN
from support.processes import eventually, free_port
from support.proxy import Proxy, Reply

URL = "s3://anonymous@bucket"
LOGIN = "Basic " + base64.b64encode(b"me:p@ss").decode()


def found(exchange):
    exchange.send(Reply(200, {"etag": '"1"'}, b"v"))


def keys(count):
    return [f"k{i}" for i in range(count)]


def tunnel_to(port):
    def relay(exchange):
        if exchange.headers.get("proxy-authorization") != LOGIN:
            return exchange.send(Reply(407))
        exchange.answered = exchange.close_connection = True
        with socket.create_connection(("127.0.0.1", port)) as server:
            exchange.wfile.write(b"HTTP/1.1 200 Connection established\r\n\r\n")
            other = {server: exchange.connection, exchange.connection: server}
            while data := (source := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                other[source].sendall(data)

    return relay


@pytest.mark.parametrize("variable", ["http_proxy", "HTTP_PROXY", "ALL_PROXY"])
def test_plain_http_goes_to_the_proxy_unless_it_is_excepted(open_kv, setenv, variable):
    with Proxy(rule=found) as proxy, Proxy(rule=found) as server:
        # 127.1 is loopback, but only to the resolver.
        endpoint = f"http://127.1:{server.port}"
        setenv(**{variable: f"http://me:p%40ss@127.0.0.1:{proxy.port}"}, HTTPS_PROXY="socks5://unused")
        open_kv(URL, endpoint=endpoint).exists("a b").ok()
        assert [(s.path, s.headers["proxy-authorization"]) for s in proxy.seen] == [(f"{endpoint}/bucket/a%20b", LOGIN)]
        for options in [{"proxy": "None"}, {"resolve": "127.0.0.1"}, {"endpoint": server.endpoint}]:
            open_kv(URL, **({"endpoint": endpoint} | options)).exists("k").ok()
        setenv(NO_PROXY="other.test, 127.1")
        open_kv(URL, endpoint=endpoint).exists("k").ok()
        assert [(s.path, s.headers["proxy-authorization"]) for s in server.seen] == [("/bucket/k", None)] * 4


def test_tls_is_tunnelled_and_checked_against_the_bundle(minio_tls, open_kv, setenv, aws_file, tmp_path):
    url, host = f"s3://{minio_tls.new_bucket()}", f"{DOMAIN}:{minio_tls.port}"
    with Proxy(rule=tunnel_to(minio_tls.port)) as proxy:

        def put():
            request = open_kv(url, addressing="virtual", endpoint=f"https://{host}").put({"k": b"v"})
            return f"{request.wait()}: {request.errors[0]}"

        setenv(**minio_tls.client_env, HTTPS_PROXY=f"me:p%40ss@127.0.0.1:{proxy.port}")
        assert put() == "OK: "
        assert [(seen.method, seen.path) for seen in proxy.seen] == [("CONNECT", f"{url[5:]}.{host}")]
        setenv(AWS_CA_BUNDLE=None)
        assert "UnknownIssuer" in put()
        setenv(REQUESTS_CA_BUNDLE=Authority(tmp_path / "unrelated").bundle)
        assert "be in REQUESTS_CA_BUNDLE" in put()
        aws_file("config", f"[default]\nca_bundle = {minio_tls.ca_bundle}")
        assert put() == "OK: "
        setenv(HTTPS_PROXY=f"http://me:wrong-password@127.0.0.1:{proxy.port}")
        text = put()
        assert text.startswith("DENIED") and "the proxy refused with HTTP 407" in text and "wrong-password" not in text


@pytest.mark.parametrize("url", ["socks5://me:secret@127.0.0.1:1", "https://127.0.0.1:1", "http://a b"])
def test_a_proxy_that_cannot_be_used_is_not_bypassed(open_kv, setenv, url):
    with pytest.raises(FerryError, match="INVALID: .*option proxy must be of the form"):
        open_kv(URL, proxy=url)
    with Proxy(rule=found) as server:
        setenv(http_proxy=url)
        request = open_kv(URL, endpoint=f"http://127.1:{server.port}").exists("k")
        assert (request.wait(), server.seen) == ("INVALID", [])
        assert "http_proxy must be of the form" in request.errors[0] and "secret" not in request.errors[0]


@pytest.fixture
def fleet():
    """Four addresses of one endpoint."""
    port = free_port()
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(Proxy(rule=found, host=f"127.0.0.{n}", port=port)) for n in range(2, 6)]


@pytest.fixture
def open_fleet(fleet, open_kv):
    addresses = {"endpoint": f"http://{DOMAIN}:{fleet[0].port}", "resolve": ",".join(node.host for node in fleet)}
    return lambda **options: open_kv(URL, **addresses, **options)


def found_once(exchange):
    """So that each request has to choose an address."""
    exchange.send(Reply(200, {"etag": '"1"', "connection": "close"}, b"v"))


def test_connections_spread_evenly_over_the_addresses(fleet, open_fleet):
    for node in fleet:
        node.rule = lambda exchange: (exchange.hold(), found(exchange))
    request = open_fleet().exists(*keys(16))
    eventually(lambda: sum(len(node.seen) for node in fleet) == 16)
    assert [len(node.connections) for node in fleet] == [4] * 4
    for node in fleet:
        node.release()
    request.ok()


@pytest.mark.parametrize(
    ("fault", "chances"),
    [
        (lambda exchange: exchange.reset(), 1),
        (lambda exchange: exchange.stall(), 1),
        (lambda exchange: exchange.fail(500, "InternalError"), 3),
    ],
)
def test_an_address_that_fails_is_avoided(fleet, open_fleet, fault, chances):
    for node in fleet:
        node.rule = found_once
    fleet[1].rule = fault
    open_fleet(max_connections=1, stall_timeout="2s").exists(*keys(40)).ok()
    assert len(fleet[1].seen) == chances
    assert all(len(node.seen) >= 10 for node in fleet if node is not fleet[1])


def test_a_silent_address_is_avoided_even_if_callers_give_up_first(fleet, open_fleet):
    for node in fleet:
        node.rule = found_once
    fleet[1].rule = lambda exchange: exchange.stall()
    kv = open_fleet()
    for key in keys(30):
        request = kv.exists(key)
        eventually(lambda: request.wait(1) == "OK" or fleet[1].held.acquire(blocking=False))  # noqa: B023
        request.cancel()
        request.wait()
    assert len(fleet[1].seen) == 3


@pytest.mark.parametrize("is_silent", [False, True])
def test_an_address_that_does_not_accept_costs_no_attempt(fleet, open_fleet, is_silent):
    for node in fleet:
        node.rule = found_once
    fleet[1].stop()
    with contextlib.ExitStack() as stack:
        if is_silent:
            # The kernel drops what does not fit in the backlog.
            address = (fleet[1].host, fleet[1].port)
            stack.enter_context(socket.create_server(address, backlog=0))
            stack.enter_context(socket.create_connection(address))
        open_fleet(max_attempts=1, max_connections=1, connect_timeout="60s").exists(*keys(12)).ok()


def test_when_every_address_has_failed_all_are_still_tried(fleet, open_fleet):
    kv = open_fleet(max_attempts=1)
    for node in fleet:
        node.stop()
    request = kv.exists("k")
    assert request.wait() == "UNAVAILABLE" and "refused" in request.errors[0]
    fleet[2].start()
    kv.exists("k").ok()


def test_concurrency_backs_off_under_503_and_recovers(runtime, open_kv):
    with Proxy(rule=lambda exchange: exchange.fail(503, "SlowDown")) as server:
        kv = open_kv(URL, endpoint=server.endpoint, max_connections=16, max_attempts=100, retry_delay="5ms")
        request = kv.exists(*keys(16))
        eventually(lambda: runtime.metric("ferry_store_connections_withheld") == 15)
        # Requests that were sent under a higher limit must be over.
        eventually(lambda: runtime.metric("ferry_resource_in_use", resource="connections") <= 1)
        server.rule = lambda exchange: (exchange.hold(), found(exchange))
        server.await_held()
        assert not server.held.acquire(timeout=0.5), "a second request came while the limit was one"
        server.release()
        request.ok()
        eventually(lambda: kv.exists(*keys(16)).ok() and runtime.metric("ferry_store_connections_withheld") == 0)
        together = threading.Barrier(16, timeout=60)
        server.rule = lambda exchange: (together.wait(), found(exchange))
        kv.exists(*keys(16)).ok()


def test_a_store_with_little_room_is_not_flooded(runtime, open_kv):
    room = threading.Semaphore(4)

    def serve(exchange):
        if not room.acquire(blocking=False):
            return exchange.fail(503, "SlowDown")
        time.sleep(0.005)
        room.release()
        found(exchange)

    with Proxy(rule=serve) as server, open_kv(URL, endpoint=server.endpoint, max_attempts=100) as kv:
        request = kv.exists(*keys(600))
        eventually(lambda: runtime.metric("ferry_store_connections_withheld") >= 48)
        request.ok()
        assert runtime.metric("ferry_store_throttled_total") > 0
    eventually(lambda: runtime.metric("ferry_store_connections_withheld") == 0)
