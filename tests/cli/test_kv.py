"""ls, du, rm, gc, verify and bench on KV stores."""

import os
import threading
import time

import pytest

from support import cache, cuda
from support.checkpoint import Checkpoint, Tensor
from support.cli import ferry, flags, rows
from support.fs import Fs, write_tree
from support.kv import KIB, Kv, noise
from support.processes import free_port
from support.tokens import names


def keys(count, **options):
    return names(list(range(count)), chunk_size=1, **options)


def fill(kv, *groups, size=1000):
    kv.put({key: noise(size) for group in groups for key in group}).ok()


def on(place, *arguments, **settings):
    return rows(arguments[0], place.url, *arguments[1:], options=place.options, **settings)


def test_ls_and_du_group_by_model_and_salt(place, kv):
    llama, salted = keys(3, model="org/llama"), keys(2, model="org/llama", salt="a" * 32, format="l2_0.4.5")
    old = keys(4, model="old", format="connector", dtype="half")
    engine = [f"org_qwen-2_5@vllm1-{'d' * 32}@00ff"]
    fill(kv, llama, salted, old, engine, ["notes.txt"])
    assert sorted(row["name"] for row in on(place, "ls", "-r")) == sorted(kv.keys())
    assert {row["name"] for row in on(place, "ls", "--prefix", "old@")} == set(old)
    usage = on(place, "du")
    groups = {(row["model"], row["salt"]): row["entries"] for row in usage if row["type"] == "group"}
    spelt = [key.split("@")[0] for key in (llama[0], salted[0])]
    assert groups == {
        (spelt[0], ""): 3,
        (spelt[1], "a" * 32): 2,
        ("old", ""): 4,
        (f"org_qwen-2_5@vllm1-{'d' * 32}", ""): 1,
        (None, None): 1,
    }
    [total] = [row for row in usage if row["type"] == "total"]
    assert (total["entries"], total["bytes"], total["oldest"][:2]) == (11, 11_000, "20")

    on(place, "gc", "--model", "org/llama", "--salt", "a" * 32)
    on(place, "gc", "--model", "org/qwen-2.5", "--model", "old")
    assert sorted(kv.keys()) == sorted([*llama, "notes.txt"])


def test_each_name_that_du_shows_chooses_its_own_chunks_and_no_others(runtime, tmp_path):
    groups = [[f"llama-{'1' * 16}@{engine}2-{digit * 32}@00ff" for engine, digit in [("vllm", "a"), ("sglang", "b")]]]
    groups += [[f"llama-{'2' * 16}@vllm2-{'a' * 32}@00ff"], keys(1, model="org/m"), keys(1, model="org_m")]
    groups += [[f"{'x' * 64}@{engine}1-{digit * 32}@00ff"] for engine in ("vllm", "sglang") for digit in "ab"]
    fill(Kv(runtime, tmp_path), *groups)
    shown = [row["model"] for row in rows("du", tmp_path) if row["type"] == "group"]
    chosen = [sorted(row["name"] for row in rows("gc", tmp_path, "--model", name, "-n")[:-1]) for name in shown]
    assert sorted(chosen) == sorted(map(sorted, groups)) and f"llama-{'1' * 16}" in shown


@pytest.mark.parametrize(
    ("name", "models"),
    [
        (f"/new/{'x' * 70}", [f"{'x' * 64}@vllm1-{digit * 32}" for digit in "ab"]),
        (f"/new/{'x' * 70}", [f"{'x' * 64}@vllm1-{'a' * 32}"]),
        ("x" * 64, [f"{'x' * 64}@vllm1-{'a' * 32}"]),
        ("org/m", [f"org_m@sglang1-{digit * 32}" for digit in "ab"]),
        ("llama", [f"llama-{'1' * 16}"]),
    ],
)
def test_gc_refuses_a_name_that_could_mean_another_model(runtime, tmp_path, name, models):
    stored = [f"{model}@00ff" if "@" in model else f"{model}@vllm2-{'a' * 32}@00ff" for model in models]
    fill(kv := Kv(runtime, tmp_path), stored, other := keys(1, model="other"))
    said = ferry("gc", tmp_path, "--model", "other", "--model", name, code=2).stderr
    assert all(model in said for model in models) and sorted(kv.keys()) == sorted(stored + other)


