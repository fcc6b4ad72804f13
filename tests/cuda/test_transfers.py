"""Bytes reach device spans and leave them intact, through a bounded pool."""

import math
import random
import signal
import sys

import pytest

from support import ROOT, cuda
from support.abi import FerryError, Runtime, ffi, lib
from support.cuda import WITNESS, DeviceMemory
from support.fs import Fs
from support.kv import KIB, MIB, Kv, noise
from support.processes import eventually, run


def test_ten_times_the_pool_goes_there_and_back(runtime, store):
    data = noise(20 * MIB + 13)
    source, target = DeviceMemory(data), DeviceMemory(len(data))
    pinned = cuda.count("pinned bytes")
    with Kv(runtime, store.url, **store.options) as kv:
        assert kv.put({"key": source.span()}).ok().sizes == [len(data)]
        assert kv.read("key", len(data)) == data
        assert kv.get({"key": target.span()}).ok().sizes == [len(data)]
        assert target.read() == data
    assert cuda.count("pinned bytes") - pinned == 2 * MIB + WITNESS
    assert runtime.metric("ferry_kv_reads_total", checksum="verified") == 2
    assert runtime.metric("ferry_cuda_bytes_total", direction="to_device") == len(data)
    assert runtime.metric("ferry_cuda_bytes_total", direction="to_host") == len(data)


def test_files_are_written_from_and_read_into_device_spans(runtime, store):
    data, offset = noise(11 * MIB + 5), 3 * MIB + 1
    source, whole, part, head = DeviceMemory(data[100:]), DeviceMemory(len(data)), DeviceMemory(6 * MIB), bytearray(9)
    with Fs(runtime, store.url, **store.options, part_size="5MiB") as fs:
        fs.write("model/weights", [data[:100], source.span()]).ok()
        assert fs.get("model/weights") == data
        fs.read("model/weights", whole.span()).ok()
        fs.read("model/weights", [head, part.span()], offset).ok()
    assert whole.read() == data
    assert head + part.read() == data[offset : offset + 9 + 6 * MIB]


@pytest.mark.parametrize("seed", range(12))
def test_any_mix_of_host_and_device_spans_gets_its_bytes_and_no_others(kv, seed):
    rng, size = random.Random(seed), 3 * MIB
    memories = [DeviceMemory(size, cuda.primary_context(device)) for device in (0, 1)]
    host, models = bytearray(size), [bytearray(size) for _ in range(3)]
    spans, data, ends = [], b"", [0, 0, 0]
    for _ in range(rng.randrange(1, 60)):
        place, length = rng.randrange(3), rng.choice([0, 1, rng.randrange(5000), rng.randrange(600 * KIB)])
        start = ends[place] + rng.choice([0, 0, 7])
        ends[place] = end = min(start + length, size - 500)
        start = min(start, end)
        models[place][start:end] = piece = rng.randbytes(end - start)
        data += piece
        spans.append(memoryview(host)[start:end] if place == 2 else memories[place].span(start, end - start))
    kv.put({"key": data}).ok()
    kv.get({"key": spans}).ok()
    assert [memories[0].read(), memories[1].read(), host] == models
    kv.put({"back": spans}).ok()
    assert kv.read("back", len(data)) == data


@pytest.mark.parametrize("size", [0, 1, 64 * KIB - 1, 256 * KIB, 256 * KIB + 1])
def test_a_short_object_leaves_the_rest_of_the_spans_alone(kv, size):
    target = DeviceMemory(b"\xee" * MIB)
    kv.put({"key": noise(size)}).ok()
    assert kv.get({"key": target.span()}, flags=lib.FERRY_FLAG_ALLOW_SHORT).ok().sizes == [size]
    assert target.read() == noise(size) + b"\xee" * (MIB - size)


def test_scattered_pages_are_batched_and_their_allocation_is_looked_up_once(kv):
    page, count = 2 * KIB, 4096
    data, cache, order = (
        noise(page * count),
        DeviceMemory(2 * page * count),
        random.Random(1).sample(range(count), count),
    )
    kv.put({"key": data}).ok()
    moved = cuda.counts("batched copies", "cuMemcpyBatchAsync", "cuMemcpyHtoDAsync", "cuPointerGetAttributes")
    kv.get({"key": [cache.span(2 * page * index, page) for index in order]}).ok()
    batched, batches, single, queries = moved()
    # One query is for the context's witness.
    assert (batched, single, queries) == (count, 0, 3)
    assert batches <= len(data) // (256 * KIB)
    held = cache.read()
    assert b"".join(held[2 * page * index : 2 * page * index + page] for index in order) == data


