"""What every backend does alike. Each test keeps to keys that start with `name`."""

import random
import time

import pytest

from support.abi import FerryError
from support.cluster import Cluster, Watch
from support.processes import eventually, free_port


def synced_watch(store, prefix, **options):
    watch = Watch(store, prefix, **options)
    watch.batch()
    return watch


def test_a_written_value_reads_back_and_is_overwritten(store, name):
    assert store.set(name, "one").ok().sizes == [3]
    assert store.value(name) == "one"
    store.set(name, "two").ok()
    assert store.value(name) == "two"


def test_create_only_leaves_an_existing_key(store, name):
    store.set(name, "first", create_only=True).ok()
    assert store.set(name, "first", create_only=True).wait() == "CONFLICT"
    assert store.set(name, "second", ttl=60, create_only=True).wait() == "CONFLICT"
    assert store.value(name) == "first"


@pytest.mark.parametrize("ttl", [0, 60])
def test_one_of_many_racing_creators_wins(store, name, ttl):
    outcomes = [request.wait() for request in [store.set(name, n, ttl, create_only=True) for n in range(5)]]
    assert sorted(outcomes) == ["CONFLICT"] * 4 + ["OK"]
    assert store.value(name) == str(outcomes.index("OK"))


def test_one_of_many_racing_deleters_wins(store, name):
    store.set(name, "v").ok()
    assert sorted(request.wait() for request in [store.delete(name) for _ in range(5)]) == ["NOT_FOUND"] * 4 + ["OK"]


def test_missing_and_empty_differ(store, name):
    missing = store.get(name)
    assert (missing.wait(), missing.data) == ("NOT_FOUND", None)
    assert name in missing.errors[0]
    assert store.listing(name) == {}
    store.set(name, "").ok()
    assert store.get(name).ok().data == b""
    assert store.listing(name) == {name: ""}


@pytest.mark.parametrize("scheme", ["http", "etcd"])
def test_unreachable_is_neither_missing_nor_empty(runtime, scheme):
    url = f"{scheme}://127.0.0.1:{free_port()}"
    with Cluster(runtime, url) as store:
        requests = store.get("k"), store.get_prefix(""), store.set("k", "v"), store.delete("k"), store.expire("k", 5)
        for request in requests:
            assert request.wait() == "UNAVAILABLE"
            assert url in request.errors[0] and "refused" in request.errors[0]


def test_delete_and_expire_say_whether_the_key_was_there(store, name):
    assert (store.delete(name).wait(), store.expire(name, 60).wait()) == ("NOT_FOUND", "NOT_FOUND")
    assert store.value(name) is None
    store.set(name, "v").ok()
    assert (store.expire(name, 60).wait(), store.delete(name).wait()) == ("OK", "OK")
    assert (store.expire(name, 60).wait(), store.delete(name).wait()) == ("NOT_FOUND", "NOT_FOUND")


@pytest.mark.parametrize("ttl", [0, -1, -(10**15)])
def test_expire_of_zero_or_less_deletes(store, name, ttl):
    store.set(name, "v", ttl).ok()
    assert store.value(name) == "v"
    store.expire(name, ttl).ok()
    assert store.value(name) is None
    assert store.expire(name, ttl).wait() == "NOT_FOUND"


def test_prefixes(store, name):
    keys = {f"{name}/{n:02}": f"v{n}" for n in range(21)} | {f"{name}/\U0010ffff": "last"}
    for key, value in (keys | {f"{name}0": "after", f"{name}.": "before"}).items():
        store.set(key, value).ok()
    assert list(store.listing(f"{name}/").items()) == list(keys.items())
    assert store.listing(f"{name}/", keys_only=True) == dict.fromkeys(keys, "")
    assert store.listing(f"{name}/07") == {f"{name}/07": "v7"}
    assert keys.keys() <= store.listing("", keys_only=True).keys()


