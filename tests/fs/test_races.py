"""No write that was acknowledged is lost, and no torn file passes for a good one, whatever happens at the same time."""

import os
import threading

import pytest

from support.abi import lib
from support.checkpoint import Checkpoint, Tensor, Writer, rename
from support.fs import Fs, read_tree, write_tree
from support.kv import KIB, MIB, noise
from support.processes import eventually


def rounds(store):
    return 1500 if store.kind in ("file", "mem") else 30


@pytest.fixture
def local(runtime, tmp_path):
    with Fs(runtime, f"file://{tmp_path}/root") as fs:
        yield fs


@pytest.mark.parametrize("kind", ["file", "mem"])
def test_a_write_survives_a_rename_of_its_name(runtime, request, kind):
    fs = Fs(runtime, request.getfixturevalue(f"{kind}_store").url)
    for number in range(500):
        fs.put({"a": b"old"})
        new, _ = b"new %d" % number, rename(fs, "a", "b")
        fs.write("a", new).ok(), _.wait()
        assert new in (fs.fetch("a").data, fs.fetch("b").data)


def test_a_write_just_before_a_renames_delete_survives(proxied, proxy, s3):
    """The proxy judges If-Match as AWS documents it, since MinIO ignores it on a delete."""

    def rule(it):
        if it.step == "DELETE":
            s3.put({"a": b"newer"})
            if it.headers["If-Match"] not in (None, s3.stat("a").entries[0].data.decode()):
                it.fail(412, "PreconditionFailed")

    s3.put({"a": b"data"})
    proxy.rule = rule
    assert rename(proxied, "a", "b").statuses == ["OK", "CONFLICT"]
    assert (s3.get("a"), s3.get("b")) == (b"newer", b"data")


@pytest.mark.parametrize("refusal", [(501, "NotImplemented"), (412, "PreconditionFailed"), (400, "InvalidArgument")])
def test_a_rename_works_where_a_delete_takes_no_condition(proxied, proxy, s3, refusal):
    s3.put({"a": b"data"})
    proxy.rule = lambda it: it.step == "DELETE" and "If-Match" in it.headers and it.fail(*refusal)
    rename(proxied, "a", "b").ok()
    assert s3.names() == ["b"]


def test_a_renamed_link_becomes_its_file(local, tmp_path):
    local.put({"blobs/1": b"data", "dir/keep": b""})
    (tmp_path / "root/dir/link").symlink_to("../blobs/1")
    rename(local, "dir/link", "top").ok()
    assert read_tree(tmp_path / "root") == {"blobs/1": b"data", "dir/keep": b"", "top": b"data"}


def test_a_create_never_replaces_a_plain_write(fs, store):
    for number in range(rounds(store)):
        create = fs.write(f"f{number}", b"create", flags=lib.FERRY_FLAG_CREATE_ONLY)
        fs.write(f"f{number}", b"plain").ok()
        assert create.wait() in ("OK", "CONFLICT") and fs.get(f"f{number}") == b"plain"


def test_a_conditional_write_never_replaces_a_plain_one(local, tmp_path):
    for _ in range(500):
        with Writer(local, "f", if_version=local.write("f", b"old").ok().data.decode()) as writer:
            finish = writer.finish()
            local.write("f", b"plain").ok()
            assert finish.wait() in ("OK", "CONFLICT")
        assert local.get("f") == b"plain"
    eventually(lambda: os.listdir(tmp_path / "root") == ["f"])


@pytest.mark.parametrize("size", [100 * KIB, 11 * MIB])
def test_a_file_that_changes_during_its_upload_leaves_the_old_object(proxied, proxy, s3, tmp_path, size):
    def change_and_refuse(it):
        if it.step in ("PUT", "part") and it.number == 0:
            with open(tmp_path / "f", "r+b") as file:
                file.write(b"changed")
            os.utime(tmp_path / "f", (1, 1))
            it.fail(500, "InternalError")

    s3.put({"f": b"good"})
    write_tree(tmp_path, {"f": noise(size)})
    proxy.rule = change_and_refuse
    upload = proxied.upload(tmp_path)
    assert upload.wait() == "CONFLICT" and "changed" in upload.errors[0]
    assert s3.get("f") == b"good"


