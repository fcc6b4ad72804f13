"""Today's library reads what each release's library wrote."""

import contextlib
import json
import os
import re
import shutil

import pytest

from support import released
from support.cache import PAGE, damage, index_of, overwrite
from support.checkpoint import Checkpoint, share, sliced
from support.cli import rows
from support.fs import Fs, lora_folder, model_folder, read_tree, write_tree
from support.kv import MIB, Kv, noise
from support.llama_server import CHAT
from support.mounts import runtime_without
from support.paged import KEYS, TABLE, ForwardPass, PagedCache, restore
from support.processes import eventually
from support.released import (
    ADAPTER,
    CHUNKS,
    COMPRESSIBLE,
    LARGE_MODEL,
    LORA_ID,
    MODEL,
    MODEL_ID,
    TENSORS,
    TIERED,
    weights,
)
from support.tokens import names
from support.valkey import Valkey

KINDS = ["file", "sidecars", "cache", "s3", "valkey"]
# In a cache's index, the offset of the boot id's hash.
BOOT = 4 * 8


@pytest.fixture(params=released.RELEASES)
def release(request):
    return request.param


@pytest.fixture
def data(release, tmp_path):
    return released.unpack_data(release, tmp_path)


def since(first):
    return pytest.mark.parametrize("release", released.RELEASES[released.RELEASES.index(first) :])


@pytest.fixture
def open_stored(request, runtime, data):
    """Opens the archive's store NAME-KIND."""
    with contextlib.ExitStack() as stack:

        def open_kv(name, kind):
            place = data / f"{name}-{kind}"
            if kind == "valkey":
                released.load_valkey(valkey := stack.enter_context(Valkey(data / "server")), place.with_suffix(".json"))
                return Kv(runtime, valkey.url)
            if kind == "s3":
                minio, bucket = map(request.getfixturevalue, ["minio", "bucket"])
                released.load_bucket(minio, bucket, place)
                return Kv(runtime, f"s3://{bucket}", **minio.options)
            if kind == "sidecars":
                return Kv(stack.enter_context(runtime_without("xattr")), place)
            return Kv(runtime, f"{kind}://{place}")

        yield open_kv


def assert_reads(kv, chunks):
    assert {key: kv.read(key, len(body)) for key, body in chunks.items()} == chunks
    assert kv.runtime.metric("ferry_kv_reads_total", checksum="verified") == len(chunks)


def flip_last_byte(path):
    """In place, so that the file keeps its extended attributes."""
    body = path.read_bytes()
    path.write_bytes(body[:-1] + bytes([body[-1] ^ 1]))


@pytest.mark.parametrize("kind", ["file", "s3"])
def test_kv_objects_are_read_and_verified(runtime, data, minio, bucket, kind):
    folder = data / f"kv-{kind}"

    def open_kv():
        if kind == "file":
            return Kv(runtime, f"file://{folder}")
        released.load_bucket(minio, bucket, folder)
        return Kv(runtime, f"s3://{bucket}", **minio.options)

    kv = open_kv()
    assert {key: kv.read(key, len(CHUNKS[key])) for key in kv.keys()} == CHUNKS  # noqa: SIM118
    assert runtime.metric("ferry_kv_reads_total", checksum="verified") == len(CHUNKS)
    for key in CHUNKS:
        flip_last_byte(folder / key)
    request = open_kv().get({key: bytearray(len(body)) for key, body in CHUNKS.items()})
    assert request.statuses == ["CORRUPT"] * len(CHUNKS)


@pytest.mark.parametrize("kind", ["file", "cache", "valkey"])
@since("1.1")
def test_offloaded_chunks_are_verified_and_restored(open_stored, kind):
    assert_reads(kv := open_stored("paged", kind), CHUNKS)
    assert ForwardPass(kv, PagedCache()).finish(released.paged_cache()) == [3] * 4


@pytest.mark.parametrize("kind", KINDS)
@since("1.2")
def test_a_chunk_knows_its_layout(open_stored, kind):
    assert_reads(kv := open_stored("paged", kind), CHUNKS)
    assert ForwardPass(kv, PagedCache()).finish(released.paged_cache()) == [3] * 4
    request = restore(kv, PagedCache(order="lpbht"))
    assert request.statuses[0] == "NOT_FOUND" and re.search("NHD.*HND", request.errors[0])


@since("1.2")
def test_a_chunk_knows_which_of_its_layers_is_damaged(open_stored, data):
    source = released.paged_cache()
    damage(f"cache://{data}/paged-cache", source.chunks(TABLE, [2])[0])
    assert ForwardPass(open_stored("paged", "cache"), PagedCache(), KEYS[:1]).finish(source) == [1, 1, 0, 0]


