"""Regions, endpoints, directory buckets, and the headers that options add."""

import base64
import hashlib

import pytest

from support.abi import FerryError
from support.kv import MIB, noise
from support.processes import eventually
from support.proxy import Reply

EXPRESS = "cache--usw2-az1--x-s3"
EXPRESS_HOST = f"{EXPRESS}.s3express-usw2-az1.us-west-2.amazonaws.com"
SSE = "x-amz-server-side-encryption"
CUSTOMER_KEY = base64.b64encode(noise(32)).decode()

FIRST_CALLS = {
    "get": lambda kv: kv.get({"k": bytearray(1)}).wait() == "NOT_FOUND",
    "exists": lambda kv: kv.exists("k").wait() == "NOT_FOUND",
    "put": lambda kv: kv.put({"k": noise(MIB)}).ok(),
    "list": lambda kv: kv.list().ok(),
    "ping": lambda kv: kv.ping().ok(),
    "batch": lambda kv: kv.put({f"k{i}": b"v" for i in range(20)}).ok(),
}


def use_every_step(kv):
    data = noise(10 * MIB)
    kv.put({"dir/small": b"v", "dir/large": data}).ok()
    assert kv.read("dir/large", len(data)) == data
    kv.exists("dir/small").ok()
    kv.delete("dir/small").ok()
    assert kv.keys() == ["dir/large"]


@pytest.mark.parametrize("call", FIRST_CALLS)
@pytest.mark.parametrize("is_custom", [False, True])
def test_the_call_that_discovers_the_region_succeeds(aws, aws_hosts, runtime, open_kv, call, is_custom):
    aws.region = "eu-west-1"
    kv = open_kv(**aws_hosts, max_attempts=1, **({"endpoint": aws.endpoint} if is_custom else {}))
    assert FIRST_CALLS[call](kv)
    before = len(aws.seen)
    kv.put({"k": b"v"}).ok()
    assert (len(aws.seen) - before, runtime.metric("ferry_s3_region_redirects_total")) == (1, 1)
    assert aws.served[-1].host == (f"127.0.0.1:{aws.port}" if is_custom else "bucket.s3.eu-west-1.amazonaws.com")


def test_no_body_is_sent_to_the_wrong_region(aws, aws_hosts, open_kv):
    aws.region = "eu-west-1"
    open_kv("s3://with.dots", **aws_hosts).put({"k": b"v"}).ok()
    puts = [seen.path for seen in aws.seen if seen.method == "PUT"]
    assert puts == ["http://s3.eu-west-1.amazonaws.com/with.dots/k"]


def test_a_temporary_redirect_gives_its_region_but_not_its_location(aws, aws_hosts, open_kv):
    aws.region = "eu-west-1"
    headers = {"location": f"{aws.endpoint}/elsewhere", "x-amz-bucket-region": aws.region}
    aws.before = lambda exchange: exchange.number == 0 and exchange.send(Reply(307, headers))
    open_kv(**aws_hosts).list().ok()
    assert [seen.headers["host"].split(".")[2] for seen in aws.seen] == ["us-east-1", "eu-west-1"]


@pytest.mark.parametrize("regions", [["eu-west-1", "us-east-1"], ["x.example/"], [""]])
def test_redirects_that_lead_nowhere_end_in_an_error(aws, aws_hosts, open_kv, regions):
    def redirect(exchange):
        exchange.fail(301, "PermanentRedirect", **{"x-amz-bucket-region": regions[exchange.number % len(regions)]})

    aws.before = redirect
    request = open_kv(**aws_hosts).list()
    assert request.wait() == "INVALID" and "PermanentRedirect" in request.errors[0]
    assert len(aws.seen) <= 3 and all(seen.headers["host"].endswith("-1.amazonaws.com") for seen in aws.seen)


