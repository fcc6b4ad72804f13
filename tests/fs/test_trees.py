"""Downloading and uploading whole folders."""

import fcntl
import os

import pytest

from support.abi import FerryError, Runtime, lib
from support.fs import Fs, read_tree, write_tree
from support.kv import KIB, MIB, Kv, noise
from support.processes import eventually
from support.proxy import Reply

TREE = {"a.json": b"{}", "empty": b"", "sub/b.bin": noise(300 * KIB), "sub/é x+%41#/c.json": b"c"}


def totals(request):
    progress = request.progress()
    assert (progress.bytes_done, progress.files_done) == (progress.bytes_total, progress.files_total)
    return progress.bytes_total, progress.files_total


def test_a_tree_goes_up_and_comes_down_and_then_is_up_to_date(fs, tmp_path, dest):
    tree = TREE | {"large": noise(10 * MIB + 1)}
    size = sum(map(len, tree.values()))
    fs.put({"m/llama-instruct/other": b"other"})
    for request in [fs.upload(write_tree(tmp_path / "src", tree), "m/llama").ok(), fs.download("m/llama", dest).ok()]:
        assert (totals(request), request.sizes) == ((size, len(tree)), [size])
    assert read_tree(dest) == tree
    assert totals(fs.download("m/llama/", dest).ok()) == (0, 0)
    fs.put({"m/llama/a.json": b"[]"})
    (dest / "sub/b.bin").write_bytes(bytes(300 * KIB))
    assert totals(fs.download("m/llama", dest, durable=True).ok()) == (300 * KIB + 2, 2)
    assert read_tree(dest) == tree | {"a.json": b"[]"}


@pytest.mark.parametrize(
    ("rules", "chosen"),
    [
        ({"include": ["sub/", "emp"]}, ["empty", "sub/b.bin", "sub/é x+%41#/c.json"]),
        ({"exclude": ["*.json", "ty"]}, ["sub/b.bin"]),
        ({"include": "*.json", "exclude": "sub/*/?.[ij]son"}, ["a.json"]),
        ({"exclude": "*", "include": "*.{bin,txt}"}, ["sub/b.bin"]),
        ({"exclude": ["/sub/*.bin", "**/.json", "**/a.json", "*[x"]}, ["empty", "sub/é x+%41#/c.json"]),
        ({"include": "sub", "exclude": ".bin"}, ["sub/é x+%41#/c.json"]),
    ],
)
def test_filters_work_in_both_directions(mem, tmp_path, dest, rules, chosen):
    mem.upload(write_tree(tmp_path / "src", TREE), "some", **rules).ok()
    mem.upload(tmp_path / "src", "all").ok()
    mem.download("all", dest, **rules).ok()
    assert mem.names("some") == sorted(read_tree(dest)) == chosen


def test_having_nothing_to_copy_is_not_a_success(mem, tmp_path, dest):
    mem.put({"d/f": b"x"})
    requests = [mem.download("e", dest), mem.download("d", dest, include="z"), mem.upload(tmp_path), mem.upload(dest)]
    assert [request.wait() for request in requests] == ["NOT_FOUND"] * 4
    assert not dest.exists()
    for bad in [{"exclude": "*"}, {"inclde": "f"}]:
        with pytest.raises(FerryError, match="INVALID.*clude"):
            mem.download("d", dest, **bad)


def test_one_file_can_be_named_in_place_of_a_folder(mem, tmp_path, dest):
    mem.upload(write_tree(tmp_path, {"local.gguf": b"one"}) / "local.gguf", "d/m.gguf").ok()
    mem.download("d/m.gguf", write_tree(dest, {"mine": b"kept"}), prune=True).ok()
    assert read_tree(dest) == {"m.gguf": b"one", "mine": b"kept"}


def test_prune_removes_only_what_the_source_lacks(mem, tmp_path, dest):
    mem.put({"d/stale": b"", "d/sub/b.bin": b"old", "dd/beside": b""})
    mem.upload(write_tree(tmp_path / "src", TREE), "d", prune=True, exclude=".bin").ok()
    assert mem.names() == sorted(["dd/beside", *(f"d/{name}" for name in TREE)])
    mem.download("d", write_tree(dest, {"old/stale": b"", "sub/b.bin": b"mine"})).ok()
    assert (dest / "old/stale").exists()
    mem.download("d", dest, prune=True).ok()
    assert sorted(read_tree(dest)) == sorted(TREE) and not (dest / "old").exists()


