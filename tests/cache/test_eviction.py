"""The bound, and what goes first."""

import random
import time
from collections import OrderedDict

import pytest

from support.abi import lib
from support.cache import PAGE, file_of, frozen_writer, index_of
from support.kv import KIB, MIB, Kv, noise
from support.processes import eventually


def pages(*keys, count=1):
    return {key: noise(count * PAGE, key) for key in keys}


def test_it_takes_as_many_small_chunks_as_fit_and_no_more_room(open_cache, url, runtime):
    kv, keys = open_cache(max_bytes="8MiB"), [f"{'org/model@' * 12}{i}" for i in range(512)]
    kv.put(dict.fromkeys(keys, noise(PAGE))).ok()
    assert sorted(kv.keys()) == sorted(keys) and runtime.metric("ferry_cache_evictions_total") == 0
    kv.put({f"large {i}": noise(3 * MIB) for i in range(9)}).ok()
    assert sorted(file_of(url).parent.iterdir()) == [file_of(url), index_of(url)]
    assert 8 * MIB < sum(path.stat().st_blocks for path in file_of(url).parent.iterdir()) * 512 <= (8 + 16) * MIB
    kept = sum(entry.size for entry in kv.list().entries)
    assert kept + runtime.metric("ferry_cache_evicted_bytes_total", tier="store") == (8 + 27) * MIB


def test_a_tail_goes_before_its_head_and_a_lookup_counts_as_a_use(open_cache):
    kv = open_cache(max_bytes=8 * PAGE)
    kv.put(pages("a0", "a1", "a2", "a3")).ok()
    kv.put(pages("b0", "b1", "b2", "b3")).ok()
    kv.put(pages("c0", "c1")).ok()
    assert sorted(kv.keys("a")) == ["a0", "a1"]
    kv.exists("a0", "a1").ok()
    kv.put(pages("d0", "d1", "d2")).ok()
    assert sorted(kv.keys()) == ["a0", "a1", "b0", "c0", "c1", "d0", "d1", "d2"]