def test_a_whole_host_names_its_region_and_is_never_left(aws, aws_hosts, open_kv):
    aws.region = "eu-west-1"
    open_kv("s3://bucket.s3.eu-west-1.amazonaws.com", addressing="host", **aws_hosts).put({"k": b"v"}).ok()
    assert len(aws.seen) == 1
    request = open_kv("s3://bucket.s3.us-east-2.amazonaws.com", addressing="host", **aws_hosts).exists("k")
    assert request.wait() == "INVALID" and "the bucket is in region eu-west-1" in request.errors[0]


def test_each_endpoint_setting_outranks_those_after_it(aws, aws_hosts, open_kv, setenv, aws_file):
    def host(**options):
        open_kv(**aws_hosts, **options).ping().ok()
        return aws.seen[-1].headers["host"]

    aws.region, profile = "eu-north-1", "[default]\nregion = eu-north-1\nendpoint_url = http://s3.profile.test\n"
    aws_file("config", profile)
    assert (host(), len(aws.seen)) == ("s3.profile.test", 1)
    aws_file("config", f"{profile}services = mine\n[services mine]\ns3 =\n  endpoint_url = http://s3.services.test\n")
    assert host() == "s3.services.test"
    setenv(AWS_ENDPOINT_URL="http://s3.all.test")
    assert host() == "s3.all.test"
    setenv(AWS_ENDPOINT_URL_S3="http://s3.s3.test")
    assert host() == "s3.s3.test"
    setenv(AWS_IGNORE_CONFIGURED_ENDPOINT_URLS="True")
    assert host() == "bucket.s3.eu-north-1.amazonaws.com"
    assert host(endpoint="http://s3.option.test") == "s3.option.test"


@pytest.mark.parametrize(("authority", "addressing"), [(EXPRESS, "auto"), (EXPRESS_HOST, "host")])
def test_a_directory_bucket_uses_its_zone_and_one_session(aws, aws_hosts, open_kv, setenv, authority, addressing):
    aws.region, role = "us-west-2", aws.issue("role", temporary=True)
    setenv(AWS_REGION="eu-west-1")
    options = aws_hosts | role.options | {"session_token": role.token}
    use_every_step(open_kv(f"s3://{authority}", addressing=addressing, **options))
    assert [session.keys for session in aws.sessions] == [role]
    assert (aws.signers, {seen.headers["host"] for seen in aws.seen}) == ({"session"}, {EXPRESS_HOST})
    assert not any("x-amz-security-token" in served.headers for served in aws.served)


def test_a_session_is_renewed_when_refused_and_before_it_ends(aws, open_kv, setenv):
    aws.region = "us-west-2"
    setenv(AWS_EC2_METADATA_DISABLED=None)
    kv = open_kv(f"s3://{EXPRESS}")
    kv.put({"k": b"v"}).ok()
    aws.expire("session")
    aws.expire("instance")
    assert (kv.read("k", 1), len(aws.sessions), aws.issued_to("instance")) == (b"v", 2, 2)
    aws.lifetime = 0.5
    aws.expire("session")
    kv.exists("k").wait()
    eventually(lambda: len(aws.sessions) >= 6)


def test_a_directory_bucket_lists_by_any_prefix(aws, open_kv):
    aws.region = "us-west-2"
    kv = open_kv(f"s3://{EXPRESS}", **aws.issue("user").options)
    kv.put(dict.fromkeys(["m/a1", "m/a2/x", "m/b", "mm"], b"v")).ok()
    assert (kv.keys("m/a"), kv.keys("mm"), kv.keys("m/c")) == (["m/a1", "m/a2/x"], ["mm"], [])


@pytest.mark.parametrize(("code", "status"), [(403, "DENIED"), (404, "INVALID"), (200, "UNAVAILABLE")])
def test_a_failed_session_is_never_a_miss(aws, open_kv, code, status):
    aws.before = lambda exchange: exchange.send(Reply(code))
    request = open_kv(f"s3://{EXPRESS}", forbidden_is_missing="true", **aws.issue("user").options).exists("k")
    assert request.wait() == status and "CreateSession" in request.errors[0]


