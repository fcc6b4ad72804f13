"""A chunk keeps its checksums through every copy, and on every mount."""

import os
import shutil

import pytest

from support.abi import lib
from support.checkpoint import rename
from support.cli import ferry, flags
from support.fs import Fs, read_tree
from support.kv import MIB, Kv, noise
from support.mounts import runtime_without
from support.paged import PagedCache, offload

CHUNKS = {"small": noise(1000), "a/large": noise(17 * MIB)}


def zero(path):
    with open(path, "r+b") as file:
        file.write(bytes(100))


def statuses(kv, chunks=CHUNKS):
    return kv.get({key: bytearray(len(body)) for key, body in chunks.items()}).statuses


def test_the_command_carries_them_from_bucket_to_bucket_to_disk_and_back(runtime, minio, bucket, tmp_path):
    def metadata(folder):
        return {key: minio.s3.head_object(Bucket=bucket, Key=f"{folder}/{key}")["Metadata"] for key in keys}

    kv = Kv(runtime, f"s3://{bucket}/first", **minio.options)
    kv.put(CHUNKS).ok()
    offload(kv, PagedCache(seed=1)).ok()
    keys, places = kv.keys(), [f"s3://{bucket}/first", f"s3://{bucket}/second", tmp_path / "disk", tmp_path / "other"]
    for source, target in zip(places, [*places[1:], f"s3://{bucket}/third"], strict=True):
        ferry("cp", "-r", source, target, options=minio.options if "s3:" in f"{source}{target}" else {})
    assert metadata("first") == metadata("second") == metadata("third")
    assert {name for each in metadata("third").values() for name in each} == {"ferry-crc", "ferry-layers"}
    for key in CHUNKS:
        zero(tmp_path / "other" / key)
    assert statuses(Kv(runtime, tmp_path / "other")) == ["CORRUPT"] * 2


def test_the_command_carries_a_layout_through_a_cache_and_valkey(runtime, valkey_store, tmp_path):
    offload(kv := Kv(runtime, tmp_path / "first"), PagedCache(seed=1)).ok()
    kv.put({"plain": b"x"}).ok()
    ferry("cp", "-r", tmp_path / "first", f"cache://{tmp_path}/cache", "-O", "max_bytes=4MiB")
    ferry("cp", "-r", f"cache://{tmp_path}/cache", valkey_store.url, *flags(valkey_store.options, "-O"))
    ferry("cp", "-r", valkey_store.url, tmp_path / "last", options=valkey_store.options)

    def records(folder):
        return {path.name: {name: os.getxattr(path, name) for name in os.listxattr(path)} for path in folder.iterdir()}

    assert records(tmp_path / "first") == records(tmp_path / "last")
    assert sum(b"heads=" in each.get("user.ferry-layers", b"") for each in records(tmp_path / "last").values()) == 3


def test_a_damaged_chunk_is_not_copied_as_a_sound_one(runtime, fs, tmp_path):
    Kv(runtime, tmp_path / "kv").put(CHUNKS).ok()
    local = Fs(runtime, tmp_path / "kv")
    for key, body in CHUNKS.items():
        assert local.copy(key, fs, f"sound/{key}").ok().sizes == [len(body)] and fs.get(f"sound/{key}") == body
        zero(tmp_path / "kv" / key)
        assert local.copy(key, fs, key).wait() == "CORRUPT"
        fs.upload(tmp_path / "kv" / key, key).wait()
        assert fs.fetch(key).wait() in ("NOT_FOUND", "CORRUPT")


@pytest.mark.parametrize("attributes", [True, False])
def test_a_downloaded_file_can_be_edited(runtime, mem_store, mem, dest, attributes):
    runtime = runtime if attributes else runtime_without("xattr")
    mem.put({"config.json": noise(200), "empty": b""})
    remote = Fs(runtime, mem_store.url)
    remote.download(None, dest, prune=True).ok()
    os.utime(dest / "config.json")
    zero(dest / "config.json")
    remote.upload(dest, "again").ok()
    assert Fs(runtime, dest).get("config.json") == mem.get("again/config.json") == bytes(100) + noise(200)[100:]
    assert mem.names("again") == ["config.json", "empty"]


def test_without_extended_attributes_they_are_kept_beside_the_chunk(tmp_path):
    runtime, root = runtime_without("xattr"), tmp_path / "kv"
    kv = Kv(runtime, root, require_checksum=True)
    kv.put(dict.fromkeys(CHUNKS, b"replaced")).ok()
    kv.put(CHUNKS).ok()
    assert kv.put({"small": b"loses"}, flags=lib.FERRY_FLAG_CREATE_ONLY).wait() == "CONFLICT"
    assert (statuses(kv), sorted(kv.keys()), os.listxattr(root / "small")) == (["OK"] * 2, sorted(CHUNKS), [])
    shutil.copytree(root, tmp_path / "moved", copy_function=shutil.copyfile)
    Fs(runtime, root).download(None, tmp_path / "copied", prune=True).ok()
    for folder in ["kv", "moved", "copied"]:
        other = Kv(runtime, tmp_path / folder, require_checksum=True)
        assert statuses(other) == ["OK"] * 2
        zero(tmp_path / folder / "small")
        assert statuses(Kv(runtime, tmp_path / folder)) == ["CORRUPT", "OK"]
    rename(Fs(runtime, root), "a/large", "renamed").ok()
    assert statuses(kv, {"renamed": CHUNKS["a/large"]}) == ["OK"]
    kv.delete("small", "renamed").ok()
    assert read_tree(root) == {}


def test_a_chunk_that_is_being_replaced_always_fits_its_sidecar(tmp_path):
    kv = Kv(runtime_without("xattr"), tmp_path, require_checksum=True)
    kv.put({"k": bytes(8)}).ok()
    for number in range(300):
        put = kv.put({"k": number.to_bytes(8)})
        kv.get({"k": bytearray(8)}).ok()
        put.ok()
