"""A model on a node: its identity, starting without the store, and removing old snapshots."""

import os
import shutil
from pathlib import Path

import pytest

from support.abi import FerryError, captured_log
from support.fs import Fs, lora_folder, model_folder, read_tree, url_parts, write_tree
from support.kv import Kv
from support.tokens import names

MODEL = {"config.json": b"{}", "model.safetensors": b"weights", "original/weights.pth": b"again"}


def publish(fs, hash, **changes):
    fs.put({f"m/{name}": data for name, data in (MODEL | {"hash": hash.encode()} | changes).items()})


def identity(request):
    *_, own = request.ok().entries
    assert own.name == request.data
    return own.data


def snapshots(dest):
    return sorted(path.name for path in (dest / "snapshots").iterdir())


def test_the_identity_follows_the_content_and_not_the_mode_or_the_place(s3, dest, tmp_path):
    publish(s3, "h")
    assert s3.pull_model("m", dest).ok().entries == []
    first = identity(s3.pull_model("m", dest, identity=True))
    assert identity(s3.pull_model("m", tmp_path / "other", mode="tokenizer", identity=True)) == first
    s3.put({"m/model.safetensors": b"WEIGHTS"})
    assert identity(s3.pull_model("m", dest, identity=True)) != first
    adapter = identity(s3.pull_lora("base:m", cache=tmp_path, identity=True))
    assert identity(s3.pull_lora("base:m", cache=tmp_path / "another", identity=True)) == adapter
    s3.remove("m/config.json").ok()
    assert identity(s3.pull_lora("base:m", cache=tmp_path, identity=True)) != adapter


@pytest.mark.parametrize("outage", ["refused", "silent", "failing"])
def test_eight_ranks_start_from_the_local_copy(runtime, proxied_store, s3, proxy, dest, outage):
    publish(s3, "h")
    ranks = [Fs(runtime, proxied_store.url, **proxied_store.options, stall_timeout="1h") for _ in range(8)]
    online = ranks[0].pull_model("m", dest, identity=True).ok()
    proxy.rule = (lambda it: it.stall()) if outage == "silent" else (lambda it: it.fail(503, "SlowDown"))
    if outage == "refused":
        proxy.stop()
    with captured_log() as log:
        pulls = [fs.pull_model("m", dest, offline_after="200ms", identity=True) for fs in ranks]
        assert {(identity(pull), pull.data) for pull in pulls} == {(identity(online), online.data)}
    assert sum("may be out of date" in line for line in log) == 8
    if outage == "refused":
        assert ranks[0].pull_model("m", dest).wait() == "UNAVAILABLE"
        proxy.start()


@pytest.mark.parametrize("flaw", ["edited", "thinned", "narrower", "excluded", "another model", "denied", None])
def test_only_a_whole_copy_of_that_model_stands_in(proxied, s3, proxy, dest, flaw):
    publish(s3, "h")
    options = {"narrower": {"mode": "no_weights"}, "excluded": {"exclude": ".pth"}}.get(flaw, {})
    snapshot = Path(proxied.pull_model("m", dest, **options).ok().data.decode())
    if flaw == "edited":
        (snapshot / "model.safetensors").write_bytes(b"WEIGHTS")
    if flaw == "thinned":
        (snapshot / "config.json").unlink()
    proxy.rule = lambda it: it.fail(*(403, "AccessDenied") if flaw == "denied" else (500, "InternalError"))
    request = proxied.pull_model("n" if flaw == "another model" else "m", dest, offline_after="1min")
    assert request.wait() == {None: "OK", "denied": "DENIED"}.get(flaw, "UNAVAILABLE")
    if options:
        proxied.pull_model("m", dest, offline_after="1min", **options).ok()


@pytest.mark.parametrize("doubt", ["no record", "another endpoint"])
def test_only_a_checked_copy_from_this_store_stands_in(proxied, s3, proxy, dest, doubt):
    publish(s3, "h")
    (s3 if doubt == "another endpoint" else proxied).pull_model("m", dest).ok()
    if doubt == "no record":
        shutil.rmtree(dest / ".ferry" / "snapshots")
    proxy.rule = lambda it: it.fail(500, "InternalError")
    assert proxied.pull_model("m", dest, offline_after="1min").wait() == "UNAVAILABLE"


