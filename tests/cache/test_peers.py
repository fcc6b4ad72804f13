"""Processes that share a cache, and are killed or stopped."""

import contextlib
import os
import random
import signal
import time

import pytest

from support.cache import CLOCK, PAGE, STATE, Peer, file_of, frozen_writer, index_of, overwrite
from support.kv import MIB, noise
from support.processes import eventually

# As in a container: its process ids mean nothing to the others.
OWN_PIDS = ("unshare", "-r", "--pid", "--fork", "--kill-child")


# A listing has the original sizes, and the codec keeps at least 11 bits of 16.
@pytest.mark.parametrize(("compress", "most"), [("false", 2 * MIB), ("true", 2 * MIB * 16 // 11)])
def test_eight_processes_under_random_kills_and_stops(open_cache, url, compress, most):
    rng, options = random.Random(1), {"max_bytes": "2MiB", "compress": compress}
    with contextlib.ExitStack() as stack:
        peers = [stack.enter_context(Peer("churn", seed, url, options, OWN_PIDS * (seed % 2))) for seed in range(8)]
        eventually(lambda: all(peer.output() for peer in peers))
        for _ in range(int(os.environ.get("FERRY_CACHE_ROUNDS", 60))):
            peer = rng.choice(peers)
            assert peer.process.poll() is None, peer.output().strip(".")
            if rng.random() < 0.5:
                peer.stop()
                peer.start()
            else:
                os.killpg(peer.process.pid, signal.SIGSTOP)
            time.sleep(rng.uniform(0, 0.04))
            os.killpg(peer.process.pid, signal.SIGCONT)
            assert sum(path.stat().st_blocks for path in file_of(url).parent.iterdir()) * 512 <= (2 + 16) * MIB
        hits = [len(peer.output()) for peer in peers]
        eventually(lambda: all(len(peer.output()) > before for peer, before in zip(peers, hits, strict=True)))
    assert {peer.output().strip(".") for peer in peers} == {""}
    kv = open_cache()
    assert sum(entry.size for entry in kv.list().entries) <= most
    kv.put({"all of it": noise(2 * MIB)}).ok()


def test_a_stuck_put_keeps_its_pages_until_its_process_dies_though_its_child_lives_on(open_cache, url):
    kv = open_cache(max_bytes="1MiB")
    with Peer("hang", 48 * PAGE, url, {"compress": "false"}) as peer:
        eventually(lambda: "hung" in peer.output())
        kv.put({"small": noise(16 * PAGE)}).ok()
        request = kv.put({"large": noise(17 * PAGE)}, timeout_ms=300)
        assert request.wait() == "TIMEOUT" and kv.keys() == ["small"]
        peer.process.kill()
        try:
            kv.put({"large": noise(48 * PAGE)}).ok()
        finally:
            os.killpg(peer.process.pid, signal.SIGKILL)
    assert sorted(kv.keys()) == ["large", "small"]


def test_a_peer_frozen_in_the_lock_delays_only_puts_and_only_to_their_deadline(open_cache, url):
    kv = open_cache(max_bytes="1MiB")
    kv.put({"k": b"x", "gone": b"y"}).ok()
    with frozen_writer(url):
        waiting = kv.put({"later": b"z"})
        assert open_cache().read("k", 1) == b"x"
        kv.delete("gone").ok()
        assert kv.exists("k", "gone").statuses == ["OK", "NOT_FOUND"]
        eventually(lambda: "may be frozen" in kv.put({"new": b"z"}, timeout_ms=50).errors[0])
        assert waiting.wait(0) == "PENDING"
        # As if it had then been killed.
        overwrite(index_of(url), STATE, bytes(8))
    waiting.ok()
    assert sorted(kv.keys()) == ["k", "later"]


def test_a_stalled_peer_that_sets_the_clock_back_is_not_taken_for_damage(open_cache, url, runtime):
    kv, then = open_cache(max_bytes=8 * PAGE), index_of(url).read_bytes()[CLOCK : CLOCK + 8]
    for number in range(20):
        kv.put({f"{number:02}": b"x"}).ok()
        if number == 15:
            overwrite(index_of(url), CLOCK, then)
    assert runtime.metric("ferry_cache_repairs_total") == 0 and {"17", "18", "19"} <= set(kv.keys())