@pytest.mark.parametrize("kind", KINDS)
@since("1.2")
def test_compressed_chunks_are_verified_and_restored(open_stored, kind):
    assert_reads(kv := open_stored("compressed", kind), COMPRESSIBLE)
    assert ForwardPass(kv, released.typed_cache()).finish(released.compressible_cache()) == [3] * 4
    assert restore(kv, released.typed_cache(b"float16")).statuses[0] == "NOT_FOUND"


@pytest.mark.parametrize("has_rebooted", [False, True])
@pytest.mark.parametrize("in_ram", [False, True])
@since("1.2")
def test_a_node_cache_is_used_as_it_was_left(runtime, data, ram_folder, in_ram, has_rebooted):
    """After a reboot the lists and heaps are made anew, so only without one are the stored ones used."""
    Kv(runtime, new := f"cache://{data}/new", max_bytes="1MiB").put({"k": b"x"}).ok()
    made = data / "compressed-cache"
    url = f"cache://{shutil.copytree(made, ram_folder) if in_ram else made}"
    overwrite(index_of(url), BOOT, b"old boot" if has_rebooted else index_of(new).read_bytes()[BOOT : BOOT + 8])
    kv = Kv(runtime, url)
    kv.put({"new": noise(3 * PAGE)}).ok()
    assert sorted(kv.keys()) == sorted([*COMPRESSIBLE, *KEYS, "new"])
    assert_reads(kv, COMPRESSIBLE)
    kv.put({"all of it": noise(MIB)}).ok()
    assert (kv.keys(), runtime.metric("ferry_cache_repairs_total")) == (["all of it"], has_rebooted)


@pytest.mark.parametrize("kind", ["cache", "file"])
@since("1.2")
def test_a_tier_serves_its_chunks_and_a_cache_uploads_them(runtime, release, data, minio, proxy, kind):
    url, options = f"s3://tiered-{release.replace('.', '-')}", released.steady_options(minio, proxy)
    proxy.rule = lambda exchange: exchange.fail(503, "ServiceUnavailable")
    kv = Kv(runtime, url, write="behind", **options, **released.tier_options(data, kind))
    assert_reads(kv, TIERED)
    if kind == "cache":
        assert rows("du", f"cache://{data}/tier-cache")[-1]["backlog_chunks"] == len(TIERED)
        minio.s3.create_bucket(Bucket=url.removeprefix("s3://"))
        proxy.rule = None
        eventually(lambda: rows("du", f"cache://{data}/tier-cache")[-1]["backlog_chunks"] == 0)
        assert {key: Kv(runtime, url, **options).read(key, len(body)) for key, body in TIERED.items()} == TIERED