def test_a_file_that_is_rewritten_in_place_during_a_read_gives_conflict(local, tmp_path):
    size, stop = 4 * MIB, threading.Event()
    local.put({"f": bytes(size)})

    def count_up():
        """The last byte is never behind the first, nor more than one ahead."""
        with open(tmp_path / "root/f", "r+b", buffering=0) as file:
            for number in range(1, 1 << 30):
                for offset in (size - 8, 0):
                    os.pwrite(file.fileno(), number.to_bytes(8), offset)
                    os.utime(file.fileno(), ns=(0, 2 * number + (offset == 0)))
                if stop.is_set():
                    return

    def read():
        request = local.read("f", room := bytearray(size))
        assert request.wait() == "CONFLICT" or int.from_bytes(room[-8:]) - int.from_bytes(room[:8]) in (-1, 0, 1, 2)
        return request.wait()

    (writer := threading.Thread(target=count_up)).start()
    try:
        for _ in range(10):
            eventually(lambda: read() == "CONFLICT")
    finally:
        stop.set()
        writer.join()


def test_a_file_that_is_replaced_during_a_read_is_read_whole(local):
    for number in range(50):
        local.put({"f": bytes([number]) * MIB})
        fetch = local.fetch("f")
        local.put({"f": b"other"})
        assert fetch.ok().data in (bytes([number]) * MIB, b"other")


def committed(checkpoint):
    generation = checkpoint.begin()
    checkpoint.save(generation, [Tensor("w", b"x", None, "U8", (1,))]).ok()
    checkpoint.commit(generation).ok()
    return generation


def test_a_cancelled_prune_deletes_nothing_more(local, tmp_path):
    checkpoint = Checkpoint(local)
    old = tmp_path / "root" / committed(checkpoint)
    committed(checkpoint)
    write_tree(old / "many", {str(i): b"" for i in range(20_000)})
    probes = [entry.path for entry in os.scandir(old / "many")][::200]
    prune = checkpoint.prune(keep=1)
    eventually(lambda: not all(map(os.path.exists, probes)))
    prune.cancel()
    prune.wait()
    left = list(map(os.path.exists, probes))
    local.runtime.release()
    assert list(map(os.path.exists, probes)) == left


def test_a_save_whose_folder_is_pruned_is_not_told_that_it_has_saved(proxied, proxy):
    checkpoint = Checkpoint(proxied)
    proxy.rule = lambda it: "If-None-Match" in it.headers and it.fail(404, "NoSuchKey")
    save = checkpoint.save(checkpoint.begin(), [])
    assert save.wait() == "CONFLICT" and "pruned" in save.errors[0] and "already" not in save.errors[0]


@pytest.mark.parametrize("old_name", ["hash", "hash/main"])
def test_new_weights_never_keep_the_old_hash(fs, tmp_path, old_name):
    fs.put({f"m/{old_name}": b"abc", "m/w.bin": b"old"})
    fs.push_model(write_tree(tmp_path / "new", {"w.bin": b"new"}), "m").ok()
    assert fs.names("m") == ["w.bin"]


def test_a_push_that_stops_halfway_leaves_no_hash(proxied, proxy, s3, tmp_path):
    s3.put({"hash": b"abc", "a.bin": b"old", "b.bin": b"old"})
    proxy.rule = lambda it: it.step == "PUT" and it.path.endswith("b.bin") and it.fail(403, "AccessDenied")
    source = write_tree(tmp_path, {"hash": b"def", "a.bin": b"new", "b.bin": b"new"})
    assert proxied.push_model(source).wait() == "DENIED"
    assert s3.names() == [".ferry/pushing", "a.bin", "b.bin"]
