"""Pulling, pushing and resolving models."""

import codecs
from pathlib import Path

import pytest

from support.abi import FerryError
from support.fs import Fs, lora_folder, model_folder, read_tree, unfinished_work, write_tree
from support.models import MODEL, OTHER_FILES, TOKENIZER_FILES, snapshot


def pulled(fs, dest, **options):
    """How many files a pull fetched."""
    return fs.pull_model(None, dest, **options).ok().progress().files_done


def test_a_model_is_pushed_and_pulled(fs, tmp_path, dest):
    model = MODEL | {"hash": b"abc123"}
    fs.push_model(write_tree(tmp_path / "flat", model), "org/m").ok()
    request = fs.pull_model("org/m", dest).ok()
    assert Path(request.data.decode()) == snapshot(dest) == dest / "snapshots/abc123"
    assert read_tree(snapshot(dest)) == model
    assert fs.pull_model("org/m", dest, durable=True).ok().sizes == [0]
    fs.push_model(dest, "copy").ok()
    assert {name: fs.get(f"copy/{name}") for name in fs.names("copy")} == model


def test_each_mode_takes_its_files_and_a_fuller_one_only_the_rest(mem, dest):
    mem.put(MODEL)
    had = {}
    for mode, files in [("tokenizer", TOKENIZER_FILES), ("no_weights", TOKENIZER_FILES | OTHER_FILES), ("full", MODEL)]:
        assert pulled(mem, dest, mode=mode) == len(files) - len(had)
        had = read_tree(snapshot(dest))
        assert (had, list((dest / "snapshots").iterdir())) == (files, [snapshot(dest)])


def test_a_changed_model_reuses_its_other_files_and_has_nothing_stale(mem, dest):
    mem.put(MODEL)
    pulled(mem, dest)
    inode = (snapshot(dest) / "model.safetensors").stat().st_ino
    changed = {"config.json": b"C" * len(MODEL["config.json"]), "README.md/now-a-folder": b"x"}
    for name in ["README.md", "templates/tools.jinja"]:
        mem.remove(name).ok()
    mem.put(changed)
    assert pulled(mem, dest) == 2
    assert read_tree(snapshot(dest)) == {name: mem.get(name) for name in mem.names()}
    assert (snapshot(dest) / "model.safetensors").stat().st_ino == inode
    assert not (snapshot(dest) / "templates").exists()
    assert unfinished_work(dest) == []


def test_a_damaged_cache_is_mended(mem, dest):
    mem.put(MODEL)
    pulled(mem, dest)
    (snapshot(dest) / "vocab.json").unlink()
    write_tree(snapshot(dest), {"config.json": b"edited", "stray": b""})
    (dest / "refs/main").write_text("")
    assert pulled(mem, dest) == 2
    assert read_tree(snapshot(dest)) == MODEL


def test_a_new_hash_reuses_the_files_that_did_not_change(mem, dest):
    mem.put(MODEL | {"hash": b"one"})
    pulled(mem, dest)
    mem.put({"hash": b"two", "config.json": b"new"})
    assert pulled(mem, dest) == 2
    assert read_tree(snapshot(dest)) == MODEL | {"hash": b"two", "config.json": b"new"}
    assert read_tree(dest / "snapshots/one") == MODEL | {"hash": b"one"}


def test_a_narrower_pull_never_thins_a_fuller_model(mem, dest):
    mem.put(MODEL)
    pulled(mem, dest)
    assert pulled(mem, dest, mode="tokenizer") == 0
    mem.remove("model.safetensors").ok()
    mem.put({"model-1-of-1.safetensors": b"resharded"})
    assert pulled(mem, dest, mode="tokenizer") == 0
    assert read_tree(snapshot(dest)) == MODEL


def test_a_narrower_pull_of_a_new_hash_never_replaces_a_fuller_model(mem, dest):
    mem.put(MODEL | {"hash": b"one"})
    pulled(mem, dest)
    mem.put({"hash": b"two", "model.safetensors": b"new"})
    narrow = Path(mem.pull_model(None, dest, mode="tokenizer").ok().data.decode())
    assert (narrow.name, read_tree(narrow), snapshot(dest).name) == ("two", TOKENIZER_FILES, "one")
    pulled(mem, dest)
    assert read_tree(snapshot(dest)) == MODEL | {"hash": b"two", "model.safetensors": b"new"}