def test_any_text_survives(store, name):
    texts = [
        "a b",
        "a+b",
        "a%20b",
        "%zz",
        "&k=v?#;",
        '"\\',
        "\0",
        "\r\nX: y",
        "é",
        "e\u0301",
        "键😀",
        "//..",
        "x" * 16_000,
    ]
    expected = {name + text: text for text in texts}
    with synced_watch(store, name) as watch:
        for key, value in expected.items():
            store.set(key, value).ok()
        assert {key: store.value(key) for key in expected} == store.listing(name) == expected
        assert {key: value for _, key, value in watch.take(len(texts))} == expected
    assert {store.delete(key).wait() for key in expected} == {"OK"}


def test_bad_keys_and_values_are_refused_alike(store, name):
    for call in store.get, store.delete, lambda key: store.set(key, "v"), lambda key: store.expire(key, 1):
        for key, cause in ("", "empty"), (b"\xff", "not UTF-8"), ("k" * 16_385, "above the limit"):
            with pytest.raises(FerryError, match=f"INVALID.*{cause}"):
                call(key)
    with pytest.raises(FerryError, match="INVALID: value is not UTF-8"):
        store.set(name, b"\xed\xa0\x80")
    with pytest.raises(FerryError, match="INVALID.*max_value"):
        store.set(name, "v" * (2**20 + 1))
    store.set(name, "\1" * 2**20).ok()
    assert store.value(name) == "\1" * 2**20


def test_ttls(store, name):
    """One test, because each wait on a TTL costs seconds."""
    lasting = {f"{name}/{case}": "v" for case in ("extended", "cleared", "longest")}
    lapsing = [f"{name}/{case}" for case in ("given", "shortened", "refused", "plain")]
    for key in *lasting, *lapsing:
        store.set(key, "v", 0 if key.endswith("given") else 600).ok()
    with synced_watch(store, name) as watch:
        store.set(f"{name}/extended", "v", 2).ok()
        store.expire(f"{name}/extended", 600).ok()
        store.set(f"{name}/cleared", "v", 2).ok()
        store.set(f"{name}/cleared", "v").ok()
        store.expire(f"{name}/longest", 9e15).ok()
        store.expire(f"{name}/given", 1).ok()
        store.expire(f"{name}/shortened", 1).ok()
        store.set(f"{name}/refused", "v", 2).ok()
        assert store.set(f"{name}/refused", "w", 600, create_only=True).wait() == "CONFLICT"
        started = time.monotonic()
        store.set(f"{name}/plain", "v", 2).ok()

        # Nobody touches the keys now, and the changes of TTL gave no events.
        assert sorted(watch.take(4)) == sorted(("DELETE", key, "v") for key in lapsing)
        assert time.monotonic() - started >= 2
        assert store.listing(name) == lasting
        key = lapsing[-1]
        assert {store.get(key).wait(), store.expire(key, 60).wait(), store.delete(key).wait()} == {"NOT_FOUND"}
        store.set(key, "again", 60, create_only=True).ok()
        assert watch.batch() == [("SET", key, "again")]


def test_a_watch_starts_with_a_snapshot_and_then_gives_each_change(store, name):
    store.set(f"{name}/old", "1").ok()
    with Watch(store, f"{name}/") as watch:
        assert watch.batch() == [("SET", f"{name}/old", "1")]
        store.set(f"{name}-outside", "x").ok()
        store.set(f"{name}/old", "1").ok()
        store.set(f"{name}/new", "").ok()
        assert watch.batch() == [("SET", f"{name}/new", "")]
        store.set(f"{name}/old", "2").ok()
        assert watch.batch() == [("SET", f"{name}/old", "2")]
        store.delete(f"{name}/old").ok()
        assert watch.batch() == [("DELETE", f"{name}/old", "2")]


def test_no_write_falls_between_the_snapshot_and_the_events(store, name):
    watches = []
    for n in range(40):
        write = store.set(f"{name}/{n}", n)
        if n % 5 == 0:
            watch = Watch(store, name)
            watches.append((watch, watch.next()))
        write.ok()
    for watch, first in watches:
        events = watch.events(first.ok())
        events += watch.take(40 - len(events))
        assert sorted(events) == sorted(("SET", f"{name}/{n}", str(n)) for n in range(40))


