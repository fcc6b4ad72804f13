"""Each way to copy and to receive, whichever this processor would choose."""

import ctypes
import itertools
import mmap
import random
from types import SimpleNamespace

import pytest

from support.abi import Runtime, ffi
from support.kv import KIB, MIB, Kv, noise
from support.paged import restore
from support.processes import eventually

SIZE = 6 * MIB + 13


@pytest.mark.parametrize("kind", ["s3", "s3_tls_virtual", "ram_cache"])
@pytest.mark.parametrize(("copy", "receive"), list(itertools.product(["streaming", "plain"], ["direct", "buffered"])))
def test_any_spans_get_exactly_their_bytes(request, kind, copy, receive):
    store, rng = request.getfixturevalue(f"{kind}_store"), random.Random(1)
    runtime = Runtime(copy=copy, receive=receive)
    kv = Kv(runtime, store.url, **store.options)
    kv.put({"key": noise(SIZE)}).ok()
    for count in 1, 2, 9, 40, 300:
        cuts = [0, *sorted(rng.sample(range(1, SIZE), count - 1)), SIZE]
        rooms = [bytearray(b"<" + bytes(end - start) + b">") for start, end in itertools.pairwise(cuts)]
        kv.get({"key": [memoryview(room)[1:-1] for room in rooms]}).ok()
        assert b"".join(room[1:-1] for room in rooms) == noise(SIZE)
        assert {(room[0], room[-1]) for room in rooms} == {(ord("<"), ord(">"))}
    assert runtime.metric("ferry_kv_reads_total", checksum="verified") == 5


@pytest.fixture
def runtime():
    with Runtime(receive="direct") as runtime:
        yield runtime


@pytest.fixture
def kv(open_kv):
    kv = open_kv()
    kv.put({"key": noise(MIB)}).ok()
    return kv


def read_into(room, kv, call):
    if call == "get":
        return kv.get({"key": room})
    bases = ffi.new("void *[]", [ffi.from_buffer(room) + layer * MIB // 2 for layer in range(2)])
    ones = dict.fromkeys(["planes", "block_count", "block_tokens", "chunk_tokens", "heads"], 1)
    fields = {"struct_size": ffi.sizeof("ferry_paged_cache"), "bases": bases, "layers": 2, "head_bytes": MIB // 2}
    return restore(kv, SimpleNamespace(c=ffi.new("ferry_paged_cache *", fields | ones)), ["key"], [0])


@pytest.mark.parametrize("call", ["get", "restore"])
def test_a_tier_is_filled_from_what_the_kernel_wrote(runtime, kv, open_kv, ram_folder, proxy, call):
    stack = open_kv(**{"tier.ram": f"cache://{ram_folder}", "tier.ram.max_bytes": "2MiB"})
    for _ in range(2):
        room = bytearray(MIB)
        assert read_into(room, stack, call).ok() and room == noise(MIB)
        eventually(lambda: runtime.metric("ferry_kv_tier_items_total", operation="fill", result="ok"))
    assert proxy.count("GET") == 1


@pytest.mark.parametrize("has_tier", [False, True])
@pytest.mark.parametrize("call", ["get", "restore"])
def test_it_is_the_kernel_that_writes(kv, open_kv, ram_folder, proxy, call, has_tier):
    """It stops at a page that cannot be written, where a copy would crash. The retry is refused, as it would copy."""
    ranges = []

    def rule(exchange):
        ranges.append(exchange.headers["range"])
        exchange.send(exchange.fetch()) if len(ranges) == 1 else exchange.fail(403, "AccessDenied")

    proxy.rule = rule
    room = mmap.mmap(-1, MIB)
    last = ctypes.addressof(ctypes.c_char.from_buffer(room, MIB - 64 * KIB))
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(last), 64 * KIB, mmap.PROT_READ) == 0
    if has_tier:
        kv = open_kv(**{"tier.ram": f"cache://{ram_folder}", "tier.ram.max_bytes": "2MiB"})
    assert "AccessDenied" in read_into(room, kv, call).errors[0]
    resumed_at = int(ranges[1].removeprefix("bytes=").partition("-")[0])
    assert MIB // 2 < resumed_at <= MIB - 64 * KIB
    assert room[:resumed_at] == noise(MIB)[:resumed_at]


@pytest.mark.parametrize(("header", "connections"), [({}, 1), ({"connection": "close"}, 4)])
def test_the_connection_is_used_again_unless_the_server_ends_it(runtime, kv, proxy, header, connections):
    ports = set()

    def rule(exchange):
        ports.add(exchange.client_address)
        reply = exchange.fetch()
        reply.headers |= header
        exchange.send(reply)

    proxy.rule = rule
    assert [kv.read("key", MIB) for _ in range(4)] == [noise(MIB)] * 4
    assert (len(ports), runtime.metric("ferry_store_retries_total")) == (connections, 0)


def test_bytes_past_the_stated_length_are_not_written(kv, proxy):
    def rule(exchange):
        reply = exchange.fetch()
        reply.body += b"!" * MIB
        exchange.send(reply)

    proxy.rule, room = rule, bytearray(2 * MIB)
    for _ in range(2):
        kv.get({"key": memoryview(room)[:MIB]}).ok()
        assert room == noise(MIB) + bytes(MIB)
