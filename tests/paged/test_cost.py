"""What a restore waits for, and how much memory it takes."""

import mmap
from pathlib import Path
from types import SimpleNamespace

from support import cuda
from support.abi import ffi, lib
from support.paged import KEYS, TABLE, ForwardPass, PagedCache, offload, restore


def test_a_miss_is_asked_for_while_the_hits_are_copied(open_s3, ram_tier, proxy, source):
    kv = open_s3(**ram_tier, **{"tier.ram.timeout": "10m"})
    kv.delete(*KEYS).ok()
    offload(kv, source, KEYS[:2]).ok()
    proxy.seen.clear()
    proxy.rule = lambda exchange: proxy.held.release()
    with cuda.paused():
        forward = ForwardPass(kv, PagedCache(on_device=True))
        assert proxy.held.acquire(timeout=10), "the miss waits for the copies"
    assert forward.finish(source) == [2] * 4


def test_a_local_restore_waits_for_no_network(open_s3, ram_tier, proxy, source):
    kv = open_s3(**ram_tier)
    kv.delete(*KEYS[:2]).ok()
    offload(kv, source, KEYS[:2]).ok()
    proxy.rule = lambda exchange: exchange.hold()
    fetching = restore(kv, PagedCache(), KEYS[2:], TABLE[4:])
    proxy.await_held()
    forward = ForwardPass(kv, PagedCache(), flags=lib.FERRY_FLAG_LOCAL)
    assert (forward.finish(source), forward.request.statuses[2], fetching.wait(0)) == ([2] * 4, "NOT_FOUND", "PENDING")


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def test_a_long_prompt_that_misses_takes_no_memory_for_its_spans(open_s3, proxy):
    """Listing them all would take 32 bytes for each of 10 million."""
    chunks, layers, blocks = 4000, 80, 2 * 16 * 4000
    memory = mmap.mmap(-1, 2 * layers * blocks)
    bases = ffi.new("void *[]", [ffi.from_buffer(memory) + number * blocks for number in range(2 * layers)])
    sizes = {"layers": layers, "planes": 2, "block_count": blocks, "chunk_tokens": 16}
    ones = dict.fromkeys(["block_tokens", "heads", "head_bytes", "block_stride"], 1)
    fields = {"struct_size": ffi.sizeof("ferry_paged_cache"), "bases": bases} | sizes | ones
    cache = SimpleNamespace(c=ffi.new("ferry_paged_cache *", fields))
    kv, proxy.rule, before = open_s3(), lambda exchange: exchange.hold(), resident_bytes()
    request = restore(kv, cache, [f"k{i}" for i in range(chunks)], list(range(0, blocks, 2)))
    proxy.await_held()
    assert resident_bytes() - before < 32 << 20
    proxy.release()
    assert request.statuses[0] == "NOT_FOUND"
