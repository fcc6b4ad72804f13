"""Groups with windows and states: the boundary at which all exist, and the blocks that each one moves."""

import random

import numpy as np
import pytest

import ferry
from ferry.paged import NO_BLOCK, Group, Match, PagedCache
from support.processes import eventually


@pytest.fixture
def kv(tmp_path):
    with ferry.Runtime() as runtime:
        yield ferry.Kv(f"file://{tmp_path}", runtime=runtime)


def names(group, count):
    return [f"{group}-{number}" for number in range(count)]


def store(kv, keys):
    kv.put(dict.fromkeys(keys, b"chunk")).check()


def layers(seed=None, shape=(12, 4, 2, 8), count=3):
    whole = np.random.default_rng(seed).integers(1, 1 << 15, (count, *shape), np.int16)
    return list(whole * (seed is not None))


@pytest.mark.parametrize("seed", range(40))
def test_the_boundary_is_the_deepest_that_every_group_has(kv, seed):
    pick, groups, stored = random.Random(seed), [], set()
    for name in range(pick.randint(1, 4)):
        chunk, window = pick.choice([2, 3, 4, 12]), pick.choice([0, 1, 4, 9, 500])
        groups.append(Group(names(name, pick.randint(100, 150) // chunk), chunk, window))
        stored |= {key for key in groups[-1].keys if pick.random() < {1: 0.2, 4: 0.6, 9: 0.8}.get(window, 0.98)}
    store(kv, stored)

    def deepest(chosen):
        def has(keys, chunk, window, end):
            tokens = range(max(0, end - window) if window else 0, end)
            return all(keys[token // chunk] in stored for token in tokens)

        ends = (end for end in range(151) if all(end % size == 0 and end <= len(ks) * size for ks, size, _ in groups))
        return max(end for end in ends if all(has(*group, end) for group in chosen))

    match = Match(kv, groups).check()
    assert (match.tokens, match.branch) == (deepest(groups), deepest([each for each in groups if not each[2]]))


def test_an_evicted_part_gives_the_next_boundary_down(kv):
    groups = [Group(names("full", 8), 16), Group(names("window", 16), 8, 15), Group(names("state", 4), 32, 1)]
    store(kv, groups[0].keys + ["state-0", "state-2", "state-3"] + [f"window-{at}" for at in (2, 3, 10, 11, 14, 15)])
    found = [Match(kv, groups).tokens]
    for key in "window-14", "state-2", "full-1":
        kv.delete([key]).check()
        found.append(Match(kv, groups).tokens)
    assert found == [128, 96, 32, 0]
    assert 'operation="exists"' in kv.runtime.metrics()
    assert Match(kv, []).check().tokens == 0
    with pytest.raises(ferry.InvalidError, match="group 1.*chunk_tokens is 0"):
        Match(kv, [groups[0], Group([], 0)])


def test_a_store_is_asked_little_and_one_that_hangs_hides_no_local_hit(proxied_store, proxy, ram_folder):
    groups = [Group(names("full", 20), 16), Group(names("state", 20), 16, 1)]
    tier = {"near": {"url": f"cache://{ram_folder}", "max_bytes": "1MiB"}}

    def asked():
        return len({seen.path for seen in proxy.seen})

    with ferry.Kv(proxied_store.url, **proxied_store.options) as far:
        assert Match(far, groups).check().tokens == 0 and asked() == 1
        store(far, groups[0].keys + ["state-19"])
    with ferry.Kv(proxied_store.url, tier=tier, **proxied_store.options) as kv:
        store(kv, groups[0].keys[:5] + ["state-2"])
        proxy.seen.clear()
        assert Match(kv, groups, local=True).tokens == 48 and not proxy.seen
        assert Match(kv, groups).check().tokens == 320 and asked() == 15 + 1
    with ferry.Kv(proxied_store.url, tier=tier, **proxied_store.options) as kv:
        proxy.rule = lambda exchange: exchange.stall()
        match = Match(kv, groups, timeout=2)
        assert (match.wait(), match.tokens, match.branch) == (ferry.Status.TIMEOUT, 48, 80)
        assert "no answer within" in match.errors[0]


def test_a_window_moves_only_the_chunks_before_its_boundary(kv):
    source, target, keys = layers(1), layers(), names("window", 4)
    caches = [PagedCache(each, dims="bth", chunk_tokens=8, window_tokens=9) for each in (source, target)]
    assert caches[0].offload(kv, keys, [0, 0, 0, 0, 5, 6, 7, 8]).check().sizes == [0, 0, 768, 768]
    assert sorted(entry.name for entry in kv.list()) == keys[2:]
    restore = caches[1].restore(kv, keys, [99, 99, 0, 0, 4, 3, 2, 1])
    assert restore.layer(0).sizes == [4] and restore.check().sizes == [0, 0, 768, 768]
    for got, had in zip(target, source, strict=True):
        assert np.array_equal(got[[4, 3, 2, 1]], had[5:9]) and not got[0].any() and not got[5:].any()
    assert caches[1].restore(kv, keys[:3], range(6)).ok_prefix == 1


def test_a_state_is_one_opaque_block(kv):
    source, target, keys = layers(1, (5, 7, 3)), layers(None, (5, 7, 3)), names("state", 3)
    caches = [PagedCache(each, dims="b", block_tokens=528, window_tokens=1) for each in (source, target)]
    assert caches[0].offload(kv, keys, [0, 0, 4]).check().sizes == [0, 0, 3 * 42]
    assert Match(kv, [caches[1].group(keys)]).tokens == 3 * 528
    caches[1].restore(kv, keys, [0, 0, 2]).check()
    assert all(np.array_equal(got[2], had[4]) and not got[:2].any() for got, had in zip(target, source, strict=True))


@pytest.mark.parametrize("kept", [1, 3, 4, 6, 8])
def test_every_store_leaves_the_engines_own_blocks_alone(kv_store, ram_folder, kept):
    source, target, keys = layers(1, (8, 4, 2, 4096)), layers(None, (8, 4, 2, 4096)), names("full", 2)
    caches = [PagedCache(each[:1], each[1:2], dims="bth", chunk_tokens=16) for each in (source, target)]
    with ferry.Kv(kv_store.url, **kv_store.options) as kv:
        caches[0].offload(kv, keys, range(8)).check()
        caches[1].restore(kv, keys, [NO_BLOCK] * kept + list(range(kept, 8))).check()
    for got, had in zip(target[:2], source, strict=False):
        assert np.array_equal(got[kept:], had[kept:]) and not got[:kept].any()


def test_a_tier_gets_the_whole_of_a_chunk_that_is_restored_in_part(kv, tmp_path, ram_folder):
    source, target = layers(1), layers()
    caches = [PagedCache(each, dims="bth", chunk_tokens=8) for each in (source, target)]
    caches[0].offload(kv, ["key"], [0, 1]).check()
    with ferry.Kv(f"file://{tmp_path}", tier={"near": {"url": f"cache://{ram_folder}", "max_bytes": "1MiB"}}) as stack:
        caches[1].restore(stack, ["key"], [NO_BLOCK, 1]).check()
        eventually(lambda: caches[1].restore(stack, ["key"], [0, 1], local=True).ok_prefix)
    assert all(np.array_equal(got[:2], had[:2]) for got, had in zip(target, source, strict=True))


def test_blocks_may_be_left_out_only_at_the_start(kv):
    cache = PagedCache(layers(1), dims="bth", chunk_tokens=8)
    assert cache.offload(kv, ["a", "b"], [NO_BLOCK, NO_BLOCK, 1, 2]).check().sizes == [0, 768]
    with pytest.raises(ferry.InvalidError, match="chunk 0 lacks some of its blocks"):
        cache.offload(kv, ["a"], [NO_BLOCK, 1])
    with pytest.raises(ferry.InvalidError, match="entry 1 of the block table"):
        cache.restore(kv, ["a"], [1, NO_BLOCK])


def test_the_layout_comes_from_the_strides(kv):
    source, table = layers(1), np.array([3, 1])
    PagedCache(source, dims="bth", chunk_tokens=8).offload(kv, ["key"], table).check()
    # One array for all layers, with half the block size, and the heads named before the tokens.
    pool = np.zeros((9, 3, 2, 2, 8), np.int16)
    views = [pool[:, layer].transpose(0, 2, 1, 3) for layer in range(3)]
    PagedCache(views, dims="bht", chunk_tokens=8).restore(kv, ["key"], range(4)).check()
    assert np.array_equal(pool[:4, 2].reshape(2, 4, 2, 8), source[2][table])
    for other, dims in (layers(None, (12, 2, 4, 8)), "bht"), ([each.view(np.float16) for each in layers()], "bth"):
        assert PagedCache(other, dims=dims, chunk_tokens=8).restore(kv, ["key"], table).wait() == ferry.Status.NOT_FOUND
    with pytest.raises(ferry.InvalidError, match="chunk_size=4"):
        PagedCache(source, dims="bth", chunk_tokens=8).offload(kv, ferry.Keys(range(4), model="m", chunk_size=4), table)
    of_all_ranks = ferry.Keys(range(8), model="m", chunk_size=8, world_size=2, worker_id="all")
    with pytest.raises(ferry.InvalidError, match="a chunk has one key"):
        PagedCache(source, dims="bth", chunk_tokens=8).offload(kv, of_all_ranks, table)


@pytest.mark.parametrize(
    ("tensors", "settings", "cause"),
    [
        ([], {"dims": "bth"}, "a tensor for each layer"),
        (layers() + layers(None, (12, 4, 2, 4)), {"dims": "bth"}, "differ in their shape"),
        (layers(), {"dims": "bx"}, "dims is 'bx'"),
        (layers(), {"dims": "b"}, "block_tokens is 0"),
        (layers(), {"dims": "bth", "block_tokens": 2}, "block_tokens is 2"),
        ([each[..., ::2] for each in layers()], {"dims": "bth"}, "not contiguous"),
        ([each[::-1] for each in layers()], {"dims": "bth"}, "runs backwards"),
    ],
)
def test_tensors_that_are_no_paged_cache_are_refused(tensors, settings, cause):
    with pytest.raises(ValueError, match=cause):
        PagedCache(tensors, **settings)
