"""The folder: who may use it, where it may be, and what size it has."""

import os
import stat
import struct
import sys
import time
from pathlib import Path

import pytest

from support import BUILD, ROOT, tools
from support.abi import FerryError, captured_log, lib
from support.cache import file_of, index_of, overwrite, peer_command
from support.kv import MIB, Kv
from support.processes import eventually, run

sys.path.append(str(tools.pip("crc32c", "--no-deps", "google-crc32c==1.7.1")))
import google_crc32c  # noqa: E402

STRANGER = 54321


def refusal(url, options, *before, **env):
    """What another process is told when it opens the cache."""
    return run(*before, *peer_command("get", 1, url, options), env=env, code=1).stderr


def test_it_outlives_its_handles_and_needs_no_size_to_reopen(open_cache):
    with open_cache(max_bytes="1MiB") as kv:
        kv.put({"k": b"kept"}).ok()
    assert open_cache().read("k", 4) == b"kept"


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "needs the option max_bytes"),
        ({"max_bytes": "1KiB"}, "must be a size from 16KiB"),
        ({"max_bytes": "1MiB", "max_connections": 3}, "unknown kv option 'max_connections'"),
        ({"max_bytes": "1MiB", "group": "no such group"}, "no group's name or number"),
        ({"max_bytes": "64M"}, "write 64MiB for a power of 1024, or 64MB"),
        ({"max_bytes": "80%"}, "a percentage does not say of what"),
        ({"max_bytes": "8Mi", "ttl": "0"}, "ttl is zero, which is ambiguous: for no limit, write none"),
        ({"max_bytes": "8.388608e+06", "ttl": "1h30m", "timeout": "0s"}, "timeout is zero"),
        ({"max_bytes": "8Mi", "ttl": "60"}, "needs a unit, as in 60s"),
        ({"resize": "true"}, "needs the option max_bytes"),
    ],
)
def test_a_bad_option_leaves_nothing_behind(open_cache, url, options, cause):
    with pytest.raises(FerryError, match=f"INVALID.*{cause}"):
        open_cache(**options)
    assert not file_of(url).parent.exists()


@pytest.mark.parametrize("bad", ["cache://dev/shm/x", "cache://", "cache:///"])
def test_a_url_needs_a_whole_path(runtime, bad):
    with pytest.raises(FerryError, match="INVALID.*three slashes"):
        Kv(runtime, bad, max_bytes="1MiB")


def test_its_plain_path_is_not_opened_as_a_folder_of_files(runtime, tmp_path):
    Kv(runtime, f"cache://{tmp_path}/cache", max_bytes="1MiB")
    with pytest.raises(FerryError, match=f"INVALID: .*open it as cache://{tmp_path}/cache"):
        Kv(runtime, f"{tmp_path}/cache")


def test_the_first_size_stands_until_it_is_resized(open_cache):
    first = open_cache(max_bytes="1MiB")
    first.put({"k": b"x"}).ok()
    with captured_log(lib.FERRY_LOG_WARN) as log:
        second = open_cache(max_bytes="4MiB")
    assert "was made with max_bytes=1MiB" in log[0]
    assert second.put({"large": bytes(2 * MIB)}).wait() == "INVALID"
    with pytest.raises(FerryError, match="IO.*free"):
        open_cache(max_bytes="16TiB", resize="true")
    assert open_cache(max_bytes="1MiB", resize="true").keys() == ["k"]
    resized = open_cache(max_bytes="4MiB", resize="true")
    first.put({"large": bytes(2 * MIB)}).ok()
    assert resized.keys() == second.keys() == ["large"]


def test_too_little_room_names_the_cause_and_the_cure(tmp_path):
    small = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=64m none "$0" && exec "$@"', tmp_path]
    message = refusal(f"cache://{tmp_path}/c", {"max_bytes": "1GiB"}, *small)
    assert "only 64 MiB free" in message and "max_bytes" in message and "--shm-size" in message


def test_a_limit_on_file_size_is_an_error_and_not_a_signal(url):
    assert "File too large" in refusal(url, {"max_bytes": "64MiB"}, "prlimit", "--fsize=1000000")
    assert list(file_of(url).parent.iterdir()) == []


@pytest.mark.parametrize("kind", ["0x6969", "0x18031977", "0xaad7aaea", "0x7461636f", "0x1161970"])
def test_a_file_system_that_is_not_known_to_be_local_is_refused(url, kind):
    """NFS, WekaFS, PanFS, OCFS2 and GFS2."""
    preload = BUILD / "tests" / "cache" / "libother_file_system.so"
    message = refusal(url, {"max_bytes": "1MiB"}, LD_PRELOAD=preload, FILE_SYSTEM_TYPE=kind)
    assert f"of type {kind}, is not known to be local" in message and "file://" in message


def test_a_cache_in_ram_that_is_above_the_cgroups_limit_is_refused(ram_cache_store):
    script = """mount -t tmpfs none /sys/fs/cgroup && mkdir /sys/fs/cgroup/memory &&
        echo 33554432 | tee /sys/fs/cgroup/memory.max > /sys/fs/cgroup/memory/memory.limit_in_bytes && exec "$@" """
    message = refusal(ram_cache_store.url, {"max_bytes": "32MiB"}, "unshare", "-rm", "sh", "-c", script, "sh")
    assert "cgroup, whose limit is 32 MiB" in message and "max_bytes" in message