@pytest.mark.parametrize(("options", "most"), [({}, 4096), ({"cuda_batch": 1000}, 1000), ({"cuda_batch": 0}, 0)])
def test_batches_are_limited_and_can_be_turned_off(mem_store, options, most):
    count = 60_000 if not options else 3000
    data, cache = noise(count), DeviceMemory(2 * count)
    with Runtime(**options) as runtime, Kv(runtime, mem_store.url) as kv:
        kv.put({"key": data}).ok()
        moved = cuda.counts("cuMemcpyBatchAsync", "cuMemcpyHtoDAsync")
        kv.get({"key": [cache.span(2 * index, 1) for index in range(count)]}).ok()
    assert moved() == ([math.ceil(count / most), 0] if most else [0, count])
    assert cache.read()[::2] == data


@pytest.mark.parametrize(
    ("capability", "options", "batched"), [(9, {}, 1), (10, {}, 0), (12, {}, 0), (12, {"cuda_batch": 64}, 1)]
)
def test_batches_are_off_on_blackwell_and_only_the_hosts_bytes_are_read_ahead(mem_store, capability, options, batched):
    memory, moved = DeviceMemory(noise(KIB)), cuda.counts("batched copies", "unordered copies")
    cuda.driver().standin_capability(capability)
    try:
        with Runtime(**options) as runtime, Kv(runtime, mem_store.url) as kv:
            kv.put({"key": memory.span()}).ok()
            assert moved() == [batched, 0]
            kv.get({"key": memory.span()}).ok()
    finally:
        cuda.driver().standin_capability(9)
    assert moved() == [2 * batched, batched]


@pytest.mark.parametrize(("size", "overlapped"), [(128 * KIB, 1), (128 * KIB + 1, 0)])
def test_even_one_copy_is_a_batch_and_a_short_one_prefers_to_overlap_with_compute(kv, size, overlapped):
    memory = DeviceMemory(size)
    kv.put({"key": noise(size)}).ok()
    moved = cuda.counts("batched copies", "overlapped copies", "cuMemcpyHtoDAsync")
    kv.get({"key": memory.span()}).ok()
    assert moved() == [1, overlapped, 0]