@pytest.mark.parametrize(
    ("name", "text"),
    [
        *(("hash", text) for text in [b"abc\r\n", codecs.BOM_UTF8 + b" abc \n\n", "abc\r\n".encode("utf-16")]),
        ("hash", "\tabc\u00a0".encode()),
        ("hash/main", b"abc"),
    ],
)
def test_a_hash_reads_the_same_however_it_was_saved(mem, tmp_path, dest, name, text):
    mem.put(MODEL | {name: text})
    pulled(mem, dest)
    assert (dest / "refs/main").read_bytes() == b"abc"
    mem.push_model(write_tree(tmp_path / "src", {"refs/main": text, "snapshots/abc/f": b"f"}), "up").ok()
    assert (mem.names("up"), mem.get("up/hash")) == (["f", "hash"], b"abc")


@pytest.mark.parametrize("text", [b"", b" \n", b"..", b"../../x", b"/abs", b"a\nb", b"a\0", b"\xff", b"x" * 5000])
def test_a_hash_that_is_no_folder_name_is_refused(mem, tmp_path, dest, text):
    mem.put(MODEL | {"hash": text})
    request = mem.pull_model(None, dest)
    assert request.wait() == "CORRUPT" and "/hash" in request.errors[0]
    assert {str(Path(name).parent) for name in read_tree(tmp_path)} == {"deep/dest/.ferry"}
    assert mem.push_model(write_tree(tmp_path / "src", {"refs/main": text}), "up").wait() == "CORRUPT"


def test_a_model_that_is_missing_or_unsafe_leaves_the_old_one(mem, dest):
    mem.put({f"m/{name}": data for name, data in MODEL.items()} | {"w/w.bin": b"", "bad/../../x": b"", "h/hash": b"h"})
    mem.pull_model("m", dest).ok()
    for folder, mode, status in [("none", "full", "NOT_FOUND"), ("h", "full", "NOT_FOUND"), ("bad", "full", "INVALID")]:
        assert mem.pull_model(folder, dest, mode=mode).wait() == status
    assert read_tree(snapshot(dest)) == MODEL
    assert mem.pull_model("w", dest / "other", mode="tokenizer").wait() == "NOT_FOUND"


@pytest.mark.parametrize("failing", ["/hash", "/model.safetensors"])
def test_a_failed_pull_names_no_model_and_the_next_fetches_the_rest(s3, proxied, proxy, dest, failing):
    s3.put(MODEL | {"hash": b"abc"})
    proxy.rule = lambda exchange: exchange.path.endswith(failing) and exchange.fail(500, "InternalError")
    assert proxied.pull_model(None, dest).wait() == "UNAVAILABLE"
    assert [path.name for path in dest.iterdir()] == [".ferry"]
    proxy.rule, staged = None, len(read_tree(dest / ".ferry/staging"))
    assert pulled(proxied, dest) == len(MODEL) + 1 - staged
    assert snapshot(dest).name == "abc"


def test_the_hash_is_pushed_last_and_only_after_success(s3, proxied, proxy, tmp_path):
    source = write_tree(tmp_path / "src", MODEL | {"hash": b"abc"})
    proxy.rule = lambda exchange: exchange.path.endswith(".safetensors") and exchange.fail(403, "AccessDenied")
    assert (proxied.push_model(source).wait(), s3.stat("hash").wait()) == ("DENIED", "NOT_FOUND")
    proxy.rule = None
    s3.put({"stale.bin": b""})
    proxied.push_model(source, prune=True).ok()
    assert proxy.seen[-1].path.endswith("/hash")
    assert s3.names() == sorted([*MODEL, "hash"])