def test_a_cache_in_ram_gets_huge_pages_where_it_can_and_then_is_not_in_an_idle_handles_rss(runtime, ram_cache_store):
    def figures():
        mapping = Path("/proc/self/smaps").read_text().partition(f"{file_of(ram_cache_store.url)}\n")[2]
        kib = dict(line.split()[:2] for line in mapping.partition("VmFlags")[0].splitlines())
        return int(kib["Rss:"]) >> 10, int(kib["ShmemPmdMapped:"]) >> 10

    setting, release = Path("/sys/kernel/mm/transparent_hugepage/shmem_enabled"), os.uname().release.split(".")
    can_collapse = setting.exists() and "[deny]" not in setting.read_text() and [*map(int, release[:2])] >= [6, 1]
    with Kv(runtime, ram_cache_store.url, max_bytes="64MiB") as kv:
        if not can_collapse:
            eventually(lambda: figures()[0] >= 64)
            return
        eventually(lambda: kv.put({"k": bytes(8 * MIB)}).ok() and figures()[1] >= 6)

    def idle_rss():
        with Kv(runtime, ram_cache_store.url):
            time.sleep(0.3)
            return figures()[0]

    # Pages that are busy are not made huge until the next open.
    eventually(lambda: idle_rss() < 8)


RESIZE_IN_LITTLE_ROOM = """
import os, signal, sys, time
from support.abi import FerryError, Runtime
from support.cache import Peer
from support.kv import Kv
from support.processes import eventually

url, holder = sys.argv[1:]
with Runtime() as runtime:
    old = Kv(runtime, url, max_bytes="32MiB")
    old.put({"k": b"x"}).ok()
    if holder == "child" and (child := os.fork()) == 0:
        os.closerange(1, 3)
        time.sleep(10)
        os._exit(0)
    old.close()
    if holder == "frozen peer":
        peer = Peer("churn", 1, url, {})
        eventually(peer.output)
        os.kill(peer.process.pid, signal.SIGSTOP)
    try:
        Kv(runtime, url, max_bytes="40MiB", resize="true").put({"large": bytes(40 << 20)}).ok()
    except FerryError as error:
        print(error)
    print([key for key in Kv(runtime, url).keys() if "-" not in key])
    if holder != "closed handle":
        os.kill(child if holder == "child" else peer.process.pid, signal.SIGKILL)
"""


@pytest.mark.parametrize("holder", ["child", "closed handle", "frozen peer"])
def test_a_resize_that_needs_the_old_room_succeeds_or_leaves_the_old_cache(tmp_path, holder):
    small = ["unshare", "-rm", "sh", "-c", 'mount -t tmpfs -o size=64m none "$0" && exec "$@"', tmp_path]
    command = [sys.executable, "-c", RESIZE_IN_LITTLE_ROOM, f"cache://{tmp_path}/c", holder]
    told = run(*small, *command, env={"PYTHONPATH": ROOT / "tests"}).stdout
    assert told.endswith("the old cache stays\n['k']\n" if holder == "frozen peer" else "['large']\n")


def test_a_format_from_the_future_is_refused_and_left_alone(open_cache, url):
    open_cache(max_bytes="1MiB").release()
    header = b"FERRYKV\n" + struct.pack("<QQ", 3, 64)
    overwrite(file_of(url), 0, header + struct.pack("<Q", google_crc32c.value(header)))
    with pytest.raises(FerryError, match="UNSUPPORTED.*format version 3"):
        open_cache(max_bytes="2MiB", resize="true")
    assert file_of(url).read_bytes().startswith(header)


def modes(url):
    return [stat.S_IMODE(path.stat().st_mode) for path in (file_of(url).parent, file_of(url), index_of(url))]


def test_it_is_private_unless_it_is_shared_with_a_group(open_cache, url):
    open_cache(max_bytes="1MiB").put({"k": b"x"}).ok()
    assert modes(url) == [0o700, 0o600, 0o600]
    assert open_cache(group=os.getegid()).keys() == ["k"]
    assert modes(url) == [0o2770, 0o660, 0o660]
    with pytest.raises(FerryError, match="DENIED.*open to others.*option group"):
        open_cache()
    file_of(url).chmod(0o666)
    with pytest.raises(FerryError, match="DENIED.*open to others"):
        open_cache(group=os.getegid())


def test_what_another_user_planted_is_refused(open_cache, url, tmp_path):
    """Root gives the things away. Anyone else looks from a user namespace, where root's things are a stranger's."""
    if os.geteuid() != 0:
        assert "belongs to another user" in refusal("cache:///dev/shm", {"max_bytes": "1MiB"}, "unshare", "-r")
        return
    open_cache(max_bytes="1MiB").release()
    for planted in (index_of(url), file_of(url), file_of(url).parent):
        os.chown(planted, STRANGER, STRANGER)
        with pytest.raises(FerryError, match=f"DENIED.*belongs to another user \\({STRANGER}\\)"):
            open_cache(max_bytes="1MiB")
    open_cache(group=STRANGER).put({"k": b"x"}).ok()
    (link := tmp_path / "link").symlink_to(tmp_path)
    os.lchown(link, STRANGER, STRANGER)
    assert "belongs to another user" in refusal(f"cache://{link}", {"max_bytes": "1MiB"})


