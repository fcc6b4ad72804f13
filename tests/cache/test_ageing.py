"""Free space coalesces, so that a large chunk lies in few pieces whatever came before it."""

import random
import struct

import pytest

from support.cache import PAGE, file_of
from support.kv import KIB, MIB, Kv

SIZE = 128 * MIB


def small_chunks_once(kv, rng):
    keys = [f"small {i}" for i in range(SIZE // PAGE)]
    kv.put(dict.fromkeys(keys, b"x")).ok()
    rng.shuffle(keys)
    kv.exists(*keys).ok()


def two_sizes(kv, rng):
    sizes = [bytes(MIB), bytes(720 * KIB)]
    for turn in range(150):
        kv.put({f"{turn} {i}": rng.choice(sizes) for i in range(16)}).ok()
        kv.exists(*(f"{turn - rng.randrange(8)} {rng.randrange(16)}" for _ in range(16))).wait()


@pytest.mark.parametrize("churn", [small_chunks_once, two_sizes])
def test_large_chunks_get_long_runs_and_nearly_all_of_the_room(runtime, ram_cache_store, churn):
    kv, pages = Kv(runtime, ram_cache_store.url, max_bytes=SIZE), 4 * MIB // PAGE
    churn(kv, random.Random(1))
    for chunk in range(SIZE // (4 * MIB)):
        numbered = (struct.pack("<4sI", b"page", chunk * pages + page).ljust(PAGE, b"\0") for page in range(pages))
        kv.put({f"large {chunk}": b"".join(numbered)}).ok()
    kept = {int(key.split()[1]) for key in kv.keys("large")}
    arena = file_of(ram_cache_store.url).read_bytes()
    marks = [struct.unpack_from("<4sI", arena, at) for at in range(0, len(arena), PAGE)]
    places = {number: at for at, (tag, number) in enumerate(marks) if tag == b"page" and number // pages in kept}
    runs = sum(number % pages == 0 or places[number - 1] != at - 1 for number, at in places.items())
    assert len(kept) >= 29 and len(places) * PAGE / runs >= 384 * KIB