def test_extra_files_come_from_any_store_and_are_named_on_every_run(runtime, mem, tmp_path, dest, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("KIND", "grammar")
    other = Fs(runtime, f"file://{write_tree(tmp_path / 'other', {'g/json.bnf': b'rules'})}")
    mem.put(MODEL)
    assert mem.pull_model(None, dest, [(other, "missing", "~/x")]).wait() == "NOT_FOUND"
    assert not (dest / "refs").exists()
    for _ in range(2):
        request = mem.pull_model(None, dest, [(other, "g", "~/$KIND/${KIND}s/$FERRY_UNSET")]).ok()
        (folder,) = [Path(entry.name.decode()) for entry in request.entries]
        assert (folder, read_tree(folder)) == (tmp_path / "grammar/grammars/$FERRY_UNSET", {"json.bnf": b"rules"})
    other.close()
    with pytest.raises(FerryError, match="CLOSED"):
        mem.pull_model(None, dest, [(other, "g", "~/x")])


def test_the_cache_is_where_the_variables_say(monkeypatch):
    steps = [
        ("HOME", "/h", "/h/.cache/huggingface/hub"),
        ("XDG_CACHE_HOME", "/x", "/x/huggingface/hub"),
        ("HF_HOME", "~/hf", "/h/hf/hub"),
        ("HUGGINGFACE_HUB_CACHE", "/old", "/old"),
        ("HF_HUB_CACHE", "$HOME/new", "/h/new"),
    ]
    for name, _, _ in steps:
        monkeypatch.delenv(name, raising=False)
    for name, value, cache in steps:
        monkeypatch.setenv(name, value)
        assert model_folder("org/Model-1.5") == f"{cache}/models--org--Model-1.5"
        assert lora_folder("s3://b", "base:a").startswith(f"{cache}/")
    assert model_folder("gpt2", cache="/given") == "/given/models--gpt2"


def test_an_id_resolves_to_a_whole_snapshot_or_an_existing_path(mem, tmp_path):
    with pytest.raises(FerryError, match="NOT_FOUND"):
        model_folder("org/m", cache=tmp_path, snapshot=True)
    mem.put(MODEL)
    root = model_folder("org/m", cache=tmp_path)
    path = mem.pull_model(None, root).ok().data.decode()
    assert model_folder("org/m", cache=tmp_path, snapshot=True) == model_folder(root, snapshot=True) == path
    assert model_folder(path) == model_folder(path, snapshot=True) == path


@pytest.mark.parametrize("model_id", ["a--b", "a-/b", "a/-b", "", "/no/such/path", "a/../no-such", "~/a"])
def test_an_id_that_could_share_a_folder_is_refused(model_id):
    with pytest.raises(FerryError, match="INVALID"):
        model_folder(model_id)


def test_a_broken_link_in_a_local_source_leaves_the_old_model(runtime, tmp_path, dest):
    source = write_tree(tmp_path / "src", MODEL)
    fs = Fs(runtime, f"file://{source}")
    pulled(fs, dest)
    (source / "model.safetensors").unlink()
    (source / "model.safetensors").symlink_to("nowhere")
    request = fs.pull_model(None, dest)
    assert request.wait() == "IO" and "model.safetensors" in request.errors[0]
    assert read_tree(snapshot(dest)) == MODEL


@pytest.mark.parametrize("mode", ["tokenizer", "no_weights"])
@pytest.mark.parametrize("model", [MODEL, MODEL | {"hash": b"abc\n"}], ids=["no-hash", "hash"])
def test_a_narrower_push_never_prunes_a_fuller_model_of_its_hash(mem, dest, mode, model):
    mem.put(model)
    pulled(mem, dest, mode=mode)
    request = mem.push_model(dest, prune=True)
    assert request.wait() == "INVALID" and "fuller" in request.errors[0]
    assert mem.names() == sorted(model)
    mem.put({"hash": b"another"})
    mem.push_model(dest, prune=True).ok()
    assert "model.safetensors" not in mem.names()


def test_a_whole_cache_is_never_taken_for_a_model(mem, tmp_path, dest):
    cache = {"snapshots/abc/config.json": b"{}"}
    push = mem.push_model(write_tree(tmp_path / "src", cache))
    assert (push.wait(), mem.names()) == ("INVALID", [])
    mem.put(cache | {"refs/main": b"abc"})
    pull = mem.pull_model(None, dest)
    assert pull.wait() == "INVALID" and not (dest / "refs").exists()
    assert "refs/main" in push.errors[0] and "refs/main" in pull.errors[0]
