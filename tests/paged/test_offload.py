"""What an offload skips, and the checksums that it stores."""

import base64
import struct

import pytest

from support.abi import Runtime
from support.cache import index_of
from support.kv import Kv
from support.paged import KEYS, TABLE, ForwardPass, PagedCache, offload, restore
from support.processes import eventually

SIZE = 6400


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF


def layer_sums(source):
    """Of the first chunk, as they are stored."""
    sums = [crc32c(source.chunks(TABLE, [layer])[0]) for layer in range(source.layers)]
    layout = b"2:planes=2,layers=4,tokens=8,heads=2,head_bytes=50,head_tokens=1,sums="
    return layout + base64.b64encode(struct.pack(f">{len(sums)}I", *sums))


def test_every_store_skips_what_it_has_and_hands_the_layer_sums_to_a_tier(runtime, kv_store, ram_folder, source):
    kv = Kv(runtime, kv_store.url, **kv_store.options)
    assert offload(kv, source, KEYS[:2]).ok().sizes == [SIZE, SIZE]
    assert ForwardPass(kv, PagedCache()).finish(source) == [2] * 4
    assert offload(kv, source).ok().sizes == [0, 0, SIZE]

    near = f"cache://{ram_folder.with_name('near')}"
    stack = Kv(runtime, kv_store.url, **{"tier.near": near, "tier.near.max_bytes": "1MiB"}, **kv_store.options)
    assert ForwardPass(stack, PagedCache()).finish(source) == [3] * 4
    eventually(lambda: runtime.metric("ferry_kv_tier_items_total", tier="near", operation="fill", result="ok") == 3)
    # After the key's 30 bytes, the text runs on into a second cell of 80.
    stored = index_of(near).read_bytes()
    assert layer_sums(source)[:50] in stored and layer_sums(source)[50:] in stored


def test_a_chunk_that_is_there_is_not_sent(open_s3, proxy, source):
    kv = open_s3()
    kv.delete(KEYS[1]).ok()
    assert offload(kv, source).ok().sizes == [0, SIZE, 0]
    assert [seen.path.rsplit("/")[-1] for seen in proxy.seen if seen.method == "PUT"] == [KEYS[1]]


def test_a_chunk_of_another_size_is_replaced(kv, source):
    kv.put({KEYS[0]: b"short"}).ok()
    request = restore(kv, PagedCache())
    assert (request.statuses[0], request.sizes[0]) == ("SIZE_MISMATCH", 5)
    assert offload(kv, source).ok().sizes == [SIZE] * 3
    assert kv.read(KEYS[0], SIZE) == source.chunks(TABLE)[0]


def test_a_failed_lookup_does_not_stop_it(open_s3, proxy, source):
    proxy.rule = lambda exchange: exchange.method == "HEAD" and exchange.fail(403, "AccessDenied")
    assert offload(open_s3(), source).ok().sizes == [SIZE] * 3


def test_a_failed_put_does_not_stop_the_others(open_s3, proxy, source):
    proxy.rule = lambda exchange: exchange.path.endswith("/a") and exchange.fail(403, "AccessDenied")
    assert offload(open_s3(), source, "abc").statuses == ["DENIED", "OK", "OK"]


def test_the_layer_sums_are_written_behind_too(open_s3, ram_tier, minio, bucket, source):
    kv = open_s3(**ram_tier, write="behind")
    offload(kv, source, ["new"]).ok()
    kv.flush().ok()
    stored = minio.s3.get_object(Bucket=bucket, Key="new")
    assert stored["Body"].read() == source.chunks(TABLE)[0]
    metadata = {name.lower(): value for name, value in stored["Metadata"].items()}
    assert metadata["ferry-layers"].encode() == layer_sums(source)


def test_an_empty_prompt_is_ok(kv, source):
    assert offload(kv, source, [], []).ok().statuses == []
    forward = ForwardPass(kv, PagedCache(), [], [])
    assert (forward.finish(source), forward.request.wait()) == ([0] * 4, "OK")


def test_a_chunk_that_only_reached_a_tier_is_offloaded_again(open_s3, ram_tier, proxy, minio, bucket, source):
    kv = open_s3(**ram_tier, max_attempts="1")
    proxy.rule = lambda exchange: exchange.method == "PUT" and exchange.fail(500, "InternalError")
    assert offload(kv, source, ["late"]).statuses == ["UNAVAILABLE"]
    proxy.rule = lambda exchange: None
    assert offload(kv, source, ["late"]).ok().sizes == [SIZE]
    assert minio.s3.get_object(Bucket=bucket, Key="late")["Body"].read() == source.chunks(TABLE)[0]


def test_it_fills_the_tiers_that_lack_a_chunk(runtime, open_s3, ram_tier, valkey, proxy, source):
    pool = {"tier.pool": valkey.url}
    offload(open_s3(**pool), source, KEYS[:1]).ok()
    assert offload(open_s3(**ram_tier, **pool), source).ok().sizes == [0] * 3
    assert (proxy.count("PUT"), runtime.metric("ferry_kv_tier_items_total", tier="pool", operation="put")) == (0, 3)
    proxy.stop()
    for tier in ram_tier, pool:
        assert ForwardPass(open_s3(**tier), PagedCache()).finish(source) == [3] * 4


def test_it_fills_the_tiers_though_the_last_store_is_too_slow_for_its_deadline(open_s3, ram_tier, proxy, source):
    kv, proxy.rule = open_s3(**ram_tier), lambda exchange: exchange.hold()
    assert offload(kv, source, ["a", "b", "c"], timeout_ms=3000).wait() == "TIMEOUT"
    assert ForwardPass(kv, PagedCache(), ["a", "b", "c"], timeout_ms=3000).finish(source) == [3] * 4
    proxy.release()
    assert offload(kv, source, ["a", "b", "c"]).ok().sizes == [SIZE] * 3


@pytest.mark.parametrize("who", ["one handle", "handles", "runtimes"])
def test_offloads_of_one_prompt_at_once_store_each_chunk_once(runtime, proxied_store, ram_tier, proxy, source, who):
    def open_kv(runtime, **tier):
        return Kv(runtime, proxied_store.url, **proxied_store.options, **tier)

    with Runtime() as other:
        handles = {
            "one handle": lambda: [open_kv(runtime)] * 8,
            "handles": lambda: [open_kv(runtime) for _ in range(8)],
            "runtimes": lambda: [open_kv(runtime, **ram_tier), open_kv(other, **ram_tier)] * 4,
        }[who]()
        proxy.rule = lambda exchange: exchange.method == "PUT" and exchange.hold()
        requests = [offload(kv, source) for kv in handles]
        proxy.await_held(3)
        assert requests[-1].wait(300) == "PENDING"
        proxy.release()
        assert (sum(sum(request.ok().sizes) for request in requests), proxy.count("PUT")) == (3 * SIZE, 3)


def test_an_offload_takes_over_from_one_that_is_cancelled(open_s3, proxy, source):
    kv, proxy.rule = open_s3(), lambda exchange: exchange.method == "PUT" and exchange.number == 0 and exchange.stall()
    first = offload(kv, source, ["new"])
    proxy.await_held()
    second = offload(kv, source, ["new"])
    assert second.wait(200) == "PENDING"
    first.cancel()
    assert second.ok().sizes == [SIZE]