def test_gc_says_when_a_name_matches_nothing(runtime, tmp_path):
    fill(Kv(runtime, tmp_path), keys(1, model="m", salt="s"))
    for flag in "--model", "--salt":
        assert "ferry du" in ferry("gc", tmp_path, flag, "/models/llama").stderr


@pytest.mark.parametrize("age", ["1M", "1.5 M"])
def test_an_age_that_could_be_minutes_or_months_is_refused(runtime, tmp_path, age):
    fill(kv := Kv(runtime, tmp_path), [key := keys(1, model="m")[0]])
    os.utime(tmp_path / key, (time.time() - 3600,) * 2)
    for flag in "--older-than", "--snapshots-unused-for":
        assert "minutes or months" in ferry("gc", tmp_path, flag, age, code=2).stderr
    assert kv.keys() == [key]
    assert rows("gc", tmp_path, "--older-than", age.lower())[-1]["entries"] == 1


@pytest.mark.parametrize("command", [["gc", "--salt", "gone"], ["rm", "-r", "--prefix", "a@"], ["rm", "-r"], ["rm"]])
@pytest.mark.parametrize("last", ["s3_store", "file_store"])
def test_a_removal_reaches_the_tiers_that_are_named(runtime, request, last, command, ram_folder, valkey, tmp_path):
    last = request.getfixturevalue(last)
    tiers = {"tier.ram": f"cache://{ram_folder}", "tier.ram.max_bytes": "1MiB", "tier.near": valkey.url}
    (file := tmp_path / "kv.conf").write_text("".join(f"{n}={v}\n" for n, v in (last.options | tiers).items()))
    gone, kept = keys(3, model="a", salt="gone"), [] if command == ["rm", "-r"] else keys(1, model="b", salt="kept")
    fill(server := Kv(runtime, last.url, options_file=file), gone, kept)
    fill(neighbour := Kv(runtime, "mem://another", **tiers), gone)
    # These are then only in the tiers.
    Kv(runtime, last.url, **last.options).delete(gone[0]).ok()
    Kv(runtime, "mem://another").delete(*gone).ok()

    command = [*command, last.url, *(f"--key={key}" for key in gone if command == ["rm"])]
    assert sorted(row["name"] for row in rows(*command, "-n", options={"options_file": file})[:-1]) == sorted(gone)
    assert rows(*command, options={"options_file": file})[-1]["entries"] == 3
    assert server.get({key: bytearray(1000) for key in gone + kept}).statuses == ["NOT_FOUND"] * 3 + ["OK"] * len(kept)
    neighbour.get({key: bytearray(1000) for key in gone}).ok()


def test_a_removal_makes_no_tier_and_fails_for_one_that_is_down(runtime, tmp_path, ram_folder):
    fill(Kv(runtime, tmp_path), keys(1, model="m"))
    absent = {"tier.ram": f"cache://{ram_folder}", "tier.ram.max_bytes": "1MiB", "write": "behind"}
    assert "tier ram" in ferry("gc", tmp_path, "--model", "m", options=absent).stderr and not ram_folder.exists()
    down = {"tier.near": f"valkey://127.0.0.1:{free_port()}"}
    ferry("gc", tmp_path, "--model", "m", options=down, code=5)


def test_a_caches_plain_path_means_the_cache(runtime, ram_cache_store, ram_folder, tmp_path):
    good, bad, spare = keys(3, model="m")
    kv = Kv(runtime, ram_cache_store.url, max_bytes="1MiB")
    kv.put({good: noise(99), bad: noise(KIB), spare: b""}).ok()
    cache.damage(ram_cache_store.url, noise(KIB))
    assert [row.get("name") for row in rows("verify", ram_folder, code=1)] == [bad, None]
    ferry("rm", ram_folder, "--key", spare)
    assert rows("du", ram_folder)[0]["model"] == "m"
    assert [row["name"] for row in rows("ls", ram_folder)] == [good]
    assert f"store: cache://{ram_folder}" in ferry("doctor", ram_folder).stdout
    ferry("cp", "-r", ram_folder, tmp_path)
    assert Kv(runtime, tmp_path).keys() == [good]
    ferry("gc", ram_folder, "--model", "m")
    assert kv.keys() == []


