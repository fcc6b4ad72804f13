"""A get that needs no size."""

from support.abi import lib
from support.kv import MIB, Kv, noise


def test_every_store_hands_back_the_bytes(runtime, kv_store):
    kv, chunks = Kv(runtime, kv_store.url, **kv_store.options), {"empty": b"", "small": b"x", "large": noise(2 * MIB)}
    kv.put(chunks).ok()
    request = kv.fetch("absent", *chunks)
    assert (request.statuses, request.sizes) == (["NOT_FOUND", "OK", "OK", "OK"], [0, 0, 1, 2 * MIB])
    assert [(entry.name.decode(), entry.data) for entry in request.entries] == [("absent", b""), *chunks.items()]


def test_a_chunk_above_the_limit_is_refused_with_its_size(runtime, mem_store):
    kv = Kv(runtime, mem_store.url, max_fetch_bytes=3)
    kv.put({"fits": b"abc", "over": b"abcd"}).ok()
    request = kv.fetch("fits", "over")
    assert (request.statuses, request.sizes) == (["OK", "SIZE_MISMATCH"], [3, 4])
    assert "max_fetch_bytes" in request.errors[1]


def test_a_request_that_is_stopped_keeps_what_had_arrived_and_nothing_else(open_kv, proxy):
    def rule(exchange):
        if exchange.path.endswith("/slow"):
            exchange.send(exchange.fetch(), upto=2)
            exchange.hold()

    kv = open_kv()
    kv.put({"quick": b"abc", "slow": b"defg"}).ok()
    proxy.rule = rule
    request = kv.fetch("quick", "slow", flags=lib.FERRY_FLAG_PREFIX, timeout_ms=2000)
    assert (request.statuses, [entry.data for entry in request.entries]) == (["OK", "TIMEOUT"], [b"abc", b""])


def test_small_chunks_from_valkey_share_pipelines_and_large_ones_go_alone(runtime, valkey_store):
    kv = Kv(runtime, valkey_store.url, **valkey_store.options)
    kv.put(chunks := {str(number): noise(MIB if number % 100 == 0 else 500, number) for number in range(300)}).ok()
    before = runtime.metric("ferry_valkey_pipelines_total")
    assert [entry.data for entry in kv.fetch(*chunks, "absent").entries] == [*chunks.values(), b""]
    assert runtime.metric("ferry_valkey_pipelines_total") - before == 1 + 1 + 3