def test_a_known_vmm_mapping_costs_a_submit_one_call_and_a_change_is_noticed(kv):
    step, count = 2 * MIB, 50
    start = cuda.made_by("cuMemAddressReserve", count * step, 0, 0, 0)
    for index in range(0, count, 2):
        cuda.call("cuMemMap", start + index * step, 2 * step, 0, 0, 0)
    pages = [(start + index * step, KIB, lib.FERRY_MEMORY_CUDA) for index in range(count)]
    kv.put({"key": noise(count * KIB)}).ok()
    kv.get({"key": pages}).ok()
    moved = cuda.counts("cuPointerGetAttributes", "cuPointerGetAttribute", "cuCtxGetId", "cuCtxPushCurrent")
    kv.get({"key": pages}).ok()
    # The second push is the copy's.
    assert moved() == [count // 2, 0, 1, 2]

    cuda.call("cuMemUnmap", start, 2 * step)
    cuda.call("cuMemMap", start, step, 0, 0, 0)
    with pytest.raises(FerryError, match=r"INVALID: .*is not device memory"):
        kv.get({"key": pages})
    cuda.call("cuMemMap", start + step, step, 0, 1, 0)
    kv.get({"key": pages}).ok()
    kv.put({"back": pages}).ok()
    assert kv.read("back", count * KIB) == noise(count * KIB)


def test_neighbouring_pages_are_one_copy(kv):
    data, cache = noise(256 * KIB), DeviceMemory(256 * KIB)
    kv.put({"key": data}).ok()
    before = cuda.count("batched copies") + cuda.count("cuMemcpyHtoDAsync")
    kv.get({"key": [cache.span(offset, KIB) for offset in range(0, len(data), KIB)]}).ok()
    assert cuda.count("batched copies") + cuda.count("cuMemcpyHtoDAsync") == before + 1
    assert cache.read() == data


@pytest.mark.parametrize("second_device", [0, 1])
def test_neighbours_in_different_allocations_are_not_one_copy(kv, second_device):
    first, second = DeviceMemory(4096), DeviceMemory(4096, cuda.primary_context(second_device))
    assert first.address + 4096 == second.address
    kv.put({"key": noise(8192)}).ok()
    kv.get({"key": [first.span(), second.span()]}).ok()
    assert first.read() + second.read() == noise(8192)


@pytest.mark.parametrize(("pool", "connections"), [("256KiB", 2), ("512KiB", 8), ("1MiB", 1), ("2MiB", 64)])
def test_many_transfers_at_once_share_a_small_pool(s3_store, pool, connections):
    contents = [noise(size, seed) for seed, size in enumerate([11 * MIB] + [300 * KIB + 1] * 15)]
    sources = [DeviceMemory(data, cuda.primary_context(i % 2)) for i, data in enumerate(contents)]
    targets = [DeviceMemory(len(data)) for data in contents]
    options = s3_store.options | {"max_connections": connections, "part_size": "5MiB"}
    with Runtime(pinned_pool=pool) as runtime, Kv(runtime, s3_store.url, **options) as kv:
        kv.put({f"old{i}": data for i, data in enumerate(contents)}).ok()
        requests = [kv.put({f"new{i}": source.span()}) for i, source in enumerate(sources)]
        requests += [kv.get({f"old{i}": target.span()}) for i, target in enumerate(targets)]
        for request in requests:
            request.ok()
        assert [target.read() for target in targets] == contents
        assert [kv.read(f"new{i}", len(data)) for i, data in enumerate(contents)] == contents
        eventually(lambda: runtime.metric("ferry_resource_in_use", resource="pinned") == 0)


@pytest.mark.parametrize("pool", ["256KiB", "512KiB", "768KiB", "2MiB"])
@pytest.mark.parametrize("operation", ["get", "put"])
def test_stalled_servers_do_not_hold_the_pool(proxied_store, proxy, mem_store, pool, operation):
    size, stalled = 8 * MIB, 3
    memory, data = DeviceMemory(size), noise(3 * MIB)
    source, target = DeviceMemory(data), DeviceMemory(len(data))

    def stall(exchange):
        if exchange.method == "GET":
            exchange.send(exchange.fetch(), upto=300 * KIB)
        exchange.stall()

    with (
        Runtime(pinned_pool=pool) as runtime,
        Kv(runtime, proxied_store.url, **proxied_store.options, stall_timeout="10m") as slow,
        Kv(runtime, mem_store.url) as kv,
    ):
        slow.put({"key": bytes(size)}).ok()
        proxy.rule = stall
        stuck = [getattr(slow, operation)({"key": memory.span()}, timeout_ms=600_000) for _ in range(stalled)]
        proxy.await_held(stalled)
        for _ in range(3):
            kv.put({"key": source.span()}).ok()
            kv.get({"key": target.span()}).ok()
        assert target.read() == data
        for request in stuck:
            assert request.wait(0) == "PENDING"
            request.cancel()
            assert request.wait() == "CANCELLED"


def test_the_network_and_the_copies_overlap(runtime, proxied_store, proxy):
    data, target = noise(MIB), DeviceMemory(MIB)

    def half_and_then_the_rest(exchange):
        reply = exchange.fetch()
        exchange.send(reply, upto=MIB // 2)
        exchange.hold()
        exchange.wfile.write(reply.body[MIB // 2 :])

    with Kv(runtime, proxied_store.url, **proxied_store.options) as kv:
        kv.put({"key": data}).ok()
        proxy.rule = half_and_then_the_rest
        request = kv.get({"key": target.span()})
        eventually(lambda: target.read().startswith(data[: MIB // 4]))
        proxy.release()
        request.ok()
    assert target.read() == data


def test_retries_resume_device_transfers(runtime, proxied_store, proxy):
    data = noise(MIB)
    source, target = DeviceMemory(data), DeviceMemory(MIB)

    def break_twice(exchange):
        if exchange.number < 2 and exchange.method == "GET":
            exchange.send(exchange.fetch(), upto=100_001)
        elif exchange.number < 2:
            exchange.fail(500, "InternalError")

    proxy.rule = break_twice
    with Kv(runtime, proxied_store.url, **proxied_store.options) as kv:
        kv.put({"key": source.span()}).ok()
        kv.get({"key": target.span()}).ok()
    assert (proxy.count("PUT"), proxy.count("GET")) == (3, 3)
    assert target.read() == data


def test_a_damaged_object_is_corrupt(runtime, proxied_store, proxy):
    memory = DeviceMemory(noise(MIB))

    def flip(exchange):
        reply = exchange.fetch()
        reply.body = reply.body[:-1] + bytes([reply.body[-1] ^ 1])
        exchange.send(reply)

    with Kv(runtime, proxied_store.url, **proxied_store.options) as kv:
        kv.put({"key": memory.span()}).ok()
        proxy.rule = flip
        assert kv.get({"key": memory.span()}).wait() == "CORRUPT"


def test_memory_that_is_not_on_a_device_is_invalid(kv):
    host, memory = ffi.new("char[]", 100), DeviceMemory(1000)
    freed = DeviceMemory(1000).span()
    for span, reason in [
        ((int(ffi.cast("uintptr_t", host)), 100, lib.FERRY_MEMORY_CUDA), "is not device memory"),
        (freed, "is not device memory"),
        (memory.span(900, 101), "101 bytes at 0x[0-9a-f]+, but only 100 are device memory"),
    ]:
        for operation in (kv.get, kv.put):
            with pytest.raises(FerryError, match=f"INVALID: .*{reason}"):
                operation({"good": memory.span(), "bad": span})
    assert kv.keys() == []


def test_the_stand_in_faults_when_the_cpu_touches_device_memory():
    code = "import ctypes; from support.cuda import *; m = DeviceMemory(8); ctypes.string_at(m.address, 1)"
    run(sys.executable, "-c", code, env={"PYTHONPATH": ROOT / "tests"}, code=-signal.SIGSEGV)
