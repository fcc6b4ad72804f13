"""Seeded mutation of sound inputs, and a server that sends whatever bytes it is given."""

import contextlib
import os
import random
import re
import socket
import threading
from collections import Counter

from .abi import FerryError

# FERRY_FUZZ=50 runs fifty times as many cases.
SCALE = int(os.environ.get("FERRY_FUZZ", "1"))

NUMBERS = [b"%d" % n for edge in (0, 2**16, 2**31, 2**32, 2**63, 2**64, 10**40) for n in (edge - 1, edge, edge + 1)]
PIECES = [bytes([byte]) for byte in b"\0\t\n\r \"#%&'*+,-./:;<=>?@[\\]{}\x7f\xff"]
PIECES += [word.encode() for word in ["é", "İ", "\u00a0", "😀", "..", "%00", "%ff", "\\ud800", "&#0;", "null", "1e9"]]


def mutate(rng, data):
    for _ in range(rng.choice([1, 1, 1, 2, 4])):
        start = rng.randint(0, len(data))
        end = min(start + rng.choice([0, 1, 1, 3, 20]), len(data))
        kind, numbers = rng.randrange(12), [number.span() for number in re.finditer(rb"\d+", data)]
        if kind < 3 and numbers:
            (start, end), new = rng.choice(numbers), rng.choice(NUMBERS)
        elif kind < 7:
            new = rng.choice(PIECES)
        elif kind < 9:
            new = bytes(byte ^ 1 << rng.randrange(8) for byte in data[start:end])
        elif kind < 11:
            new = data[start:end] * rng.choice([0, 0, 2, 300])
        else:
            end, new = len(data), b""
        data = data[:start] + new + data[end:]
    return data


def mutants(count, *seeds):
    """The seeds, and then `count` changed copies. Text stays text, without the NUL that would end a C string."""
    yield from seeds
    rng = random.Random(1)
    for _ in range(count * SCALE):
        seed = rng.choice(seeds)
        if isinstance(seed, str):
            yield mutate(rng, seed.encode()).decode(errors="ignore").replace("\0", "")
        else:
            yield mutate(rng, seed)


def check_all(cases, attempt, refusals):
    """attempt(case) gives a status, raises FerryError, or gives None for OK. Some must pass, and some be refused."""
    seen = Counter()
    for case in cases:
        try:
            status = attempt(case) or "OK"
        except FerryError as error:
            status = error.status
            assert status in refusals, f"{case!r:.2000} gave {error}"
        except AssertionError as error:
            error.add_note(f"case: {case!r:.2000}")
            raise
        assert status == "OK" or status in refusals, f"{case!r:.2000} gave {status}"
        seen[status] += 1
    assert 0 < seen["OK"] < seen.total(), seen


def http_reply(body=b"", status=200, **headers):
    lines = [f"HTTP/1.1 {status} Fuzz", "connection: close", f"content-length: {len(body)}"]
    lines += [f"{name}: {value}" for name, value in headers.items()]
    return "\r\n".join([*lines, "", ""]).encode() + body


class RawServer:
    """Takes one connection at a time. It answers with `reply`, which is bytes or a function of the request's head."""

    def __init__(self):
        self.reply, self._listener = b"", socket.create_server(("127.0.0.1", 0))
        self.host = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                with self._listener.accept()[0] as connection, contextlib.suppress(OSError):
                    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self.serve(connection)

    def serve(self, connection):
        with connection.makefile("rb") as stream:
            head = b""
            while (line := stream.readline()).strip():
                head += line
            if length := re.search(rb"content-length: (\d+)", head):
                stream.read(int(length[1]))
        if head:
            connection.sendall(self.reply(head) if callable(self.reply) else self.reply)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
