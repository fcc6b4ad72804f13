"""Write-behind on a cache: what awaits upload is pinned there, for all handles and beyond the life of any."""

import sys
import threading
import time

import pytest

from support import ROOT
from support.abi import FerryError, captured_log, lib
from support.cache import PAGE, damage
from support.cli import ferry, rows
from support.kv import Kv, noise
from support.processes import eventually, run

pytestmark = pytest.mark.parametrize("tier_options", ["ram", "disk"], indirect=True)

CHUNKS = {f"k{i}": noise(20_000, i) for i in range(8)}
PUT_AND_DIE = """
import os, sys
from support.abi import Runtime
from support.kv import Kv, noise

kv = Kv(Runtime(), sys.argv[1], write="behind", **dict(option.split("=", 1) for option in sys.argv[2:]))
kv.put({f"k{i}": noise(20_000, i) for i in range(8)}).ok()
os.kill(os.getpid(), 9)
"""


def is_upload(exchange):
    return exchange.step == "PUT" and exchange.body


def outage(exchange):
    return is_upload(exchange) and exchange.fail(503, "ServiceUnavailable")


def waiting(tier_options):
    return rows("du", tier_options["tier.front"])[-1]["backlog_chunks"]


def stored(last):
    return {entry.name.decode(): entry.data for entry in last.fetch(*last.keys()).ok().entries} if last.keys() else {}


@pytest.fixture
def left_behind(proxied_store, stack_options, proxy):
    """CHUNKS, by a process that was killed before it could upload any."""
    proxy.stop()
    options = [f"{name}={value}" for name, value in stack_options.items()]
    run(sys.executable, "-c", PUT_AND_DIE, proxied_store.url, *options, env={"PYTHONPATH": ROOT / "tests"}, code=-9)
    proxy.start()


@pytest.mark.parametrize("write", ["through", "behind"])
def test_any_handle_uploads_what_a_killed_process_left(left_behind, open_stack, tier_options, last, write):
    assert "8 chunks, 156.25 KiB, await upload" in ferry("du", tier_options["tier.front"]).stdout
    with open_stack(write=write) as kv:
        kv.flush().ok() if write == "behind" else eventually(lambda: waiting(tier_options) == 0)
    assert (stored(last), waiting(tier_options)) == (CHUNKS, 0)


def test_a_running_handle_takes_over_from_one_that_closes(open_stack, last, proxy, runtime):
    with open_stack(), captured_log(lib.FERRY_LOG_WARN) as log:
        proxy.rule, closed = outage, open_stack(write="behind")
        closed.put(CHUNKS).ok()
        closed.close()
        proxy.rule = None
        eventually(lambda: len(last.keys()) == len(CHUNKS))
    assert any("closed before 8 puts had reached it; they wait in tier front" in line for line in log)
    assert (stored(last), runtime.metric("ferry_kv_backlog_lost_total")) == (CHUNKS, 0)


def test_a_handle_on_another_store_or_without_the_right_to_write_leaves_them(
    left_behind, open_stack, runtime, tier_options, last, proxy
):
    with Kv(runtime, "mem://other", write="behind", **tier_options) as other:
        assert (other.flush().wait(), other.keys()) == ("OK", [])
    proxy.rule = lambda exchange: is_upload(exchange) and exchange.fail(403, "AccessDenied")
    with open_stack(write="behind") as reader:
        reader.flush().ok()
        assert waiting(tier_options) == len(CHUNKS)
        proxy.rule = None
        writer = open_stack()
        eventually(lambda: writer and stored(last) == CHUNKS)


def test_a_close_drains_the_backlog(open_stack, last, proxy):
    proxy.rule = lambda exchange: is_upload(exchange) and exchange.hold()
    with open_stack(write="behind") as kv:
        kv.put(CHUNKS).ok()
        proxy.await_held(len(CHUNKS))
        threading.Timer(0.2, proxy.release).start()
    assert stored(last) == CHUNKS


def test_keys_that_keep_failing_hold_up_no_others(open_stack, last, proxy):
    kv = open_stack(write="behind", breaker_failures=0, max_attempts=1)
    proxy.rule = lambda exchange: "/dead" in exchange.path and outage(exchange)
    kv.put({f"dead{i}": b"x" for i in range(40)}).ok()
    kv.put({f"live{i}": b"x" for i in range(40)}).ok()
    eventually(lambda: len(last.keys()) == 40)


def test_the_tiers_between_are_fed_in_an_outage(open_stack, runtime, proxy, tmp_path):
    kv = open_stack(write="behind", **{"tier.files": f"file://{tmp_path}/files"})
    proxy.stop()
    kv.put({f"k{i}": b"x" for i in range(100)}).ok()
    eventually(lambda: len(Kv(runtime, f"file://{tmp_path}/files").keys()) == 100)


