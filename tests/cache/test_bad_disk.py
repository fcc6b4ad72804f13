"""A disk that stalls, fails or fills up costs only its own hits.

Each scenario runs in a process of its own, which a signal would end. It always runs under bad_disk.c, which spoils the
calls. Where the tests may make loop devices, it also runs on a real ext4.
"""

import contextlib
import fcntl
import os
import shutil
import sys
import threading
from pathlib import Path

import pytest

from support import ROOT
from support.abi import Runtime
from support.cache import BAD_DISK, PAGE, file_of, index_of, peer_command
from support.kv import MIB, Kv, noise
from support.processes import eventually, run

FIFREEZE, FITHAW = 0xC0045877, 0xC0045878
MAY_MOUNT = os.geteuid() == 0 and os.access("/dev/loop-control", os.W_OK)
CHUNKS = {f"k{i}": noise(3 * PAGE, i) for i in range(8)}


class PretendedDisk:
    def __init__(self, folder):
        self.folder, self.url = Path(folder), f"cache://{folder}/cache"

    def freeze(self):
        (self.folder / "frozen").touch()

    def thaw(self):
        """It raises OSError unless the disk was still frozen."""
        (self.folder / "frozen").unlink()

    def fail(self):
        (self.folder / "failed").touch()

    def fill(self):
        (self.folder / "full").touch()


class LoopDisk(PretendedDisk):
    def control(self, request):
        assert self.folder.is_mount()
        descriptor = os.open(self.folder, os.O_RDONLY)
        try:
            fcntl.ioctl(descriptor, request)
        finally:
            os.close(descriptor)

    def freeze(self):
        self.control(FIFREEZE)

    def thaw(self):
        self.control(FITHAW)

    def fail(self):
        """The device shrinks to nothing, and the file system finds out when it next commits."""
        run("sync", "--file-system", self.folder)
        device = run("findmnt", "--noheadings", "--output", "SOURCE", "--mountpoint", self.folder).stdout.strip()
        os.truncate(self.folder.with_name("image"), 0)
        run("losetup", "--set-capacity", device)
        with contextlib.suppress(OSError), open(self.folder / "witness", "wb") as witness:
            os.fsync(witness.fileno())

    def fill(self):
        with open(self.folder / "ballast", "wb", buffering=0) as ballast:
            for size in (MIB, 1024):
                with contextlib.suppress(OSError):
                    while ballast.write(bytes(size)):
                        pass


def in_front_of_memory(runtime, disk):
    tier = {"tier.disk": disk.url, "tier.disk.max_bytes": "8MiB", "tier.disk.timeout": "300ms"}
    return Kv(runtime, "mem://behind", **tier)


def assert_serves(kv):
    kv.put(CHUNKS).ok()
    assert {key: kv.read(key, len(data)) for key, data in CHUNKS.items()} == CHUNKS


def frozen(runtime, disk, ram_url):
    alone, stack = Kv(runtime, disk.url, max_bytes="8MiB"), in_front_of_memory(runtime, disk)
    in_ram = Kv(runtime, ram_url, max_bytes="1MiB")
    assert_serves(alone)
    assert_serves(stack)
    disk.freeze()
    for _ in range(3):
        buffers = {key: bytearray(len(data)) for key, data in CHUNKS.items()}
        stalled = [alone.put(CHUNKS, timeout_ms=100), alone.get(buffers, timeout_ms=100)]
        assert [request.wait() for request in stalled] == ["TIMEOUT"] * 2
        assert_serves(in_ram)
        assert_serves(stack)
    stack.close()
    disk.thaw()
    assert_serves(alone)


def failed(runtime, disk, _):
    with Kv(runtime, disk.url, max_bytes="8MiB") as first:
        assert_serves(first)
    # As after a reboot, or when memory is short.
    for path in file_of(disk.url).parent.iterdir():
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    alone, stack = Kv(runtime, disk.url), in_front_of_memory(runtime, disk)
    disk.fail()
    for _ in range(3):
        assert (alone.put({"new": b"x"}).wait(), alone.get({"k0": bytearray(3 * PAGE)}).wait()) == ("IO", "IO")
        assert_serves(stack)


