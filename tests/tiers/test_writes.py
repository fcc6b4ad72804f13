"""Puts and deletes through tiers, and write-behind."""

import shutil

import pytest

from support.abi import Runtime, captured_log, lib
from support.cache import PAGE
from support.kv import MIB, Kv, noise
from support.processes import eventually
from support.valkey import Valkey

every_kind = pytest.mark.parametrize("tier_options", ["ram", "disk", "file"], indirect=True)


def hold_puts(proxy):
    proxy.rule = lambda exchange: exchange.step == "PUT" and exchange.body and exchange.hold()


def backlog(runtime):
    return [runtime.metric(f"ferry_kv_backlog_{name}") for name in ("chunks", "bytes", "lost_total")]


@every_kind
def test_a_put_and_a_delete_reach_every_store(open_stack, last, proxy):
    kv = open_stack()
    kv.put({"k": b"abc"}).ok()
    assert (last.read("k", 3), kv.read("k", 3), proxy.count("GET")) == (b"abc", b"abc", 0)
    kv.flush().ok()
    kv.delete("k").ok()
    assert (last.exists("k").wait(), kv.get({"k": bytearray(3)}).wait()) == ("NOT_FOUND", "NOT_FOUND")


def test_a_put_in_an_outage_fails_but_is_kept_in_the_tier(open_stack, proxy):
    kv, proxy.rule = open_stack(), lambda exchange: exchange.reset()
    assert (kv.put({"k": b"abc"}).wait(), kv.read("k", 3)) == ("UNAVAILABLE", b"abc")


@pytest.mark.parametrize("write", ["through", "behind"])
def test_the_last_store_decides_a_create_only_put(open_stack, last, write):
    kv = open_stack(write=write)
    last.put({"old": b"1"}).ok()
    assert kv.put({"old": b"2", "new": b"3"}, flags=lib.FERRY_FLAG_CREATE_ONLY).statuses == ["CONFLICT", "OK"]
    assert (kv.read("old", 1), last.read("new", 1)) == (b"1", b"3")


@every_kind
def test_a_put_behind_completes_first_and_survives_an_outage(open_stack, last, proxy, runtime):
    kv, chunks = open_stack(write="behind"), {f"k{i}": noise(20_000, i) for i in range(40)}
    proxy.stop()
    kv.put(chunks).ok()
    chunks["k0"] = noise(20_000, "again")
    kv.put({"k0": chunks["k0"]}).ok()
    assert (kv.read("k7", 20_000), backlog(runtime)) == (chunks["k7"], [41, 41 * 20_000, 0])
    flush = kv.flush()
    assert (kv.flush(timeout_ms=200).wait(), flush.wait(0)) == ("TIMEOUT", "PENDING")
    proxy.start()
    flush.ok()
    assert ({key: last.read(key, 20_000) for key in chunks}, backlog(runtime)) == (chunks, [0, 0, 0])


def test_puts_that_fail_in_an_outage_do_not_evict_the_backlog(open_stack, last, proxy):
    kv = open_stack(write="behind", **{"tier.front.max_bytes": 8 * PAGE})
    proxy.stop()
    statuses = [kv.put({f"k{i:02}": bytes(PAGE)}).wait() for i in range(12)]
    assert statuses == ["OK"] * 4 + ["UNAVAILABLE"] * 8
    proxy.start()
    kv.flush().ok()
    assert last.keys() == ["k00", "k01", "k02", "k03"]


def test_a_tier_that_evicts_and_cannot_pin_is_shown_uses_of_the_backlog(runtime, proxied_store, proxy, tmp_path):
    with Valkey(tmp_path / "valkey") as valkey:
        kv = Kv(runtime, proxied_store.url, **proxied_store.options, write="behind", **{"tier.pool": valkey.url})
        hold_puts(proxy)
        kv.put({"waiting": b"1"}).ok()
        proxy.await_held()
        before = int(valkey.info("keyspace_hits"))
        eventually(lambda: int(valkey.info("keyspace_hits")) >= before + 2)
        proxy.release()
        kv.flush().ok()


