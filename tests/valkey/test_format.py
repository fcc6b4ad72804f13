"""The bare chunk and the record beside it, when a server evicts or another program writes."""

import re
import time

import pytest

from support.abi import lib
from support.kv import KIB, MIB, Kv, noise
from support.processes import eventually

# Ferry's own expiries end in 357.
THEIR_EXPIRY = ("PXAT", int(time.time() + 3000) * 1000)


@pytest.fixture
def kv(runtime, valkey):
    with Kv(runtime, valkey.url) as kv:
        yield kv


def test_the_value_is_bare_and_the_record_has_a_version(kv, valkey):
    kv.put({"k": b"123456789"}).ok()
    assert valkey.call("GET", "k") == b"123456789"
    assert re.fullmatch(rb"1:crc32c:e3069283 \d{13}", valkey.call("GET", valkey.record_of("k")))
    assert kv.put({valkey.record_of("k"): b"x"}).wait() == "INVALID"
    valkey.call("SET", valkey.record_of("k"), "2:later", "KEEPTTL")
    assert kv.read("k", 9) == b"123456789"


@pytest.mark.parametrize("expiry", [(), THEIR_EXPIRY], ids=["lasting", "expiring"])
@pytest.mark.parametrize("ttls", ["none none", "1h 1h", "1h none", "1d 1h", "9s none"])
def test_a_chunk_that_has_lost_either_key_is_a_miss_and_a_bare_value_is_not(runtime, valkey, ttls, expiry):
    writer, kv = (Kv(runtime, valkey.url, ttl=ttl) for ttl in ttls.split())
    writer.put({"a": b"aaa", "b": b"bbb"}).ok()
    valkey.call("DEL", "a", valkey.record_of("b"))
    valkey.call("SETRANGE", "b", 0, "x")
    valkey.call("SET", "theirs", "ccc", *expiry)
    rooms = {key: bytearray(3) for key in ("a", "b", "theirs")}
    assert Kv(runtime, valkey.url).exists(*rooms).statuses == ["NOT_FOUND", "NOT_FOUND", "OK"]
    assert (kv.get(rooms).statuses, rooms["theirs"]) == (["NOT_FOUND", "NOT_FOUND", "OK"], b"ccc")
    created = Kv(runtime, valkey.url).put(dict.fromkeys(rooms, b"new"), flags=lib.FERRY_FLAG_CREATE_ONLY)
    assert created.statuses == ["OK", "OK", "CONFLICT"]
    assert kv.read("a", 3) == kv.read("b", 3) == b"new"
    assert runtime.metric("ferry_kv_reads_total", checksum="verified") == 2


def test_a_user_who_may_not_ask_for_the_time_of_an_expiry_trusts_no_bare_value_that_has_one(runtime, valkey):
    valkey.call("ACL", "SETUSER", "ferry", "on", "nopass", "~*", "+@all", "-time", "-pexpiretime")
    Kv(runtime, valkey.url, user="ferry", ttl="1h").put({"ours": b"x"}).ok()
    valkey.call("DEL", valkey.record_of("ours"))
    valkey.call("SET", "expiring", "x", *THEIR_EXPIRY)
    valkey.call("SET", "lasting", "x")
    keys = ["ours", "expiring", "lasting"]
    assert Kv(runtime, valkey.url, user="ferry").exists(*keys).statuses == ["NOT_FOUND", "NOT_FOUND", "OK"]
    assert Kv(runtime, valkey.url).exists(*keys).statuses == ["NOT_FOUND", "OK", "OK"]


def test_a_tier_refills_a_chunk_that_has_lost_its_checksum(runtime, mem_store, valkey):
    kv = Kv(runtime, mem_store.url, **{"tier.pool": valkey.url})
    kv.put({"k": b"abc"}).ok()
    [name] = valkey.call("KEYS", "*/k")
    valkey.call("DEL", valkey.record_of(name.decode()))
    valkey.call("SETRANGE", name, 0, "x")
    assert kv.read("k", 3) == b"abc"
    eventually(lambda: valkey.call("GET", name) == b"abc")


