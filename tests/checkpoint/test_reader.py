"""The read stream."""

import io
import random

import pytest

from support.abi import FerryError, Request, Runtime, check, ffi, lib
from support.checkpoint import Reader
from support.fs import Fs
from support.kv import KIB, MIB, noise
from support.processes import eventually


@pytest.mark.parametrize("read_ahead", ["0", "2MiB"])
def test_any_reads_and_seeks_match_a_local_file(fs, read_ahead):
    data, rng = noise(3 * MIB + 5), random.Random(1)
    fs.put({"a": data})
    model = io.BytesIO(data)
    with Reader(fs, "a", read_ahead=read_ahead) as reader:
        assert reader.opened.sizes == [len(data)]
        for _ in range(60):
            if rng.random() < 0.3:
                whence = rng.randrange(3)
                offset = rng.randint(0, len(data)) - [0, model.tell(), len(data)][whence]
                assert reader.seek(offset, whence) == model.seek(offset, whence)
            size = rng.choice([0, 1, 5000, 200 * KIB, 700 * KIB])
            assert reader.read(size) == model.read(size)


def test_seeks_stop_at_the_end_and_are_refused_before_the_start(mem):
    mem.put({"a": b"0123456789", "empty": b""})
    with Reader(mem, "a") as reader:
        assert reader.seek(2**63 - 1, 2) == 10 and reader.read(5) == b""
        for offset, whence in [(-11, 1), (-(2**63), 0), (0, 3)]:
            with pytest.raises(FerryError, match="INVALID"):
                reader.seek(offset, whence)
        assert reader.seek(-3, 1) == 7 and reader.read(5) == b"789"
    assert Reader(mem, "empty").read(5) == b""
    with pytest.raises(FerryError, match="NOT_FOUND"):
        Reader(mem, "none")


def test_queued_small_reads_share_few_requests(runtime, proxied, proxy, direct):
    direct.put({"a": noise(8 * MIB)})
    buffers = [bytearray(16 * KIB) for _ in range(512)]
    with Reader(proxied, "a") as reader:
        for read in [reader.read_into(buffer) for buffer in buffers]:
            read.ok()
    assert b"".join(buffers) == noise(8 * MIB)
    assert proxy.count("GET") < 24 and runtime.metric("ferry_reader_read_ahead_bytes_total") == 8 * MIB


def test_it_reads_ahead_of_the_caller_but_not_after_a_jump(proxied, proxy, direct):
    direct.put({"a": noise(4 * MIB)})
    with Reader(proxied, "a") as reader:
        reader.seek(2 * MIB)
        reader.read(300 * KIB)
        assert proxy.count("GET") == 1
        reader.read(300 * KIB)
        eventually(lambda: proxy.count("GET") > 3)


def test_a_replaced_file_is_never_mixed_in(fs):
    fs.put({"a": noise(2 * MIB, 1)})
    with Reader(fs, "a") as reader:
        assert reader.read(10) == noise(2 * MIB, 1)[:10]
        fs.put({"a": noise(2 * MIB, 2)})
        assert reader.read(10) == noise(2 * MIB, 1)[10:20]
        reader.seek(MIB)
        assert reader.read_into(bytearray(10)).wait() == reader.read_into(bytearray(MIB)).wait() == "CONFLICT"


@pytest.mark.parametrize(("read_ahead", "step"), [("0", 300 * KIB), ("2MiB", 10_000), ("2MiB", 9 * MIB)])
def test_reads_from_start_to_end_catch_a_flipped_bit(runtime, proxied, proxied_store, proxy, direct, read_ahead, step):
    size = 6 * MIB
    direct.put({"a": noise(size)})

    def flip_the_first_byte(exchange):
        reply = exchange.fetch()
        if exchange.headers.get("Range", "").startswith("bytes=0-"):
            reply.body = bytes([reply.body[0] ^ 1]) + reply.body[1:]
        exchange.send(reply)

    def failures(reader):
        reader.seek(0)
        reads = [reader.read_into(bytearray(step)) for _ in range(0, size + step, step)]
        return [(read.wait(), "CRC-32C" in read.errors[0]) for read in reads if read.wait() != "OK"]

    with Reader(proxied, "a", read_ahead=read_ahead) as reader:
        assert failures(reader) == []
        proxy.rule = flip_the_first_byte
        assert failures(reader) == [("CORRUPT", True)]
    with Fs(runtime, proxied_store.url, **proxied_store.options, verify=False) as trusting:
        assert failures(Reader(trusting, "a", read_ahead=read_ahead)) == []


def test_a_read_ahead_that_failed_is_fetched_again(proxied, proxy, direct):
    direct.put({"a": noise(1000)})
    proxy.rule = lambda it: it.step == "GET" and it.number == 0 and it.fail(403, "AccessDenied")
    assert Reader(proxied, "a").read(1000) == noise(1000)


def test_a_thousand_readers_stay_within_the_budget_and_give_it_back(mem_store):
    with Runtime(memory_budget="16MiB") as runtime, Fs(runtime, mem_store.url) as fs:

        def in_use():
            return runtime.metric("ferry_resource_in_use", resource="memory")

        data, most = noise(4 * MIB), 0
        fs.put({"a": data})
        readers = [Reader(fs, "a") for _ in range(1000)]
        for start in (0, 4096):
            for index, reader in enumerate(readers):
                assert reader.read(4096) == data[start : start + 4096]
                most = max(most, in_use()) if index % 20 == 0 else most
        assert 0 < most <= 16 * MIB
        eventually(lambda: in_use() <= 12 * MIB)
        assert fs.close() == "OK" and in_use() == 0
        with pytest.raises(FerryError, match="CLOSED"):
            readers[0].read(1)


def test_close_cancels_a_stalled_read(proxied, proxy, direct):
    direct.put({"a": noise(1000)})
    proxy.rule = lambda it: it.step == "GET" and it.stall()
    with Reader(proxied, "a") as reader:
        read = reader.read_into(bytearray(10))
        proxy.await_held()
        assert reader.close() == "OK" and read.wait(0) == "CANCELLED"


def test_a_stream_has_its_filesystems_timeout(runtime, proxied_store, proxy, direct):
    direct.put({"a": noise(1000)})
    proxy.rule = lambda it: it.step == "GET" and it.stall()
    with Fs(runtime, proxied_store.url, **proxied_store.options, timeout="50ms") as fs:
        opened = Request(lib.ferry_reader_open, fs.c, b"a", ffi.NULL, timeout_ms=60_000).ok()
        out = ffi.new("ferry_reader **")
        check(lib.ferry_reader_take(opened.c, out))
        spans = ffi.new("ferry_span[]", [(buffer := ffi.new("char[]", 10), 10, 0, 0)])
        assert Request(lib.ferry_reader_read, out[0], spans, 1, keep=buffer).wait() == "TIMEOUT"
        lib.ferry_reader_release(out[0])


def test_a_handle_is_taken_once_and_as_its_own_kind(mem):
    mem.put({"a": b"data"})
    reader = Reader(mem, "a")
    with pytest.raises(FerryError, match="INVALID.*taken already"):
        check(lib.ferry_reader_take(reader.opened.c, ffi.new("ferry_reader **")))
    with pytest.raises(FerryError, match="INVALID.*of this kind"):
        check(lib.ferry_tensors_take(reader.opened.c, ffi.new("ferry_tensors **")))
