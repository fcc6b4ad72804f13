"""FERRY_FLAG_PREFIX: where a request stops, and how many requests and round trips it costs."""

import re
import threading

import pytest

from support.abi import FerryError, lib
from support.kv import Kv, noise
from support.processes import eventually
from support.proxy import Proxy, Reply

PREFIX = lib.FERRY_FLAG_PREFIX
LONG_PROMPT = range(3000)


@pytest.fixture(params=["exists", "get"])
def ask(request):
    """Looks up or reads chunks of one byte."""
    if request.param == "exists":
        return lambda kv, keys, flags=PREFIX: kv.exists(*keys, flags=flags)
    return lambda kv, keys, flags=PREFIX: kv.get({key: bytearray(1) for key in keys}, flags=flags)


class Bucket(Proxy):
    """A mock that has these numbers as its keys. `before` sees each request and its key first."""

    def __init__(self, keys=(), before=lambda exchange, key: None):
        def rule(exchange):
            if exchange.method == "PUT":
                return exchange.send(Reply())
            key = int(exchange.path.rsplit("/", 1)[1])
            before(exchange, key)
            if not exchange.answered:
                exchange.send(Reply(200, {"etag": '"1"'}, b"x")) if key in keys else exchange.fail(404, "NoSuchKey")

        super().__init__(rule=rule)
        self.options = {"endpoint": self.endpoint, "access_key_id": "id", "secret_access_key": "secret", "hedge": False}

    def open(self, runtime, **options):
        return Kv(runtime, "s3://bucket", **self.options, **options)

    def as_tier(self):
        options = self.options | {"timeout": "90s"}
        return {"tier.far": "s3://tier"} | {f"tier.far.{name}": value for name, value in options.items()}

    @property
    def asked(self):
        """Without the one GET by which a handle's first lookup tells a missing key from a missing bucket."""
        method = "HEAD" if self.count("HEAD") else "GET"
        assert method == "GET" or self.count("GET") <= 1
        return self.asked_by(method)

    def asked_by(self, method):
        return [int(seen.path.rsplit("/", 1)[1]) for seen in self.seen if seen.method == method]


def together(first, count):
    """Answers the keys from `first` to `count` only once all of them have been asked for."""
    barrier = threading.Barrier(count - first, timeout=60)
    return lambda _, key: key >= first and barrier.wait()


def keys_asked(valkey):
    stats = valkey.call("INFO", "commandstats").decode()
    return sum(map(int, re.findall(r"cmdstat_mget:calls=(\d+)", stats)))


def test_every_store_stops_at_the_first_failure(runtime, kv_store):
    kv, chunks = Kv(runtime, kv_store.url, **kv_store.options), {f"k{n}": noise(1000, n) for n in range(6)}
    kv.put(chunks).ok()
    for place in 0, 3, 6, None:
        keys = list(chunks) if place is None else [*list(chunks)[:place], "absent", *list(chunks)[place:]]
        buffers = {key: bytearray(1000) for key in keys}
        for request in kv.get(buffers, flags=PREFIX), kv.exists(*keys, flags=PREFIX):
            good = 6 if place is None else place
            assert (request.ok_prefix, request.sizes[:good]) == (good, [1000] * good)
            assert request.statuses[good : good + 1] == ([] if place is None else ["NOT_FOUND"])
            assert set(request.statuses[good + 1 :]) <= {"OK", "CANCELLED"}
        assert all(buffers[key] == chunks[key] for key in keys[:good])
    request = kv.get({"k0": bytearray(1000), "k1": bytearray(999), "k2": bytearray(1000)}, flags=PREFIX)
    assert (request.ok_prefix, request.statuses[1], request.sizes[1]) == (1, "SIZE_MISMATCH", 1000)


@pytest.mark.parametrize("tiers", [[], ["ram"], ["disk"], ["far"], ["pool"], ["ram", "pool", "far"]], ids="+".join)
def test_a_cold_prompt_costs_each_server_one_request(request, runtime, ram_folder, tmp_path, ask, tiers):
    valkey = request.getfixturevalue("valkey") if "pool" in tiers else None
    with Bucket() as bucket, Bucket() as far:
        options = {
            "ram": {"tier.ram": f"cache://{ram_folder}", "tier.ram.max_bytes": "1MiB"},
            "disk": {"tier.disk": f"cache://{tmp_path}/cache", "tier.disk.max_bytes": "1MiB"},
            "pool": {"tier.pool": valkey and valkey.url},
            "far": far.as_tier(),
        }
        with bucket.open(runtime, **{name: value for tier in tiers for name, value in options[tier].items()}) as kv:
            cold = ask(kv, LONG_PROMPT)
            assert cold.statuses == ["NOT_FOUND"] + ["CANCELLED"] * (len(LONG_PROMPT) - 1)
            assert "an earlier item failed" in cold.errors[-1]
        assert (bucket.asked, far.asked) == ([0], [0] * ("far" in tiers))
        assert not valkey or keys_asked(valkey) == 1


