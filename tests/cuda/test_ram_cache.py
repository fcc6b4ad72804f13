"""Copies between a RAM cache and a device need no staging, and are as safe as staged ones."""

import random
import socket
import threading
from pathlib import Path

import pytest

from support import cuda
from support.abi import Runtime, captured_log
from support.cache import PAGE, damage, file_of
from support.cuda import WITNESS, DeviceMemory
from support.kv import KIB, MIB, Kv, noise
from support.processes import eventually

# How much of a small cache is pinned at a time.
BLOCK = 32 * MIB


@pytest.fixture
def url(ram_cache_store):
    return ram_cache_store.url


@pytest.fixture
def kv(runtime, url):
    with Kv(runtime, url, max_bytes="48MiB") as kv:
        yield kv


def moved(runtime, name="ferry_cuda_direct_bytes_total"):
    return [runtime.metric(name, direction=direction) for direction in ("to_host", "to_device")]


def mappings(url):
    return Path("/proc/self/maps").read_text().count(str(file_of(url).parent))


@pytest.mark.parametrize("size", [1, PAGE + 1, BLOCK + 13])
def test_both_ways_are_direct_and_verified_and_pin_only_what_they_reach(runtime, kv, url, size):
    data, pinned = noise(size), cuda.counts("pinned bytes")
    source, target = DeviceMemory(data), DeviceMemory(size)
    kv.put({"key": source.span()}).ok()
    kv.get({"key": target.span()}).ok()
    assert target.read() == kv.read("key", size) == data
    assert moved(runtime) == moved(runtime, "ferry_cuda_bytes_total") == [size, size]
    assert runtime.metric("ferry_kv_reads_total", checksum="verified") == 2
    assert pinned() == [WITNESS + (BLOCK if size < BLOCK else file_of(url).stat().st_size)]


@pytest.mark.parametrize("seed", range(3))
def test_scattered_pages_of_the_cache_meet_any_mix_of_spans(runtime, url, seed):
    rng, size = random.Random(seed), 2 * MIB
    memories = [DeviceMemory(noise(size, device), cuda.primary_context(device)) for device in (0, 1)]
    host, cuts = bytearray(noise(size, 2)), sorted(rng.sample(range(1, size), 60))
    pieces = [(rng.randrange(3), start, end) for start, end in zip([0, *cuts], [*cuts, size], strict=True)]
    spans = [memoryview(host)[a:b] if place == 2 else memories[place].span(a, b - a) for place, a, b in pieces]
    with Kv(runtime, url, max_bytes="4MiB") as kv:
        kv.put({str(page): bytes(PAGE) for page in range(250)}).ok()
        kv.delete(*map(str, range(0, 250, 2))).ok()
        kv.put({"key": spans}).ok()
        assert kv.read("key", size) == b"".join(noise(size, place)[a:b] for place, a, b in pieces)
        kv.put({"key": noise(size, 3)}).ok()
        kv.get({"key": spans}).ok()
    for place, held in enumerate([memories[0].read(), memories[1].read(), host]):
        assert held == b"".join(noise(size, 3 if where == place else place)[a:b] for where, a, b in pieces)
    assert moved(runtime) == [sum(b - a for place, a, b in pieces if place != 2)] * 2


def test_a_hit_in_a_tier_is_direct(runtime, mem_store, url):
    memory = DeviceMemory(MIB)
    with Kv(runtime, mem_store.url, **{"tier.ram": url, "tier.ram.max_bytes": "4MiB"}) as kv:
        kv.put({"key": noise(MIB)}).ok()
        kv.get({"key": memory.span()}).ok()
    assert (memory.read(), moved(runtime)) == (noise(MIB), [0, MIB])


def test_a_damaged_chunk_is_corrupt(kv, url):
    memory = DeviceMemory(noise(MIB))
    kv.put({"key": memory.span()}).ok()
    damage(url, noise(MIB))
    assert kv.get({"key": memory.span()}).wait() == "CORRUPT"


def test_a_chunk_that_is_evicted_between_its_checksum_and_its_copy_is_not_ok(runtime, url):
    memory = DeviceMemory(64 * KIB)
    with Kv(runtime, url, max_bytes="1MiB") as kv:
        kv.put({"key": noise(memory.size)}).ok()
        with cuda.paused():
            request = kv.get({"key": memory.span()})
            eventually(lambda: cuda.count("queued copies"))
            kv.put({"other": noise(MIB)}).ok()
        assert request.wait() == "NOT_FOUND"
    assert memory.read() != noise(memory.size)


def test_a_cancelled_puts_pages_stay_reserved_until_its_copies_end(runtime, url):
    memory = DeviceMemory(MIB)
    with Kv(runtime, url, max_bytes="1MiB") as kv:
        with cuda.paused():
            cancelled = kv.put({"cancelled": memory.span()})
            eventually(lambda: cuda.count("queued copies"))
            cancelled.cancel()
            request = kv.put({"key": noise(MIB)})
            assert (request.wait(200), cancelled.wait(0)) == ("PENDING", "PENDING")
        assert (request.wait(), cancelled.wait()) == ("OK", "CANCELLED")
        assert (kv.keys(), kv.read("key", MIB)) == (["key"], noise(MIB))