@since("1.2")
def test_a_copy_is_verified_until_it_is_edited(runtime, data):
    before = (copy := data / "copied").stat()
    assert Fs(runtime, data).get("copied") == CHUNKS["org/model@1@0@9f3c@half"]
    flip_last_byte(copy)
    assert Fs(runtime, data).get("copied") == copy.read_bytes()
    os.utime(copy, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert Fs(runtime, data).fetch("copied").wait() == "CORRUPT"


@since("1.2")
def test_a_prompt_has_the_same_keys(data):
    keys = [names(range(600), model="org/model", **options) for options in released.KEY_OPTIONS]
    assert keys == json.loads((data / "token-keys.json").read_text())


@since("1.2")
def test_the_engines_keys_are_the_same_and_the_command_knows_them(runtime, data):
    assert sorted(Kv(runtime, data / "engines").keys()) == [released.engine_key(name) for name in ("sglang", "vllm")]
    groups = [(row["model"], row["entries"]) for row in rows("du", data / "engines") if row["type"] == "group"]
    assert groups == [("llama-0123456789abcdef", 2)]


@since("1.2")
def test_a_llama_servers_state_is_found_and_restored(runtime, data):
    with released.llama_server(data / "renamed", data / "server") as server:
        [prefix] = eventually(lambda: re.findall(r"under (\S+@)", server.output()))
        (data / "server" / "restored").unlink()
        (data / "renamed").mkdir(exist_ok=True)
        # The digest covers the server's own code, which is this machine's Python.
        for path in (data / "llama").iterdir():
            assert path.name.startswith(prefix[:-33])
            path.rename(data / "renamed" / (prefix + path.name[len(prefix) :]))
        server.json(CHAT, released.LLAMA_REQUEST)
        assert (data / "server" / "restored").read_bytes() == released.SLOT_STATE


@since("1.2")
def test_a_model_has_the_same_identity_and_memo(runtime, data, monkeypatch):
    """A memo's name and its second half belong to one file on one machine. To any other it is stale."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(data / "today"))
    model, identity = Fs(runtime, write_tree(data / "model", LARGE_MODEL)), (data / "identity").read_bytes()
    assert model.model_identity(setting="half").ok().data == identity
    [old], [new] = data.glob("user-cache/ferry/identity-1/*"), data.glob("today/ferry/identity-1/*")
    assert (new.read_bytes()[:32], new.stat().st_size) == (old.read_bytes()[:32], old.stat().st_size)
    new.write_bytes(old.read_bytes())
    again = model.model_identity(setting="half").ok()
    assert (again.data, again.sizes) == (identity, [sum(map(len, LARGE_MODEL.values()))])


@since("1.2")
def test_a_snapshots_record_serves_while_the_store_is_down(runtime, release, data, minio, proxy):
    proxy.rule, cache = lambda exchange: exchange.fail(500, "InternalError"), data / "model-cache"
    fs = Fs(runtime, f"s3://models-{release.replace('.', '-')}", **released.steady_options(minio, proxy))
    pull = fs.pull_model("model", model_folder(MODEL_ID, cache=cache), offline_after="200ms", identity=True).ok()
    assert (read_tree(cache / pull.data.decode()), pull.entries[-1].data) == (
        MODEL,
        (data / "pulled-identity").read_bytes(),
    )


@since("1.2")
def test_a_push_that_did_not_finish_is_not_pulled_and_can_be_repeated(runtime, data, minio, bucket):
    released.load_bucket(minio, bucket, data / "half-pushed")
    fs = Fs(runtime, f"s3://{bucket}", **minio.options)
    assert fs.pull_model(None, data / "pulled").wait() == "CONFLICT"
    fs.push_model(write_tree(data / "model", MODEL)).ok()
    assert read_tree(data / fs.pull_model(None, data / "pulled").ok().data.decode()) == MODEL


def test_a_model_cache_is_found_and_nothing_is_fetched_again(runtime, release, data, minio, proxy):
    url, cache = released.publish_models(minio, release), data / "model-cache"
    snapshot, adapter = model_folder(MODEL_ID, cache=cache, snapshot=True), lora_folder(url, LORA_ID, cache=cache)
    assert (read_tree(cache / snapshot), read_tree(cache / adapter)) == (MODEL, ADAPTER)

    def files():
        """Less the records of use, which each pull writes."""
        return {name: data for name, data in read_tree(cache).items() if "/.ferry/snapshots/" not in name}

    before, fs = files(), Fs(runtime, url, **minio.options | {"endpoint": proxy.endpoint})
    assert fs.pull_model("model", model_folder(MODEL_ID, cache=cache)).ok().data.decode() == snapshot
    assert fs.pull_lora(LORA_ID, cache=cache).ok().data.decode() == adapter
    assert [seen.path for seen in proxy.seen if "list-type" not in seen.path] == []
    assert files() == before

    # The old pull counts towards max_adapters.
    fs.pull_lora(f"{MODEL_ID}:model", cache=cache, max_adapters=1).ok()
    assert not (cache / adapter).exists()


def test_a_checkpoint_is_loaded_whole_and_in_other_slices_and_verified(runtime, data):
    checkpoint = Checkpoint(Fs(runtime, f"file://{data}/checkpoint"))
    tensors = checkpoint.open()
    assert (tensors.metadata("step"), tensors.read()) == ("2", weights(2))
    for name, (shape, _) in TENSORS.items():
        assert tensors.list()[name][:2] == ("BF16", shape)
        part = share(shape, 1, 1, 3)
        assert tensors.read({name: part}) == {name: sliced(weights(2)[name], shape, part)}

    flip_last_byte(min(data.glob("checkpoint/gen-00000002-*/*/*.safetensors")))
    with pytest.raises(AssertionError, match="fail their checksum"):
        checkpoint.open().read()


def test_a_checkpoint_takes_a_further_generation_and_is_pruned(runtime, data):
    folder = data / "checkpoint"
    checkpoint, (first, second) = Checkpoint(Fs(runtime, f"file://{folder}")), sorted(folder.glob("gen-*"))
    assert released.save_step(checkpoint, 3).startswith("gen-00000003-")
    assert checkpoint.open().read() == weights(3)
    assert [entry.name.decode() for entry in checkpoint.prune(keep=2).ok().entries] == [first.name]
    assert (first.exists(), second.exists()) == (False, True)
