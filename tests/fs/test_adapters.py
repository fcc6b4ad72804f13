"""LoRA adapters: their folders, and which of them are kept."""

import fcntl
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.abi import FerryError
from support.fs import lora_folder, read_tree, write_tree


def files_of(name):
    return {"adapter_config.json": b"{}", "deep/weights": name.encode()}


def store_adapters(fs, names):
    fs.put({f"{name}/{path}": data for name in names for path, data in files_of(name).items()})


def pull(fs, lora_id, cache, **options):
    return Path(fs.pull_lora(lora_id, cache=cache, **options).ok().data.decode())


def kept(cache):
    return "".join(sorted(folder.name.split("--")[0] for folder in (cache / "adapters--base").glob("*--*")))


def test_adapters_never_share_a_folder(mem, mem_store, tmp_path):
    ids = ["org/base:a", "org/other:a", "org-base:a", "org/base:x/a", "org/base:x-a", "org/base:a:v2", f"b:{'é' * 100}"]
    folders = {lora_folder(url, lora_id, cache=tmp_path) for lora_id in ids for url in ["s3://one", "s3://two"]}
    assert len(folders) == 2 * len(ids) and {Path(folder).parent.parent for folder in folders} == {tmp_path}
    for bad in ["no-colon", ":a", "base:", "base:../a"]:
        with pytest.raises(FerryError, match="INVALID"):
            lora_folder("s3://one", bad)
    mem.put({"a:v2/adapter_config.json": b"{}"})
    local = lora_folder(mem_store.url, "base:a:v2", cache=tmp_path)
    remote = lora_folder(mem_store.url, "base:a:v2", remote=True)
    assert [mem.download(remote, local, prune=True).ok().sizes for _ in range(2)] == [[2], [0]]


def test_a_pull_mirrors_the_adapter_into_its_folder(fs, store, tmp_path):
    store_adapters(fs, ["a", "a2"])
    folder = pull(fs, "base:a", tmp_path)
    assert str(folder) == lora_folder(store.url, "base:a", cache=tmp_path) and read_tree(folder) == files_of("a")
    fs.remove("a/deep/weights").ok()
    assert fs.pull_lora("base:a", cache=tmp_path).ok().sizes == [0]
    assert read_tree(folder) == {"adapter_config.json": b"{}"}


def test_the_adapter_that_was_pulled_longest_ago_goes(mem, tmp_path):
    store_adapters(mem, "abcd")
    other_base = pull(mem, "other:a", tmp_path)
    for name, expected in [("a", "a"), ("b", "ab"), ("c", "abc"), ("a", "abc"), ("d", "acd"), ("b", "abd")]:
        assert read_tree(pull(mem, f"base:{name}", tmp_path, max_adapters=3)) == files_of(name)
        assert kept(tmp_path) == expected
    assert mem.pull_lora("base:absent", cache=tmp_path, max_adapters=1).wait() == "NOT_FOUND"
    assert kept(tmp_path) == "abd"
    pull(mem, "base:a", tmp_path, max_adapters=1)
    assert kept(tmp_path) == "a" and read_tree(other_base) == files_of("a")
    with pytest.raises(FerryError, match="INVALID.*max_adapters"):
        mem.pull_lora("base:a", cache=tmp_path, max_adapters=0)


def test_eviction_spares_what_is_being_pulled_and_what_no_pull_made(mem, mem_store, tmp_path):
    store_adapters(mem, "abcd")
    mem.download("d", lora_folder(mem_store.url, "base:d", cache=tmp_path)).ok()
    busy, linked = pull(mem, "base:a", tmp_path), pull(mem, "base:b", tmp_path)
    linked.symlink_to(linked.rename(tmp_path / "moved"))
    outside = write_tree(tmp_path / "outside", {"f": b"mine"})
    (busy / "link").symlink_to(outside)
    with (busy / ".ferry-tmp-lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        pull(mem, "base:c", tmp_path, max_adapters=1)
        assert (busy / "deep/weights").exists()
    pull(mem, "base:c", tmp_path, max_adapters=1)
    assert kept(tmp_path) == "bcd"
    assert read_tree(tmp_path / "moved") == files_of("b") and read_tree(outside) == {"f": b"mine"}


def test_an_adapter_whose_download_failed_is_evicted_too(s3, proxied, proxy, tmp_path):
    store_adapters(s3, "ab")
    proxy.rule = lambda it: it.path.endswith("a/deep/weights") and it.fail(403, "AccessDenied")
    assert proxied.pull_lora("base:a", cache=tmp_path).wait() == "DENIED" and kept(tmp_path) == "a"
    pull(proxied, "base:b", tmp_path, max_adapters=1)
    assert kept(tmp_path) == "b"


def test_pulls_that_evict_one_another_all_succeed(mem, tmp_path):
    store_adapters(mem, "abcd")
    with ThreadPoolExecutor(6) as pool:
        names = random.Random(1).choices("abcd", k=600)
        list(pool.map(lambda name: pull(mem, f"base:{name}", tmp_path, max_adapters=1), names))
    assert read_tree(pull(mem, "base:a", tmp_path, max_adapters=1)) == files_of("a") and kept(tmp_path) == "a"