@pytest.mark.parametrize(
    "rule",
    [{"exclude": it} for it in ["adapters/", "adapters", "./adapters/", "/adapters/", "adapters/*", "*.bin"]]
    + [{"include": "*.json"}],
)
@pytest.mark.parametrize("call", ["download", "upload", "push_model"])
def test_prune_spares_what_the_filters_leave_out_and_names_the_rest(runtime, tmp_path, call, rule):
    old = {"adapters/sql.bin": b"mine", "stale.json": b"x"}
    source, target = write_tree(tmp_path / "source", {"a.json": b"{}"}), write_tree(tmp_path / "target", old)

    def copy(**options):
        if call == "download":
            request = Fs(runtime, source).download(None, target, prune=True, **rule, **options)
        else:
            request = getattr(Fs(runtime, target), call)(source, prune=True, **rule, **options)
        return [(entry.name, entry.kind) for entry in request.ok().entries]

    removal = (b"stale.json", lib.FERRY_ENTRY_DELETED)
    assert copy(dry_run=True) == [(b"a.json", lib.FERRY_ENTRY_PRESENT), removal] and read_tree(target) == old
    assert copy() == [removal] and read_tree(target) == {"adapters/sql.bin": b"mine", "a.json": b"{}"}


@pytest.mark.parametrize("call", ["upload", "push_model"])
def test_prune_removes_nothing_through_a_link(runtime, tmp_path, call):
    write_tree(tmp_path, {"source/a": b"a", "target/a": b"old", "other/data": b"theirs"})
    (tmp_path / "target/shared").symlink_to("../other")
    copy = getattr(Fs(runtime, tmp_path / "target"), call)
    refused = copy(tmp_path / "source", prune=True)
    assert refused.wait() == "CONFLICT" and "target/shared" in refused.errors[0]
    copy(tmp_path / "source", prune=True, exclude="shared/").ok()
    Fs(runtime, tmp_path / "source").download(None, tmp_path / "target", prune=True, exclude="shared/").ok()
    assert (tmp_path / "target/shared/data").read_bytes() == b"theirs"


def test_prune_spares_an_excluded_file_that_is_in_the_way_and_an_excluded_empty_folder(mem, dest):
    mem.put({"f": b"x"})
    write_tree(dest, {"f/mine.bin": b"mine"})
    assert mem.download(None, dest, prune=True, exclude=".bin").wait() == "CONFLICT"
    assert read_tree(dest) == {"f/mine.bin": b"mine"}
    (dest / "logs").mkdir()
    mem.download(None, dest, prune=True, exclude="logs/").ok()
    assert sorted(os.listdir(dest)) == ["f", "logs"]


def test_markers_of_every_style_become_folders(mem, dest):
    mem.put({"d/": b"", "d/hollow/": b"", "d/sub": b"", "d/sub_$folder$": b"", "d/sub/f": b"x", "d/sub-file": b""})
    mem.download("d", dest).ok()
    assert read_tree(dest) == {"sub/f": b"x", "sub-file": b""} and (dest / "hollow").is_dir()


@pytest.mark.parametrize("name", ["../out", "a/../../out", "/{tmp}/out", "./x", "../marker/", "good/x", "n" * 256])
def test_a_name_that_cannot_stay_inside_is_refused_before_anything_is_written(mem, tmp_path, dest, name):
    mem.put({"d/good": b"x", f"d/{name.format(tmp=tmp_path)}": b"x"})
    request = mem.download("d", dest)
    assert request.wait() == "INVALID" and "/d/" in request.errors[0]
    assert list(tmp_path.iterdir()) == []


def test_links_are_followed_on_upload_and_replaced_on_download(mem, tmp_path, dest):
    source = write_tree(tmp_path, {"outside": b"theirs", "src/f": b"f"}) / "src"
    (source / "link").symlink_to("../outside")
    mem.upload(source).ok()
    mem.put({"f": b"new"})
    dest.mkdir(parents=True)
    (dest / "f").symlink_to(tmp_path / "outside")
    mem.download(None, dest).ok()
    assert read_tree(dest) == {"f": b"new", "link": b"theirs"} and (tmp_path / "outside").read_bytes() == b"theirs"
    for target, status in [("nowhere", "IO"), (".", "INVALID")]:
        (source / "bad").symlink_to(target)
        request = mem.upload(source, "again")
        assert request.wait() == status and "src/bad" in request.errors[0]
        (source / "bad").unlink()
    assert mem.names("again") == []


