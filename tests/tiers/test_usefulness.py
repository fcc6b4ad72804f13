"""Tiers serve what they hold, in the right order, and nobody waits for a fetch that is not moving."""

import re
import time
from pathlib import Path

import pytest

from support.abi import FerryError, Runtime, lib
from support.cache import PAGE, Peer
from support.kv import MIB, Kv
from support.paged import PagedCache, offload, restore
from support.processes import eventually
from support.proxy import Proxy

every_kind = pytest.mark.parametrize("tier_options", ["ram", "disk", "file"], indirect=True)


def cache(name, folder, size="1MiB"):
    return {f"tier.{name}": f"cache://{folder}", f"tier.{name}.max_bytes": size}


@pytest.mark.parametrize("call", ["get", "exists"])
def test_what_is_hot_in_ram_stays_on_the_disk(runtime, mem_store, ram_folder, tmp_path, call):
    kv = Kv(runtime, mem_store.url, **cache("ram", ram_folder, 8 * PAGE), **cache("disk", tmp_path, 32 * PAGE))
    hot = {f"hot{i}": bytearray(1) for i in range(3)}
    kv.put(hot).ok()
    for turn in range(100):
        (kv.get(hot) if call == "get" else kv.exists(*hot)).ok()
        kv.put({f"once{turn}": b"x"}).ok()
    disk = Kv(runtime, f"cache://{tmp_path}")
    assert sorted(key.rpartition("/")[2] for key in disk.keys() if "hot" in key) == list(hot)  # noqa: SIM118
    facts = {entry.name: entry.data for entry in disk.ping().ok().entries}
    assert facts[b"lookup_hits"] == b"0"


@pytest.mark.parametrize("call", [restore, offload])
def test_a_hit_in_ram_keeps_the_chunk_young_in_valkey(runtime, valkey, ram_folder, call):
    kv = Kv(runtime, valkey.url, **cache("ram", ram_folder))
    offload(kv, PagedCache(), ["k"]).ok()
    valkey.call("RESTORE", "k", 10**9, valkey.call("DUMP", "k"), "REPLACE", "IDLETIME", 100_000)
    call(kv, PagedCache(), ["k"]).ok()
    eventually(lambda: valkey.call("OBJECT", "IDLETIME", "k") < 50_000, 10)


def test_tiers_are_asked_from_the_nearest_whatever_the_order_given(
    runtime, mem_store, ram_folder, tmp_path, valkey, counted
):
    tiers = {"tier.a-pool": valkey.url} | cache("disk", tmp_path) | cache("ram", ram_folder)
    kv = Kv(runtime, mem_store.url, **tiers)
    kv.put({"k": b"x"}).ok()
    for name in "ram", "disk":
        assert (kv.read("k", 1), counted("get", tier=name), counted("get", tier="a-pool")) == (b"x", 1, 0)
        nearest = Kv(runtime, tiers[f"tier.{name}"])
        nearest.delete(*nearest.keys()).ok()


@every_kind
@pytest.mark.parametrize("is_same_handle", [False, True])
def test_no_get_waits_for_a_fetch_that_is_still_queued(open_stack, last, proxy, is_same_handle):
    """Bulk work leaves one connection in eight free, so the batch's last key waits for one."""
    chunks = {f"k{i}": bytearray(b"x") for i in range(8)}
    last.put(chunks).ok()
    proxy.rule = lambda exchange: exchange.number < 7 and exchange.hold()
    kv = open_stack(max_connections=8, hedge="false", **{"tier.front.timeout": "10m"})
    lazy = kv.get(chunks, priority=lib.FERRY_PRIORITY_BULK)
    proxy.await_held(7)
    [queued] = set(chunks) - {seen.path.rpartition("/")[2] for seen in proxy.seen}
    assert (kv if is_same_handle else open_stack()).read(queued, 1, timeout_ms=5000) == b"x"
    proxy.release()
    lazy.ok()