def test_uploads_leave_memory_for_fills(proxied_store, last, proxy, tmp_path):
    disk = {"tier.front": "mem://front", "tier.disk": f"cache://{tmp_path}/disk", "tier.disk.max_bytes": "32MiB"}
    with Runtime(memory_budget="8MiB") as runtime:
        kv = Kv(runtime, proxied_store.url, **proxied_store.options | disk, write="behind")
        hold_puts(proxy)
        kv.put({f"k{i}": bytes(MIB) for i in range(12)}).ok()
        proxy.await_held(4)
        last.put({"far": b"abc"}).ok()
        assert kv.read("far", 3) == b"abc"
        eventually(lambda: runtime.metric("ferry_kv_tier_items_total", tier="disk", operation="fill", result="ok"))
        proxy.stop()
        kv.close()


def test_a_full_backlog_makes_puts_wait_for_the_last_store(open_stack, proxy, runtime):
    kv = open_stack(write="behind", max_backlog=2 * PAGE)
    hold_puts(proxy)
    kv.put({"a": bytes(PAGE), "b": bytes(PAGE)}).ok()
    third = kv.put({"c": bytes(PAGE)})
    proxy.await_held(3)
    assert (third.wait(0), backlog(runtime)) == ("PENDING", [2, 2 * PAGE, 0])
    proxy.release()
    third.ok()


def test_a_flush_does_not_wait_for_later_puts(open_stack, proxy):
    kv = open_stack(write="behind")
    hold_puts(proxy)
    kv.put({"early": b"1"}).ok()
    proxy.await_held()
    flush, proxy.rule = kv.flush(), lambda exchange: exchange.fail(503, "SlowDown")
    kv.put({"late": b"2"}).ok()
    proxy.release()
    flush.ok()


def test_a_flush_names_what_was_refused_once(open_stack, proxy, runtime):
    kv = open_stack(write="behind")
    proxy.rule = lambda exchange: exchange.path.endswith("/bad") and exchange.fail(403, "AccessDenied")
    kv.put({"good": b"1", "bad": b"2"}).ok()
    flush = kv.flush()
    assert (flush.wait(), [entry.name for entry in flush.entries]) == ("DENIED", [b"bad"])
    assert "1 puts did not reach s3://" in flush.errors[0] and backlog(runtime) == [0, 0, 1]
    kv.flush().ok()


@pytest.mark.parametrize("tier_options", ["file"], indirect=True)
def test_a_flush_names_what_a_tier_that_cannot_pin_has_lost(open_stack, proxy, tmp_path):
    kv = open_stack(write="behind")
    proxy.stop()
    kv.put({"evicted": b"1"}).ok()
    shutil.rmtree(tmp_path / "files")
    kv.put({"kept": b"2"}).ok()
    assert kv.flush(timeout_ms=300).wait() == "TIMEOUT"
    proxy.start()
    flush = kv.flush()
    assert [entry.name for entry in flush.entries] == [b"evicted"] and "no longer has it" in flush.errors[0]


def test_an_upload_under_way_does_not_undo_a_delete(open_stack, last, proxy):
    kv = open_stack(write="behind")
    hold_puts(proxy)
    kv.put({"k": b"1"}).ok()
    proxy.await_held()
    delete = kv.delete("k")
    assert delete.wait(200) == "PENDING"
    proxy.release()
    assert (delete.wait(), kv.flush().wait(), last.keys()) == ("OK", "OK", [])


@pytest.mark.parametrize("tier_options", ["file"], indirect=True)
def test_what_a_close_cannot_drain_from_a_tier_that_cannot_pin_is_logged_and_counted(open_stack, proxy, runtime):
    with captured_log(lib.FERRY_LOG_WARN) as log, open_stack(write="behind") as kv:
        hold_puts(proxy)
        kv.put({"k": b"1"}).ok()
    assert "was closed before 1 puts had reached it" in log[-1] and backlog(runtime) == [0, 0, 1]


@pytest.mark.parametrize("key", ["k" * 1020, "a/../b"], ids=["too long with the prefix", "no path"])
def test_a_key_that_the_last_store_cannot_hold_is_refused_and_not_written_behind(runtime, tmp_path, key):
    url = "mem://last/prefix" if len(key) > 1000 else f"file://{tmp_path}"
    kv = Kv(runtime, url, write="behind", **{"tier.front": "mem://front"})
    assert kv.put({"sound": b"x", key: b"x"}).statuses == ["OK", "INVALID"]
    kv.flush().ok()
