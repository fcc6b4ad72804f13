"""Exists, the size cache, and what counts as a miss."""

import pytest

from support.kv import Kv
from support.processes import eventually
from support.proxy import Reply


def test_lookups_run_in_parallel(open_kv, proxy):
    proxy.rule = lambda exchange: exchange.hold()
    request = open_kv().exists(*range(20))
    proxy.await_held(20)
    proxy.release()
    assert request.wait() == "NOT_FOUND"


def test_hits_and_misses_are_cached(open_kv, proxy):
    kv = open_kv(hit_ttl="1h", miss_ttl="1h")
    kv.put({"here": b"abc"}).ok()
    for _ in range(3):
        request = kv.exists("here", "absent")
        assert (request.statuses, request.sizes) == (["OK", "NOT_FOUND"], [3, 0])
    assert proxy.count("HEAD") == 1
    kv.delete("here").ok()
    kv.put({"absent": b"x"}).ok()
    assert kv.exists("here", "absent").statuses == ["NOT_FOUND", "OK"]


def test_hits_and_misses_expire(open_kv, minio, bucket):
    kv = open_kv(hit_ttl="100ms", miss_ttl="100ms")
    assert kv.exists("k").wait() == "NOT_FOUND"
    minio.s3.put_object(Bucket=bucket, Key="k", Body=b"abc")
    eventually(lambda: kv.exists("k").wait() == "OK")
    minio.s3.delete_object(Bucket=bucket, Key="k")
    eventually(lambda: kv.exists("k").wait() == "NOT_FOUND")


def test_a_get_ignores_the_cache_and_corrects_it(open_kv, minio, bucket):
    kv = open_kv(hit_ttl="1h", miss_ttl="1h")
    kv.put({"deleted": b"abcd", "shrunk": b"abcd"}).ok()
    assert kv.exists("new").wait() == "NOT_FOUND"
    minio.s3.delete_object(Bucket=bucket, Key="deleted")
    minio.s3.put_object(Bucket=bucket, Key="shrunk", Body=b"ab")
    minio.s3.put_object(Bucket=bucket, Key="new", Body=b"abcd")
    keys = ["deleted", "shrunk", "new"]
    assert kv.get({key: bytearray(4) for key in keys}).statuses == ["NOT_FOUND", "SIZE_MISMATCH", "OK"]
    request = kv.exists(*keys)
    assert (request.statuses, request.sizes) == (["NOT_FOUND", "OK", "OK"], [0, 2, 4])


def test_a_slow_miss_does_not_hide_a_later_put(open_kv, proxy):
    def rule(exchange):
        if exchange.step == "HEAD" and exchange.number == 0:
            reply = exchange.fetch()
            exchange.hold()
            exchange.send(reply)

    proxy.rule = rule
    kv = open_kv(miss_ttl="1h")
    slow = kv.exists("k")
    proxy.await_held()
    kv.put({"k": b"abc"}).ok()
    proxy.release()
    assert (slow.wait(), kv.exists("k").wait()) == ("NOT_FOUND", "OK")


def test_the_cache_is_bounded(open_kv, proxy):
    kv = open_kv(size_cache_entries=2, miss_ttl="1h")
    for key in "abcbca":
        kv.exists(key).wait()
    assert [seen.path[-1] for seen in proxy.seen if seen.method == "HEAD"] == list("abca")


def test_a_denial_is_not_a_miss_and_is_not_cached(open_kv, proxy, minio, bucket):
    minio.s3.put_object(Bucket=bucket, Key="k", Body=b"abc")
    kv = open_kv(miss_ttl="1h")
    proxy.rule = lambda exchange: exchange.fail(403, "AccessDenied")
    assert (kv.exists("k").wait(), kv.get({"k": bytearray(3)}).wait(), kv.ping().wait()) == ("DENIED",) * 3
    proxy.rule = None
    kv.exists("k").ok()


def test_an_option_reads_403_as_missing_but_not_a_bad_signature(open_kv, proxy):
    kv = open_kv(forbidden_is_missing="yes")
    proxy.rule = lambda exchange: exchange.fail(403, "AccessDenied")
    assert (kv.exists("k").wait(), kv.get({"k": bytearray(3)}).wait()) == ("NOT_FOUND", "NOT_FOUND")
    assert (kv.put({"k": b"x"}).wait(), kv.list().wait()) == ("DENIED", "DENIED")
    proxy.rule = None
    assert open_kv(forbidden_is_missing="yes", secret_access_key="wrong").ping().wait() == "DENIED"


def test_a_missing_bucket_is_not_an_empty_cache(runtime, minio):
    kv = Kv(runtime, "s3://no-such-bucket", **minio.options)
    for request in (kv.ping(), kv.get({"k": bytearray(1)}), kv.exists("k"), kv.delete("k"), kv.list()):
        assert request.wait() == "INVALID" and "NoSuchBucket" in request.errors[0]


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"<html>Sign in</html>",
        b"<ListBucketResult><Contents><Key>k</Key>",
        b"<ListBucketResult><Contents><Key>k</Key><Size>many</Size></Contents></ListBucketResult>",
        b"<ListBucketResult><IsTruncated>true</IsTruncated></ListBucketResult>",
    ],
)
def test_a_broken_listing_is_an_error_and_not_an_empty_one(open_kv, proxy, capfd, body):
    proxy.rule = lambda exchange: exchange.send(Reply(200, {}, body))
    assert open_kv().list().wait() == "UNAVAILABLE"
    assert capfd.readouterr() == ("", "")


def test_a_slow_404_still_corrects_a_hit(open_kv, proxy, minio, bucket):
    minio.s3.put_object(Bucket=bucket, Key="k", Body=b"abc")
    proxy.rule = lambda exchange: exchange.method == "GET" and exchange.hold()
    kv = open_kv(hit_ttl="1h")
    slow = kv.get({"k": bytearray(3)})
    proxy.await_held()
    kv.exists("k").ok()
    minio.s3.delete_object(Bucket=bucket, Key="k")
    proxy.release()
    assert (slow.wait(), kv.exists("k").wait()) == ("NOT_FOUND", "NOT_FOUND")


def test_the_largest_sizes_are_reported(open_kv, proxy):
    proxy.rule = lambda exchange: exchange.send(Reply(200, {"content-length": 2**63 - 1}))
    assert open_kv().exists(*"abc").ok().sizes == [2**63 - 1] * 3


def test_a_checksum_can_be_required(open_kv, minio, bucket):
    minio.s3.put_object(Bucket=bucket, Key="foreign", Body=b"abc")
    kv = open_kv(require_checksum=True)
    kv.put({"ours": b"abc"}).ok()
    assert kv.get({"ours": bytearray(3), "foreign": bytearray(3)}).statuses == ["OK", "CORRUPT"]