@pytest.mark.parametrize("allowed", [0, 1])
def test_a_refused_registration_falls_back_to_staging_and_is_not_tried_again(runtime, kv, allowed):
    data = noise(BLOCK + 13)
    source, target = DeviceMemory(data), DeviceMemory(len(data))
    with cuda.failing("cuMemHostRegister", cuda.NOT_SUPPORTED, skip=allowed, times=100), captured_log() as log:
        calls = cuda.counts("cuMemHostRegister")
        kv.put({"key": source.span()}).ok()
        kv.get({"key": target.span()}).ok()
    assert target.read() == data
    # Two blocks, and the pool.
    assert calls() == [3]
    assert [0 < count < len(data) if allowed else count == 0 for count in moved(runtime)] == [True, True]
    assert sum("are staged" in line and "CUDA_ERROR_NOT_SUPPORTED" in line for line in log) == 1


def test_slow_pinning_holds_up_no_other_request_and_its_own_completes_after_it(runtime, kv):
    memory = DeviceMemory(KIB)
    kv.put({"key": noise(KIB)}).ok()
    with cuda.stalled("cuMemHostRegister"):
        requests = [kv.get({"key": memory.span()}) for _ in range(8)]
        eventually(lambda: cuda.count("stalled calls"))
        assert kv.read("key", KIB) == noise(KIB)
        for request in requests:
            request.cancel()
        eventually(lambda: sum(request.wait(0) == "CANCELLED" for request in requests) == 7)
        assert sum(request.wait(10) == "PENDING" for request in requests) == 1
    assert {request.wait() for request in requests} == {"CANCELLED"}


def test_close_waits_for_the_copies_and_then_unpins(kv, url):
    memory, pinned, closer = DeviceMemory(MIB), cuda.counts("pinned bytes"), threading.Thread(target=kv.close)
    with cuda.paused():
        request = kv.put({"key": memory.span()})
        eventually(lambda: cuda.count("queued copies"))
        closer.start()
        assert (request.wait(100), pinned()) == ("PENDING", [BLOCK + WITNESS])
    closer.join()
    assert pinned() == [WITNESS]
    eventually(lambda: mappings(url) == 0)


def test_a_removed_cache_is_unpinned_and_its_successor_is_direct(runtime, kv, url):
    memory, pinned = DeviceMemory(noise(KIB)), cuda.counts("pinned bytes")
    kv.put({"key": memory.span()}).ok()
    file_of(url).unlink()
    eventually(lambda: (pinned(), mappings(url)) == ([WITNESS], 0))
    kv.put({"key": memory.span()}).ok()
    assert (kv.read("key", KIB), moved(runtime)) == (noise(KIB), [2 * KIB, 0])


def test_each_context_has_its_own_registration(runtime, kv, url):
    doomed, memory = DeviceMemory(noise(KIB), cuda.new_context()), DeviceMemory(KIB)
    kv.put({"key": doomed.span()}).ok()
    with cuda.paused():
        request = kv.get({"key": memory.span()})
        eventually(lambda: cuda.count("queued copies"))
        cuda.call("cuCtxDestroy_v2", doomed.context)
    request.ok()
    kv.close()
    assert (memory.read(), moved(runtime)) == (noise(KIB), [KIB, KIB])
    eventually(lambda: mappings(url) == 0)


def test_slow_pinning_is_paced_and_copies_are_staged_meanwhile(runtime, kv):
    data, calls = noise(BLOCK + MIB), cuda.counts("stalled calls")
    kv.put({"key": data}).ok()
    target = DeviceMemory(len(data))
    with cuda.stalled("cuMemHostRegister"):
        get = kv.get({"key": target.span()})
        eventually(lambda: calls() == [1])
        assert get.wait(1000) == "PENDING"
    assert get.ok() and target.read() == data
    assert 0 < moved(runtime)[1] < moved(runtime, "ferry_cuda_bytes_total")[1] == len(data)


def test_a_ping_with_a_stream_pins_all_at_once_and_leaves_nothing_for_the_first_copies(mem_store, url):
    data, tier = noise(BLOCK + MIB), {"tier.ram": url, "tier.ram.max_bytes": "48MiB"}
    target = DeviceMemory(len(data))
    with Runtime(cuda_kernel=True) as runtime, Kv(runtime, mem_store.url, **tier) as kv:
        kv.put({"key": data}).ok()
        # This spends all the time that paced pinning may take, on the first block.
        with cuda.stalled("cuMemHostRegister"):
            get = kv.get({"key": target.span()})
            eventually(lambda: cuda.count("stalled calls"))
            assert get.wait(300) == "PENDING"
        assert get.ok() and cuda.prepare(kv).ok()
        direct = moved(runtime)[1]
        target.write(bytes(len(data)))
        slow = cuda.counts("cuMemHostRegister", "cuMemHostAlloc", "cuModuleLoadData", "cuStreamCreate")
        cuda.prepare(kv).ok()
        kv.get({"key": target.span()}).ok()
        assert (target.read(), moved(runtime)) == (data, [0, direct + len(data)])
        kv.put({"staged": target.span(0, MIB)}).ok()
        assert slow() == [0] * 4


def test_a_ping_with_a_stream_prepares_the_gpu_even_if_the_store_is_down(runtime, url):
    tier, pinned = {"tier.ram": url, "tier.ram.max_bytes": "4MiB"}, cuda.counts("pinned bytes")
    with socket.socket() as refusing:
        refusing.bind(("127.0.0.1", 0))
        with Kv(runtime, f"valkey://127.0.0.1:{refusing.getsockname()[1]}", **tier) as kv:
            assert cuda.prepare(kv).wait() == "UNAVAILABLE"
            assert pinned() == [WITNESS + 2 * MIB + file_of(url).stat().st_size]
