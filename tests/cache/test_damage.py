"""Damage gives misses or CORRUPT, and the cache heals."""

import os
import random
import re
import shutil
import struct
from pathlib import Path

import pytest

from support import cuda
from support.cache import FIRST_ENTRY, PAGE, damage, file_of, index_of, overwrite
from support.kv import Kv, noise
from support.processes import eventually

PAGES = 64
CHUNKS = {f"k{i}": noise(1 + i * 3000, i) for i in range(20)}


def assert_no_wrong_byte(kv, chunks):
    buffers = {key: bytearray(len(data)) for key, data in chunks.items()}
    statuses = kv.get(buffers).statuses
    assert set(statuses) <= {"OK", "NOT_FOUND", "CORRUPT"}
    assert all(buffers[key] == chunks[key] for key, status in zip(chunks, statuses, strict=True) if status == "OK")


def assert_whole_again(kv):
    """Every page is usable. Reused chunks may outlast many turnovers, but not a chunk that needs all of the room."""
    kv.put({"whole": noise(PAGES * PAGE)}).ok()
    assert kv.keys() == ["whole"] and kv.read("whole", PAGES * PAGE) == noise(PAGES * PAGE)
    kv.delete("whole").ok()
    fresh = {f"new {i}": noise(PAGE, i) for i in range(PAGES)}
    kv.put(fresh).ok()
    buffers = {key: bytearray(PAGE) for key in fresh}
    kv.get(buffers).ok()
    assert buffers == fresh


def test_a_damaged_chunk_is_corrupt_once_and_then_missing(open_cache, url):
    kv = open_cache(max_bytes=PAGES * PAGE)
    kv.put(CHUNKS).ok()
    damage(url, CHUNKS["k9"])
    assert [kv.get({"k9": bytearray(len(CHUNKS["k9"]))}).wait() for _ in range(2)] == ["CORRUPT", "NOT_FOUND"]
    assert sorted(kv.keys()) == sorted(CHUNKS.keys() - {"k9"})


def test_damage_to_the_entry_of_a_put_under_way_is_not_sealed_in(open_cache, url):
    kv, data = open_cache(max_bytes=PAGES * PAGE, compress="false"), noise(12345)
    source, size_word = cuda.DeviceMemory(data), struct.pack("<Q", len(data))
    with cuda.paused():
        put = kv.put({"key": source.span()})
        eventually(lambda: size_word in index_of(url).read_bytes())
        overwrite(index_of(url), index_of(url).read_bytes().index(size_word), struct.pack("<Q", 15))
    put.ok()
    assert kv.exists("key").sizes == [len(data)] and kv.read("key", len(data)) == data


def test_a_damaged_index_heals_while_it_is_in_use(open_cache, url, runtime):
    kv = open_cache(max_bytes=PAGES * PAGE)
    for seed in range(8):
        rng = random.Random(seed)
        kv.put(CHUNKS).ok()
        index = index_of(url).read_bytes()
        in_use = [found.start() for found in re.finditer(b"[^\0]", index) if found.start() >= 32]
        for offset in rng.sample(in_use, [1, 3, 30, 100][seed % 4]):
            harm = rng.choice([b"\0", b"\1", rng.randbytes(1), rng.randbytes(100), bytes(4096)])
            overwrite(index_of(url), offset, harm)
        assert_no_wrong_byte(kv, CHUNKS)
        kv.keys()
        assert_whole_again(kv)
    assert runtime.metric("ferry_cache_repairs_total") > 0