def test_rm_on_a_caches_plain_path_spares_what_awaits_upload(runtime, ram_folder):
    tier = {"tier.ram": f"cache://{ram_folder}", "tier.ram.max_bytes": "1MiB", "write": "behind"}
    with Kv(runtime, f"valkey://127.0.0.1:{free_port()}", **tier) as kv:
        fill(kv, ["waiting"])
        assert "upload" in ferry("rm", "-r", ram_folder, code=1).stderr
        assert rows("du", ram_folder)[-1]["backlog_chunks"] == 1


def test_a_tiers_keys_are_found_by_prefix_and_copied_only_as_a_tier(runtime, ram_folder, s3_store, disk_cache_store):
    tier = f"cache://{ram_folder}"
    fill(Kv(runtime, "mem://last", **{"tier.t": tier, "tier.t.max_bytes": "1MiB"}), ["org/a@1", "org/a@2", "org/b@1"])
    assert rows("du", tier, "--prefix", "org/a")[0]["entries"] == len(rows("ls", tier, "--prefix", "org/a")) == 2
    assert "3 of them are a tier's" in ferry("du", tier).stdout
    assert "is a tier" in ferry("cp", "-r", tier, s3_store.url, *flags(s3_store.options, "-O"), code=2).stderr
    on(s3_store, "ls", code=3)
    assert rows("rm", "-r", tier, "--prefix", "org/b")[0]["entries"] == 1
    ferry("cp", "-r", tier, disk_cache_store.url, options=disk_cache_store.options)
    assert Kv(runtime, "mem://last", **{"tier.t": disk_cache_store.url}).read("org/a@1", 1000) == noise(1000)


def test_a_limit_that_lacks_its_unit_removes_nothing(runtime, tmp_path):
    fill(kv := Kv(runtime, tmp_path), found := keys(1, model="m"))
    for flag, advice in ("--max-bytes", "7GiB"), ("--resize", "7GiB"), ("--older-than", "7d"):
        assert f"needs a unit, as in {advice}" in ferry("gc", tmp_path, flag, 7, code=2).stderr
    assert "as in 7d" in ferry("pull", tmp_path, tmp_path / "out", "--prune-after", 7, code=2).stderr
    ferry("gc", tmp_path, "--max-bytes", 1 << 30)
    assert kv.keys() == found


def test_verify_fails_for_a_cache_that_has_lost_its_header(runtime, ram_cache_store, ram_folder):
    Kv(runtime, ram_cache_store.url, max_bytes="1MiB").close()
    ferry("verify", ram_folder, options={"no_such_option": 1}, code=2)
    cache.overwrite(cache.file_of(ram_cache_store.url), 0, bytes(64))
    for place in ram_folder, ram_cache_store.url:
        assert "holds no usable cache" in ferry("verify", place, code=1).stderr


def test_verify_fails_for_a_checkpoint_that_was_never_committed(runtime, s3_store, tmp_path):
    checkpoint = Checkpoint(Fs(runtime, s3_store.url, **s3_store.options))
    checkpoint.save(generation := checkpoint.begin(), [Tensor("w", b"1", None, "U8", (1,))]).ok()
    assert "never committed" in on(s3_store, "verify", code=1)[-2]["reason"]
    checkpoint.commit(generation).ok()
    on(s3_store, "verify")

    write_tree(tmp_path, {"__0_0.distcp": b"1"})
    assert "never committed" in ferry("verify", tmp_path, code=1).stdout
    write_tree(tmp_path, {".metadata": b"1"})
    ferry("verify", tmp_path)


