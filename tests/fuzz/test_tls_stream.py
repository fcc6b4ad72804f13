"""Ferry's own TLS stream, fed OpenSSL's records in pieces of any size, whole or damaged."""

import contextlib
import random
import ssl
import time

import pytest

from support.fuzz import SCALE, RawServer, http_reply, mutate
from support.kv import Kv, noise


class TlsServer(RawServer):
    """`flight` says which of its sends is damaged, if any."""

    def serve(self, connection):
        incoming, outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        tls, rng, reply = self.context.wrap_bio(incoming, outgoing, server_side=True), self.rng, self.reply
        damaged, flights = self.flight, 0

        def flush():
            nonlocal flights
            if not (data := outgoing.read()):
                return
            if flights == damaged:
                at = rng.choice([0, rng.randrange(len(data))])
                data = data[:at] + mutate(rng, data[at : at + 40]) + data[at + 40 :]
            flights += 1
            while data:
                size = rng.randint(1, 1 << rng.randrange(19))
                connection.sendall(data[:size])
                data = data[size:]
                time.sleep(1e-5)

        def until_done(step):
            while True:
                with contextlib.suppress(ssl.SSLWantReadError):
                    return step()
                flush()
                # A damaged length can leave both sides waiting.
                connection.settimeout(0.05 if flights > damaged >= 0 else None)
                incoming.write(data) if (data := connection.recv(1 << 16)) else incoming.write_eof()

        until_done(tls.do_handshake)
        until_done(tls.read)
        while reply:
            size = rng.randint(1, 1 << rng.randrange(16))
            tls.write(reply[:size])
            reply = reply[size:]
        flush()


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3], ids=lambda v: v.name)
def test_a_body_arrives_exactly_or_not_at_all(runtime, authority, version):
    rng, failures = random.Random(1), 0
    with TlsServer() as server:
        server.context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        server.context.load_cert_chain(*authority.issue("fuzz"))
        server.context.minimum_version = server.context.maximum_version = version
        options = {"ca_bundle": authority.bundle, "max_attempts": 1, "hedge": "false", "breaker_failures": 0}
        patient = {"connect_timeout": "60s", "stall_timeout": "60s"}
        kv = Kv(runtime, "s3://anonymous@b", endpoint=f"https://{server.host}", **options, **patient)
        for case in range(150 * SCALE):
            # With no checksum, only TLS can notice the damage.
            data = noise(rng.randint(1, 1 << rng.randrange(20)), case)
            server.reply, server.rng, server.flight = http_reply(data), random.Random(case), rng.randint(-1, 2)
            room = bytearray(len(data))
            get = kv.get({"k": room})
            if get.wait() == "OK":
                assert room == data, case
            else:
                assert get.wait() == "UNAVAILABLE" and server.flight >= 0, (case, get.errors)
                failures += 1
    assert failures > 30