@every_kind
def test_no_get_waits_for_a_fetch_that_has_stalled(open_stack, last, proxy):
    last.put({"k": b"x"}).ok()
    proxy.rule = lambda exchange: exchange.number == 0 and exchange.hold()
    kv = open_stack(hedge="false", stall_timeout="10m", **{"tier.front.timeout": "2s"})
    stalled = kv.get({"k": bytearray(1)})
    proxy.await_held()
    assert (kv.read("k", 1, timeout_ms=15_000), stalled.wait(0)) == (b"x", "PENDING")
    proxy.release()
    stalled.ok()


@every_kind
def test_a_get_that_joins_an_older_one_sees_a_put_before_it(open_stack, last, proxy, counted):
    def rule(exchange):
        reply = exchange.fetch()
        exchange.hold()
        exchange.send(reply)

    kv, proxy.rule = open_stack(hedge="false"), rule
    older = kv.get({"k": bytearray(1)})
    proxy.await_held()
    last.put({"k": b"x"}).ok()
    newer = kv.get({"k": bytearray(1)})
    eventually(lambda: counted("get", "miss") == 2)
    assert newer.wait(200) == "PENDING"
    proxy.release()
    assert (older.wait(), newer.wait()) == ("NOT_FOUND", "OK")


def test_handles_with_two_caches_in_opposite_orders_do_not_wait_for_each_other(runtime, mem_store, tmp_path):
    one, other = cache("one", tmp_path / "1", "32MiB"), cache("other", tmp_path / "2", "32MiB")
    handles = [Kv(runtime, mem_store.url, **tiers) for tiers in (one | other, other | one)]
    for turn in range(20):
        keys = [f"{turn}-{i}" for i in range(40)]
        Kv(runtime, mem_store.url).put(dict.fromkeys(keys, b"x")).ok()
        gets = [kv.get({key: bytearray(1) for key in keys}, timeout_ms=10_000) for kv in handles]
        assert [get.wait() for get in gets] == ["OK", "OK"]


