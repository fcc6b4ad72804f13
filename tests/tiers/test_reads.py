"""Gets and lookups through tiers."""

import contextlib
import os
import signal

import pytest

from support.abi import FerryError, captured_log, lib
from support.cache import FIRST_ENTRY, PAGE, Peer, damage, frozen_writer, index_of, overwrite
from support.kv import MIB, Kv, noise
from support.processes import eventually
from support.proxy import Proxy

every_kind = pytest.mark.parametrize("tier_options", ["ram", "disk", "file"], indirect=True)


def hold_gets(proxy):
    """The store reads its object, and its reply then waits."""

    def rule(exchange):
        if exchange.step == "GET":
            reply = exchange.fetch()
            exchange.hold()
            exchange.send(reply)

    proxy.rule = rule


@every_kind
def test_a_get_fills_the_tier_and_hits_go_on_while_the_store_is_down(open_stack, last, proxy, counted, runtime):
    # Parts that end inside a disk's block.
    kv, chunks = open_stack(part_size=5 * MIB + 1001), {"empty": b"", "small": b"x", "parts": noise(11 * MIB)}
    last.put(chunks).ok()
    for _ in range(2):
        assert {key: kv.read(key, len(data)) for key, data in chunks.items()} == chunks
        eventually(lambda: counted("fill") == 3)
        proxy.rule = lambda exchange: exchange.reset()
    assert kv.exists(*chunks, "other").statuses == ["OK", "OK", "OK", "UNAVAILABLE"]
    assert [counted("get"), counted("get", "miss"), counted("get", tier="store")] == [3, 3, 3]
    assert runtime.metric("ferry_kv_tier_bytes_total", tier="front", operation="get") == 11 * MIB + 1
    assert runtime.metric("ferry_kv_tier_seconds_count", tier="front", operation="get") == 6


def test_every_tier_in_front_of_the_copy_is_filled(open_stack, last, tmp_path, proxy, counted):
    more = {"tier.disk": f"cache://{tmp_path}/d", "tier.disk.max_bytes": "1MiB", "tier.far": f"file://{tmp_path}/f"}
    last.put({"k": b"abc"}).ok()
    kv = open_stack(**more)
    assert kv.read("k", 3) == b"abc"
    eventually(lambda: [counted("fill", tier=name) for name in ("front", "disk", "far")] == [1, 1, 1])
    assert open_stack(**more | {"tier.front": "mem://other", "tier.front.max_bytes": 9}).read("k", 3) == b"abc"
    assert (counted("get", tier="disk"), counted("get", tier="far"), proxy.count("GET")) == (1, 0, 1)


@every_kind
def test_exists_asks_the_next_store_only_for_what_is_missing(open_stack, last, proxy):
    kv = open_stack()
    kv.put({"near": b"1"}).ok()
    last.put({"far": b"22"}).ok()
    request = kv.exists("near", "far", "nowhere")
    assert (request.statuses, request.sizes) == (["OK", "OK", "NOT_FOUND"], [1, 2, 0])
    assert sorted(seen.path.rsplit("/", 1)[1] for seen in proxy.seen if seen.step == "HEAD") == ["far", "nowhere"]


@every_kind
def test_a_damaged_copy_is_passed_over_logged_counted_and_replaced(open_stack, tier_options, tmp_path, counted):
    kv, data = open_stack(), noise(100_000)
    kv.put({"k": data}).ok()
    if files := list(tmp_path.glob("files/*/k")):
        files[0].write_bytes(data[::-1])
    else:
        damage(tier_options["tier.front"], data)
    with captured_log(lib.FERRY_LOG_WARN) as log:
        assert kv.read("k", len(data)) == data
    assert "tier front is passed over" in log[0] and "CRC-32C" in log[0]
    eventually(lambda: counted("fill") == 1)
    assert kv.read("k", len(data)) == data
    assert (counted("get", "error"), counted("get")) == (1, 1)


@every_kind
def test_what_fails_its_checksum_is_not_kept(open_stack, last, proxy):
    def flip(exchange):
        reply = exchange.fetch()
        reply.body = b"abd"
        exchange.send(reply)

    kv, proxy.rule = open_stack(), flip
    last.put({"k": b"abc"}).ok()
    assert kv.get({"k": bytearray(3)}).wait() == "CORRUPT"
    proxy.rule = None
    assert kv.read("k", 3) == b"abc"


def test_a_silent_tier_is_passed_over_until_it_answers_again(runtime, minio, mem_store, counted):
    with Proxy(minio.port) as proxy:
        settings = minio.options | {"endpoint": proxy.endpoint, "timeout": "300ms", "hedge": "false"}
        options = {f"tier.front.{name}": value for name, value in settings.items()}
        kv = Kv(runtime, mem_store.url, **{"tier.front": f"s3://{minio.new_bucket()}"}, **options)
        eventually(lambda: kv.put({"k": b"old"}).ok() and counted("put"))
        proxy.rule = lambda exchange: exchange.stall()
        assert kv.read("k", 3) == b"old"
        kv.put({"k": b"new"}).ok()
        assert kv.delete("other").wait() == "UNAVAILABLE"
        assert [seen.path.rsplit("/", 1)[1] for seen in proxy.seen if seen.step != "GET"][-1] == "k"
        proxy.rule, hits = None, counted("get")
        while counted("get") == hits:
            assert kv.read("k", 3) == b"new"