@pytest.mark.parametrize("newer", [None, b"new"])
@pytest.mark.parametrize("is_under_way", [True, False])
def test_an_upload_never_undoes_another_handles_change(open_stack, last, proxy, newer, is_under_way):
    kv, other = open_stack(write="behind", breaker_failures=0), open_stack()
    proxy.rule = lambda exchange: exchange.body == b"old" and (exchange.hold() if is_under_way else outage(exchange))
    kv.put({"k": b"old"}).ok()
    eventually(lambda: proxy.count("PUT"))
    change = other.put({"k": newer}) if newer else other.delete("k")
    assert change.wait(300 if is_under_way else 60_000) == ("PENDING" if is_under_way else "OK")
    proxy.rule = None
    proxy.release()
    assert (change.wait(), kv.flush().wait(), stored(last)) == ("OK", "OK", {"k": newer} if newer else {})


@pytest.mark.parametrize("is_delete", [True, False])
def test_a_change_that_fails_leaves_the_put_before_it(open_stack, last, proxy, is_delete):
    kv, other = open_stack(write="behind"), open_stack()
    proxy.stop()
    kv.put({"k": b"acknowledged"}).ok()
    assert (other.delete("k") if is_delete else other.put({"k": b"failed"})).wait() == "UNAVAILABLE"
    proxy.start()
    assert (kv.flush().wait(), stored(last)) == ("OK", {"k": b"acknowledged"})


def test_nothing_takes_a_waiting_chunk_away_and_waiting_is_no_hit(open_stack, runtime, tier_options, last, proxy):
    url, small = tier_options["tier.front"], {"tier.front.max_bytes": 8 * PAGE, "tier.front.ttl": "1ms"}
    last.put({"k": b"v1"}).ok()
    kv, proxy.rule = open_stack(write="behind", **small), outage
    kv.put({"k": b"v2"}).ok()
    Kv(runtime, url).put({f"other {i}": bytes(PAGE) for i in range(20)}).ok()
    assert "the chunks that await upload were left alone" in ferry("gc", url, "--empty").stderr
    with pytest.raises(FerryError, match="BUSY.*1 of its chunks await upload"):
        Kv(runtime, url, max_bytes="1MiB", resize="true")
    time.sleep(0.5)
    figures = rows("du", url)[-1]
    assert [figures[name] for name in ("backlog_chunks", "get_hits", "lookup_hits")] == [1, 0, 0]
    assert open_stack(**small).read("k", 2) == b"v2"
    proxy.rule = None
    assert (kv.flush().wait(), stored(last)) == ("OK", {"k": b"v2"})


@pytest.mark.parametrize(("limit", "fit"), [({}, 4), ({"max_backlog": "1GiB"}, 6)])
def test_all_handles_share_one_bound(open_stack, proxy, limit, fit):
    handles = [open_stack(write="behind", **limit, **{"tier.front.max_bytes": 8 * PAGE}) for _ in range(3)]
    proxy.stop()
    statuses = [handles[i % 3].put({f"k{i}": bytes(PAGE)}).wait() for i in range(9)]
    assert statuses == ["OK"] * fit + ["UNAVAILABLE"] * (9 - fit)


def test_a_damaged_chunk_is_reported_and_not_uploaded(left_behind, open_stack, tier_options, last):
    damage(tier_options["tier.front"], CHUNKS["k3"])
    flush = open_stack(write="behind").flush()
    assert (flush.wait(), [entry.name for entry in flush.entries]) == ("CORRUPT", [b"k3"])
    assert (stored(last), waiting(tier_options)) == ({key: CHUNKS[key] for key in CHUNKS.keys() - {"k3"}}, 0)


def test_an_upload_takes_no_memory_of_its_own(open_stack, proxy, runtime):
    kv, proxy.rule = open_stack(write="behind"), lambda exchange: is_upload(exchange) and exchange.hold()
    kv.put({"k": bytes(64 * PAGE)}).ok()
    proxy.await_held()
    assert runtime.metric("ferry_resource_in_use", resource="memory") == 0
    proxy.release()


def test_a_put_during_a_delete_of_its_key_is_written_through(open_stack, last, proxy):
    """The delete has yet to reach the tier, and would take a pinned chunk away there."""

    def rule(exchange):
        if exchange.method == "DELETE":
            reply = exchange.fetch()
            exchange.hold()
            exchange.send(reply)

    deleter, putter, proxy.rule = open_stack(write="behind"), open_stack(write="behind"), rule
    delete = deleter.delete("k")
    proxy.await_held()
    putter.put({"k": b"new"}).ok()
    proxy.release()
    assert delete.ok() and putter.flush().ok() and stored(last) == {"k": b"new"}