def test_the_requester_pays_on_every_request_or_on_none(aws, open_kv):
    for setting, header in [("true", "requester"), ("false", None)]:
        aws.served.clear()
        use_every_step(open_kv(requester_pays=setting, **aws.issue("user").options))
        assert {served.headers.get("x-amz-request-payer") for served in aws.served} == {header}


@pytest.mark.parametrize(
    ("options", "kind", "key"),
    [
        ({"sse": "AES256"}, "AES256", None),
        ({"sse": "aws:kms"}, "aws:kms", None),
        ({"sse_kms_key_id": "alias/Models"}, "aws:kms", "alias/Models"),
        ({"sse": " AWS:KMS:DSSE", "sse_kms_key_id": "k"}, "aws:kms:dsse", "k"),
    ],
)
def test_encryption_is_named_only_where_an_object_begins(aws, open_kv, options, kind, key):
    use_every_step(open_kv(**options, **aws.issue("user").options))
    sent = {(s.step, s.headers.get(SSE), s.headers.get(f"{SSE}-aws-kms-key-id")) for s in aws.served}
    plain = {(step, None, None) for step in ["part", "complete", "GET", "HEAD", "DELETE"]}
    assert sent == plain | {("PUT", kind, key), ("create", kind, key)}


def test_a_session_carries_the_encryption_settings(aws, open_kv):
    aws.region = "us-west-2"
    open_kv(f"s3://{EXPRESS}", sse_kms_key_id="k", **aws.issue("user").options).put({"k": b"v"}).ok()
    assert [served.headers[f"{SSE}-aws-kms-key-id"] for served in aws.sessions + aws.served] == ["k", "k"]


def test_a_customer_key_encrypts_on_a_real_server(minio_tls, open_kv):
    bucket = minio_tls.new_bucket()
    use_every_step(open_kv(f"s3://{bucket}", sse_customer_key=CUSTOMER_KEY, **minio_tls.options))
    found = minio_tls.s3.head_object(
        Bucket=bucket, Key="dir/large", SSECustomerAlgorithm="AES256", SSECustomerKey=noise(32)
    )
    assert base64.b64decode(found["SSECustomerKeyMD5"]) == hashlib.md5(noise(32)).digest()
    assert open_kv(f"s3://{bucket}", **minio_tls.options).get({"dir/large": bytearray(10 * MIB)}).wait() == "INVALID"


@pytest.mark.parametrize(
    ("bucket", "options", "cause"),
    [
        ("b", {"sse": "kms"}, "must be one of none, aes256, aws:kms"),
        ("b", {"sse": "AES256", "sse_kms_key_id": "k"}, "does not go with"),
        ("b", {"sse_kms_key_id": "k\r\nX: 1"}, "sse_kms_key_id: it must be ASCII"),
        ("b", {"sse_customer_key": CUSTOMER_KEY[4:]}, "32 bytes in base64"),
        ("b", {"sse_customer_key": CUSTOMER_KEY, "sse": "AES256"}, "does not go with"),
        ("b", {"sse_customer_key": CUSTOMER_KEY, "tls": "false"}, "needs https"),
        (EXPRESS, {"sse_customer_key": CUSTOMER_KEY}, "directory buckets"),
        (EXPRESS, {"addressing": "path"}, "directory bucket"),
    ],
)
def test_settings_that_cannot_work_are_refused_at_open(open_kv, bucket, options, cause):
    with pytest.raises(FerryError, match=f"INVALID: .*{cause}") as refusal:
        open_kv(f"s3://{bucket}", **options)
    assert CUSTOMER_KEY[4:] not in str(refusal.value)


@pytest.mark.parametrize(("offset", "how"), [(-3600, "60 minutes ahead of"), (1200, "20 minutes behind")])
def test_clock_skew_is_explained_and_is_never_a_miss(aws, open_kv, offset, how):
    aws.clock_offset = offset
    kv = open_kv(forbidden_is_missing="true", **aws.issue("user").options)
    for request in (kv.get({"k": bytearray(1)}), kv.exists("k")):
        assert request.wait() == "DENIED" and f"this machine's clock is {how} the server's" in request.errors[0]