def test_a_stamp_from_the_far_future_does_not_keep_its_chunk(open_cache, url):
    kv = open_cache(max_bytes=PAGES * PAGE)
    kv.put({"old": b"x"}).ok()
    kv.put(dict.fromkeys(range(PAGES // 2), b"x")).ok()
    overwrite(index_of(url), FIRST_ENTRY + 7 * 8, struct.pack("<Q", 1 << 60))
    for turn in range(2):
        kv.put({f"new {turn} {i}": b"x" for i in range(PAGES)}).ok()
    assert kv.exists("old").wait() == "NOT_FOUND"


@pytest.mark.parametrize("seed", range(4))
def test_after_a_power_cut_any_mix_of_old_and_new_blocks_is_safe(open_cache, url, seed):
    later = {f"later {key}": data[::-1] for key, data in CHUNKS.items()}
    with open_cache(max_bytes=PAGES * PAGE) as kv:
        kv.put(CHUNKS).ok()
        before = {path: path.read_bytes() for path in (file_of(url), index_of(url))}
        kv.put(later).ok()
    rng = random.Random(seed)
    for path, old in before.items():
        new = path.read_bytes()
        path.write_bytes(b"".join(rng.choice([old, new])[at : at + 4096] for at in range(0, len(old), 4096)))
    overwrite(index_of(url), 32, b"old boot")
    kv = open_cache()
    assert_no_wrong_byte(kv, CHUNKS | later)
    assert_whole_again(kv)


def test_a_reboot_loses_nothing(open_cache, url, runtime):
    with open_cache(max_bytes=PAGES * PAGE) as kv:
        kv.put(CHUNKS).ok()
    overwrite(index_of(url), 32, b"old boot")
    kv = open_cache()
    kv.put({"one more": b"x"}).ok()
    assert all(kv.read(key, len(data)) == data for key, data in CHUNKS.items())
    eventually(lambda: runtime.metric("ferry_cache_repairs_total") == 1)


@pytest.mark.parametrize("offset", [0, 8, 16, 24, 40, 48, 56])
def test_a_damaged_header_makes_a_new_cache_that_all_move_to(open_cache, url, offset):
    running = open_cache(max_bytes=PAGES * PAGE)
    running.put(CHUNKS).ok()
    overwrite(file_of(url), offset, b"\x77\x77")
    open_cache(max_bytes=PAGES * PAGE).put({"new": b"x"}).ok()
    assert running.keys() == ["new"]


@pytest.mark.parametrize("place", [file_of, index_of])
@pytest.mark.parametrize("harm", [lambda file: os.truncate(file, 5000), os.unlink, lambda f: shutil.rmtree(f.parent)])
def test_a_file_that_is_cut_short_or_removed_is_made_anew(open_cache, url, place, harm):
    kv = open_cache(max_bytes=PAGES * PAGE)
    kv.put(CHUNKS).ok()
    harm(place(url))
    assert kv.get({"k0": bytearray(1)}).wait() == "NOT_FOUND"
    assert_whole_again(kv)


def test_an_idle_handle_lets_go_of_a_removed_cache(open_cache, url):
    with open_cache(max_bytes="1MiB"):
        assert str(file_of(url).parent) in Path("/proc/self/maps").read_text()
        shutil.rmtree(file_of(url).parent)
        eventually(lambda: str(file_of(url).parent) not in Path("/proc/self/maps").read_text())


def test_a_handle_follows_its_path_when_the_folder_is_moved(open_cache, url, runtime):
    kv, folder = open_cache(max_bytes=PAGES * PAGE), file_of(url).parent
    kv.put({"old": b"x"}).ok()
    moved = folder.rename(folder.with_name("moved"))
    open_cache(max_bytes=PAGES * PAGE).put({"new": b"x"}).ok()
    eventually(lambda: kv.keys() == ["new"])
    assert Kv(runtime, f"cache://{moved}").keys() == ["old"]


def test_removing_the_folder_under_load_gives_no_wrong_byte(open_cache, url):
    kv = open_cache(max_bytes=PAGES * PAGE)
    for _ in range(10):
        puts = kv.put(CHUNKS)
        shutil.rmtree(file_of(url).parent, ignore_errors=True)
        assert_no_wrong_byte(kv, CHUNKS)
        puts.wait()
    assert_whole_again(kv)
