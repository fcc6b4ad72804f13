"""ls, cp, rm, pull, push, verify and gc on files, models and checkpoints."""

import os
import subprocess
from pathlib import Path

import pytest

from support import released
from support.checkpoint import Checkpoint
from support.cli import FERRY, ferry, flags, rows
from support.fs import Fs, read_tree, write_tree
from support.kv import MIB, noise

MODEL = {"config.json": b"{}", "tokenizer.json": b"[]", "sub dir/é%20#?.bin": noise(9 * MIB), "empty": b""}


@pytest.fixture
def s3(s3_store):
    return lambda *arguments, **settings: rows(*arguments, options=s3_store.options, **settings)


def test_a_folder_goes_up_across_and_down(s3, s3_store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tree(tmp_path / "in", MODEL | {"x.tmp": b"x"})
    url = s3_store.url
    assert s3("cp", "-r", "in/../in/", f"{url}/a", "--exclude", ".tmp")[0]["entries"] == len(MODEL)
    s3("cp", "-r", f"{url}/a", f"{url}/a/b", code=2)
    s3("cp", "-r", f"{url}/a", f"{url}/b")
    s3("cp", "-r", f"{url}/b/", "out")
    assert {name: data for name, data in read_tree(tmp_path / "out").items() if ".ferry" not in name} == MODEL
    listed = {row["name"]: row.get("bytes") for row in s3("ls", f"{url}/b")}
    assert listed == {"config.json": 2, "tokenizer.json": 2, "empty": 0, "sub dir": None}
    assert s3("du", f"{url}/b")[0]["bytes"] == sum(map(len, MODEL.values()))
    s3("rm", f"{url}/b", code=3)
    s3("rm", "-r", f"{url}/b")
    for command in ["ls"], ["du"], ["rm", "-r"], ["verify"]:
        s3(*command, f"{url}/b", code=3)
    assert len(s3("ls", "-r", url)) == len(MODEL)


def test_one_file_is_renamed_piped_and_removed(s3, s3_store, tmp_path):
    url, data = s3_store.url, noise(17 * MIB)
    command = [FERRY, *flags(s3_store.options), "cp"]
    subprocess.run([*command, "-", f"{url}/first"], input=data, check=True)
    s3("cp", f"{url}/first", f"{url}/folder/")
    s3("cp", f"{url}/folder/first", tmp_path)
    s3("cp", tmp_path / "first", f"{url}/second")
    assert subprocess.run([*command, f"{url}/second", "-"], capture_output=True, check=True).stdout == data
    assert [(row["name"], row["bytes"]) for row in s3("ls", f"{url}/second")] == [("second", len(data))]
    s3("rm", f"{url}/second")
    s3("cp", f"{url}/second", tmp_path, code=3)
    assert os.listdir(tmp_path) == ["first"]


def test_a_prune_says_what_it_removes(tmp_path):
    source = write_tree(tmp_path / "source", {"a": b"x"})
    target = write_tree(tmp_path / "target", old := {"adapters/sql": b"mine", "stale": b""})
    command = ["cp", "-r", source, target, "--prune", "--exclude", "adapters/"]
    said = ferry(*command, "--dry-run").stdout.splitlines()
    assert said == ["would copy a", "would remove stale", "would copy 1 entry, 1 B; would remove 1"]
    assert read_tree(target) == old
    assert ferry(*command, "--durable").stdout.splitlines() == ["removed stale", "copied 1 entry, 1 B; removed 1"]
    assert read_tree(target) == {"a": b"x", "adapters/sql": b"mine"}


def test_a_device_a_pipe_and_a_link_are_written_through(runtime, tmp_path):
    source = write_tree(tmp_path, {"in/f": b"line\n", "real": b"old"}) / "in/f"
    screen, terminal = os.openpty()
    ferry("cp", source, os.ttyname(terminal))
    assert os.read(screen, 100) == b"line\r\n"
    (tmp_path / "out").mkdir()
    os.mkfifo(pipe := tmp_path / "out/f")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    ferry("cp", source, pipe)
    assert os.read(reader, 100) == b"line\n"
    assert "a pipe" in ferry("cp", "-r", source.parent, pipe.parent, code=2).stderr
    assert Fs(runtime, pipe.parent).write("f", b"x").wait() == "INVALID" and pipe.is_fifo()
    (tmp_path / "link").symlink_to("real")
    ferry("cp", source, tmp_path / "link")
    assert (tmp_path / "real").read_bytes() == b"line\n"
    for descriptor in screen, terminal, reader:
        os.close(descriptor)


def test_a_model_is_pushed_pulled_and_pruned(runtime, s3, s3_store, tmp_path):
    url, source, dest = f"{s3_store.url}/model", tmp_path / "source", tmp_path / "dest"
    write_tree(source, MODEL | {"hash": b"one"})
    s3("push", source, url)
    [first] = s3("pull", url, dest, "--mode", "tokenizer", "--extra", url, tmp_path / "extra")
    assert set(read_tree(Path(first["path"]))) == {"config.json", "tokenizer.json"}
    assert (tmp_path / "extra" / "empty").exists()

    write_tree(source, {"hash": b"two"})
    (source / "empty").unlink()
    s3("push", source, url, "--prune")
    path = ferry("pull", url, dest, options=s3_store.options).stdout.removesuffix("\n")
    assert read_tree(Path(path)) == read_tree(source)
    [offline] = rows("pull", url, dest, "--offline-after", "1s", options=s3_store.options | {"resolve": "127.0.0.2"})
    assert offline["path"] == path and offline["identity"] not in (None, first["identity"])

    assert rows("gc", dest, "--snapshots-unused-for", "1h")[0]["entries"] == 0
    assert rows("gc", dest, "--snapshots-unused-for", "0s", "--dry-run")[0]["name"] == "one"
    assert Path(first["path"]).exists()
    ferry("gc", dest, "--snapshots-unused-for", "0s")
    assert os.listdir(dest / "snapshots") == ["two"]
    ferry("gc", source, "--snapshots-unused-for", "0s", code=3)

    cache = ["--cache", tmp_path / "hub"]
    assert "models--org--name" in s3("pull", url, "--model-id", "org/name", *cache)[0]["path"]
    [adapter] = s3("pull", s3_store.url, "--lora", "base:model", "--max-adapters", "2", *cache)
    assert (Path(adapter["path"]) / "config.json").exists()


def test_a_checkpoint_is_verified_and_pruned(runtime, tmp_path):
    checkpoint = Checkpoint(Fs(runtime, tmp_path))
    generations = [released.save_step(checkpoint, step) for step in (1, 2, 3)]
    assert rows("verify", tmp_path)[0]["sound"] == len(released.TENSORS)
    assert "not a checkpoint" in ferry("verify", tmp_path, "--prefix", "w", code=2).stderr
    assert [row.get("name") for row in rows("gc", tmp_path, "--keep", "1", "-n")] == [*generations[1::-1], None]
    ferry("gc", tmp_path, "--keep", "2")
    assert sorted(path.name for path in tmp_path.glob("gen-*")) == generations[1:]

    shard = min(tmp_path.glob(f"{generations[2]}/*/*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    [damaged, *_] = rows("verify", tmp_path, code=1)
    assert damaged["type"] == "damaged" and damaged["name"] in released.TENSORS


def test_a_file_goes_into_a_buckets_folder_and_never_hides_it(s3, s3_store, tmp_path):
    write_tree(tmp_path, {"a": b"1", "b": b"2", "llama": b"3"})
    s3("cp", tmp_path / "a", f"{s3_store.url}/llama/")
    s3("cp", tmp_path / "b", folder := f"{s3_store.url}/llama")
    s3("cp", "-", folder, code=2)
    s3("cp", tmp_path / "llama", tmp_path / "a", s3_store.url, code=2)
    assert sorted(row["name"] for row in s3("ls", "-r", s3_store.url)) == ["a", "llama/a", "llama/b"]
    for name, advice in ("llama", "add -r"), ("nope", "there is nothing at"):
        assert advice in ferry("rm", f"{s3_store.url}/{name}", options=s3_store.options, code=3).stderr
