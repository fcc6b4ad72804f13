"""The copy kernel for small pages. The stand-in runs its very text, and checks every access."""

import random

import pytest

from support import ROOT, cuda, tools
from support.abi import Runtime, captured_log
from support.cuda import DeviceMemory
from support.kv import KIB, Kv, noise
from support.processes import run


@pytest.fixture
def runtime():
    loaded = cuda.counts("modules")
    with Runtime(cuda_kernel=True) as runtime:
        yield runtime
    assert loaded() == [0]


def round_trip(kv, sizes, gap=16, context=None, prepare=True):
    """Pages of these sizes, in random order with gaps between them. Gives how many the copy engines had."""
    if prepare:
        cuda.prepare(kv, context).ok()
    starts = [0]
    for size in sizes:
        starts.append(starts[-1] + size + gap)
    pages = random.Random(1).sample(list(zip(starts, sizes, strict=False)), len(sizes))
    before, data = noise(starts[-1], 1), noise(sum(sizes), 2)
    memory, expected, left = DeviceMemory(before, context), bytearray(before), data
    for start, size in pages:
        expected[start : start + size], left = left[:size], left[size:]
    kv.put({"in": data}).ok()
    copies = cuda.counts("batched copies", "cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync")
    kv.get({"in": [memory.span(*page) for page in pages]}).ok()
    kv.put({"out": [memory.span(*page) for page in pages]}).ok()
    assert memory.read() == expected and kv.read("out", len(data)) == data
    return sum(copies())


@pytest.mark.parametrize("store", ["mem_store", "ram_cache_store"])
@pytest.mark.parametrize("sizes", [[16], [4 * KIB] * 100, [16, 496, 512, 528, 27 * KIB], [32] * 1000], ids=len)
def test_small_pages_go_by_kernel_both_ways_and_nothing_between_them_is_touched(request, runtime, store, sizes):
    store = request.getfixturevalue(store)
    assert round_trip(Kv(runtime, store.url, **store.options), sizes) == 0
    for direction in ("to_device", "to_host"):
        assert runtime.metric("ferry_cuda_kernel_bytes_total", direction=direction) == sum(sizes)


def test_no_copy_loads_it_since_a_stream_may_be_waiting_for_that_copy(kv):
    loads = cuda.counts("cuModuleLoadData")
    with captured_log() as log:
        assert round_trip(kv, [KIB] * 4, prepare=False) == 8
    assert loads() == [0] and sum("no effect until a ping" in line for line in log) == 1
    assert round_trip(kv, [KIB] * 4) == 0


def test_a_ping_loads_it_only_once_its_stream_is_idle(kv):
    loads = cuda.counts("cuModuleLoadData")
    with cuda.current(cuda.primary_context()), cuda.blocked(0):
        ping = cuda.prepare(kv)
        assert (ping.wait(50), loads()) == ("PENDING", [0])
    assert ping.ok() and loads() != [0]


def test_large_or_unaligned_pages_and_those_beyond_its_table_go_by_the_copy_engines(kv):
    assert round_trip(kv, [4 * KIB] * 5 + [32 * KIB] * 3) == 2 * 3
    assert round_trip(kv, [1000, 8, 4 * KIB + 1], gap=3) == 2 * 3
    assert round_trip(kv, [16] * 20_000) <= 2 * (20_000 - 16_384)


def test_it_is_off_by_default_and_where_the_device_has_other_addresses_for_pinned_memory(kv, mem_store):
    launches = cuda.counts("cuLaunchKernel", "cuModuleLoadData")
    assert round_trip(kv, [KIB] * 4, context=cuda.primary_context(1)) == 8
    with Runtime() as plain:
        assert round_trip(Kv(plain, mem_store.url), [KIB] * 4) == 8
    assert launches() == [0, 0]


@pytest.mark.parametrize("function", ["cuModuleLoadData", "cuModuleGetFunction", "cuLaunchKernel"])
def test_a_driver_that_refuses_it_costs_only_speed(kv, function):
    with captured_log() as log, cuda.failing(function, cuda.NOT_SUPPORTED, times=1000):
        assert round_trip(kv, [KIB] * 4) == 8
    assert any(function in line for line in log) == (function != "cuLaunchKernel")


@pytest.mark.parametrize("capability", [70, 75, 80, 86, 89, 90, 100, 120])
def test_nvidias_assembler_takes_it(capability, tmp_path):
    [ptxas] = tools.pip("ptxas", "--no-deps", "nvidia-cuda-nvcc-cu12==12.9.86").rglob("ptxas")
    flags = ["--warning-as-error", f"--gpu-name=sm_{capability}", "--verbose"]
    done = run(ptxas, *flags, ROOT / "src/memory/cuda/copy.ptx", "-o", tmp_path / "cubin")
    assert b"copy_pages" in (tmp_path / "cubin").read_bytes() and "0 bytes spill stores" in done.stderr