def test_a_snapshot_of_links_is_not_taken_for_a_whole_model(proxied, proxy, dest):
    write_tree(dest, {"refs/main": b"h", "blobs/1": b"one shard of four"})
    (dest / "snapshots" / "h").mkdir(parents=True)
    (dest / "snapshots" / "h" / "model-1-of-4.safetensors").symlink_to("../../blobs/1")
    proxy.rule = lambda it: it.fail(500, "InternalError")
    assert proxied.pull_model("m", dest, offline_after="1min").wait() == "UNAVAILABLE"


def test_what_was_excluded_is_neither_fetched_later_nor_pruned_nor_lost_from_main(mem, dest):
    publish(mem, "h")
    mem.pull_model("m", dest, exclude="original/").ok()
    assert mem.pull_model("m", dest, mode="tokenizer").ok().sizes == [0]
    assert mem.push_model(dest, "m", prune=True).wait() == "INVALID"
    mem.put({"new/config.json": b"{}", "new/hash": b"new", "new/model-1-of-1.safetensors": b"w"})
    mem.pull_model("new", dest, exclude=".safetensors").ok()
    assert (dest / "refs" / "main").read_text() == "h"


def test_a_clone_without_its_weights_does_not_prune_them(mem, dest):
    publish(mem, "h")
    write_tree(dest, {"hash": b"h", "config.json": b"{}", ".git/HEAD": b"ref"})
    assert mem.push_model(dest, "m", prune=True).wait() == "INVALID"


def test_a_pull_that_fails_keeps_its_hold_on_the_snapshot_in_use(proxied, s3, proxy, dest):
    for hash, fs in [("served", proxied), ("new", s3)]:
        publish(s3, hash)
        fs.pull_model("m", dest).ok()
    proxy.rule = lambda it: it.fail(403, "AccessDenied")
    assert proxied.pull_model("m", dest, offline_after="1min").wait() == "DENIED"
    s3.pull_model("m", dest, prune_after="0s").ok()
    assert snapshots(dest) == ["new", "served"]


def test_a_prune_spares_what_is_named_held_or_recent(runtime, mem_store, mem, dest):
    server = Fs(runtime, mem_store.url)
    for hash, fs in [("served", server), ("old", mem), ("tagged", mem), ("recent", mem), ("new", mem)]:
        publish(mem, hash)
        fs.pull_model("m", dest).ok()
    (dest / "refs" / "v1").write_text("tagged")
    (dest / "snapshots" / "hub").mkdir()
    (dest / "snapshots" / "hub" / "config.json").symlink_to("../../blobs/1")
    for hash in ["served", "old", "tagged", "new"]:
        os.utime(dest / ".ferry" / "snapshots" / hash / "used", (0, 0))
    publish(mem, "newest")
    mem.pull_model("m", dest, prune_after="1h").ok()
    assert snapshots(dest) == ["hub", "new", "newest", "recent", "served", "tagged"]
    server.release()
    mem.pull_model("m", dest, prune_after="0s").ok()
    assert snapshots(dest) == ["hub", "newest", "tagged"]
    assert read_tree(dest / "snapshots" / "newest") == MODEL | {"hash": b"newest"}


def test_prunes_beside_pulls_never_take_what_a_pull_returned(runtime, mem_store, mem, dest):
    ranks = [Fs(runtime, mem_store.url) for _ in range(4)]
    for turn in range(10):
        mem.put({f"{turn}-{rank}/{name}": b"x" for rank in range(4) for name in MODEL})
        mem.put({f"{turn}-{rank}/hash": f"{turn}-{rank}".encode() for rank in range(4)})
        pulls = [fs.pull_model(f"{turn}-{rank}", dest, prune_after="0s") for rank, fs in enumerate(ranks)]
        paths = [Path(pull.ok().data.decode()) for pull in pulls]
        assert all(set(read_tree(path)) == {*MODEL, "hash"} for path in paths)
    assert len(snapshots(dest)) == 4


