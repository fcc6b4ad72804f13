"""What the package takes as memory, and how long it keeps it."""

import array
import collections
import ctypes
import functools
import gc
import mmap
import types
import weakref

import numpy as np
import pytest

import ferry
from support import cuda
from support.processes import eventually

DATA = bytes(range(256)) * 4


@pytest.mark.parametrize(
    "make",
    [
        lambda: bytearray(1024),
        lambda: memoryview(bytearray(2048))[512:1536],
        lambda: array.array("f", bytes(1024)),
        lambda: mmap.mmap(-1, 1024),
        lambda: (ctypes.c_uint16 * 512)(),
        lambda: np.zeros((4, 2, 64), np.float16),
    ],
)
def test_a_get_writes_into_any_buffer_and_a_put_reads_it(kv, make):
    kv.put({"a": DATA}).check()
    kv.get({"a": (room := make())}).check()
    assert bytes(room) == DATA
    assert kv.put({"b": room}).check().sizes == [1024]


def test_a_list_of_buffers_is_one_value(kv):
    kv.put({"a": [DATA[:1000], b"", DATA[1000:]]}).check()
    rows = np.zeros((4, 600), np.uint8)
    kv.get({"a": [rows[3, :512], rows[1, :512]]}).check()
    assert rows[3, :512].tobytes() + rows[1, :512].tobytes() == DATA and not rows[::2].any()


@pytest.mark.parametrize(
    ("buffer", "cause"),
    [
        (bytes(1024), "read-only"),
        (np.frombuffer(DATA, np.uint8), "read-only"),
        (np.zeros(2048, np.uint8)[::2], "not contiguous"),
        (np.zeros((32, 32), np.uint8).T, "not contiguous"),
        (np.zeros(128, object), "Python objects"),
    ],
)
def test_a_get_refuses_memory_that_it_would_harm(kv, buffer, cause):
    kv.put({"a": DATA}).check()
    with pytest.raises(ValueError, match=cause):
        kv.get({"a": buffer})


class CudaArray:
    def __init__(self, memory, **interface):
        self.memory = memory
        self.__cuda_array_interface__ = {"shape": (2, 256), "typestr": "<f2", "data": (memory.address, False)}
        self.__cuda_array_interface__ |= interface


def test_cuda_arrays_on_the_stand_in_driver(kv):
    source, room = cuda.DeviceMemory(DATA), cuda.DeviceMemory(1024)
    kv.put({"a": CudaArray(source, data=(source.address, True))}).check()
    kv.get({"a": CudaArray(room, strides=(512, 2))}).check()
    assert room.read() == DATA
    with pytest.raises(ValueError, match="not contiguous"):
        kv.get({"a": CudaArray(room, strides=(2, 4))})
    with pytest.raises(ValueError, match="read-only"):
        kv.get({"a": CudaArray(room, data=(room.address, True))})


def test_a_buffer_outlives_every_reference_and_no_longer(runtime, slow):
    room, seen = np.zeros(1024, np.uint8), []
    alive = weakref.ref(room, lambda _: seen.append("freed"))
    ferry.Kv(slow.url, runtime=runtime, endpoint=slow.endpoint, region="us-east-1", timeout="10m").get({"a": room})
    del room
    gc.collect()
    assert not seen
    whole = alive().view()
    slow.answer(DATA)
    eventually(lambda: whole.tobytes() == DATA)
    whole = None
    eventually(lambda: seen)


def test_a_memoryview_may_be_released_under_a_request(slow_kv):
    with memoryview(room := bytearray(1024)) as view:
        request = slow_kv.get({"a": view})
    with pytest.raises(BufferError):
        room.extend(DATA)
    request.close()


def test_a_bytearray_cannot_move_under_a_request(slow_kv):
    request = slow_kv.get({"a": (room := bytearray(1024))})
    with pytest.raises(BufferError):
        room.extend(DATA)
    request.cancel()
    assert request.wait() == ferry.Status.CANCELLED
    room.extend(DATA)


@pytest.mark.parametrize(
    "make", [dict, collections.OrderedDict, types.MappingProxyType, dict.items, lambda all: map(iter, all.items())]
)
def test_items_come_as_any_mapping_or_pairs(kv, make):
    values = {"é": b"1", "scalar": np.float64(2), "no dimensions": np.array(3), "tuple": (b"4", bytearray(b"5"))}
    assert kv.put(make(values)).check().sizes == [1, 8, 8, 2]
    assert [entry.data[:2] for entry in kv.fetch(iter(values)).entries] == [b"1", b"\0\0", b"\3\0", b"45"]


@pytest.mark.parametrize("dtype", ["<i8", ">i8", "<u8", "<i4", ">u4"])
def test_tokens_in_any_array_give_the_keys_of_a_list(dtype):
    tokens, keys = np.arange(70_000, 70_048, dtype=dtype), functools.partial(ferry.Keys, model="m", chunk_size=8)
    for view in tokens, tokens[::-3], tokens[:0]:
        assert list(keys(view)) == list(keys(view.tolist())) and len(keys(view)) == len(view) // 8


@pytest.mark.parametrize(
    ("tokens", "error"),
    [(np.array([-1]), OverflowError), (np.array([2**32]), OverflowError), (np.ones((2, 2), int), TypeError)],
)
def test_an_array_that_is_not_of_tokens_is_refused(tokens, error):
    with pytest.raises(error, match="tokens must be a flat sequence"):
        ferry.Keys(tokens, model="m")