def test_gc_by_size_removes_the_oldest_and_a_dry_run_names_them(place, kv):
    old, new = keys(30, model="old"), keys(10, model="new")
    fill(kv, old)
    time.sleep(0.05)
    fill(kv, new)
    *named, total = on(place, "gc", "--max-bytes", "15000B", "--dry-run")
    assert (total["entries"], len(kv.keys())) == (25, 40) and {row["name"] for row in named} < set(old)
    assert on(place, "gc", "--max-bytes", "15000B")[-1]["bytes"] == 25_000
    assert len(kv.keys()) == 15 and set(new) < set(kv.keys())


def test_gc_by_age_spares_what_is_not_a_chunk(runtime, tmp_path):
    kv, (old, new) = Kv(runtime, tmp_path), keys(2, model="m")
    fill(kv, [old, new, "model.safetensors"])
    for name in old, "model.safetensors":
        os.utime(tmp_path / name, (1000, 1000))
    assert "--any-key" in ferry("gc", tmp_path, "--older-than", "1d").stderr
    assert sorted(kv.keys()) == sorted([new, "model.safetensors"])
    ferry("gc", tmp_path, "--older-than", "1d", "--any-key")
    assert kv.keys() == [new]


def test_removals_do_not_follow_links(tmp_path):
    (outside := tmp_path / "outside").mkdir()
    (outside / "file").write_text("kept")
    for command in ["gc", "--max-bytes", "0", "--any-key"], ["rm", "-r", "--prefix", "l"], ["rm", "-r"]:
        (root := tmp_path / "root").mkdir(exist_ok=True)
        if not (root / "link").exists():
            (root / "link").symlink_to(outside)
        ferry(*command, root)
        assert (outside / "file").exists()
    assert not root.exists()


def test_gc_beside_a_running_server_gives_it_only_misses(place, kv):
    all_keys, stop, statuses = keys(50, model="m"), threading.Event(), set()

    def serve():
        while not stop.is_set():
            fill(kv, all_keys)
            room = {key: bytearray(1000) for key in all_keys}
            for status, data in zip(kv.get(room).statuses, room.values(), strict=True):
                statuses.add("wrong" if status == "OK" and data != noise(1000) else status)
        statuses.add("ended")

    fill(kv, all_keys)
    (server := threading.Thread(target=serve)).start()
    try:
        assert sum(on(place, "gc", *rule)[-1]["entries"] for rule in [["--max-bytes", "9kB"], ["--model", "m"]] * 2) > 0
        # An empty store would be an error.
        fill(kv, ["another"])
        assert on(place, "verify")[-1]["damaged"] == 0
    finally:
        stop.set()
        server.join()
    assert {"ended"} < statuses <= {"OK", "NOT_FOUND", "ended"}


def test_rm_keys_a_prefix_and_all(place, kv):
    fill(kv, ["a/1", "a/2", "b", "c"])
    on(place, "rm", "--key", "b")
    on(place, "rm", "--key", "b", code=3)
    on(place, "rm", "-r", "--prefix", "a/")
    on(place, "rm", "-r", "--dry-run")
    assert kv.keys() == ["c"]
    assert on(place, "rm", "-r") == [{"type": "total", "entries": 1, "bytes": 1000, "dry_run": False}]
    assert kv.keys() == []


def test_a_whole_store_needs_a_flag_of_its_own(runtime, minio, bucket, valkey, tmp_path):
    for url, options in (f"s3://{bucket}/", minio.options), (valkey.url, {}):
        fill(kv := Kv(runtime, url, **options), ["key"])
        for command in ["rm", "-r"], ["rm", "-r", "--prefix", ""], ["gc", "--any-key", "--max-bytes", "0"]:
            assert "--allow-root" in ferry(*command, url, options=options, code=2).stderr
        assert kv.keys() == ["key"]
        ferry("rm", "-r", "--allow-root", url, options=options)
        assert kv.keys() == []
    for root in "/", "file:///", f"{tmp_path}{'/..' * 30}":
        assert "--allow-root" in ferry("rm", "-r", "--dry-run", root, code=2).stderr