def test_watchers_of_one_prefix_each_get_every_event(store, name):
    with synced_watch(store, name) as one, synced_watch(store, name) as two:
        store.set(name, "v").ok()
        assert one.batch() == two.batch() == [("SET", name, "v")]
        one.close()
        store.delete(name).ok()
        assert two.batch() == [("DELETE", name, "v")]


def test_a_watch_follows_a_model(store, backend, name):
    rng, model, expected = random.Random(7), {}, []
    with synced_watch(store, name) as watch:
        for _ in range(120):
            key, value, ttl = f"{name}/{rng.randrange(5)}", str(rng.randrange(3)), rng.choice([0, 600, 900])
            action = rng.choice(["set", "create", "delete", "expire"])
            if action == "delete" or (action == "expire" and not ttl):
                request = store.delete(key) if action == "delete" else store.expire(key, 0)
                assert request.wait() == ("OK" if key in model else "NOT_FOUND")
                expected += [("DELETE", key, model.pop(key))] if key in model else []
            elif action == "expire":
                assert store.expire(key, ttl).wait() == ("OK" if key in model else "NOT_FOUND")
            elif action == "create" and key in model:
                assert store.set(key, value, ttl, create_only=True).wait() == "CONFLICT"
            else:
                store.set(key, value, ttl, create_only=action == "create").ok()
                expected += [("SET", key, value)] if model.get(key) != value else []
                model[key] = value
        assert store.listing(name) == model
        store.set(f"{name}/end", "").ok()
        events = []
        while events[-1:] != [("SET", f"{name}/end", "")]:
            events += watch.batch()
    if backend == "polling":
        last = {key: (kind, value) for kind, key, value in events[:-1]}
        assert {key: value for key, (kind, value) in last.items() if kind == "SET"} == model
    else:
        assert events[:-1] == expected


def test_a_slow_watcher_is_brought_up_to_date_by_a_diff(runtime, store, name):
    for key in "gone", "same", "changed":
        store.set(f"{name}/{key}", "old").ok()
    with synced_watch(store, name, max_backlog=100) as slow:
        for n in range(20):
            store.set(f"{name}/changed", n).ok()
            store.set(f"{name}/brief{n}", n).ok()
            store.delete(f"{name}/brief{n}").ok()
        store.delete(f"{name}/gone").ok()
        store.set(f"{name}/end", "").ok()
        eventually(lambda: runtime.metric("ferry_cluster_watch_overflows_total"))
        events = []
        while ("SET", f"{name}/end", "") not in events:
            events += slow.batch()
        assert len(events) < 30
        last = {key.removeprefix(name): (kind, value) for kind, key, value in events}
        assert {key: value for key, (kind, value) in last.items() if kind == "SET"} == {"/changed": "19", "/end": ""}
        assert last["/gone"] == ("DELETE", "old") and "/same" not in last


def test_a_read_that_gives_up_loses_no_event(store, name):
    with synced_watch(store, name) as watch:
        assert watch.next(timeout_ms=1).wait() == "TIMEOUT"
        seen = []
        for n in range(30):
            read, write = watch.next(), store.set(f"{name}/{n:02}", n)
            time.sleep(n / 20_000)
            read.cancel()
            seen += watch.events(read) if read.wait() == "OK" else []
            write.ok()
        assert seen + watch.take(30 - len(seen)) == [("SET", f"{name}/{n:02}", str(n)) for n in range(30)]


@pytest.mark.parametrize("closed", ["watch", "store"])
def test_unwatch_wakes_the_reader(store, name, closed):
    with synced_watch(store, name) as watch:
        waiting = watch.next()
        with pytest.raises(FerryError, match="BUSY.*already waiting"):
            watch.next()
        assert (watch if closed == "watch" else store).close() == "OK"
        assert waiting.wait(0) == "CANCELLED"
        with pytest.raises(FerryError, match="CLOSED"):
            watch.next()
