"""What Ferry writes is no more readable than what it came from."""

import os
import stat
import struct

import pytest

from support.checkpoint import Writer
from support.cli import ferry
from support.fs import Fs, write_tree
from support.kv import MIB, Kv
from support.models import snapshot
from support.tokens import names

# Root may give a file to any group, and others to one that they are in.
GROUP = 12345 if os.geteuid() == 0 else max(os.getgroups(), default=os.getegid())


@pytest.fixture(autouse=True)
def usual_umask():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


@pytest.mark.parametrize(
    ("options", "modes"), [({}, [0o700, 0o700, 0o600]), ({"group": GROUP}, [0o2770, 0o2770, 0o660])]
)
def test_chunks_in_files_are_private(runtime, tmp_path, options, modes):
    tier = {"tier.t": f"file://{tmp_path}/tier"} | {f"tier.t.{name}": value for name, value in options.items()}
    Kv(runtime, f"file://{tmp_path}/kv", **options, **tier).put({"a/k": b"prompt"}).ok()
    paths = [tmp_path / "kv", tmp_path / "kv/a", tmp_path / "kv/a/k"]
    assert list(map(mode, paths)) == modes and mode(tmp_path / "tier") == modes[0]
    assert {path.stat().st_gid for path in paths} == {options.get("group", os.getegid())}


@pytest.mark.parametrize("old", [0o600, 0o640, 0o644])
def test_a_file_is_no_more_open_than_the_one_it_replaces(runtime, mem, tmp_path, old):
    names = ["written", "streamed", "downloaded", "copied"]
    for name in names:
        os.chown(path := write_tree(tmp_path, {name: b"old"}) / name, -1, GROUP)
        path.chmod(old)
    local = Fs(runtime, tmp_path)
    local.put({"written": b"new"})
    Writer(local, "streamed").finish().ok()
    mem.put({"downloaded": b"new"})
    mem.download(None, tmp_path).ok()
    mem.copy("downloaded", local, "copied").ok()
    assert [mode(tmp_path / name) for name in names] == [old] * 4
    assert old != 0o640 or {(tmp_path / name).stat().st_gid for name in names} == {GROUP}


@pytest.mark.parametrize("call", ["download", "upload", "pull_model", "push_model"])
def test_a_copy_is_no_more_open_than_its_source(runtime, tmp_path, call):
    files = {"open": b"x", "small": b"x", "large": bytes(17 * MIB), "shut/inside": b"x"}
    source, target = write_tree(tmp_path / "source", files), tmp_path / "target"
    for name, private in {"small": 0o600, "large": 0o400, "shut": 0o700}.items():
        (source / name).chmod(private)
    if call in ("upload", "push_model"):
        getattr(Fs(runtime, target), call)(source).ok()
    else:
        getattr(Fs(runtime, source), call)(None, target).ok()
    target = snapshot(target) if call == "pull_model" else target
    assert [mode(target / name) for name in files] == [0o644, 0o600, 0o600, 0o600]


def test_chunks_that_are_copied_from_a_bucket_stay_private(runtime, s3_store, tmp_path):
    (key,) = names(range(256), model="m")
    Kv(runtime, s3_store.url, **s3_store.options).put({key: b"prompt"}).ok()
    ferry("cp", "-r", s3_store.url, tmp_path / "kv", options=s3_store.options)
    assert [mode(tmp_path / "kv"), mode(tmp_path / "kv" / key)] == [0o700, 0o600]


def test_the_command_keeps_a_file_private(tmp_path):
    (write_tree(tmp_path, {"secret": b"x"}) / "secret").chmod(0o600)
    ferry("cp", tmp_path / "secret", tmp_path / "copy")
    assert mode(tmp_path / "copy") == 0o600


def test_whoever_could_read_a_replaced_file_still_can(tmp_path):
    write_tree(tmp_path, {"new": b"new", "old": b"old"})
    os.chown(tmp_path / "old", owner := os.geteuid() or 1234, GROUP)
    (tmp_path / "old").chmod(0o640)
    ferry("cp", tmp_path / "new", tmp_path / "old")
    found = (tmp_path / "old").stat()
    assert (found.st_uid, found.st_gid, mode(tmp_path / "old")) == (owner, GROUP, 0o640)


def test_the_mask_of_an_acl_is_not_taken_for_the_groups_rights(tmp_path):
    owner, user, group, mask, others, nobody = 1, 2, 4, 16, 32, 2**32 - 1
    rows = [(owner, 6, nobody), (user, 4, os.geteuid()), (group, 0, nobody), (mask, 4, nobody), (others, 0, nobody)]
    acl = struct.pack("<I", 2) + b"".join(struct.pack("<HHI", *row) for row in rows)
    os.setxattr(write_tree(tmp_path, {"secret": b"x"}) / "secret", "system.posix_acl_access", acl)
    ferry("cp", tmp_path / "secret", tmp_path / "copy")
    assert (mode(tmp_path / "secret"), mode(tmp_path / "copy")) == (0o640, 0o600)