def test_a_cache_gives_its_hit_rate_and_is_resized_and_emptied(runtime, ram_cache_store):
    url = ram_cache_store.url
    ferry("du", url, options=ram_cache_store.options, code=3)
    kv = Kv(runtime, "mem://last", **{"tier.ram": url, "tier.ram.max_bytes": "1MiB"})
    fill(kv, found := keys(3, model="m"))
    kv.exists(*found, "other").wait()
    kv.read(found[0], 1000)
    ferry("verify", url)
    group, _, facts = rows("du", url, options={"max_bytes": "2MiB", "resize": "true"})
    assert (group["model"], group["entries"]) == ("m", 3)
    assert [facts[name] for name in ("max_bytes", "lookup_hits", "lookup_misses", "get_hits")] == [1 << 20, 3, 1, 1]
    assert "75.0% of 4 lookups" in ferry("du", url).stdout

    assert rows("gc", url, "--empty")[-1]["entries"] == 3
    ferry("gc", url, "--resize", "4MiB", "--dry-run")
    assert [rows("gc", url, "--resize", "2MiB")[0][name] for name in ("from_bytes", "to_bytes")] == [1 << 20, 2 << 20]
    fill(kv, found)
    assert rows("du", url)[1]["entries"] == 3


def test_verify_leaves_the_order_of_eviction_alone(runtime, ram_cache_store):
    kv = Kv(runtime, ram_cache_store.url, max_bytes=4 * cache.PAGE)
    for key in "abcd":
        fill(kv, [key])
    kv.exists("a").ok()
    ferry("verify", ram_cache_store.url)
    fill(kv, ["e"])
    assert sorted(kv.keys()) == list("acde")


def test_verify_tells_damage_from_a_missing_checksum(runtime, minio, bucket, ram_cache_store):
    Kv(runtime, f"s3://{bucket}", **minio.options).put({"good": b"1", "empty": b"", "bad": b"2"}).ok()
    stored = minio.s3.head_object(Bucket=bucket, Key="bad")["Metadata"]
    minio.s3.put_object(Bucket=bucket, Key="bad", Body=b"3", Metadata=stored)
    minio.s3.put_object(Bucket=bucket, Key="bare", Body=b"4")
    *found, total = rows("verify", f"s3://{bucket}", options=minio.options, code=1)
    assert {row["name"]: row["type"] for row in found} == {"bad": "damaged", "bare": "unchecked"}
    assert total == {"type": "total", "sound": 2, "unchecked": 1, "damaged": 1, "unreadable": 0}

    Kv(runtime, url := ram_cache_store.url, max_bytes="1MiB").put({"good": noise(99), "bad": noise(KIB)}).ok()
    cache.damage(url, noise(KIB))
    assert [row.get("name") for row in rows("verify", url, code=1)] == ["bad", None]
    ferry("verify", url)


def test_cp_moves_chunks_between_stores(runtime, place, kv, disk_cache_store):
    fill(kv, found := keys(5, model="m"))
    on(place, "cp", disk_cache_store.url, "-r", *flags(disk_cache_store.options, "-O"))
    copy = Kv(runtime, disk_cache_store.url)
    assert [copy.read(key, 1000) for key in found] == [noise(1000)] * 5


@pytest.mark.parametrize("memory", [[], ["--gpu", "0"]])
def test_bench_names_the_machine_and_leaves_nothing(place, kv, memory):
    fill(kv, ["mine"])
    setup, *phases = on(place, "bench", "--size", "64KiB", "--count", "40", *memory, env=cuda.standin_env())
    assert setup["processor"] in open("/proc/cpuinfo").read() + os.uname().machine  # noqa: SIM115
    assert (setup["memory"] == "host") == (not memory)
    timed = ["put", "get", "lookup"]
    assert [row["type"] for row in phases] == timed + (["pages", *timed, "pages", *timed, "kernel"] if memory else [])
    if memory:
        assert [row["cuda_kernel"] for row in phases if row["type"] == "pages"] == [False, True]
        assert phases[-1]["bytes"] == 2 * 40 * 64 * KIB
    phases = [row for row in phases if row["type"] in timed]
    assert all(0 < row["p50_ms"] <= row["p99_ms"] and row["requests_per_s"] > 0 for row in phases)
    assert kv.keys() == ["mine"]
