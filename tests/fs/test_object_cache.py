"""The object cache."""

import queue
import random
import threading
import time

import pytest

from support.abi import FerryError, lib
from support.fs import ObjectCache, finish_fetch
from support.processes import eventually


class Origin:
    """Answers with the key itself, except for keys that start with "missing", "error" or "later"."""

    def __init__(self):
        self.asked, self.owed = [], queue.Queue()

    def __call__(self, key, fetch):
        self.asked.append(key)
        if key.startswith("later"):
            self.owed.put(fetch)
        elif key.startswith("missing"):
            finish_fetch(fetch, status=lib.FERRY_NOT_FOUND)
        else:
            finish_fetch(fetch, key.encode(), lib.FERRY_DENIED if key.startswith("error") else lib.FERRY_OK)


@pytest.fixture
def origin():
    return Origin()


def gets(runtime, result):
    return runtime.metric("ferry_object_cache_gets_total", result=result)


def test_it_caches_the_files_of_a_store_and_their_absence(runtime, s3, proxy, proxied_store):
    s3.put({"config": b"{}", "binary": b"\xff"})
    cache = ObjectCache(runtime, proxied_store.url, **proxied_store.options)
    for _ in range(3):
        assert (cache.get("config").ok().data, cache.get("none").wait()) == (b"{}", "NOT_FOUND")
    assert (proxy.count("GET"), len(cache)) == (2, 2)
    assert cache.get("binary", flags=lib.FERRY_FLAG_TEXT).wait() == "CORRUPT"
    proxy.rule = lambda exchange: exchange.fail(403, "AccessDenied")
    cache.invalidate("config")
    assert cache.get("config").wait() == "DENIED"
    proxy.rule = None
    assert cache.get("config").ok().data == b"{}"


@pytest.mark.parametrize(
    ("options", "room"), [({"max_entries": 3}, 3), ({"cache_bytes": 9}, 4), ({"max_entries": 0}, 0)]
)
def test_it_keeps_the_most_recently_used(runtime, origin, options, room):
    cache, rng, recent, misses = ObjectCache(runtime, origin, **options), random.Random(1), [], []
    for key in rng.choices("abcdefg", k=150):
        misses += [key] * (key not in recent)
        recent = [key, *(other for other in recent if other != key)][:room]
        assert cache.get(key).ok().data == key.encode()
        assert len(cache) == len(recent)
    assert origin.asked == misses


@pytest.mark.parametrize("short", ["0s", "20ms"])
@pytest.mark.parametrize(("expiring", "lasting"), [("present", "missing"), ("missing", "present")])
def test_present_and_missing_objects_have_their_own_lifetimes(runtime, origin, short, expiring, lasting):
    cache = ObjectCache(runtime, origin, **{f"{expiring}_ttl": short, f"{lasting}_ttl": "none"})
    for _ in range(2):
        assert [cache.get(key).wait() for key in ["present", "missing"]] == ["OK", "NOT_FOUND"]
        time.sleep(0.03)
        assert len(cache) == 1
    assert origin.asked == ["present", "missing", expiring]


def test_fifty_requests_make_one_fetch_even_if_the_first_is_cancelled(runtime, origin):
    cache = ObjectCache(runtime, origin)
    first = cache.get("later")
    fetch = origin.owed.get()
    others = [cache.get("later") for _ in range(49)]
    eventually(lambda: gets(runtime, "joined") == 49)
    first.cancel()
    assert first.wait() == "CANCELLED"
    assert finish_fetch(fetch, b"value") == "OK"
    assert ({request.ok().data for request in others}, origin.asked) == ({b"value"}, ["later"])


def test_functions_that_block_hold_up_no_other_key(runtime, mem):
    def fetch_through_ferry(key, fetch):
        if key != "quick":
            may_go.wait()
        finish_fetch(fetch, mem.get("f"))

    may_go = threading.Event()
    mem.put({"f": b"x"})
    cache = ObjectCache(runtime, fetch_through_ferry)
    slow = [cache.get(f"slow{i}") for i in range(40)]
    assert cache.get("quick").ok().data == b"x"
    may_go.set()
    assert {request.ok().data for request in slow} == {b"x"}


def test_errors_are_passed_on_and_not_cached(runtime, origin):
    cache = ObjectCache(runtime, origin)
    for _ in range(2):
        request = cache.get("error text")
        assert (request.wait(), request.errors) == ("DENIED", ["fetch error text: error text"])
    assert (len(origin.asked), len(cache)) == (2, 0)
    request = cache.get("later")
    assert finish_fetch(origin.owed.get(), status=lib.FERRY_PENDING) == request.wait() == "INVALID"


@pytest.mark.parametrize("key", ["later", None])
def test_an_answer_from_before_an_invalidation_is_not_kept(runtime, origin, key):
    cache = ObjectCache(runtime, origin)
    before, stale = cache.get("later"), origin.owed.get()
    cache.invalidate(key)
    after = cache.get("later")
    finish_fetch(origin.owed.get(), b"new")
    after.ok()
    finish_fetch(stale, b"old")
    assert [before.ok().data, after.data, cache.get("later").ok().data] == [b"old", b"new", b"new"]


def test_unanswered_fetches_are_bounded_in_number_and_time(runtime, origin):
    cache = ObjectCache(runtime, origin, max_fetches=1)
    waiting, fetch = cache.get("later"), origin.owed.get()
    refused = cache.get("other")
    assert refused.wait() == "BUSY" and "max_fetches" in refused.errors[0]
    assert (cache.close(), waiting.wait(), cache.invalidate()) == ("OK", "CANCELLED", "CLOSED")
    with pytest.raises(FerryError, match="CLOSED"):
        cache.get("other")
    cache.release()
    assert finish_fetch(fetch) == "OK"

    cache = ObjectCache(runtime, origin, fetch_timeout="10ms")
    for _ in range(2):
        assert cache.get("later").wait() == "TIMEOUT"
        finish_fetch(origin.owed.get())
