"""A paged cache in device memory, on the stand-in driver."""

import pytest

from support import cuda
from support.abi import FerryError, ffi, lib
from support.kv import Kv
from support.paged import KEYS, POISON, TABLE, ForwardPass, PagedCache, await_layer, offload, restore
from support.processes import eventually


@pytest.fixture(autouse=True)
def _no_violations():
    before = cuda.count("violations")
    yield
    assert cuda.count("violations") == before


@pytest.fixture(params=["mem", "ram_cache", "tiered", "valkey"])
def kv(request, runtime):
    store = request.getfixturevalue(f"{request.param}_store")
    with Kv(runtime, store.url, **store.options) as kv:
        yield kv


@pytest.mark.parametrize("order", ["lpbth", "blpht"])
def test_a_round_trip_reads_the_device_once(runtime, kv, order):
    source = PagedCache(order, seed=1, on_device=True)
    sizes = offload(kv, source).ok().sizes
    assert runtime.metric("ferry_cuda_bytes_total", direction="to_host") == sum(sizes)
    assert [kv.read(key, sizes[0]) for key in KEYS] == source.chunks(TABLE)
    assert ForwardPass(kv, PagedCache(order, on_device=True)).finish(source) == [3] * 4


def test_a_block_that_the_engine_has_is_left_alone(kv, source):
    offload(kv, source).ok()
    target, whole = PagedCache(on_device=True), PagedCache()
    restore(kv, target, table=[lib.FERRY_NO_BLOCK, *TABLE[1:]]).ok()
    restore(kv, whole).ok()
    whole.poison(TABLE[:1], range(whole.layers))
    assert target.read() == whole.read()


def test_nothing_is_announced_or_completed_while_a_copy_is_queued(kv, source):
    offload(kv, source).ok()
    target = PagedCache(on_device=True)
    with cuda.paused():
        forward = ForwardPass(kv, target)
        eventually(lambda: cuda.count("queued copies"))
        forward.request.cancel()
        assert await_layer(kv, forward.request, 0, timeout_ms=30).wait() == "TIMEOUT"
        assert forward.request.wait(0) == "PENDING"
    assert (forward.finish(source), forward.request.wait()) == ([0] * 4, "CANCELLED")


def test_both_wait_for_the_callers_stream(kv):
    source, target = PagedCache(seed=1, on_device=True), PagedCache(on_device=True)
    with cuda.current(cuda.primary_context()):
        stream = cuda.made_by("cuStreamCreate", 1)
    after = {"flags": lib.FERRY_FLAG_CUDA_STREAM, "cuda_stream": ffi.cast("void *", stream)}
    with cuda.blocked(stream):
        request = offload(kv, source, **after)
        assert request.wait(30) == "PENDING"
        source.poison(TABLE, [1])
    request.ok()
    with cuda.blocked(stream):
        forward, cancelled = ForwardPass(kv, target, **after), ForwardPass(kv, PagedCache(on_device=True), **after)
        cancelled.request.cancel()
        assert cancelled.finish(source) == [0] * 4
        assert (forward.request.wait(30), target.read()) == ("PENDING", POISON * target.size)
    assert forward.finish(source) == [3] * 4


def test_a_failed_copy_is_not_announced(kv, source):
    offload(kv, source).ok()
    target = PagedCache(on_device=True)
    with cuda.failing("cuMemcpyBatchAsync", 4242, times=1000), cuda.failing("cuMemcpyHtoDAsync", 4242, times=1000):
        forward = ForwardPass(kv, target)
        assert forward.request.statuses[0] == "DEVICE"
    assert forward.finish(source) == [0] * 4


@pytest.mark.parametrize("call", [offload, restore])
def test_blocks_outside_device_memory_are_refused(runtime, mem_store, source, call):
    kv, short = Kv(runtime, mem_store.url), PagedCache(on_device=True)
    source.c.memory, short.c.block_count = lib.FERRY_MEMORY_CUDA, 10**6
    with pytest.raises(FerryError, match="INVALID.*not device memory"):
        call(kv, source)
    with pytest.raises(FerryError, match="INVALID.*are device memory"):
        call(kv, short, KEYS[:1], [0, 10**6 - 1])


def test_a_restore_from_ram_keeps_8_mib_in_flight_though_its_slices_are_small(runtime, ram_cache_store):
    """A slice has 64 KiB, as with a 70B model on eight GPUs."""
    shape = {"layers": 32, "block_count": 16, "block_tokens": 1, "heads": 1, "head_bytes": 64 << 10, "chunk_tokens": 1}
    source, target = PagedCache(seed=1, **shape), PagedCache(on_device=True, **shape)
    kv, keys, table = Kv(runtime, ram_cache_store.url, max_bytes="80MiB"), [f"k{i}" for i in range(16)], range(16)
    offload(kv, source, keys, list(table)).ok()
    cuda.driver().standin_delay(300_000)
    try:
        request = restore(kv, target, keys, list(table))
        eventually(lambda: cuda.count("queued bytes") >= 8 << 20)
    finally:
        cuda.driver().standin_delay(1000)
    assert request.ok() and target.read() == source.read()