@pytest.mark.parametrize(("status", "code", "ours"), [(403, "AccessDenied", "DENIED"), (404, "NoSuchKey", "CONFLICT")])
def test_one_failed_file_fails_the_tree(s3, proxied, proxy, tmp_path, dest, status, code, ours):
    s3.put(TREE)
    proxy.rule = lambda exchange: exchange.path.endswith("b.bin") and exchange.fail(status, code)
    request = proxied.download(None, dest)
    assert request.wait() == ours and "sub/b.bin" in request.errors[0]
    assert read_tree(dest).items() < TREE.items()
    assert proxied.upload(write_tree(tmp_path / "src", TREE)).wait() != "OK"


def test_damaged_bytes_never_get_their_name(s3, proxied, proxy, dest):
    def damage(exchange):
        reply = exchange.fetch()
        exchange.send(Reply(reply.status, reply.headers, bytes(len(reply.body))) if "/f" in exchange.path else reply)

    s3.put({"f": noise(MIB)})
    proxy.rule = damage
    assert (proxied.download(None, dest).wait(), read_tree(dest)) == ("CORRUPT", {})


def test_files_and_their_parts_run_at_once_and_can_be_cancelled(s3, proxied, proxy, dest):
    def hold_later_parts(exchange):
        if not exchange.headers.get("Range", "bytes=0-").startswith("bytes=0-"):
            exchange.stall()

    s3.put({"one": noise(11 * MIB), "two": noise(11 * MIB), "small": b"s"})
    proxy.rule = hold_later_parts
    request = proxied.download(None, dest)
    proxy.await_held(4)
    eventually(lambda: request.progress().bytes_done == 10 * MIB + 1 and request.progress().files_done == 1)
    assert (request.progress().bytes_total, request.progress().files_total) == (22 * MIB + 1, 3)
    assert not (dest / "one").exists()
    request.cancel()
    assert (request.wait(), read_tree(dest)) == ("CANCELLED", {"small": b"s"})


def test_a_download_waits_its_turn_and_clears_what_a_dead_one_left(runtime, mem, dest):
    mem.put({"f": b"x"})
    write_tree(dest, {".ferry-tmp-dead": b"half", ".ferry-tmp-live": b"half"})
    with open(dest / ".ferry-tmp-live") as live:
        fcntl.flock(live, fcntl.LOCK_EX)
        lock = os.open(dest / ".ferry-tmp-lock", os.O_WRONLY | os.O_CREAT)
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert mem.download(None, dest, {"timeout_ms": 50}).wait() == "TIMEOUT"
        waits = runtime.metric("ferry_fs_lock_waits_total")
        waiting = mem.download(None, dest)
        eventually(lambda: runtime.metric("ferry_fs_lock_waits_total") > waits)
        mem.put({"meanwhile": b"x"})
        os.close(lock)
        waiting.ok()
    assert sorted(read_tree(dest)) == [".ferry-tmp-live", "f", "meanwhile"]


def test_a_copy_with_times_in_whole_seconds_is_still_up_to_date(mem, dest):
    mem.put({"f": b"x"})
    mem.download(None, dest).ok()
    seconds = (dest / "f").stat().st_mtime_ns // 10**9
    for time, fetched in [(seconds, 0), (seconds - 1, 1)]:
        os.utime(dest / "f", (time, time))
        assert mem.download(None, dest).ok().sizes == [fetched]


def test_pages_may_come_in_any_order_but_not_without_end(runtime, s3, proxied_store, proxy, dest):
    names = ["z", "a/b", "m"]

    def list_one_at_a_time(exchange):
        if "list-type" in exchange.path:
            number = sum("list-type" in seen.path for seen in proxy.seen) - 1
            name = names[number % 3]
            more = f"<NextContinuationToken>t{number}</NextContinuationToken>" * (number % 3 < 2)
            entry = f"<Contents><Key>{name}</Key><Size>1</Size><ETag>{tag}</ETag></Contents>"
            exchange.send(Reply(body=f"<ListBucketResult>{entry}{more}</ListBucketResult>".encode()))

    s3.put(dict.fromkeys(names, b"x"))
    tag = s3.stat("z").ok().entries[0].data.decode()
    proxy.rule = list_one_at_a_time
    Fs(runtime, proxied_store.url, **proxied_store.options).download(None, dest).ok()
    assert read_tree(dest) == dict.fromkeys(names, b"x")
    request = Fs(runtime, proxied_store.url, **proxied_store.options, max_files=2).download(None, dest)
    assert request.wait() == "INVALID" and "max_files" in request.errors[0]


