"""A node cache that release 1.1 made is converted in place."""

import fcntl
import itertools
import shutil
import signal
import struct

import pytest

from support import released
from support.abi import FerryError
from support.cache import BAD_DISK, PAGE, file_of, peer_command
from support.kv import Kv, noise
from support.processes import run
from support.released import CHUNKS


@pytest.fixture
def made(tmp_path):
    return released.unpack_data("1.1", tmp_path / "data") / "paged-cache"


def assert_whole(runtime, url):
    with Kv(runtime, url) as kv:
        keys = sorted(kv.keys())
        assert len(keys) == len(CHUNKS) + 3 and kv.fetch(*keys).wait() == "OK"
        kv.put({"new": noise(2 * PAGE)}).ok()
        assert {key: kv.read(key, len(body)) for key, body in CHUNKS.items()} == CHUNKS
        assert kv.fetch(*keys).wait() == "OK" and kv.read("new", 2 * PAGE) == noise(2 * PAGE)


@pytest.mark.parametrize("in_ram", [True, False])
def test_no_chunk_moves_and_the_old_index_is_freed(runtime, made, ram_folder, in_ram):
    url = f"cache://{shutil.copytree(made, ram_folder, dirs_exist_ok=True) if in_ram else made}"
    old, inode = file_of(url).read_bytes(), file_of(url).stat().st_ino
    arena = struct.unpack_from("<Q", old, 16)[0] * PAGE
    with Kv(runtime, url):
        new, found = file_of(url).read_bytes(), file_of(url).stat()
    assert (new[8], new[len(old) - arena : len(old)], found.st_ino) == (2, old[-arena:], inode)
    # A process of 1.1 that was opening it takes another length as its cue to look again.
    assert found.st_blocks * 512 <= arena + 2 * PAGE and len(new) != len(old)
    assert_whole(runtime, url)
    Kv(runtime, url).put({"all of it": bytes(arena)}).ok()


def test_a_kill_at_any_step_loses_nothing(runtime, made, tmp_path):
    versions = set()
    for step in itertools.count(1):
        url = f"cache://{shutil.copytree(made, tmp_path / 'copy')}"
        env = {"LD_PRELOAD": BAD_DISK, "BAD_DISK": tmp_path / "copy", "KILL_AT_STEP": step}
        if run(*peer_command("get", 1, url, {}), env=env, code=None).returncode != -signal.SIGKILL:
            break
        versions.add(file_of(url).read_bytes()[8])
        assert_whole(runtime, url)
        assert sorted(path.name for path in (tmp_path / "copy").iterdir()) == ["ferry-cache", "ferry-index"]
        shutil.rmtree(tmp_path / "copy")
    assert versions == {1, 2}


def test_it_is_left_alone_while_a_process_of_that_release_has_it_open(runtime, made):
    url, owner = f"cache://{made}", 0x1234_5678_9ABC_DEF0
    before = file_of(url).read_bytes()
    with open(file_of(url), "r+b") as file:
        fcntl.fcntl(file, fcntl.F_OFD_SETLK, struct.pack("hhqqi", fcntl.F_WRLCK, 0, owner, 1, 0))
        with pytest.raises(FerryError, match="BUSY.*Ferry 1.1 has it open.*stop those processes"):
            Kv(runtime, url, max_bytes="1MiB")
    assert (file_of(url).read_bytes(), list(made.iterdir())) == (before, [file_of(url)])
    assert_whole(runtime, url)
