"""Device spans, on the stand-in driver."""

import pytest

from support.abi import Runtime
from support.checkpoint import Checkpoint, Reader, Tensor, Writer, read_ranges, share, sliced
from support.cuda import DeviceMemory, paused
from support.kv import MIB, noise


@pytest.fixture
def runtime():
    """With a pool that is far smaller than the transfers."""
    with Runtime(pinned_pool="512KiB") as runtime:
        yield runtime


def test_streams_and_planned_reads(mem):
    data = noise(6 * MIB)
    source, target = DeviceMemory(data), DeviceMemory(len(data))
    with Writer(mem, "a") as writer:
        writer.write(source.span()).ok()
        writer.finish().ok()
    with Reader(mem, "a") as reader:
        for offset, size in [(0, 1000), (1000, MIB), (1000 + MIB, 5 * MIB - 1000)]:
            reader.read_into(target.span(offset, size)).ok()
    assert target.read() == data

    starts = [5 * MIB - 9, *range(0, 300_000, 1500)]
    pieces = [(start, DeviceMemory(20_000), bytearray(7)) for start in starts]
    read_ranges(mem, [("a", start, [device.span(), host]) for start, device, host in pieces]).ok()
    assert all(device.read() + host == data[start : start + 20_007] for start, device, host in pieces)


def test_a_checkpoint_saved_by_columns_loads_by_rows(mem):
    checkpoint, shape, data = Checkpoint(mem), (600, 2000), noise(600 * 2000 * 2)
    generation = checkpoint.begin()
    for rank in range(2):
        part = share(shape, 1, rank, 2)
        own = DeviceMemory(sliced(data, shape, part))
        checkpoint.save(generation, [Tensor("w", own.span(), part, "BF16", shape)], rank, 2).ok()
    checkpoint.commit(generation).ok()

    part, seen = share(shape, 0, 1, 3), []
    target = DeviceMemory(len(data) // 3)
    checkpoint.open().load([Tensor("w", target.span(), part)], lambda _: seen.append(target.read())).ok()
    assert seen == [sliced(data, shape, part)]


def test_a_tensor_is_not_ready_until_its_copy_has_run(runtime, mem):
    checkpoint, target, ready = Checkpoint(mem), DeviceMemory(100), []
    generation = checkpoint.begin()
    checkpoint.save(generation, [Tensor("w", noise(100), None, "U8", (100,))]).ok()
    checkpoint.commit(generation).ok()
    with paused():
        load = checkpoint.open().load([Tensor("w", target.span())], ready.append)
        assert load.wait(100) == "PENDING" and not ready
    assert load.wait() == "OK" and ready == [0] and target.read() == noise(100)