def test_side_files_leave_out_a_clone_and_what_is_excluded(mem, dest):
    mem.put({"m/.git/lfs/objects/ab/cdef": b"weights", "m/tokenizer.bin": b"t", "m/my.git/notes": b"n"})
    publish(mem, "h")

    def pulled(**options):
        return set(read_tree(Path(mem.pull_model("m", dest, **options).ok().data.decode()))) - {"hash"}

    side = {"config.json", "tokenizer.bin"}
    assert pulled(mode="tokenizer") == side
    assert pulled(mode="no_weights") == side | {"my.git/notes"}
    assert pulled(exclude="original/") == side | {"my.git/notes", "model.safetensors"}
    everything = pulled()
    assert len(everything) == 5 and pulled(exclude="*.pth") == everything


def test_caches_and_ids_are_found_as_people_write_them(monkeypatch, tmp_path):
    for name in ["HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "XDG_CACHE_HOME"]:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("HF_HOME", "~/hf")
    monkeypatch.setenv("TRANSFORMERS_CACHE", "~/transformers")
    assert model_folder("org/m", cache="~/x") == f"{tmp_path}/x/models--org--m"
    assert lora_folder("mem://b", "base:a", cache="$HOME/x").startswith(f"{tmp_path}/x/")
    for id in ["llama3:8b", "org/c++ coder"]:
        assert model_folder(id) == f"{tmp_path}/transformers/models--{id.replace('/', '--')}"
    (filled := tmp_path / "hf" / "hub" / "models--org--m").mkdir(parents=True)
    assert model_folder("org/m") == str(filled)


def test_other_names_of_a_store_mean_that_store(runtime, monkeypatch, tmp_path):
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT", "acct")
    for alias, url in {
        "s3a://b/p": "s3://b/p",
        "GCS://b/p": "gs://b/p",
        "az://c/p": "azure://c@acct.blob.core.windows.net/p",
        "wasbs://c@other.blob.core.windows.net/p": "azure://c@other.blob.core.windows.net/p",
        "abfs://c/p": "abfss://c@acct.dfs.core.windows.net/p",
    }.items():
        assert url_parts(alias) == url_parts(url)
    monkeypatch.delenv("AZURE_STORAGE_ACCOUNT")
    for url, cause in [("az://c/p", "AZURE_STORAGE_ACCOUNT"), (str(tmp_path), "no scheme")]:
        with pytest.raises(FerryError, match=cause):
            url_parts(url)
    for text, account in {
        "AccountName=named;AccountKey=a2V5": "named",
        "UseDevelopmentStorage=true": "devstoreaccount1",
    }.items():
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", text)
        assert url_parts("az://c/p") == url_parts(f"azure://c@{account}.blob.core.windows.net/p")
    Fs(runtime, str(tmp_path / "a b#c")).put({"f": b"x"})
    assert Kv(runtime, f"{tmp_path}/a b#c/").read("f", 1) == b"x"


@pytest.mark.parametrize("kind", ["s3", "file", "gs"])
@pytest.mark.parametrize("model", ["/models/llama", "./llama", "models/../llama/"])
def test_a_model_that_is_named_by_its_path_can_have_keys(request, runtime, kind, model):
    store = request.getfixturevalue(f"{kind}_store")
    kv = Kv(runtime, store.url, **store.options)
    (plain,), (escaped,) = (names(range(256), model=model, escape_model=escape) for escape in (False, True))
    for refused in [kv.put({plain: b"v"}), kv.exists(plain)]:
        assert refused.wait() == "INVALID" and "escape_model=true" in refused.errors[0]
    kv.put({escaped: b"v"}).ok()
    assert kv.read(escaped, 1) == b"v"
    assert [escaped] != names(range(256), model=model.replace("/", "%2F"), escape_model=True)
