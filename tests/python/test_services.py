"""Each service through the package. The C ABI's own tests hold the details."""

import os
import re
from pathlib import Path

import numpy as np
import pytest

import ferry
from support import ROOT, tokens
from support.processes import eventually


def test_kv_on_every_store(runtime, kv_store):
    with ferry.Kv(kv_store.url, runtime=runtime, **kv_store.options) as kv:
        kv.ping().check()
        kv.put({"a": b"first", "é b": b"second", "d": b""}).check()
        assert kv.exists(["a", "é b", "c", "d"], prefix=True).ok_prefix == 2
        assert kv.get({"a": (room := bytearray(9))}, allow_short=True).check().sizes == [5]
        assert room[:5] == b"first"
        assert [entry.data for entry in kv.fetch(["a", "é b"]).check().entries] == [b"first", b"second"]
        is_local = any(str(url).startswith(("cache:", "mem:")) for url in [kv_store.url, *kv_store.options.values()])
        hits = {kv.exists(["a"], local=True).ok_prefix, kv.fetch(["a"], local=True).ok_prefix}
        assert hits == {is_local and kv_store.kind != "valkey_tier"}
        kv.delete(["a"]).check()
        kv.flush().check()
        assert sorted(entry.name for entry in kv.list()) == ["d", "é b"]


def test_keys_are_those_of_the_c_abi():
    options = {"model": "org/m", "chunk_size": 4}
    keys = ferry.Keys(np.arange(14), **options)
    assert list(keys) == tokens.Keys(list(range(14)), **options).names
    assert (len(keys), keys.tokens(2)) == (3, 8)
    assert ferry.Keys(range(6, 14), after=ferry.Keys(range(6), **options))[1:] == keys[1:]
    with pytest.raises(OverflowError):
        ferry.Keys([-1], **options)


def test_files(fs):
    fs.write("a/one", [b"0123", b"456789"]).check()
    fs.write("a/empty", b"").check()
    fs.rename("a/one", "a/b/two").check()
    assert (fs.fetch("a/b/two").data, fs.fetch("a/empty").data) == (b"0123456789", b"")
    assert fs.stat("a/b/two").entries[0].size == 10
    assert sorted((entry.name, entry.is_folder) for entry in fs.list("a")) == [("b", True), ("empty", False)]
    rooms = [bytearray(2) for _ in range(3)]
    fs.read("a/b/two", rooms[0], 8).check()
    fs.read_ranges([("a/b/two", 1, rooms[1]), ("a/b/two", 5, rooms[2])], timeout=60).check()
    assert rooms == [b"89", b"12", b"56"]
    fs.remove("a/empty").check()
    assert [entry.name for entry in fs.list(recursive=True)] == ["a/b/two"]
    with pytest.raises(FileNotFoundError):
        _ = fs.stat("a/empty").entries


def test_an_entry_has_each_field_of_the_c_abi(runtime, tmp_path):
    (file := tmp_path / "é").write_bytes(b"12345")
    os.utime(file, ns=(0, 1_700_000_000_123_000_000))
    with ferry.Fs(tmp_path, runtime=runtime) as fs:
        [entry] = fs.list()
    assert type(entry) is ferry.Entry and entry._replace(data=b"") == ("é", b"", 5, 1_700_000_000_123, False, False)


def test_trees_and_models(fs, tmp_path):
    (model := tmp_path / "model").mkdir()
    (model / "config.json").write_text("{}")
    fs.upload(model, "tree").check()
    assert fs.download("tree", tmp_path / "copy").check().progress() == (2, 2, 1, 1)
    assert (tmp_path / "copy" / "config.json").read_text() == "{}"
    fs.push_model(model, "adapter").check()
    folder = ferry.model_folder("org/m", cache=tmp_path / "hub")
    assert folder == f"{tmp_path}/hub/models--org--m"
    for pull in (fs.pull_model("adapter", folder), fs.pull_lora("base:adapter", cache=tmp_path / "hub")):
        assert Path(pull.text, "config.json").read_text() == "{}" and pull.entries[0].data


