"""Requests to the embedded server, replies to the HTTP client, and worker records."""

import json
import urllib.parse

import pytest

from support.cluster import Cluster, Router, Watch
from support.fuzz import check_all, http_reply, mutants


@pytest.fixture
def embedded(runtime):
    return Cluster.serve(runtime, None, allow_unauthenticated=True)


def test_a_set_stores_what_python_reads_or_nothing(embedded):
    def attempt(body):
        code, reply = embedded.answer("POST", "/set", body, "application/json")
        stored = embedded.listing("")
        for key in stored:
            embedded.delete(key).ok()
        if code != 200:
            assert 400 <= code < 500 and not stored and "error" in json.loads(reply)
            return "INVALID"
        members = json.loads(body)
        # A short TTL may have ended.
        assert stored == {members["key"]: members.get("value") or ""} or (not stored and float(members["ttl"]) < 60)

    seeds = [b'{"key": "a/\\u00e9", "value": "v", "ttl": 600, "overwrite_if_exists": true, "expire_time": -1}']
    seeds += [b'{"key": "k", "value": null, "ttl": "600.0", "overwrite_if_exists": "yes"}']
    check_all(mutants(2000, *seeds), attempt, {"INVALID"})


def test_a_query_gets_json_and_only_the_key_that_it_names(embedded):
    def attempt(target):
        embedded.set("a b/é", "value").ok()
        code, reply = embedded.answer("GET", target)
        answer = json.loads(reply)
        assert code == 200 or 400 <= code < 500
        if answer.get("result") == "value":
            assert urllib.parse.parse_qs(urllib.parse.urlsplit(target).query)["key"][-1] == "a b/é"
        return "OK" if code == 200 else "INVALID"

    seeds = ["/get?key=x&key=a+b%2F%C3%A9", "/expire?key=a+b/%C3%A9&ttl=600", "/get_prefix?key_prefix=a&keys_only=0"]
    # With a cursor from another store, a poll is answered at once.
    seeds += ["/ferry/v1/watch?key_prefix=a&cursor=1f-20&wait_ms=0"]
    check_all(mutants(2000, *seeds), attempt, {"INVALID"})


def test_a_client_reads_a_reply_as_python_does_or_refuses_it(runtime, server):
    cluster = Cluster(runtime, f"http://{server.host}")

    def attempt(body):
        server.reply = http_reply(body)
        listing = cluster.get_prefix("")
        if listing.wait() == "OK":
            rows = json.loads(body.decode(errors="replace"))["result"]
            expected = {key.encode(): value.encode() for key, value in rows.items() if value is not None}
            assert {row.name: row.data for row in listing.entries} == expected
        return listing.wait()

    check_all(mutants(1000, b'{"result": {"a": "1", "b\\u00e9": "\\"2\\"", "c": null}}'), attempt, {"CORRUPT"})


def test_a_watch_reads_a_poll_as_python_does_or_reports_it(runtime, server):
    cluster = Cluster(runtime, f"http://{server.host}")

    def attempt(body):
        server.reply = http_reply(body)
        with Watch(cluster, "", report_after="1ms") as watch:
            batch = watch.next()
            if batch.wait() == "OK":
                events = json.loads(body.decode(errors="replace"))["result"]["events"]
                expected = {key.encode(): value.encode() for key, value in events if value is not None}
                assert {row.name: row.data for row in batch.entries} == expected
            return batch.wait()

    seed = b'{"result": {"cursor": "1f-20", "snapshot": true, "events": [["a", "1"], ["b", null]]}}'
    check_all(mutants(300, seed), attempt, {"CORRUPT"})


def test_a_router_reports_a_record_as_python_reads_it_or_skips_it(runtime, embedded):
    def attempt(record):
        embedded.set("/trtllm-disagg/c/workers/w1", record).ok()
        skipped = runtime.metric("ferry_cluster_bad_records_total")
        with Router(embedded, "c") as router:
            events = router.batch()
        if not events:
            assert runtime.metric("ferry_cluster_bad_records_total") == skipped + 1
            return "INVALID"
        members = json.loads(record)
        assert events == [(True, members["role"], members["host"], members["port"], "w1")]
        url = urllib.parse.urlsplit(f"http://{members['host']}".translate({ord("["): None, ord("]"): None}))
        assert not (url.path or url.query or url.fragment or url.username) and 0 < members["port"] < 65536

    seed = '{"worker_id": "w1", "host": "node-1.local", "port": 8001, "role": 1}'
    check_all(mutants(800, seed), attempt, {"INVALID"})
