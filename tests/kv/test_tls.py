"""The TLS stream against OpenSSL. The conformance suite runs it against Go's."""

import ssl

import pytest

from support.kv import MIB, Kv, noise
from support.proxy import Proxy, Reply


class TlsMock(Proxy):
    def __init__(self, rule, context):
        super().__init__(rule=rule)
        self._listener.socket = context.wrap_socket(self._listener.socket, server_side=True)


@pytest.fixture
def serve(runtime, authority, tmp_path):
    # So many names that the certificate takes several records.
    certificate, key = authority.issue("mock", *(f"name-{i}.of-a-long-list.localhost" for i in range(900)))
    servers = []

    def serve(rule, version=ssl.TLSVersion.TLSv1_3):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(certificate, key)
        context.minimum_version = context.maximum_version = version
        servers.append(TlsMock(rule, context))
        endpoint = f"https://127.0.0.1:{servers[-1].port}"
        return Kv(runtime, "s3://anonymous@b", endpoint=endpoint, ca_bundle=authority.bundle, max_attempts=1)

    yield serve
    for server in servers:
        server.stop()


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3], ids=lambda v: v.name)
def test_records_of_any_size_in_both_directions(serve, version):
    stored = []

    def rule(exchange):
        if exchange.method == "PUT":
            stored.append(exchange.body)
            return exchange.send(Reply())
        exchange.send(Reply(200, {"content-length": len(stored[-1])}))
        start, size = 0, 1
        while start < len(stored[-1]):
            exchange.wfile.write(stored[-1][start : start + size])
            start, size = start + size, size * 7 % 40009

    kv = serve(rule, version)
    for size in (1, 16384, 16385, 3 * MIB + 1):
        kv.put({"k": noise(size)}).ok()
        assert kv.read("k", size) == stored[-1] == noise(size)


@pytest.mark.parametrize("ending", ["cut", "close_notify", "forged record"])
def test_a_body_that_ends_badly_is_an_error(serve, ending):
    def rule(exchange):
        exchange.send(Reply(200, {}, noise(MIB)), upto=1000)
        if ending == "close_notify":
            exchange.connection.unwrap()
        elif ending == "forged record":
            super(ssl.SSLSocket, exchange.connection).sendall(b"\x17\x03\x03\x00\x20" + bytes(32))
            exchange.connection.recv(1)

    request = serve(rule).get({"k": bytearray(MIB)})
    assert request.wait() == "UNAVAILABLE"
    assert ("cannot decrypt" in request.errors[0]) == (ending == "forged record")


def test_a_server_that_does_not_speak_tls_is_an_error(runtime):
    with Proxy(rule=lambda exchange: exchange.send(Reply())) as plain:
        request = Kv(runtime, "s3://anonymous@b", endpoint=f"https://127.0.0.1:{plain.port}").ping()
        assert request.wait() == "UNAVAILABLE" and "cannot connect" in request.errors[0]
