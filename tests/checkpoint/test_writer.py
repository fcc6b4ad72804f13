"""The write stream."""

import os
import random
import re

import pytest

from support.abi import FerryError, Runtime
from support.checkpoint import Writer
from support.fs import Fs
from support.kv import KIB, MIB, noise
from support.processes import eventually
from support.proxy import Proxy, Reply


def memory_in_use(runtime):
    return runtime.metric("ferry_resource_in_use", resource="memory")


@pytest.mark.parametrize("size", [0, 1000, 10 * MIB, 11 * MIB + 3])
def test_queued_writes_appear_in_order_and_only_on_finish(runtime, fs, size):
    data, rng = noise(size), random.Random(size)
    edges = sorted([0, size, *(rng.randint(0, size) for _ in range(40))])
    with Writer(fs, "a b/c") as writer:
        for write in [writer.write(data[start:end]) for start, end in zip(edges, edges[1:], strict=False)]:
            write.ok()
        assert fs.names() == []
        finish = writer.finish().ok()
        assert finish.sizes == [size] and finish.data.strip(b'"') == fs.stat("a b/c").entries[0].data.strip(b'"')
        with pytest.raises(FerryError, match="CLOSED.*is finished"):
            writer.write(b"late")
    assert fs.get("a b/c") == data
    assert memory_in_use(runtime) == runtime.metric("ferry_writer_spills_total") == 0


@pytest.mark.parametrize("end", ["close", "release"])
def test_an_abort_keeps_the_old_file_and_leaves_nothing(runtime, fs, store, tmp_path, end):
    fs.put({"a": b"old"})
    writer = Writer(fs, "a")
    writer.write(noise(6 * MIB)).ok()
    getattr(writer, end)()
    assert fs.get("a") == b"old"
    eventually(lambda: memory_in_use(runtime) == 0)
    if store.kind == "file":
        eventually(lambda: os.listdir(tmp_path / "root") == ["a"])


@pytest.mark.parametrize("closed", ["writer", "fs"])
def test_closing_removes_the_parts_from_s3(direct, minio, bucket, closed):
    with Writer(direct, "a") as writer:
        writer.write(noise(9 * MIB)).ok()
        assert minio.unfinished_uploads(bucket, "a")
        assert {"writer": writer, "fs": direct}[closed].close() == "OK"
        assert not minio.unfinished_uploads(bucket, "a")
        with pytest.raises(FerryError, match="CLOSED"):
            writer.finish()


def test_a_failed_part_fails_the_finish_with_its_cause(proxied, proxy, direct, minio, bucket):
    proxy.rule = lambda it: it.step == "part" and "partNumber=1&" in f"{it.path}&" and it.fail(403, "AccessDenied")
    with Writer(proxied, "a", parallel_parts=1) as writer:
        writes = [writer.write(noise(5 * MIB)) for _ in range(3)]
        finish = writer.finish()
        assert finish.wait() == writes[2].wait() == "DENIED" and "AccessDenied" in finish.errors[0]
        eventually(lambda: not minio.unfinished_uploads(bucket, "a"))
    assert direct.names() == []


def test_a_stalled_store_holds_back_writes_and_a_cancelled_one_leaves_no_hole(runtime, proxied, proxy, direct):
    proxy.rule = lambda it: it.step == "part" and it.hold()
    with Writer(proxied, "a", parallel_parts=2) as writer:
        large, cancelled, finish = writer.write(bytes(30 * MIB)), writer.write(b"middle"), writer.finish()
        proxy.await_held(2)
        eventually(lambda: memory_in_use(runtime) == 15 * MIB)
        cancelled.cancel()
        assert cancelled.wait() == "CANCELLED"
        assert large.wait(0) == "PENDING" and memory_in_use(runtime) == 15 * MIB
        proxy.release()
        assert finish.wait() == "CANCELLED" and "aborted" in finish.errors[0]
    assert direct.names() == []


def test_a_refused_write_does_the_stream_no_harm(mem):
    with Writer(mem, "a") as writer:
        with pytest.raises(FerryError, match="INVALID.*flag"):
            writer.write(b"no", flags=1 << 20)
        writer.write(b"yes").ok()
        writer.finish().ok()
    assert mem.get("a") == b"yes"


def test_a_lost_reply_to_the_finish_is_not_a_failure(proxied, proxy, direct):
    proxy.rule = lambda it: it.step == "complete" and it.number == 0 and it.fetch() and it.reset()
    with Writer(proxied, "a") as writer:
        writer.write(noise(6 * MIB)).ok()
        writer.finish().ok()
    assert proxy.count("complete") == 2 and direct.get("a") == noise(6 * MIB)


