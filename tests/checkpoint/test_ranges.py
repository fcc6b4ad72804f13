"""Planned reads."""

import random

import pytest

from support.checkpoint import read_ranges
from support.kv import MIB, noise


def requested(proxy):
    return sorted(seen.headers["Range"] for seen in proxy.seen if seen.step == "GET")


@pytest.mark.parametrize("max_gap", [0, "1MiB"])
def test_any_order_overlaps_and_duplicates(fs, max_gap):
    files, rng = {"a": noise(6 * MIB), "dir/b c": noise(70_000)}, random.Random(2)
    fs.put(files)
    wanted = [("a", 0, 6 * MIB), ("a", 6 * MIB, 0), ("absent", 0, 0)]
    for path in rng.choices(list(files), k=60):
        start = rng.randrange(len(files[path]))
        wanted.append((path, start, min(rng.choice([1, 900, 400_000]), len(files[path]) - start)))
    wanted += wanted[-5:]
    buffers = [[bytearray(size // 3), bytearray(size - size // 3)] for _, _, size in wanted]
    ranges = [(path, start, spans) for (path, start, _), spans in zip(wanted, buffers, strict=True)]
    request = read_ranges(fs, ranges, {"max_gap": max_gap}).ok()
    assert request.sizes == [size for _, _, size in wanted]
    assert request.progress().bytes_done == request.progress().bytes_total == sum(request.sizes)
    for (path, start, size), spans in zip(wanted, buffers, strict=True):
        assert b"".join(spans) == files.get(path, b"")[start : start + size]


@pytest.mark.parametrize(("max_gap", "gets"), [(10, ["bytes=0-29"]), (9, ["bytes=0-9", "bytes=20-29"])])
def test_gaps_are_merged_up_to_the_limit_with_no_head(proxied, proxy, direct, max_gap, gets):
    direct.put({"a": noise(100)})
    first, second = bytearray(10), bytearray(10)
    read_ranges(proxied, [("a", 20, second), ("a", 0, first)], {"max_gap": max_gap}).ok()
    assert (first, second) == (noise(100)[:10], noise(100)[20:30])
    assert requested(proxy) == gets and proxy.count("HEAD") == 0


def test_requests_run_in_parallel(proxied, proxy, direct):
    direct.put({"a": noise(1000)})
    proxy.rule = lambda it: it.number > 0 and it.hold()
    request = read_ranges(proxied, [("a", 100 * i, bytearray(10)) for i in range(9)], {"max_gap": 0})
    proxy.await_held(8)
    proxy.release()
    request.ok()


def test_all_ranges_come_from_one_version(proxied, proxy, direct):
    direct.put({"a": noise(1000, 1)})
    proxy.rule = lambda it: it.number == 1 and direct.put({"a": noise(1000, 2)})
    request = read_ranges(proxied, [("a", 0, bytearray(10)), ("a", 500, bytearray(10))], {"max_gap": 0})
    assert sorted(request.statuses) == ["CONFLICT", "OK"]


def test_a_bad_range_fails_alone(fs):
    fs.put({"a": noise(100)})
    good = bytearray(10)
    places = [("a", 95), ("a", 500), ("a", 1 << 50), ("a", 2**64 - 1), ("none", 0), ("none", 1 << 30), ("", 0)]
    request = read_ranges(fs, [*((path, at, bytearray(10)) for path, at in places), ("a", 90, good)])
    assert request.statuses == [*["SIZE_MISMATCH"] * 3, "INVALID", "NOT_FOUND", "NOT_FOUND", "INVALID", "OK"]
    assert request.sizes[:3] == [5, 0, 0] and "past the end" in request.errors[0]
    assert good == noise(100)[90:]
    assert read_ranges(fs, []).wait() == "OK"


def test_a_reply_that_breaks_is_resumed(proxied, proxy, direct):
    direct.put({"a": noise(MIB)})
    proxy.rule = lambda it: it.number == 0 and it.send(it.fetch(), upto=300_000)
    buffers = {start: bytearray(400_000) for start in (5, 200_000, 600_000)}
    read_ranges(proxied, [("a", start, buffer) for start, buffer in buffers.items()]).ok()
    assert all(buffer == noise(MIB)[start : start + 400_000] for start, buffer in buffers.items())
