"""Small hits in RAM, which are copied directly, among the items that are not."""

import random

import pytest

from support.abi import lib
from support.cache import PAGE, damage
from support.kv import KIB, MIB, Kv, noise


@pytest.fixture
def tiered(runtime, ram_cache_store, mem_store):
    return Kv(runtime, mem_store.url, **{"tier.ram": ram_cache_store.url, "tier.ram.max_bytes": "32MiB"})


def gets(runtime, tier, result):
    return runtime.metric("ferry_kv_tier_items_total", tier=tier, operation="get", result=result)


@pytest.mark.parametrize("count", [10, 700])
def test_each_kind_of_item_in_one_get_has_its_own_result(runtime, tiered, ram_cache_store, mem_store, count):
    rng = random.Random(count)
    hits = {f"hit {number}": rng.randbytes(rng.randrange(20 * KIB)) for number in range(count)}
    others = {"empty": b"", "large": noise(MIB), "damaged": noise(5000, 1), "longer": noise(100)}
    tiered.put(hits | others).ok()
    Kv(runtime, mem_store.url).put(behind := {"behind": noise(300)}).ok()
    damage(ram_cache_store.url, others["damaged"])
    chunks = hits | others | behind | {"absent": bytes(7)}
    keys = rng.sample(sorted(chunks), len(chunks))
    rooms = {
        key: [bytearray(len(chunks[key]) // 3), bytearray(len(chunks[key]) - len(chunks[key]) // 3)] for key in keys
    }
    rooms["longer"].pop()
    failures = {"absent": "NOT_FOUND", "longer": "SIZE_MISMATCH"}
    assert tiered.get(rooms).statuses == [failures.get(key, "OK") for key in keys]
    assert all(b"".join(rooms[key]) == chunks[key] for key in chunks.keys() - failures.keys())
    assert not any(b"".join(rooms["longer"]))
    assert [gets(runtime, "ram", "ok"), gets(runtime, "ram", "error"), gets(runtime, "store", "ok")] == [
        count + 2,
        1,
        2,
    ]


def test_short_chunks_leave_the_rest_of_their_rooms_alone(tiered):
    tiered.put(chunks := {str(size): noise(size) for size in (0, 1, 4095, PAGE, PAGE + 1, 3 * PAGE)}).ok()
    rooms = {key: bytearray(b"-" * 3 * PAGE) for key in chunks}
    assert tiered.get(rooms, flags=lib.FERRY_FLAG_ALLOW_SHORT).ok().sizes == list(map(len, chunks.values()))
    assert rooms == {key: data.ljust(3 * PAGE, b"-") for key, data in chunks.items()}


def test_chunks_in_scattered_pages(runtime, ram_cache_store):
    kv = Kv(runtime, ram_cache_store.url, max_bytes=64 * PAGE)
    kv.put({str(number): bytes(PAGE) for number in range(64)}).ok()
    kv.delete(*map(str, range(0, 64, 2))).ok()
    kv.put(chunks := {name: noise(5 * PAGE - 9, name) for name in "abc"}).ok()
    kv.get(rooms := {name: bytearray(5 * PAGE - 9) for name in chunks}).ok()
    assert rooms == chunks


def test_a_key_of_any_length_is_the_same_alone_and_among_others(tiered):
    keys = ["é" * (length // 2) + "x" * (length % 2) for length in [*range(1, 300), 900]]
    for key in keys[::2]:
        tiered.put({key: key.encode()}).ok()
    tiered.put({key: key.encode() for key in keys[1::2]}).ok()
    sizes = [len(key.encode()) for key in keys]
    assert tiered.exists(*keys, flags=lib.FERRY_FLAG_LOCAL).ok().sizes == sizes
    assert [tiered.exists(key, flags=lib.FERRY_FLAG_LOCAL).ok().sizes[0] for key in keys] == sizes