def test_create_only_spares_an_existing_file(fs):
    fs.put({"a": b"old"})
    with Writer(fs, "a", create_only=True) as writer:
        assert writer.finish().wait() == "CONFLICT"
    assert fs.get("a") == b"old"


@pytest.mark.parametrize("size", [3, 6 * MIB])
def test_if_version_replaces_only_that_version(fs, size):
    def replace(path, version, seed):
        with Writer(fs, path, if_version=version.decode()) as writer:
            writer.write(noise(size, seed)).ok()
            return writer.finish().wait()

    fs.put({"a": b"old"})
    version = fs.stat("a").ok().entries[0].data
    assert [replace("a", version, 1), replace("a", version, 2)] == ["OK", "CONFLICT"]
    assert fs.get("a") == noise(size, 1)
    assert replace("absent", version, 3) == "CONFLICT" and fs.stat("absent").wait() == "NOT_FOUND"


def test_if_version_must_name_one_version(mem):
    texts = ["", '""', "*", '"a","b"', "a\r\nx: y", " a", "é"]
    for options in [{"if_version": text} for text in texts] + [{"if_version": "a", "create_only": True}]:
        with pytest.raises(FerryError, match="INVALID.*if_version"):
            Writer(mem, "a", **options)


def test_streams_beyond_the_budget_go_through_disk(mem_store, tmp_path):
    with Runtime(memory_budget="2MiB") as runtime, Fs(runtime, mem_store.url, part_size="5MiB") as fs:
        writers = [Writer(fs, f"{i}", spill_folder=tmp_path) for i in range(4)]
        data = [noise(6 * MIB, i) for i in range(4)]
        for start in range(0, 6 * MIB, 700 * KIB):
            for writer, own in zip(writers, data, strict=True):
                writer.write(own[start : start + 700 * KIB]).ok()
                assert memory_in_use(runtime) <= 2 * MIB
        assert os.listdir(tmp_path) == [] and runtime.metric("ferry_writer_spills_total") >= 4
        for i, writer in enumerate(writers):
            writer.finish().ok()
            assert fs.get(f"{i}") == data[i]

        write = Writer(fs, "x", spill_folder=tmp_path / "none").write(data[0])
        assert write.wait() == "IO" and "spill_folder" in write.errors[0]


def test_an_idle_stream_gives_back_a_budget_that_runs_low(mem_store):
    with Runtime(memory_budget="4MiB") as runtime, Fs(runtime, mem_store.url) as fs, Writer(fs, "a") as writer:
        writer.write(noise(3 * MIB)).ok()
        eventually(lambda: memory_in_use(runtime) == 0)
        writer.write(b"more").ok()
        writer.finish().ok()
        assert fs.get("a") == noise(3 * MIB) + b"more"


def test_parts_double_after_900(runtime):
    """The server is a mock that drops the bytes, so that no test needs that much disk."""

    def rule(it):
        document = {"create": "InitiateMultipartUploadResult", "complete": "CompleteMultipartUploadResult"}.get(it.step)
        it.send(Reply(headers={"etag": "e"}, body=f"<{document}><UploadId>u</UploadId></{document}>".encode()))

    with Proxy(rule=rule) as mock, Fs(runtime, "s3://anonymous@b", endpoint=mock.endpoint, part_size="5MiB") as fs:
        writer = Writer(fs, "a")
        writer.write([bytes(5 * MIB)] * 903).ok()
        assert writer.finish().ok().sizes == [903 * 5 * MIB]
    sizes = {
        int(re.search(r"partNumber=(\d+)", it.path)[1]): int(it.headers["Content-Length"]) for it in mock.seen[1:-1]
    }
    assert [sizes[number] for number in sorted(sizes)] == [5 * MIB] * 900 + [10 * MIB, 5 * MIB]


@pytest.mark.parametrize("file_threads", [1, 3, 16])
def test_large_and_small_writes_to_a_local_file_keep_their_order(tmp_path, file_threads):
    sizes = [5, 70 * MIB + 1, 8 * MIB, 3 * MIB, 0, 9 * MIB, 7]
    pieces = [noise(size, seed) for seed, size in enumerate(sizes)]
    with (
        Runtime(file_threads=file_threads) as runtime,
        Fs(runtime, f"file://{tmp_path}") as fs,
        Writer(fs, "a") as writer,
    ):
        for write in [writer.write(piece) for piece in pieces]:
            write.ok()
        assert writer.finish().ok().sizes == [sum(sizes)]
    assert (tmp_path / "a").read_bytes() == b"".join(pieces)
