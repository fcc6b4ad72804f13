"""cp, rm and ls follow the habits of GNU's tools, `aws s3` and `hf`."""

import os
import shlex
import threading
from pathlib import Path

import pytest

from support.cli import FERRY, ferry, rows
from support.fs import read_tree, write_tree
from support.kv import Kv
from support.processes import run

TREE = {"a.json": b"a", "b.json": b"b", "d/c.bin": b"c", "d/original/e.bin": b"e"}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(write_tree(tmp_path / "here", TREE))


def files(folder="."):
    return {name: data for name, data in read_tree(Path(folder)).items() if ".ferry" not in name}


def unprivileged(*arguments, code=0):
    without_rights = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.geteuid() == 0 else []
    return run(*without_rights, FERRY, *arguments, code=code)


def test_several_sources_go_into_a_folder_and_one_failure_does_not_stop_the_rest(s3_store):
    assert "not a folder" in ferry("cp", "a.json", "b.json", "d/c.bin", code=2).stderr
    assert "a name of its own" in ferry("cp", "a.json", "d/../a.json", "../out/", code=2).stderr
    done = ferry("cp", "a.json", "missing", "d", "b.json", "../out/", code=3)
    assert done.stdout == "copied 2 entries, 2 B\n" and "nothing at" in done.stderr and "add -r" in done.stderr
    ferry("cp", "-Rf", "a.json", "b.json", "d/", s3_store.url, options=s3_store.options)
    sources = [f"{s3_store.url}/{name}" for name in ("a.json", "b.json", "d")]
    assert ferry("cp", "-rq", *sources, "../back/", options=s3_store.options).stdout == ""
    assert files("../back") == files() == TREE
    assert ferry("ls", "-lh", "d", "--include", "*/*.bin").stdout.split()[1:] == ["1", "B", "original/e.bin"]
    assert rows("du", "-sh", "d")[0]["bytes"] == 2
    assert ferry("cp", "a.json", "b.json", "-").stdout == "ab"
    assert [row["name"] for row in rows("ls", "-l", "a.json", "missing", "d", code=3)] == [
        "a.json",
        "c.bin",
        "original",
    ]


def test_one_file_as_cp_copies_it():
    assert "same file" in ferry("cp", "a.json", ".", code=2).stderr
    assert ferry("cp", "--dryrun", "a.json", "new").stdout.startswith("would copy a.json\n") and files() == TREE
    os.chmod("a.json", 0o700)
    ferry("cp", "-r", "a.json", "new")
    assert os.stat("new").st_mode & 0o777 == 0o700
    run("bash", "-c", f"{shlex.quote(str(FERRY))} cp <(sleep 0.1; echo piped) new")
    assert Path("new").read_text() == "piped\n"


def test_patterns_work_in_every_direction(s3_store):
    def s3(*arguments, **settings):
        return rows(*arguments, options=s3_store.options, **settings)

    url = s3_store.url
    s3("push", ".", f"{url}/all")
    [pulled] = s3("pull", f"{url}/all", "../model", "--include", "*.bin", "--exclude", "d/original/*")
    assert files(pulled["path"]) == {"d/c.bin": b"c"}
    s3("pull", f"{url}/all", "--include", "*.bin", "*.json", code=2)
    command = ["cp", "-r", f"{url}/all", f"{url}/some", "--exclude", "*", "--include", "*.bin"]
    assert [row.get("name") for row in s3(*command, "--dry-run")] == ["d/c.bin", "d/original/e.bin", None]
    s3("ls", f"{url}/some", code=3)
    s3(*command)
    s3("rm", "-r", f"{url}/some", "--exclude", "original/")
    assert [row["name"] for row in s3("ls", "-R", f"{url}/some")] == ["d/original/e.bin"]
    assert "--include" in ferry("rm", f"{url}/all/*.json", options=s3_store.options, code=3).stderr
    ferry("rm", "-r", ".", "--include", "*.bin", "--exclude", "original")
    assert sorted(files()) == ["a.json", "b.json", "d/original/e.bin"]


def test_unreadable_folders_that_are_not_wanted_are_passed_over():
    os.mkdir("lost+found", 0)
    unprivileged("push", ".", "../pushed")
    unprivileged("cp", "-r", "../pushed", ".", "--prune")
    os.mkdir("secret", 0)
    assert unprivileged("cp", "-r", ".", "../copy", code=4).stderr.count("\n") == 1
    unprivileged("cp", "-r", ".", "../copy", "--exclude", "secret/")
    assert files("../pushed") == files("../copy") == TREE


@pytest.mark.parametrize("operand", [".", "..", "d/..", "d/./", "file://{}/d/..", ""])
def test_rm_refuses_dots(operand):
    ferry("rm", "-rf", operand.format(os.getcwd()), code=2)
    assert files() == TREE


def test_rm_goes_on_after_what_it_cannot_remove():
    os.symlink("nowhere", "broken"), os.symlink("d", "link"), os.mkfifo("pipe")
    ferry("rm", "broken", "missing", "link", "pipe", "d", "a.json", code=3)
    assert sorted(os.listdir()) == ["b.json", "d"]
    assert ferry("rm", "-Rf", "missing").stderr == ferry("rm", "-f", "missing/x", "b.json").stderr == ""
    os.chmod("d/original", 0o500)
    assert unprivileged("rm", "-r", "d", code=4).stderr.count("\n") == 1
    assert list(files()) == ["d/original/e.bin"]


def test_a_cache_is_copied_while_its_chunks_are_overwritten(runtime, ram_cache_store):
    kv, is_done = Kv(runtime, ram_cache_store.url, max_bytes="64MiB"), threading.Event()

    def overwrite(size):
        kv.put({str(key): bytes([size % 251]) * (1000 + size % 251) for key in range(200)}).ok()

    overwrite(0)
    writer = threading.Thread(target=lambda: [overwrite(size) for size, _ in enumerate(iter(is_done.is_set, True))])
    writer.start()
    try:
        for _ in range(3):
            ferry("cp", "-r", ram_cache_store.url, "../chunks")
    finally:
        is_done.set()
        writer.join()
    chunks = files("../chunks").values()
    assert len(chunks) == 200 and all(chunk == chunk[:1] * (1000 + chunk[0]) for chunk in chunks)


def test_a_tilde_is_the_home_folder(tmp_path):
    ferry("pull", "d", "~/model", env={"HOME": tmp_path})
    assert (tmp_path / "model/refs/main").exists() and files() == TREE


def test_another_tools_flag_gets_its_counterpart():
    assert "use -o endpoint=URL" in ferry("ls", "--endpoint-url", "URL", code=2).stderr
    assert "use ferry cp -r" in ferry("sync", "a", "b", code=2).stderr
