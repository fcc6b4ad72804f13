"""A chunk records its layout, and is a miss where its bytes would mean other values."""

import pytest

from support.abi import FerryError, ffi
from support.kv import Kv
from support.paged import KEYS, TABLE, ForwardPass, PagedCache, offload, restore
from support.processes import eventually

SIZE = 6400
HND = {"order": "lpbht"}
# The cache that offloads, the one that restores, and what the miss says of each.
OTHERS = {
    "order": ({}, HND, "NHD.*HND in blocks of 4"),
    "block size": (HND, HND | {"block_tokens": 8}, "HND in blocks of 4.*HND in blocks of 8"),
    "planes": ({}, {"planes": 1, "layers": 8}, "2 planes of 4 layers.*1 planes of 8 layers"),
    "heads": ({}, {"heads": 4, "head_bytes": 25}, "2 heads of 50 bytes.*4 heads of 25 bytes"),
}


def assert_misses(kv, cache, text):
    request = restore(kv, cache)
    assert (request.statuses[0], request.ok_prefix, request.sizes[0]) == ("NOT_FOUND", 0, 0)
    with pytest.raises(AssertionError, match=text):
        request.ok()


@pytest.mark.parametrize("name", OTHERS)
def test_another_layout_is_a_miss_and_the_next_offload_replaces_it(kv, name):
    stored, wanted, text = OTHERS[name]
    offload(kv, PagedCache(seed=1, **stored)).ok()
    assert_misses(kv, PagedCache(**wanted), text)
    source = PagedCache(seed=2, **wanted)
    table = TABLE[: len(KEYS) * source.blocks_per_chunk]
    assert offload(kv, source, KEYS, table).ok().sizes == [SIZE] * 3
    assert set(ForwardPass(kv, PagedCache(**wanted), KEYS, table).finish(source, table)) == {3}


def test_every_store_keeps_the_layout_and_tells_it_to_a_new_handles_offload(runtime, kv_store, source):
    def open_kv():
        return Kv(runtime, kv_store.url, **kv_store.options)

    offload(open_kv(), source).ok()
    assert_misses(open_kv(), PagedCache(**HND), "NHD.*HND")
    other = PagedCache(seed=2, **HND)
    assert offload(open_kv(), other).ok().sizes == [SIZE] * 3
    assert ForwardPass(open_kv(), PagedCache(**HND)).finish(other) == [3] * 4


@pytest.mark.parametrize("kind", ["ram", "file"])
def test_a_fill_carries_the_layout(runtime, mem_store, ram_tier, tmp_path, source, kind):
    offload(Kv(runtime, mem_store.url), source).ok()
    kv = Kv(runtime, mem_store.url, **(ram_tier if kind == "ram" else {"tier.files": f"file://{tmp_path}"}))
    kv.get({key: bytearray(SIZE) for key in KEYS}).ok()
    eventually(lambda: runtime.metric("ferry_kv_tier_items_total", operation="fill", result="ok") == 3)
    Kv(runtime, mem_store.url).delete(*KEYS).ok()
    assert_misses(kv, PagedCache(**HND), "NHD.*HND")


def test_the_layout_is_kept_where_the_layers_are_too_many_for_checksums(kv):
    shape = {"layers": 257, "block_count": 10, "head_bytes": 2}
    offload(kv, PagedCache(seed=1, **shape)).ok()
    assert_misses(kv, PagedCache(**shape, **HND), "NHD.*HND")


def typed(name, **shape):
    cache = PagedCache(**shape)
    cache.c.dtype = cache.name = ffi.new("char[]", name)
    return cache


def test_a_dtype_counts_where_both_sides_give_one(kv):
    offload(kv, typed(b"torch.bfloat16", seed=1)).ok()
    assert_misses(kv, typed(b"float16"), "bfloat16.*float16")
    assert restore(kv, typed(b"bfloat16")).wait() == restore(kv, PagedCache()).wait() == "OK"
    offload(kv, PagedCache(seed=1), ["untyped"]).ok()
    restore(kv, typed(b"float16"), ["untyped"]).ok()
    for name in b"", b"a,b", b"x" * 24:
        with pytest.raises(FerryError, match="INVALID: dtype is"):
            restore(kv, typed(name))


@pytest.mark.parametrize("call", [offload, restore])
def test_keys_of_another_chunk_size_are_refused(kv, source, call):
    source.c.key_tokens = 8
    assert call(kv, source).wait() != "PENDING"
    source.c.key_tokens = 16
    with pytest.raises(FerryError, match="INVALID: chunk_tokens is 8, but the keys were made with chunk_size=16"):
        call(kv, source)


def test_a_chunk_with_the_first_versions_layer_sums_is_announced_early_and_skipped(open_s3, proxy, source):
    def rule(exchange):
        reply = exchange.fetch()
        sums = reply.headers["x-amz-meta-ferry-layers"].partition("sums=")[2]
        reply.headers["x-amz-meta-ferry-layers"] = f"1:2:{sums}"
        exchange.send(reply, upto=SIZE - 1 if exchange.method == "GET" else None)
        if exchange.method == "GET":
            exchange.hold()
            exchange.wfile.write(reply.body[-1:])

    proxy.rule = rule
    forward = ForwardPass(open_s3(), PagedCache())
    forward.await_layers(3)
    proxy.release()
    assert forward.finish(source) == [3] * 4
    assert offload(open_s3(), source).ok().sizes == [0] * 3
