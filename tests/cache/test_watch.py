"""ferry_kv_watch tells of the watched keys that any handle evicts or deletes."""

import random
import shutil

from support.cache import PAGE, damage, file_of, frozen_writer, index_of, overwrite
from support.kv import Kv, noise
from support.processes import eventually

RING = 4096
# So many that a call which found its keys only by checking some in turn would miss most.
KEYS = [f"key {number}" for number in range(1000)]


def gone(kv, *new):
    return sorted(entry.name.decode() for entry in kv.watch(*new).ok().entries)


def watching(open_cache, pages=1000, **options):
    kv = open_cache(max_bytes=pages * PAGE, **options)
    kv.put(dict.fromkeys(KEYS, b"x")).ok()
    assert gone(kv, *KEYS) == []
    return kv


def test_it_tells_once_of_each_key_that_another_handle_evicts_or_deletes(open_cache):
    kv, other, rng, watched = watching(open_cache), open_cache(), random.Random(1), set(KEYS)
    for step in range(10):
        other.put({f"{step} {number}": b"y" for number in range(30)}).ok()
        other.delete(*rng.sample(KEYS, 10)).ok()
        other.put(dict.fromkeys(rng.sample(sorted(watched), 5), b"replaced")).ok()
        left = watched - set(other.keys())
        assert left and gone(kv) == sorted(left)
        watched -= left
    assert gone(kv) == gone(other) == []


def test_a_key_that_is_not_cached_comes_back_at_once_and_can_be_watched_again(open_cache, runtime):
    kv = open_cache(max_bytes=2 * PAGE)
    assert gone(kv, "a", "a") == ["a"]
    kv.put({"a": b"x"}).ok()
    kv.put({"b": b"x"}).ok()
    assert gone(kv, "b") == gone(kv, "a") == []
    kv.put({"c": b"x"}).ok()
    assert gone(kv) == ["a"], "to watch a key is no use of it"
    plain = Kv(runtime, "mem://watched")
    plain.put({"a": b"x"}).ok()
    assert gone(plain, "a") == ["a"]


def test_a_delete_behind_a_frozen_writer_and_a_damaged_chunk_count(open_cache, url):
    kv, other = watching(open_cache, 1001), open_cache()
    with frozen_writer(url):
        other.delete(KEYS[1]).ok()
        assert gone(kv) == [KEYS[1]]
    other.put({KEYS[2]: noise(PAGE)}).ok()
    damage(url, noise(PAGE))
    assert other.get({KEYS[2]: bytearray(PAGE)}).wait() != "OK"
    assert gone(kv) == [KEYS[2]]


def test_an_overflow_of_the_ring_loses_nothing(open_cache):
    kv, other = watching(open_cache, 1100), open_cache()
    other.delete(*KEYS[::10]).ok()
    for _ in range(RING // 200 + 1):
        other.put(filler := {f"filler {number}": b"" for number in range(200)}).ok()
        other.delete(*filler).ok()
    assert gone(kv) == sorted(KEYS[::10])


def test_a_damaged_ring_loses_nothing(open_cache, url):
    kv, other, index = watching(open_cache), open_cache(), index_of(url)
    other.delete(*KEYS[:100]).ok()
    # The index ends with the count, these 100 words of the ring, and zeros.
    counter = (len(index.read_bytes().rstrip(bytes(1))) + 7) // 8 * 8 - 8 * 101
    overwrite(index, counter + 8 * 10, noise(8 * 50))
    assert sorted(gone(kv) + gone(kv)) == sorted(KEYS[:100])
    for at, count in enumerate([0, 1 << 63, (1 << 64) - 1], 1):
        overwrite(index, counter, count.to_bytes(8, "little"))
        other.delete(*(deleted := KEYS[100 * at : 100 * at + 100])).ok()
        # A count that returns to where it was leaves no sign, so it takes a whole round of the keys.
        assert sorted(key for _ in range(20) for key in gone(kv)) == sorted(deleted)


def test_a_removed_cache_loses_all_its_keys(open_cache, url):
    kv = watching(open_cache)
    shutil.rmtree(file_of(url).parent)
    assert gone(kv) == sorted(KEYS)


def test_expired_keys_are_found_in_turn(open_cache):
    kv, found = open_cache(max_bytes=200 * PAGE, ttl="1s"), []
    kv.put(dict.fromkeys(KEYS[:200], b"x")).ok()
    found += gone(kv, *KEYS[:200])
    eventually(lambda: found.extend(gone(kv)) or len(found) >= 200)
    assert sorted(found) == sorted(KEYS[:200])


def test_a_key_stays_while_any_cache_tier_has_it(runtime, ram_cache_store, disk_cache_store):
    tiers = {"tier.ram": ram_cache_store.url, "tier.ram.max_bytes": 2 * PAGE}
    tiers |= {"tier.disk": disk_cache_store.url, "tier.disk.max_bytes": 4 * PAGE}
    kv = Kv(runtime, "mem://behind-watched-tiers", **tiers)
    for key, left in zip("abcdef", [[], [], [], [], ["a"], ["b"]], strict=True):
        kv.put({key: b"x"}).ok()
        assert gone(kv, key) == left