def test_one_folder_under_two_names_cannot_be_two_tiers(runtime, mem_store, tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    with pytest.raises(FerryError, match="INVALID.*tier a is the same place as a tier behind it"):
        Kv(runtime, mem_store.url, **cache("a", tmp_path / "real"), **cache("b", tmp_path / "link"))


def wake_ups():
    statuses = [path.read_text() for path in Path("/proc/self/task").glob("*/status")]
    ours = [text for text in statuses if text.startswith("Name:\tferry")]
    return sum(int(re.search(r"^voluntary_ctxt_switches:\t(\d+)", text, re.M)[1]) for text in ours)


def test_gets_that_wait_for_another_process_sleep(proxied_store, stack_options, open_stack, last, proxy, counted):
    last.put({"k": bytes(MIB - 1) + b"!"}).ok()
    proxy.rule = lambda exchange: exchange.hold()
    with Peer("get", MIB, proxied_store.url, stack_options | {"tier.front.timeout": "10m"}):
        proxy.await_held()
        kv = open_stack()
        gets = [kv.get({"k": bytearray(MIB)}) for _ in range(16)]
        eventually(lambda: counted("get", "miss") == 16)
        time.sleep(0.2)
        began, before = time.monotonic(), wake_ups()
        time.sleep(1)
        assert (wake_ups() - before) / (time.monotonic() - began) < 150
        proxy.release()
        assert {get.wait() for get in gets} == {"OK"}


@pytest.mark.parametrize("kind", ["mem", "file"])
@pytest.mark.parametrize("key", ["k" * 1024, "a/../b"], ids=["longest", "no path"])
def test_a_tier_takes_any_key_that_the_last_store_does(runtime, ram_folder, tmp_path, counted, kind, key):
    tier = {"mem": f"mem://{tmp_path.name}", "file": f"file://{tmp_path}"}[kind]
    kv = Kv(runtime, f"cache://{ram_folder}", max_bytes="1MiB", **{"tier.front": tier})
    kv.put({key: b"x"}).ok()
    assert (kv.read(key, 1), counted("get")) == (b"x", 1)
    kv.delete(key).ok()
    assert kv.exists(key).wait() == "NOT_FOUND"


def test_a_tier_that_missed_more_changes_than_a_handle_remembers_serves_none_of_the_old_chunks(
    runtime, mem_store, valkey, counted
):
    options = {"tier.pool": valkey.url, "tier.pool.timeout": "1s", "tier.pool.breaker_probe_interval": "20ms"}
    kv = Kv(runtime, mem_store.url, **options, timeout="10m")
    eventually(lambda: kv.put({"k": b"v1", "same": b"v1"}).ok() and counted("put", tier="pool") >= 2)
    with valkey.frozen():
        # The tier is given up on first, or the server would take the put when it thaws.
        kv.exists("k").ok()
        kv.put({"k": b"v2"}).ok()
        kv.put([(f"other{i}", []) for i in range(65536)]).ok()
    eventually(lambda: kv.read("same", 2) and counted("get", tier="pool"))
    hits = counted("get", tier="pool")
    assert kv.read("k", 2) == b"v2"
    eventually(lambda: kv.read("k", 2) == b"v2" and counted("get", tier="pool") > hits)


@pytest.mark.parametrize("kind", ["valkey", "file"])
def test_a_fill_does_not_undo_another_handles_delete(request, runtime, proxied_store, last, proxy, tmp_path, kind):
    def rule(exchange):
        if exchange.method == "GET":
            reply = exchange.fetch()
            exchange.hold()
            exchange.send(reply)

    def fills():
        return [runtime.metric("ferry_kv_tier_items_total", operation="fill", result=end) for end in ("ok", "miss")]

    tier = request.getfixturevalue("valkey").url if kind == "valkey" else f"file://{tmp_path}/tier"
    options = proxied_store.options | {"tier.pool": tier, "hedge": "false"}
    last.put({"k": b"old"}).ok()
    kv, proxy.rule = Kv(runtime, proxied_store.url, **options), rule
    slow = kv.get({"k": bytearray(3)})
    proxy.await_held()
    with Runtime() as other:
        Kv(other, proxied_store.url, **options).delete("k").ok()
    proxy.release()
    slow.ok()
    eventually(lambda: any(fills()))
    assert kv.get({"k": bytearray(3)}).wait() == "NOT_FOUND"
    last.put({"k": b"new"}).ok()
    eventually(lambda: kv.read("k", 3) == b"new" and fills()[0])


@pytest.mark.parametrize("call", ["get", "exists", "fetch"])
def test_a_local_read_asks_only_the_caches(runtime, ram_folder, tmp_path, valkey, call):
    def local(kv, *keys, flags=0):
        arguments = [{key: bytearray(1) for key in keys}] if call == "get" else keys
        return getattr(kv, call)(*arguments, flags=lib.FERRY_FLAG_LOCAL | flags).statuses

    with Proxy(rule=lambda exchange: exchange.fail(503, "SlowDown")) as proxy:
        s3 = {"endpoint": proxy.endpoint, "access_key_id": "id", "secret_access_key": "secret", "max_attempts": 1}
        ram, disk, pool = cache("ram", ram_folder), cache("disk", tmp_path / "disk"), {"tier.pool": valkey.url}
        for key, tier in {"ram": ram, "disk": disk, "pool": pool}.items():
            assert Kv(runtime, "s3://bucket", **s3, **tier).put({key: b"x"}).wait() == "UNAVAILABLE"
        kv = Kv(runtime, "s3://bucket", **s3, **ram, **disk, **pool)
        proxy.seen.clear()
        assert local(kv, "ram", "pool", "disk", "none") == ["OK", "NOT_FOUND", "OK", "NOT_FOUND"]
        assert local(kv, "ram", "pool", "none", flags=lib.FERRY_FLAG_PREFIX) == ["OK", "NOT_FOUND", "CANCELLED"]
        assert local(Kv(runtime, "s3://bucket", **s3), "ram") == ["NOT_FOUND"]
        assert proxy.seen == []
    assert local(Kv(runtime, ram["tier.ram"]), *Kv(runtime, ram["tier.ram"]).keys()[:1]) == ["OK"]