@pytest.mark.parametrize("size", [100, MIB])
@pytest.mark.parametrize("expiry", [(), THEIR_EXPIRY])
def test_a_chunk_that_another_program_overwrote_is_read_as_it_is_now(runtime, kv, valkey, size, expiry):
    kv.put({key: noise(size, 1) for key in "abc"}).ok()
    valkey.call("SET", "b", noise(size, 2), *expiry)
    buffers = {key: bytearray(size) for key in "abc"}
    kv.get(buffers).ok()
    assert list(buffers.values()) == [noise(size, 1), noise(size, 2), noise(size, 1)]
    assert runtime.metric("ferry_kv_reads_total", checksum="unverified") == 1


@pytest.mark.parametrize("damaged", ["chunk", "record"])
def test_damage_is_reported_once_and_then_a_miss(kv, valkey, damaged):
    kv.put({key: noise(64 * KIB) for key in "abc"}).ok()
    valkey.call("SETRANGE", "b" if damaged == "chunk" else valkey.record_of("b"), 10, "xyz")
    buffers = {key: bytearray(64 * KIB) for key in "abc"}
    assert kv.get(buffers).statuses == ["OK", "CORRUPT", "OK"]
    assert kv.get(buffers).statuses == ["OK", "NOT_FOUND", "OK"]


def test_with_require_checksum_a_lookup_misses_what_a_get_would_refuse(runtime, valkey):
    kv = Kv(runtime, valkey.url, require_checksum=True)
    kv.put({"ours": b"abc", "overwritten": b"abc"}).ok()
    valkey.call("MSET", "theirs", "xyz", "overwritten", "xyz")
    keys = ["ours", "theirs", "overwritten"]
    assert kv.exists(*keys).statuses == ["OK", "NOT_FOUND", "NOT_FOUND"]
    assert kv.get({key: bytearray(3) for key in keys}).statuses == ["OK", "CORRUPT", "CORRUPT"]


def test_both_keys_expire(runtime, valkey):
    Kv(runtime, valkey.url, ttl="1h").put({"k": b"x"}).ok()
    assert all(3500 < valkey.call("TTL", name) <= 3600 for name in ("k", valkey.record_of("k")))
    Kv(runtime, valkey.url, ttl="1ms").put({"k": b"x"}).ok()
    eventually(lambda: valkey.call("KEYS", "*") == [])


def test_a_lookup_makes_both_keys_young_and_a_listing_neither(kv, valkey):
    kv.put({"head": b"x", "other": b"y"}).ok()
    names = ["head", valkey.record_of("head"), "other", valkey.record_of("other")]
    for name in names:
        valkey.call("RESTORE", name, 10**9, valkey.call("DUMP", name), "REPLACE", "IDLETIME", 100_000)
    kv.exists("head").ok()
    assert sorted(kv.keys()) == ["head", "other"]
    assert [valkey.call("OBJECT", "IDLETIME", name) < 50_000 for name in names] == [True, True, False, False]


def test_an_evicting_server_gives_each_chunk_verified_or_not_at_all(runtime, kv, valkey):
    valkey.call("CONFIG", "SET", "maxmemory", 8 * MIB, "maxmemory-policy", "allkeys-random")
    chunks = {f"k{i}": noise(100 * KIB, i % 30) for i in range(150)}
    for key, chunk in chunks.items():
        kv.put({key: chunk}).ok()
    buffers = {key: bytearray(100 * KIB) for key in chunks}
    statuses = dict(zip(chunks, kv.get(buffers).statuses, strict=True))
    assert set(statuses.values()) == {"OK", "NOT_FOUND"}
    assert all(buffers[key] == chunks[key] for key, status in statuses.items() if status == "OK")
    assert runtime.metric("ferry_kv_reads_total", checksum="unverified") == 0


def test_keys_with_braces_keep_their_record_in_their_slot(runtime, shared_valkey_cluster):
    keys = ["{tag}a", "{tag}b", "open{", "close}", "{}", "{}{x}", "}{", "{{x}}", "a{b}c{d}", "nul\0"]
    kv = Kv(runtime, shared_valkey_cluster.url)
    kv.put({key: key.encode() for key in keys}).ok()
    assert all(kv.read(key, len(key)) == key.encode() for key in keys)
    assert runtime.metric("ferry_kv_reads_total", checksum="verified") == len(keys)
    assert runtime.metric("ferry_valkey_redirects_total") <= len(keys)