def sparse_and_full(runtime, disk, _):
    Kv(runtime, disk.url, max_bytes="8MiB").release()
    for path in (file_of(disk.url), index_of(disk.url)):
        run("cp", "-p", "--sparse=always", path, disk.folder / "copy")
        (disk.folder / "copy").replace(path)
    alone, stack = Kv(runtime, disk.url), in_front_of_memory(runtime, disk)
    disk.fill()
    assert alone.put({"new": bytes(4 * MIB)}).wait() == "IO"
    assert_serves(stack)


def truncated_under_load(runtime, disk, _):
    kv = Kv(runtime, disk.url, max_bytes="8MiB")
    for path in [file_of(disk.url), index_of(disk.url)] * 10:
        eventually(lambda: kv.put(CHUNKS).wait() == "OK")
        buffers = {key: bytearray(len(data)) for key, data in CHUNKS.items()}
        requests = [kv.put(CHUNKS), kv.get(buffers), kv.put(CHUNKS)]
        os.truncate(path, 0)
        [request.wait() for request in requests]
        statuses = zip(CHUNKS, requests[1].statuses, strict=True)
        assert all(buffers[key] == CHUNKS[key] for key, status in statuses if status == "OK")
    assert_serves(kv)


@pytest.fixture(params=[PretendedDisk, LoopDisk][: 1 + MAY_MOUNT])
def disk(request, tmp_path):
    (folder := tmp_path / "disk").mkdir()
    disk = request.param(folder)

    def thaw():
        with contextlib.suppress(OSError):
            disk.thaw()

    with contextlib.ExitStack() as stack:
        if request.param is LoopDisk:
            run("mkfs.ext4", "-q", "-b", 4096, tmp_path / "image", "48M")
            run("mount", "-o", "loop", tmp_path / "image", folder)
            stack.callback(run, "umount", "--lazy", folder)
        stack.callback(thaw)
        # A process that waits for a frozen disk cannot even be killed.
        (timer := threading.Timer(30, thaw)).start()
        stack.callback(timer.cancel)
        yield disk


@pytest.mark.parametrize("scenario", [frozen, failed, sparse_and_full, truncated_under_load])
def test_it_gives_errors_and_holds_up_nothing_else(disk, scenario, ram_folder):
    preload = {} if isinstance(disk, LoopDisk) else {"LD_PRELOAD": BAD_DISK, "BAD_DISK": disk.folder}
    arguments = [scenario.__name__, type(disk).__name__, disk.folder, f"cache://{ram_folder}"]
    run(sys.executable, __file__, *arguments, env={"PYTHONPATH": ROOT / "tests"} | preload)


def test_nothing_on_a_disk_is_mapped_for_writing(runtime, disk_cache_store):
    """So the calls that bad_disk.c spoils are all that there are."""
    with Kv(runtime, disk_cache_store.url, max_bytes="1MiB") as kv:
        assert_serves(kv)
        lines = Path("/proc/self/maps").read_text().splitlines()
        assert [line.split()[1] for line in lines if str(file_of(disk_cache_store.url).parent) in line] == ["r--s"]


def test_a_sparse_copy_in_ram_that_has_no_room_is_refused(runtime, ram_cache_store, tmp_path):
    Kv(runtime, ram_cache_store.url, max_bytes="8MiB").release()
    shutil.copytree(file_of(ram_cache_store.url).parent, tmp_path / "made")
    (small := tmp_path / "small").mkdir()
    script = 'mount -t tmpfs -o size=1m none "$0" && cp -a --sparse=always "$0/../made" "$0" && exec "$@"'
    command = peer_command("churn", 1, f"cache://{small}/made", {})
    assert "No space left" in run("unshare", "-rm", "sh", "-c", script, small, *command, code=1).stderr


if __name__ == "__main__":
    with Runtime(io_threads=2) as own:
        globals()[sys.argv[1]](own, globals()[sys.argv[2]](sys.argv[3]), sys.argv[4])