def test_the_store_is_asked_once_where_a_tier_ends(runtime, ask):
    with Bucket() as bucket, Bucket(range(5)) as far:
        assert ask(bucket.open(runtime, **far.as_tier()), range(20)).ok_prefix == 5
        assert bucket.asked == [5]


def test_valkey_takes_one_command_for_a_miss_and_one_round_trip_more_for_a_hit(runtime, valkey, ask):
    kv = Kv(runtime, valkey.url)
    assert (ask(kv, LONG_PROMPT).ok_prefix, keys_asked(valkey)) == (0, 1)
    kv.put(dict.fromkeys(range(200), b"x")).ok()
    for flags, round_trips in (0, 1), (PREFIX, 2):
        before = runtime.metric("ferry_valkey_pipelines_total")
        ask(kv, range(200), flags).ok()
        assert runtime.metric("ferry_valkey_pipelines_total") - before == round_trips


def test_a_full_hit_takes_one_round_trip_more(runtime, ask):
    with Bucket(range(20), together(1, 20)) as bucket:
        ask(bucket.open(runtime), range(20)).ok()
        assert sorted(bucket.asked) == list(range(20))


@pytest.mark.parametrize(("ask", "read"), [("exists", 0), ("get", 20)], indirect=["ask"])
def test_a_full_hit_behind_a_remote_tier_takes_three_round_trips_more(runtime, ask, read):
    with Bucket(range(20), together(2, 20)) as bucket, Bucket((), together(1, 20)) as far:
        ask(kv := bucket.open(runtime, **far.as_tier()), range(20)).ok()
        # A fill of such a tier ends with a HEAD at the store behind it.
        eventually(lambda: runtime.metric("ferry_kv_tier_items_total", operation="fill", result="ok") == read)
        kv.close()
        assert sorted(bucket.asked_by("GET")) == list(range(read))
        assert sorted(bucket.asked_by("HEAD")) == sorted(far.asked) == list(range(20))


def test_a_get_after_a_lookup_takes_no_round_trip_more(runtime):
    gate = together(0, 20)
    with Bucket(range(20), lambda exchange, key: exchange.method == "GET" and gate(exchange, key)) as bucket:
        kv = bucket.open(runtime, hit_ttl="1h")
        kv.exists(0).ok()
        kv.get({key: bytearray(1) for key in range(20)}, flags=PREFIX).ok()


def test_leading_items_get_the_connections_first(runtime, ask):
    with Bucket(range(50), lambda exchange, key: key >= 10 and exchange.hold()) as bucket:
        request = ask(bucket.open(runtime, max_connections=4), range(50))
        bucket.await_held(4)
        request.cancel()
        assert (request.ok_prefix, sorted(bucket.asked)) == (10, list(range(14)))


@pytest.mark.parametrize(("code", "status"), [(404, "NOT_FOUND"), (403, "DENIED")])
def test_a_failure_waits_for_earlier_items_and_cancels_later_ones(runtime, ask, code, status):
    def before(exchange, key):
        if key == 2:
            bucket.await_held(3)
            exchange.fail(code, "NoSuchKey" if code == 404 else "AccessDenied")
        elif key == 1:
            bucket.held.release()
            may_answer.wait(60)
        elif key > 2:
            exchange.stall()

    may_answer = threading.Event()
    with Bucket(LONG_PROMPT, before) as bucket:
        request = ask(bucket.open(runtime, max_connections=4), LONG_PROMPT)
        eventually(lambda: len(bucket.asked) == 5)
        assert request.wait(50) == "PENDING"
        may_answer.set()
        assert request.statuses == ["OK", "OK", status] + ["CANCELLED"] * (len(LONG_PROMPT) - 3)


def test_a_stopped_get_leaves_no_claim_in_a_tier(runtime, ram_folder):
    with Bucket(range(1, 9)) as bucket:
        kv = bucket.open(runtime, **{"tier.ram": f"cache://{ram_folder}", "tier.ram.max_bytes": "1MiB"})
        assert kv.get({key: bytearray(1) for key in range(9)}, flags=PREFIX).ok_prefix == 0
        assert kv.get({key: bytearray(1) for key in range(1, 9)}).statuses == ["OK"] * 8


def test_a_lookup_that_stops_still_prefetches_its_hits(runtime, ram_folder):
    with Bucket(range(3)) as bucket:
        kv = bucket.open(runtime, **{"tier.ram": f"cache://{ram_folder}", "tier.ram.max_bytes": "1MiB"})
        assert kv.exists(*range(9), flags=PREFIX | lib.FERRY_FLAG_PREFETCH).ok_prefix == 3
        eventually(lambda: runtime.metric("ferry_kv_tier_items_total", operation="fill", result="ok") == 3)


def test_only_lookups_and_gets_take_the_flag(runtime, mem_store, ask):
    kv = Kv(runtime, mem_store.url)
    assert ask(kv, []).ok().statuses == []
    for call, arguments in (kv.put, [{"k": b"x"}]), (kv.delete, ["k"]), (kv.list, []), (kv.ping, []), (kv.flush, []):
        with pytest.raises(FerryError, match="INVALID: flag FERRY_FLAG_PREFIX is not valid"):
            call(*arguments, flags=PREFIX)
