"""A pull gives one whole revision of a model, or an error that leaves the last one in place."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest

from support.abi import FerryError
from support.checkpoint import Reader, Tensors
from support.fs import Fs, read_tree, write_tree
from support.models import snapshot
from support.mounts import runtime_without

SINGLE = {"config.json": b"{}", "model.safetensors": b"old"}
OLD = {"config.json": b"{}", "t-00001-of-00002.gguf": b"old 1", "t-00002-of-00002.gguf": b"old 2"}
NEW = OLD | {"t-00001-of-00002.gguf": b"new 1", "t-00002-of-00002.gguf": b"new 2"}


def pull(fs, dest, **options):
    return Path(fs.pull_model(None, dest, **options).ok().data.decode())


def refusal(request):
    return request.wait(), request.errors[0]


def test_a_push_over_another_layout_is_refused_before_it_writes(fs, tmp_path):
    fs.push_model(write_tree(tmp_path / "one", SINGLE | {"hash": b"one"})).ok()
    status, error = refusal(fs.push_model(write_tree(tmp_path / "two", NEW | {"hash": b"two"})))
    assert status == "CONFLICT" and "model.safetensors" in error and "prune" in error
    assert {name: fs.get(name) for name in fs.names()} == SINGLE | {"hash": b"one"}
    fs.push_model(tmp_path / "two", prune=True).ok()
    assert fs.names() == sorted([*NEW, "hash"])


def test_nothing_is_pulled_until_an_interrupted_push_is_finished(s3, proxied, proxy, tmp_path, dest):
    s3.push_model(write_tree(tmp_path / "old", OLD), "m").ok()
    s3.pull_model("m", dest).ok()
    proxy.rule = lambda it: it.step == "PUT" and "00002-of" in it.path and it.stall()
    push = proxied.push_model(write_tree(tmp_path / "new", NEW), "m")
    proxy.await_held(1)
    push.cancel()
    assert push.wait() == "CANCELLED"
    for request in [s3.pull_model("m", dest), s3.pull_lora("base:m", cache=tmp_path), s3.model_identity("m")]:
        assert request.wait() == "CONFLICT" and "push" in request.errors[0]
    s3.put(shards := {f"m/{name}.safetensors": (2).to_bytes(8, "little") + b"{}" for name in "ab"})
    with pytest.raises(FerryError, match="CONFLICT.*push"):
        Tensors(s3, "m")
    for name in shards:
        s3.remove(name).ok()
    s3.download("m", tmp_path / "mirror").ok()
    assert s3.push_model(tmp_path / "mirror", "other").wait() == "CONFLICT"
    assert read_tree(snapshot(dest)) == OLD
    s3.push_model(tmp_path / "new", "m").ok()
    s3.pull_model("m", dest).ok()
    assert read_tree(snapshot(dest)) == NEW


def test_a_push_that_begins_behind_a_pulls_listing_is_seen(s3, proxied, proxy, dest):
    def begin_a_push(it):
        if it.path.endswith("config.json"):
            s3.put({".ferry/pushing": b"1:token"})

    s3.put(OLD | {"t-00002-of-00002.gguf": b"new 2"})
    proxy.rule = begin_a_push
    assert proxied.pull_model(None, dest).wait() == "CONFLICT" and not (dest / "refs").exists()


def test_pushes_that_overlap_leave_no_mix_to_pull(s3, proxied, proxy, tmp_path, dest):
    def let_another_go_first(it):
        if it.step == "PUT" and "00002-of" in it.path:
            s3.push_model(tmp_path / "new").ok()

    write_tree(tmp_path / "new", NEW)
    proxy.rule = let_another_go_first
    assert proxied.push_model(write_tree(tmp_path / "old", OLD)).wait() == "CONFLICT"
    assert s3.pull_model(None, dest).wait() == "CONFLICT"


def test_a_push_that_was_overtaken_marks_the_folder_again_before_it_ends(s3, proxied, proxy, tmp_path, dest):
    proxy.rule = lambda it: it.step == "PUT" and "00002-of" in it.path and it.stall()
    slow = proxied.push_model(write_tree(tmp_path / "old", OLD))
    proxy.await_held(1)
    s3.push_model(write_tree(tmp_path / "new", NEW)).wait()
    assert [slow.wait(), s3.pull_model(None, dest).wait()] == ["CONFLICT"] * 2


@pytest.mark.parametrize("pushed", ["", "sql"])
def test_an_unfinished_push_is_seen_from_the_folders_inside_and_around_it(s3, proxied, proxy, tmp_path, dest, pushed):
    adapter = {"sql/adapter_config.json": b"{}", "sql/adapter_model.safetensors": b"w"}
    s3.push_model(source := write_tree(tmp_path / "all", adapter)).ok()
    proxy.rule = lambda it: it.step == "PUT" and it.path.endswith(".safetensors") and it.fail(403, "AccessDenied")
    assert proxied.push_model(source / pushed, pushed).wait() == "DENIED"
    assert [s3.pull_lora("base:sql", cache=dest).wait(), s3.pull_model(None, dest).wait()] == ["CONFLICT"] * 2
    s3.push_model(source).ok()
    assert s3.names() == sorted(adapter)


def test_a_filtered_push_never_gives_old_weights_a_new_hash(mem, tmp_path):
    mem.put(SINGLE | {"hash": b"one"})
    source = write_tree(tmp_path, SINGLE | {"model.safetensors": b"new", "hash": b"two"})
    mem.push_model(source, exclude=["hash", ".safetensors"]).ok()
    assert mem.get("hash") == b"one"
    assert [entry.name for entry in mem.push_model(source, include=".json").ok().entries] == [b"hash"]
    assert {name: mem.get(name) for name in mem.names()} == SINGLE


def test_a_pull_does_not_disturb_a_read_of_the_last_snapshot(runtime, mem, dest):
    mem.put(SINGLE)
    reader = Reader(Fs(runtime, pull(mem, dest)), "model.safetensors")
    mem.put({"config.json": b"[]"})
    pull(mem, dest)
    assert reader.read(10) == b"old"


@pytest.mark.parametrize("index", [True, False])
def test_a_source_that_has_lost_all_its_weights_replaces_nothing(mem, tmp_path, dest, index):
    mem.put(model := {"config.json": b"{}", "a.safetensors": b"a", "b.safetensors": b"b"} | (INDEX if index else {}))
    pull(mem, dest)
    for name in "a.safetensors", "b.safetensors":
        mem.remove(name).ok()
    assert mem.pull_model(None, dest, prune_after="0s").wait() == "NOT_FOUND" and read_tree(snapshot(dest)) == model
    assert mem.pull_model(None, tmp_path / "new").wait() == ("NOT_FOUND" if index else "OK")
    pull(mem, tmp_path / "narrow", mode="no_weights")


def test_a_push_that_may_not_delete_still_finishes(s3, proxied, proxy, tmp_path, dest):
    proxy.rule = lambda it: it.step == "DELETE" and it.fail(403, "AccessDenied")
    proxied.push_model(write_tree(tmp_path / "new", NEW)).ok()
    assert read_tree(pull(s3, dest)) == NEW


@pytest.mark.parametrize("hash", [{}, {"hash": b"abc"}], ids=["no-hash", "same-hash"])
def test_another_revision_never_replaces_the_files_of_a_snapshot(s3, tmp_path, dest, hash):
    s3.put(OLD | hash)
    first = pull(s3, dest)
    s3.put(NEW | hash)
    second = pull(s3, dest)
    assert (read_tree(first), read_tree(second), snapshot(dest)) == (OLD | hash, NEW | hash, second)
    assert pull(s3, dest) == second
    s3.put(OLD | hash)
    assert pull(s3, dest) == first
    assert pull(s3, tmp_path / "elsewhere").name == first.name


def test_a_snapshot_that_is_named_with_zeros_serves_until_the_model_changes(mem, dest):
    mem.put(OLD)
    zeros = pull(mem, dest).rename(dest / "snapshots" / ("0" * 40))
    shutil.rmtree(dest / ".ferry")
    assert pull(mem, dest) == zeros
    mem.put(NEW)
    assert pull(mem, dest) != zeros and read_tree(zeros) == OLD


@pytest.mark.parametrize("extra_files", [0, 2500])
def test_nothing_gets_its_name_before_it_is_on_the_disk(runtime, tmp_path, dest, extra_files):
    new = NEW | {f"{number % 3}/{number}": b"%d" % number for number in range(extra_files)}
    source = write_tree(tmp_path / "source", OLD)
    pull(Fs(runtime, source), dest)
    Fs(runtime, source).download(None, tmp_path / "tree").ok()
    write_tree(source, new)
    failing = Fs(runtime_without("sync", errno.EIO), source)
    requests = [failing.pull_model(None, dest), failing.download(None, tmp_path / "tree")]
    requests += [Fs(failing.runtime, tmp_path).pull_lora("base:source", cache=dest / "adapters")]
    assert [request.wait() for request in requests] == ["IO"] * 3
    assert read_tree(snapshot(dest)) == read_tree(tmp_path / "tree") == OLD
    assert (
        read_tree(pull(failing, tmp_path / "scratch", durable=False))
        == read_tree(pull(Fs(runtime, source), dest))
        == new
    )


def test_a_local_source_that_is_overwritten_with_its_old_size_and_time_is_pulled_again(runtime, tmp_path, dest):
    source = write_tree(tmp_path / "source", SINGLE)
    fs, before = Fs(runtime, source), (source / "model.safetensors").stat()
    first = fs.pull_model(None, dest, identity=True).ok().entries[0].data
    while (source / "model.safetensors").stat().st_ctime_ns == before.st_ctime_ns:
        write_tree(source, {"model.safetensors": b"new"})
        os.utime(source / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert fs.pull_model(None, dest, identity=True).ok().entries[0].data != first
    assert (snapshot(dest) / "model.safetensors").read_bytes() == b"new"


INDEX = {"m.safetensors.index.json": json.dumps({"weight_map": {"a": "a.safetensors", "b": "b.safetensors"}}).encode()}


@pytest.mark.parametrize(
    ("model", "lost"),
    [
        (OLD, "t-00002-of-00002.gguf"),
        (OLD, "t-00001-of-00002.gguf"),
        ({f"q4/m-{number}-of-12.safetensors": b"w" for number in range(1, 13)}, "q4/m-7-of-12.safetensors"),
        ({f"m-{number:05}-of-00003.bin": b"w" for number in range(3)}, "m-00002-of-00003.bin"),
        (INDEX | {"a.safetensors": b"a", "b.safetensors": b"b"}, "b.safetensors"),
    ],
)
def test_a_missing_part_is_named(mem, tmp_path, dest, model, lost):
    mem.put(model)
    pull(mem, dest)
    mem.remove(lost).ok()
    (write_tree(tmp_path / "source", model) / lost).unlink()
    for status, error in map(refusal, [mem.pull_model(None, dest), mem.push_model(tmp_path / "source", "up")]):
        assert status == "NOT_FOUND" and f"{lost} is missing" in error
    assert read_tree(snapshot(dest)) == model and mem.names("up") == []


def test_what_only_looks_like_a_missing_part_is_pulled(mem, dest):
    model = SINGLE | INDEX | {"notes-1-of-3.md": b"", "._t-00001-of-00002.gguf": b""}
    mem.put(model | {"original/t-1-of-2.pth": b"half"})
    assert read_tree(pull(mem, dest, exclude="original/")) == model


def test_what_tools_keep_beside_a_model_is_no_part_of_it(mem, tmp_path, dest):
    private = {".git/config": b"token", "sub/.git/config": b"token", ".cache/huggingface/download/x.metadata": b""}
    source = write_tree(tmp_path / "clone", SINGLE | private)
    mem.push_model(source, "m").ok()
    assert mem.names("m") == sorted(SINGLE)
    mem.upload(source, "m").ok()
    for request in [mem.pull_model("m", dest), mem.pull_lora("base:m", cache=tmp_path)]:
        assert read_tree(Path(request.ok().data.decode())) == SINGLE
    mem.push_model(write_tree(tmp_path / "plain", SINGLE), "m", prune=True).ok()
    assert mem.names("m") == sorted(SINGLE | private)


def test_extra_files_cannot_go_where_a_pull_would_remove_them(mem, dest):
    with pytest.raises(FerryError, match="INVALID.*snapshots/"):
        mem.pull_model(None, dest, [(mem, "extra", dest / "snapshots/abc/extra")])