def test_a_checkpoint_is_saved_by_rows_and_loaded_by_columns(fs):
    whole, checkpoint = np.arange(48, dtype=np.float32).reshape(6, 8), ferry.Checkpoint(fs, "run")
    generation = checkpoint.begin().text
    for rank in range(2):
        rows = ferry.Slice(whole[3 * rank : 3 * rank + 3], dim=0, start=3 * rank, length=6)
        checkpoint.save(generation, {"w": rows} | ({} if rank else {"step": np.array(7)}), rank, world_size=2).check()
    checkpoint.commit(generation, {"note": "a=b"}).check()
    checkpoint.prune().check()
    with ferry.Tensors(fs, "run") as tensors:
        assert dict(tensors) == {"w": ("F32", (6, 8), 192), "step": ("I64", (), 8)}
        assert tensors.metadata("note") == "a=b"
        columns, step, ready = np.zeros((6, 2), np.float32), np.array(0), []
        tensors.load({"w": ferry.Slice(columns, dim=-1, start=5), "step": step}, ready.append).check()
        assert np.array_equal(columns, whole[:, 5:7]) and step == 7 and sorted(ready) == ["step", "w"]
        with pytest.raises(TypeError, match="w is F32, but its buffer is int32"):
            tensors.load({"w": np.zeros((6, 8), np.int32)})


@pytest.fixture
def grids(fs):
    checkpoint, grid = ferry.Checkpoint(fs), np.arange(12).reshape(3, 4)
    generation = checkpoint.begin().text
    checkpoint.save(generation, {"w": grid.astype(np.float32), "bytes": grid.astype(np.uint8)}).check()
    checkpoint.commit(generation).check()
    return ferry.Tensors(fs)


@pytest.mark.parametrize(
    ("name", "buffer", "error", "cause"),
    [
        ("w", np.zeros((4, 3), np.float32), ValueError, r"w has the shape \(3, 4\), but its buffer \(4, 3\)"),
        ("bytes", np.zeros((2, 6), np.uint8), ValueError, "shape"),
        ("w", ferry.Slice(np.zeros((2, 2, 2), np.float32), dim=0, start=0), ValueError, "shape"),
        ("w", [np.zeros(6, np.float32), np.zeros(6, np.int32)], TypeError, "w is F32, but its buffer is int32"),
    ],
)
def test_a_load_refuses_a_buffer_that_would_hold_other_values(grids, name, buffer, error, cause):
    with pytest.raises(error, match=cause):
        grids.load({name: buffer})


def test_a_load_takes_flat_buffers_and_plain_bytes(grids):
    for buffer in np.zeros(12, np.float32), np.zeros((1, 3, 4), np.float32), np.zeros((3, 16), np.uint8), bytearray(48):
        grids.load({"w": buffer}).check()
        assert bytes(buffer) == np.arange(12, dtype=np.float32).tobytes()


def test_the_queue(runtime, caplog):
    def refuse():
        raise ferry.DeniedError("not for you")

    with ferry.MqServer("tcp://127.0.0.1:0", runtime=runtime, dialect="plain") as server:
        server.add_pool("pool", 2).add_handler("join", 2, lambda left, right: left + right, "pool")
        server.add_handler("refuse", 0, refuse).add_handler("fail", 0, lambda: 1 / 0).start()
        client = ferry.MqClient(server.url, runtime=runtime, dialect="plain")
        assert client.call("join", b"\x01", bytearray(b"\x02")).data == b"\x01\x02"
        with pytest.raises(PermissionError, match="not for you"):
            client.call("refuse").check()
        with pytest.raises(ferry.FerryError, match="division by zero"):
            client.call("fail").check()
    assert "ZeroDivisionError" in caplog.text


def test_the_cluster(runtime):
    server = ferry.Cluster.serve("http://127.0.0.1:0", runtime=runtime)
    client = ferry.Cluster(server.url, runtime=runtime)
    client.set("k/é", "one").check()
    with ferry.Watch(client, "k/") as watch:
        assert [entry[:2] for entry in watch.next().entries] == [("k/é", b"one")]
        assert client.get("k/é").text == "one" and len(client.get_prefix("k/").entries) == 1
        client.expire("k/é", 1).check()
        eventually(lambda: any(entry.is_deleted for entry in watch.next().entries))
    assert client.delete("k/é").wait() == ferry.Status.NOT_FOUND
    with ferry.Worker(client, "name", "generation", "host", 8000) as worker, ferry.Router(client, "name") as router:
        [event] = eventually(lambda: router.events(router.next()))
        assert event[:4] == (True, "generation", "host", 8000)
        eventually(lambda: worker.status == ferry.Status.OK)


def test_the_guides_first_example_runs(tmp_path, capsys):
    source = re.search(r"```python\n(.*?)```", (ROOT / "docs" / "python.md").read_text(), re.DOTALL)[1]
    for _ in range(2):
        exec(source.replace("/dev/shm", str(tmp_path)), {})
    assert capsys.readouterr().out == "0 tokens were cached\n1024 tokens were cached\n"
