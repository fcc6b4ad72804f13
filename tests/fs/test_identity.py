"""A model's identity follows every byte of its files, and nothing else."""

import fcntl
import os
import shutil
import struct
from pathlib import Path

import pytest

from support.abi import Runtime, captured_log
from support.cli import ferry
from support.fs import Fs, write_tree
from support.kv import MIB, noise

MODEL = {"config.json": b"{}", "model.safetensors": noise(MIB), "empty": b""}
PIECE = 64 * MIB


@pytest.fixture
def identify(runtime):
    def request(path, **options):
        return Fs(runtime, path.parent).model_identity(path.name, **options).ok()

    return request


@pytest.fixture
def large(tmp_path):
    """Three pieces and a bit, which take no room."""
    with open(write_tree(tmp_path / "large", {"w.gguf": b""}) / "w.gguf", "r+b") as file:
        file.truncate(3 * PIECE + 5)
    return tmp_path / "large" / "w.gguf"


def change_in_place(path, offset):
    """As `cp -p` over it would: the inode, the size and the mtime stay."""
    before = path.stat()
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1]), offset)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_the_same_files_have_one_identity_wherever_they_are(identify, mem, tmp_path, dest):
    first = identify(write_tree(tmp_path / "one", MODEL)).data
    assert first == b"09cea060ac3dac2f87d0c939b759186f"
    clutter = {".git/config": b"x", ".cache/huggingface/download/a.lock": b"", "hash": b"abc"}
    assert identify(write_tree(tmp_path / "clone", MODEL | clutter)).data == first
    (tmp_path / "links").mkdir()
    for name in MODEL:
        (tmp_path / "links" / name).symlink_to(tmp_path / "one" / name)
    mem.put(MODEL)
    snapshot = Path(mem.pull_model(None, dest).ok().data.decode())
    assert {identify(path).data for path in [tmp_path / "links", snapshot, dest]} == {first}
    assert ferry("identity", tmp_path / "one").stdout == f"{first.decode()}\n"


def test_any_byte_name_or_setting_changes_it(identify, large):
    seen = [identify(large.parent).data]
    for offset in [0, PIECE - 1, PIECE, 2 * PIECE + 12345, 3 * PIECE + 4]:
        change_in_place(large, offset)
        seen.append(identify(large.parent).data)
    large.rename(large.with_name("v.gguf"))
    seen += [identify(large.parent, setting=setting).data for setting in [[], "a", "ab", ["a", "b"]]]
    assert len(set(seen)) == len(seen)
    assert identify(large.parent, setting=["b", "a"]).data == seen[-1]


def test_one_file_stands_for_all_its_parts_and_no_others(identify, tmp_path):
    files = {"t-00001-of-00002.gguf": b"1", "t-00002-of-00002.gguf": b"2", "q4.gguf": b"4", "copy.gguf": b"4"}
    folder = write_tree(tmp_path / "m", files)
    assert identify(folder / "q4.gguf").data == identify(folder / "copy.gguf").data
    first = identify(folder / "t-00001-of-00002.gguf").data
    write_tree(folder, {"q4.gguf": b"5"})
    assert identify(folder / "t-00001-of-00002.gguf").data == first
    write_tree(folder, {"t-00002-of-00002.gguf": b"3"})
    assert identify(folder / "t-00001-of-00002.gguf").data != first
    assert identify(folder, include="q4").data == identify(folder, exclude=["t-*", "copy.gguf"]).data


def test_an_index_stands_for_its_folder(identify, tmp_path):
    folder = write_tree(tmp_path / "m", MODEL | {"model.safetensors.index.json": b"{}"})
    assert identify(folder / "model.safetensors.index.json").data == identify(folder).data


def test_in_a_store_it_is_that_of_a_pull_and_reads_no_object(s3, proxied, proxy, dest):
    s3.put({f"m/{name}": data for name, data in (MODEL | {"hash": b"h"}).items()})
    first = proxied.model_identity("m").ok().data
    assert all("list-type" in seen.path for seen in proxy.seen)
    assert s3.pull_model("m", dest, identity=True).ok().entries[-1].data == first
    one = s3.model_identity("m/model.safetensors").ok().data
    s3.put({"m/model.safetensors": noise(MIB)[::-1]})
    assert s3.model_identity("m").ok().data != first and s3.model_identity("m/model.safetensors").ok().data != one


def test_nothing_has_no_identity(fs):
    fs.put({"m/hash": b"h"})
    assert [fs.model_identity(path).wait() for path in ["m", "absent", "m/absent.gguf"]] == ["NOT_FOUND"] * 3


def test_the_files_are_read_once_and_their_folder_is_not_written(identify, large):
    with captured_log() as log:
        first = identify(large)
    assert first.sizes == [3 * PIECE + 5] and any("192 of 192 MiB" in line for line in log)
    again = identify(large)
    assert (again.data, again.sizes, os.listdir(large.parent)) == (first.data, [0], ["w.gguf"])


@pytest.mark.parametrize("name", ["model.safetensors", "adapter_config.json"])
def test_a_model_saved_into_a_pulled_folder_is_not_taken_for_the_snapshot(identify, mem, dest, name):
    for own, data in MODEL.items():
        mem.write(f"base/{own}", data).ok()
    mem.pull_model("base", dest).ok()
    seen = {identify(dest).data}
    for data in b"tuned", b"again":
        seen.add(identify(write_tree(dest, {name: data})).data)
    assert len(seen) == 3
    push = mem.push_model(dest, "tuned")
    assert push.wait() == "INVALID" and f"holds two models, {name} and the snapshot" in push.errors[0]


def test_a_damaged_or_unwritable_memo_costs_only_time(identify, large, user_cache, monkeypatch):
    first = identify(large).data
    (memo,) = user_cache.glob("ferry/identity-1/*")
    assert memo.stat().st_mode & 0o077 == 0
    change_in_place(memo, 64)
    mended = identify(large)
    assert (mended.data, mended.sizes) == (first, [PIECE])
    monkeypatch.setenv("XDG_CACHE_HOME", os.devnull)
    with captured_log() as log:
        assert identify(large).data == first
    assert any("XDG_CACHE_HOME" in line for line in log)


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


def test_ranks_that_start_together_share_the_work(large):
    ranks, before = [Fs(Runtime(), large.parent) for _ in range(4)], bytes_read()
    assert len({request.ok().data for request in [fs.model_identity() for fs in ranks]}) == 1
    assert 3 * PIECE < bytes_read() - before < 4 * PIECE


def test_a_frozen_rank_does_not_hold_the_others_for_ever(identify, large, user_cache):
    first = identify(large).data
    (memo,) = user_cache.glob("ferry/identity-1/*")
    with open(memo, "wb") as frozen:
        fcntl.fcntl(frozen, fcntl.F_OFD_SETLK, struct.pack("hhqqi4x", fcntl.F_WRLCK, os.SEEK_SET, 1, 1, 0))
        assert identify(large).data == first


def test_another_file_at_the_same_path_is_read_anew(identify, tmp_path):
    first = identify(write_tree(tmp_path / "m", MODEL)).data
    other = write_tree(tmp_path / "other", MODEL | {"model.safetensors": b"x" + noise(MIB)[1:]})
    shutil.copystat(tmp_path / "m/model.safetensors", other / "model.safetensors")
    shutil.rmtree(tmp_path / "m")
    assert identify(other.rename(tmp_path / "m")).data != first