def test_it_evicts_as_lru_does_while_no_evicted_chunk_returns(open_cache):
    rng, capacity, model = random.Random(1), 40, OrderedDict()
    kv = open_cache(max_bytes=capacity * PAGE)
    for step in range(600):
        key = rng.choice([*model, *[str(step)] * 15])
        if key not in model:
            model[key] = noise(rng.choice([0, 1, PAGE, PAGE + 1, rng.randrange(9 * PAGE)]), step)
            kv.put({key: model[key]}).ok()
            while sum(max(1, -(-len(value) // PAGE)) for value in model.values()) > capacity:
                model.popitem(last=False)
        elif rng.random() < 0.2:
            kv.delete(key).ok()
            del model[key]
        else:
            assert kv.read(key, len(model[key])) == model[key]
            model.move_to_end(key)
        assert sorted(kv.keys()) == sorted(model)


def serve(kv, prompt, way="lookup"):
    """As an engine does. Gives the number of leading chunks that it found."""
    if way == "get":
        found = kv.get({key: bytearray(1) for key in prompt}, flags=lib.FERRY_FLAG_PREFIX).ok_prefix
    else:
        found = kv.exists(*prompt, flags=lib.FERRY_FLAG_PREFIX).ok_prefix
    if way == "lookup and get" and found:
        kv.get({key: bytearray(1) for key in prompt[:found]}).ok()
    if found < len(prompt):
        kv.put(dict.fromkeys(prompt[found:], b"x")).ok()
    return found


def prompt_of(name, length):
    return [f"{name} {index}" for index in range(length)]


@pytest.mark.parametrize("way", ["lookup", "get", "lookup and get"])
def test_prompts_that_return_outlast_a_stream_that_does_not(open_cache, way):
    """Between two turns of a prompt, twice the cache's size is put. LRU would never hit."""
    kv = open_cache(max_bytes=64 * PAGE)
    for era in ("first", "second"):
        found = []
        for turn in range(48):
            found.append(serve(kv, prompt_of(f"{era} {turn % 4}", 8), way))
            for stranger in range(3):
                serve(kv, prompt_of(f"once {era} {turn} {stranger}", 8), way)
        assert sum(found[-16:]) >= 16 * 8 // 2
    assert kv.keys("first") == [], "what has stopped returning gives way"


def test_the_uses_are_shared_by_all_handles_and_outlive_them(open_cache):
    """It has room for the regular prompt, another whose chunks are all written at once, and the latest put."""
    for turn in range(8):
        with open_cache(max_bytes=(8 + 8 + 1) * PAGE) as kv:
            found = serve(kv, prompt_of("regular", 8))
            for stranger in range(3):
                serve(kv, prompt_of(f"once {turn} {stranger}", 8))
    assert found == 8, "LRU would have none"


def test_a_new_prompt_can_be_got_however_much_the_others_have_been_reused(open_cache):
    kv = open_cache(max_bytes=128 * PAGE)
    for turn in range(160):
        serve(kv, prompt_of(turn % 20, 8))
    assert [serve(kv, prompt_of("new", 24)) for _ in range(2)][1] >= 8


@pytest.mark.parametrize("length", [130, 200, 1000])
def test_a_prompt_that_is_larger_than_the_cache_leaves_a_prefix_that_is_in_use(open_cache, length):
    kv, system = open_cache(max_bytes=128 * PAGE), prompt_of("system", 16)
    for turn in range(40):
        serve(kv, system + prompt_of(turn, 4))
    assert serve(kv, prompt_of("huge", length)) == 0
    assert serve(kv, system) == 16
    assert serve(kv, prompt_of("huge", length)) >= 16
    assert serve(kv, system) == 16


def test_what_was_deleted_while_the_lock_was_busy_goes_before_any_live_chunk(open_cache, url):
    kv = open_cache(max_bytes=8 * PAGE)
    kv.put(pages("a0", "a1", "a2", "a3")).ok()
    kv.put(pages("b0", "b1", "b2", "b3")).ok()
    with frozen_writer(url):
        kv.delete("b0", "b1", "b2", "b3").ok()
    kv.close()
    (other := open_cache()).put(pages("c", count=4)).ok()
    assert sorted(other.keys()) == ["a0", "a1", "a2", "a3", "c"]


def test_puts_that_together_exceed_the_cache_all_succeed(open_cache):
    kv = open_cache(max_bytes="1MiB")
    requests = [kv.put({f"{i} {j}": noise(700 * KIB) for j in range(4)}) for i in range(6)]
    assert [request.wait() for request in requests] == ["OK"] * 6 and len(kv.keys()) == 1


def test_a_chunk_may_fill_the_cache_but_not_exceed_it(open_cache):
    kv = open_cache(max_bytes="1MiB")
    kv.put({"whole": noise(MIB)}).ok()
    request = kv.put({"more": noise(MIB + 1)})
    assert request.wait() == "INVALID" and "more than the whole cache (option max_bytes is 1MiB)" in request.errors[0]
    assert kv.read("whole", MIB) == noise(MIB)


def test_a_gigabyte(runtime, disk_cache_store):
    """Each span is the same memory, so the test itself needs little."""
    piece, out, last = noise(MIB), bytearray(MIB), bytearray(7)
    with Kv(runtime, disk_cache_store.url, max_bytes="1025MiB", timeout="none") as kv:
        kv.put({"k": [*[piece] * 1024, b"the end"]}).ok()
        assert kv.get({"k": [*[out] * 1024, last]}).ok().sizes == [1024 * MIB + 7]
    assert (out, last) == (piece, b"the end")


def test_the_longest_keys_are_kept_whole(open_cache):
    kv, keys = open_cache(max_bytes="2MiB"), [f"{i:é>500}".ljust(520, "x") for i in range(128)]
    kv.put(dict.fromkeys(keys, b"x")).ok()
    assert sorted(kv.keys()) == sorted(keys)


def test_an_entry_older_than_the_ttl_is_missing_though_it_is_used(open_cache):
    kv, patient, began = open_cache(max_bytes="1MiB", ttl="200ms"), open_cache(ttl="1h"), time.monotonic()
    kv.put({"k": b"old"}).ok()
    eventually(lambda: kv.get({"k": bytearray(3)}).wait() == "NOT_FOUND")
    assert time.monotonic() - began >= 0.2
    assert (kv.exists("k").wait(), kv.keys(), patient.read("k", 3)) == ("NOT_FOUND", [], b"old")
    kv.put({"k": b"new"}, flags=lib.FERRY_FLAG_CREATE_ONLY).ok()
    assert patient.read("k", 3) == b"new"


@pytest.mark.parametrize("token", ["x", "-1"])
def test_a_foreign_token_is_refused(open_cache, token):
    assert open_cache(max_bytes="1MiB").list(token=token).wait() == "INVALID"