def test_conditional_writes_do_not_wait_for_a_download_into_their_folder(runtime, s3, proxied, proxy, dest):
    s3.put({"slow": b"x"})
    proxy.rule = lambda exchange: exchange.path.endswith("/slow") and exchange.stall()
    download = proxied.download(None, dest, prune=True)
    proxy.await_held(1)
    local, names = Fs(runtime, f"file://{dest}"), [f"f{number:02}" for number in range(40)]
    writes = [local.write(name, b"x", flags=lib.FERRY_FLAG_CREATE_ONLY) for name in names]
    assert {write.wait() for write in writes} == {"OK"} and local.names() == names
    assert proxied.download(None, dest, {"timeout_ms": 200}).wait() == "TIMEOUT"
    download.cancel()
    assert (download.wait(), sorted(read_tree(dest))) == ("CANCELLED", names)


def test_a_local_source_and_destination_may_not_overlap(runtime, tmp_path):
    files = {"m/config.json": b"{}", "m/sub/f": b"f"}
    root = write_tree(tmp_path / "root", files)
    (tmp_path / "link").symlink_to(root)
    fs = Fs(runtime, f"file://{root}")
    for path in [root, root / "m", root / "m/sub", root / "m/new", tmp_path / "link/m", tmp_path / "no/../root/m/new"]:
        downloads = [fs.download("m", path, prune=True), fs.pull_model("m", path)]
        for request in [*downloads, fs.upload(path, "m", prune=True), fs.push_model(path, "m", prune=True)]:
            assert request.wait() == "INVALID" and "overlap" in request.errors[0]
    assert read_tree(root) == files
    fs.download("m", root / "m2").ok()


def test_a_download_that_fails_prunes_nothing(s3, proxied, proxy, dest):
    s3.put({"new": b"x"})
    proxy.rule = lambda exchange: exchange.path.endswith("/new") and exchange.fail(403, "AccessDenied")
    assert proxied.download(None, write_tree(dest, TREE), prune=True).wait() == "DENIED"
    assert read_tree(dest) == TREE


def test_a_source_of_markers_alone_prunes_nothing(mem, dest):
    mem.put({"d/hollow/": b""})
    assert mem.download("d", write_tree(dest, TREE), prune=True).wait() == "NOT_FOUND"
    assert read_tree(dest) == TREE


def test_prune_lets_files_and_folders_change_places(mem, dest):
    tree = {"was-folder": b"1", "was-file/deep/f": b"2"}
    mem.put(tree | {"hollow/": b""})
    mem.download(None, write_tree(dest, {"was-folder/a/b": b"", "was-file": b"", "hollow": b""}), prune=True).ok()
    assert read_tree(dest) == tree and (dest / "hollow").is_dir()


MANY = {f"{number % 7}/{number}": noise(300 * KIB if number % 97 == 0 else number, number) for number in range(500)}


@pytest.mark.parametrize("file_threads", [1, 16])
def test_many_small_files_between_local_folders(tmp_path, dest, file_threads):
    with Runtime(file_threads=file_threads) as runtime:
        fs = Fs(runtime, f"file://{tmp_path}/store", max_connections=2)
        for request in fs.upload(write_tree(tmp_path / "src", MANY), "m").ok(), fs.download("m", dest).ok():
            assert totals(request) == (sum(map(len, MANY.values())), len(MANY))
    assert read_tree(dest) == read_tree(tmp_path / "store/m") == MANY


def test_a_damaged_chunk_among_many_local_files_never_gets_its_name(runtime, tmp_path, dest):
    Kv(runtime, f"file://{tmp_path}/store").put(MANY).ok()
    with (tmp_path / "store/3/290").open("r+b") as file:
        file.write(b"harm")
    assert Fs(runtime, f"file://{tmp_path}/store").download("", dest).wait() == "CORRUPT"
    copied = read_tree(dest)
    assert "3/290" not in copied and copied.items() <= MANY.items()