def mount_with_fs_group(volume, group):
    """What the kubelet does to a volume whenever a pod starts."""
    for path in volume, *volume.rglob("*"):
        os.chown(path, -1, group)
        path.chmod(path.stat().st_mode | (0o2770 if path.is_dir() else 0o660))


@pytest.mark.parametrize("folder", ["", "ferry"])
def test_a_pod_that_restarts_under_fs_group_makes_its_cache_private_again(runtime, tmp_path, folder):
    url = f"cache://{tmp_path / folder}"
    Kv(runtime, url, max_bytes="1MiB").put({"k": b"kept"}).ok()
    mount_with_fs_group(tmp_path, STRANGER if os.geteuid() == 0 else os.getegid())
    assert Kv(runtime, url, max_bytes="1MiB").read("k", 4) == b"kept"
    assert modes(url) == [0o700 if folder else 0o2770, 0o600, 0o600]


def test_a_pod_with_a_new_user_keeps_the_cache_on_its_volume(runtime, tmp_path, monkeypatch):
    """Root gives the cache to an earlier user. Anyone else can only show that a pod trusts no folder of everyone's."""
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    if os.geteuid() != 0:
        assert "belongs to another user" in refusal("cache:///dev/shm", {"max_bytes": "1MiB"}, "unshare", "-r")
        return
    url = f"cache://{tmp_path}/a/ferry"
    Kv(runtime, url, max_bytes="1MiB").put({"k": b"kept"}).ok()
    for path in tmp_path.rglob("*"):
        os.chown(path, STRANGER, -1)
    mount_with_fs_group(tmp_path, STRANGER)
    assert "belongs to another user" in refusal(url, {})
    mount_with_fs_group(tmp_path, os.getegid())
    assert Kv(runtime, url).read("k", 4) == b"kept"
    assert "belongs to another user" in refusal(url, {}, KUBERNETES_SERVICE_HOST="")
    tmp_path.chmod(0o1777)
    assert "belongs to another user" in refusal(url, {})


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("n0,/n1", "is a list"),
        ("n0, /n1", "is a list"),
        ("n0:/n1", "is a list"),
        ("n0,cache:///n1", "another URL"),
        ("kv?max_bytes=1GiB", "has a query"),
        ("$(POD_NAME)", "nothing has expanded"),
        ("~/kv", "nothing has expanded"),
        ("my%20kv", "not decoded"),
        ("kv\n", "line end"),
    ],
)
@pytest.mark.parametrize(("scheme", "options"), [("cache", {"max_bytes": "1MiB"}), ("file", {})])
def test_a_slip_in_a_url_makes_no_folder_but_one_that_exists_opens(runtime, tmp_path, scheme, options, name, cause):
    with pytest.raises(FerryError, match=f"INVALID.*{cause}"):
        Kv(runtime, f"{scheme}://{tmp_path}/{name}", **options)
    assert list(tmp_path.iterdir()) == []
    (tmp_path / name).mkdir(parents=True)
    Kv(runtime, f"{scheme}://{tmp_path}/{name}", **options).put({"k": b"v"}).ok()


def test_a_link_in_the_place_of_the_file_is_not_followed(open_cache, url, tmp_path):
    file_of(url).parent.mkdir()
    (victim := tmp_path / "victim").write_text("precious")
    file_of(url).symlink_to(victim)
    with pytest.raises(FerryError, match="ferry-cache.*symbolic link"):
        open_cache(max_bytes="1MiB")
    assert victim.read_text() == "precious"


SHORT_OF_DESCRIPTORS = """
import os, resource, sys
from support.abi import FerryError, Runtime
from support.kv import Kv

with Runtime() as runtime:
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
    taken = [os.dup(0) for _ in range(65 - len(os.listdir("/proc/self/fd")))]
    for descriptor in taken:
        os.close(descriptor)
        try:
            with Kv(runtime, sys.argv[1], max_bytes="1MiB") as kv:
                sys.exit(kv.read("k", 4) != b"kept")
        except FerryError as error:
            print(error)
"""


def test_running_out_of_descriptors_is_not_taken_for_damage(open_cache, url):
    open_cache(max_bytes="1MiB").put({"k": b"kept"}).ok()
    refusals = run(sys.executable, "-c", SHORT_OF_DESCRIPTORS, url, env={"PYTHONPATH": ROOT / "tests"}).stdout
    assert refusals.count("Too many open files") == len(refusals.splitlines()) >= 2


def test_a_new_cache_has_no_used_bytes(open_cache):
    kv = open_cache(max_bytes="1MiB")
    assert {entry.name: entry.data for entry in kv.ping().ok().entries}[b"used_bytes"] == b"0"