def test_a_silent_tier_is_passed_over_for_deadlines_shorter_than_its_timeout(runtime, valkey, mem_store):
    """The tier's own breaker is off, so only the stack can notice."""
    options = {"tier.front": valkey.url, "tier.front.timeout": "1h", "tier.front.breaker_failures": 0}
    kv = Kv(runtime, mem_store.url, **options)
    kv.put({"k": b"1"}).ok()
    with valkey.frozen():
        assert kv.exists("k", timeout_ms=100).wait() == "TIMEOUT"
        eventually(lambda: kv.exists("k", timeout_ms=100).wait() == "OK")


def test_a_cache_whose_lock_is_stuck_is_passed_over_and_keeps_no_old_chunk(open_stack, tier_options, last):
    kv = open_stack()
    kv.put({"hit": b"1", "replaced": b"old"}).ok()
    last.put({"far": b"2"}).ok()
    with frozen_writer(tier_options["tier.front"]):
        kv.put({"replaced": b"new"}).ok()
        assert [kv.read("hit", 1), kv.read("far", 1), open_stack().read("replaced", 3)] == [b"1", b"2", b"new"]


@every_kind
@pytest.mark.parametrize("stored", [True, False])
def test_gets_that_miss_together_make_one_fetch_even_if_the_first_is_cancelled(
    open_stack, last, proxy, counted, stored
):
    kv, buffers = open_stack(), [bytearray(3) for _ in range(6)]
    last.put({"k" if stored else "other": b"abc"}).ok()
    hold_gets(proxy)
    first = kv.get({"k": bytearray(3)})
    proxy.await_held()
    others = [kv.get({"k": buffer}) for buffer in buffers]
    eventually(lambda: counted("get", "miss") == 7)
    assert others[-1].wait(200) == "PENDING" and proxy.count("GET") == 1
    first.cancel()
    proxy.await_held()
    assert others[-1].wait(200) == "PENDING" and proxy.count("GET") == 2
    proxy.release()
    assert {request.wait() for request in others} == {"OK" if stored else "NOT_FOUND"}
    assert not stored or (buffers, proxy.count("GET")) == ([b"abc"] * 6, 2)


@pytest.mark.parametrize("fate", [None, signal.SIGKILL, signal.SIGSTOP])
def test_eight_processes_make_one_fetch_whatever_becomes_of_the_first(proxied_store, stack_options, last, proxy, fate):
    last.put({"k": bytes(MIB - 1) + b"!"}).ok()
    hold_gets(proxy)
    # However long the others take to start, the first one's fetch does not count as stalled.
    stack_options |= {"tier.front.timeout": "10m"}
    with contextlib.ExitStack() as stack:
        peers = [stack.enter_context(Peer("get", MIB, proxied_store.url, stack_options))]
        proxy.await_held()
        peers += [stack.enter_context(Peer("get", MIB, proxied_store.url, stack_options)) for _ in range(7)]
        eventually(lambda: all(peer.output() for peer in peers))
        if fate:
            os.kill(peers.pop(0).process.pid, fate)
            proxy.await_held()
        proxy.release()
        assert {(peer.process.wait(90), peer.output()) for peer in peers} == {(0, "asked\nOK !\n")}
    assert proxy.count("GET") == (2 if fate else 1)


@pytest.mark.parametrize(
    ("tier_options", "is_claim_damaged"),
    [("ram", False), ("disk", False), ("file", False), ("ram", True)],
    indirect=["tier_options"],
)
@pytest.mark.parametrize("newer", [b"new", None])
def test_an_older_fill_never_undoes_a_put_or_a_delete(
    open_stack, tier_options, last, proxy, counted, newer, is_claim_damaged
):
    kv, buffer = open_stack(), bytearray(3)
    last.put({"k": b"old"}).ok()
    hold_gets(proxy)
    slow = kv.get({"k": buffer})
    proxy.await_held()
    if is_claim_damaged:
        url = tier_options["tier.front"]
        assert any(index_of(url).read_bytes()[FIRST_ENTRY : FIRST_ENTRY + 16]), "the claim's hash is not there"
        overwrite(index_of(url), FIRST_ENTRY, bytes(16))
    (kv.put({"k": newer}) if newer else kv.delete("k")).ok()
    proxy.release()
    assert slow.ok() and buffer == b"old"
    eventually(lambda: counted("fill", "miss") == 1)
    assert (kv.get({"k": buffer}).wait(), buffer) == (("OK", newer) if newer else ("NOT_FOUND", b"old"))


@every_kind
def test_other_last_stores_do_not_share_chunks_in_a_tier(open_stack, runtime, proxied_store, stack_options, minio):
    open_stack().put({"k": b"x"}).ok()
    assert Kv(runtime, f"{proxied_store.url}/other", **stack_options).exists("k").wait() == "NOT_FOUND"
    with Proxy(rule=lambda exchange: exchange.fail(404, "NoSuchKey")) as another_server:
        assert open_stack(endpoint=another_server.endpoint).get({"k": bytearray(1)}).wait() == "NOT_FOUND"


