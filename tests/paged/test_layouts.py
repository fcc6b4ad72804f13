"""The engines' layouts against LMCache's order of a chunk, and the layouts that are refused."""

import random

import pytest

from support.abi import NULL, FerryError, ffi, lib
from support.kv import KIB, MIB, Kv
from support.paged import KEYS, POISON, TABLE, ForwardPass, PagedCache, offload, restore

LATENT = {"planes": 1, "heads": 1, "head_bytes": 72}
LAYOUTS = {
    "vllm_flash_attention": {"order": "lpbth"},
    "vllm_flashinfer": {"order": "lbpth"},
    "vllm_heads_outside": {"order": "lbpht"},
    "vllm_mla": {"order": "lpbth", **LATENT},
    "sglang": {"order": "plbth", "block_tokens": 1, "block_count": 30},
    "sglang_pages": {"order": "plbth", "block_tokens": 8},
    "sglang_mla": {"order": "plbth", "block_tokens": 1, "block_count": 30, **LATENT},
    "tensorrt_llm": {"order": "blpht"},
    "one_layer": {"layers": 1},
    "too_many_layers_for_sums": {"layers": 257, "block_tokens": 1, "chunk_tokens": 1, "block_count": 3, **LATENT},
}


def random_table(cache, seed):
    return random.Random(seed).sample(range(cache.c.block_count), len(KEYS) * cache.blocks_per_chunk)


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.parametrize("kind", ["mem", "ram_cache"])
def test_a_plain_get_reads_an_offload_and_a_restore_fills_other_blocks(request, runtime, kind, name):
    store = request.getfixturevalue(f"{kind}_store")
    kv, source = Kv(runtime, store.url, **store.options), PagedCache(seed=1, **LAYOUTS[name])
    table, target = random_table(source, 1), PagedCache(**LAYOUTS[name])
    chunks = source.chunks(table)
    assert offload(kv, source, KEYS, table).ok().sizes == [len(chunk) for chunk in chunks]
    assert [kv.read(key, len(chunks[0])) for key in KEYS] == chunks
    restore(kv, target, KEYS, random_table(source, 2)).ok()
    assert target.chunks(random_table(source, 2)) == chunks
    target.poison(random_table(source, 2), range(target.layers))
    assert target.read() == POISON * target.size


def test_a_chunk_is_k_and_v_by_layer_token_and_head(kv):
    source = PagedCache("lbpth", planes=2, layers=2, block_count=2, block_tokens=1, chunk_tokens=2, head_bytes=1)
    source.host[:] = b"abABcdCD" + b"efEFghGH"
    offload(kv, source, ["key"], [1, 0]).ok()
    assert kv.read("key", 16) == b"cdab" + b"ghef" + b"CDAB" + b"GHEF"


def test_engines_with_other_block_sizes_share_chunks(kv, source):
    offload(kv, source).ok()
    target = PagedCache(**LAYOUTS["sglang"])
    assert ForwardPass(kv, target, KEYS, random_table(target, 1)).finish(source) == [3] * 4


@pytest.mark.parametrize("kind", ["s3", "disk_cache", "valkey"])
def test_slices_may_straddle_frames_parts_and_disk_blocks(request, runtime, kind):
    store = request.getfixturevalue(f"{kind}_store")
    kv = Kv(runtime, store.url, **store.options, **({"part_size": "5MiB"} if kind == "s3" else {}))
    shape = {"layers": 3, "block_count": 2, "block_tokens": 1, "chunk_tokens": 2, "head_bytes": 450 * KIB + 7}
    source = PagedCache(seed=1, **shape)
    assert offload(kv, source, ["key"], [1, 0]).ok().sizes[0] > 10 * MIB
    assert ForwardPass(kv, PagedCache(**shape), ["key"], [0, 1]).finish(source, [1, 0]) == [1] * 3


def test_blocks_past_the_last_key_are_ignored(kv, source):
    offload(kv, source, KEYS[:2], [*TABLE, 1000]).ok()
    assert ForwardPass(kv, PagedCache(), KEYS[:2]).finish(source) == [2] * 4


@pytest.mark.parametrize("call", [offload, restore])
@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"struct_size": 8}, "struct_size"),
        ({"reserved": 1}, "reserved"),
        ({"memory": 7}, "memory is 7"),
        ({"planes": 3}, "planes is 3"),
        ({"layers": 0}, "layers is 0"),
        ({"layers": 2**32 - 1}, "1 to 4096"),
        ({"bases": NULL}, "bases"),
        *[({name: 0}, f"{name} is 0") for name in ("block_count", "block_tokens", "chunk_tokens", "heads")],
        ({"head_bytes": 0}, "head_bytes is 0"),
        ({"chunk_tokens": 6}, "no multiple of block_tokens"),
        ({"token_stride": 128}, "not contiguous"),
        ({"head_stride": 64}, "not contiguous"),
        ({"block_stride": 399}, "block_stride is 399"),
        ({"block_stride": 2**63}, "more than memory can hold"),
        (dict.fromkeys(["heads", "head_bytes", "block_tokens", "chunk_tokens"], 2**32 - 1), "more than memory"),
        ({"block_count": 9}, "entry 3 of the block table is 9"),
        ({"chunk_tokens": 12}, "3 chunks need 9 blocks, but the block table has 6"),
    ],
)
def test_a_bad_layout_or_table_is_refused(kv, source, call, fields, cause):
    for name, value in fields.items():
        setattr(source.c, name, value)
    with pytest.raises(FerryError, match=f"INVALID.*{cause}"):
        call(kv, source)


@pytest.mark.parametrize("call", [offload, restore])
def test_other_bad_arguments_are_refused(kv, source, call):
    with pytest.raises(FerryError, match="INVALID.*describe them as one plane"):
        call(kv, PagedCache("lbtph"))
    with pytest.raises(FerryError, match="INVALID: item 1: key is empty"):
        call(kv, source, ["a", ""])
    with pytest.raises(FerryError, match="INVALID.*FERRY_FLAG_ALLOW_SHORT"):
        call(kv, source, flags=lib.FERRY_FLAG_ALLOW_SHORT)
    for base, cause in (0, "NULL"), (2**64 - 8, "more than memory can hold"):
        source.bases[5] = ffi.cast("void *", base)
        with pytest.raises(FerryError, match=rf"INVALID: bases\[5\].*{cause}"):
            call(kv, source)
    source.c = NULL
    with pytest.raises(FerryError, match="INVALID.*cache"):
        call(kv, source)


@pytest.mark.parametrize("call", [offload, restore])
def test_blocks_that_share_memory_are_refused(kv, source, call):
    with pytest.raises(FerryError, match="INVALID: block 2 is in the block table twice"):
        call(kv, source, table=[2, 1, 3, 4, 2, 5])
    source.bases[6] = source.bases[1]
    with pytest.raises(FerryError, match="INVALID: the bases .* overlap"):
        call(kv, source)