@every_kind
def test_a_prefetch_warms_the_tier_in_the_background(open_stack, last, proxy, counted):
    kv, chunks = open_stack(), {f"k{i}": noise(50_000, i) for i in range(3)}
    last.put(chunks | {"unasked": b"x"}).ok()
    kv.exists("unasked").ok()
    hold_gets(proxy)
    assert kv.exists(*chunks, flags=lib.FERRY_FLAG_PREFETCH).ok().sizes == [50_000] * 3
    proxy.await_held(3)
    rooms = {key: bytearray(50_000) for key in chunks}
    joining = kv.get(rooms)
    eventually(lambda: counted("get", "miss") == 6)
    proxy.release()
    assert joining.ok() and rooms == chunks
    assert (proxy.count("GET"), counted("get")) == (3, 3)


def test_a_filled_prompt_is_evicted_from_its_tail(open_stack, last, counted):
    kv, prompt = open_stack(**{"tier.front.max_bytes": 6 * PAGE}), {f"p{i}": bytearray(1) for i in range(6)}
    last.put(prompt).ok()
    kv.get(prompt).ok()
    eventually(lambda: counted("fill") == 6)
    kv.put({"a": b"", "b": b""}).ok()
    last.delete(*prompt).ok()
    assert kv.exists(*prompt).statuses == ["OK"] * 4 + ["NOT_FOUND"] * 2


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tier.ram.max_bytes": "1MiB"}, "tier.ram.max_bytes is given, but no tier.ram"),
        ({"tier.a b": "mem://t"}, "a tier's name must be"),
        ({"tier.store": "mem://t"}, "any names but 'store'"),
        ({"tier.t": "/dev/shm/x"}, "tier t: the URL has no scheme.*cache://"),
        ({"tier.t": "mem://t", "tier.t.max_byte": 1}, "tier t: unknown kv option 'max_byte'.*'max_bytes'"),
        ({"write": "behind"}, "needs a tier"),
    ],
)
def test_a_mistake_in_the_tiers_is_named(runtime, options, cause):
    with pytest.raises(FerryError, match=f"INVALID.*{cause}"):
        Kv(runtime, "mem://last", **options)


def test_a_fill_does_not_pass_off_unchecked_bytes_as_checked(runtime, tier_options, tmp_path):
    def open_stack(**options):
        return Kv(runtime, f"file://{tmp_path}/last", **tier_options | options)

    (tmp_path / "last").mkdir()
    (tmp_path / "last" / "bare").write_bytes(b"abc")
    Kv(runtime, f"file://{tmp_path}/last").put({"damaged": b"abc"}).ok()
    path = tmp_path / "last" / "damaged"
    written = path.stat()
    path.write_bytes(b"xyz")
    os.utime(path, ns=(written.st_atime_ns, written.st_mtime_ns))
    with open_stack(verify="false") as careless, open_stack() as usual:
        assert (careless.read("damaged", 3), usual.read("bare", 3)) == (b"xyz", b"abc")
    assert len(Kv(runtime, tier_options["tier.front"]).keys()) == 2
    assert open_stack().get({"damaged": bytearray(3)}).wait() == "CORRUPT"
    assert open_stack(require_checksum="true").get({"bare": bytearray(3)}).wait() == "CORRUPT"


def test_one_cache_cannot_be_two_tiers(open_stack, tier_options):
    with pytest.raises(FerryError, match="INVALID.*tier front is the same place as a tier behind it"):
        open_stack(**{"tier.again": tier_options["tier.front"] + "/", "tier.again.max_bytes": "32MiB"})


@every_kind
@pytest.mark.parametrize(
    ("options", "prefix"),
    [
        ({}, "1fb80088ee6d09a72e1ae1bf"),
        ({"verify": "false"}, "34ba2987aeee66bc582dc0ff"),
        ({"require_checksum": "true"}, "659f1ff727676e57fd2d859e"),
    ],
)
def test_a_tiers_chunks_are_where_release_1_1_left_them(runtime, tier_options, options, prefix):
    kv = Kv(runtime, "mem://released", **tier_options, **options)
    Kv(runtime, tier_options["tier.front"]).put({f"{prefix}/k": b"abc"}).ok()
    assert kv.read("k", 3) == b"abc"


@pytest.mark.parametrize("tier_options", ["disk"], indirect=True)
def test_a_get_that_misses_a_middle_tier_does_not_wait_for_its_own_claim(runtime, tmp_path, tier_options, counted):
    keys = [f"k{number}" for number in range(200)]
    Kv(runtime, url := f"file://{tmp_path}/last").put(dict.fromkeys(keys, b"chunk")).ok()
    kv = Kv(runtime, url, **tier_options, **{"tier.middle": f"file://{tmp_path}/middle"})
    assert [kv.read(key, 5) for key in keys] == [b"chunk"] * len(keys)
    assert counted("get", "miss", "middle") == len(keys)
    eventually(lambda: counted("fill") == len(keys))
