"""URLs, options, credentials and TLS."""

import re

import pytest

from support.abi import FerryError
from support.certs import Authority
from support.kv import Kv
from support.minio import DOMAIN
from support.processes import example, run


@pytest.mark.parametrize(
    ("url", "options", "message"),
    [
        ("tmp/cache", {}, "the URL has no scheme"),
        ("./cache", {}, "a local folder is file:// and its absolute path"),
        ("s3://bucket", {"max_bytes": "1GiB"}, "only cache:// and mem:// take it"),
        ("s3://bucket", {"tiers.ram": "mem://a"}, "a tier is given as tier.NAME=URL"),
        ("ftp://host/dir", {}, "has the scheme 'ftp'"),
        ("file://relative/dir", {}, "three slashes"),
        ("file:///dev/null", {}, "is not a folder"),
        ("mem://b/" + "p" * 1015, {}, "above the limit of 1024"),
        ("s3:///key", {}, "names no bucket"),
        ("s3://id:hush@bucket", {}, "bucket holds ':'"),
        ("s3://bucket", {"max_conections": 1}, "'max_conections'; the nearest valid one is 'max_connections'"),
        ("s3://bucket", {"verify": "nope"}, "verify is 'nope', but must be true or false"),
        ("s3://bucket", {"part_size": "1MiB"}, "a size from 5MiB to 5GiB"),
        ("s3://bucket", {"timeout": "5"}, "needs a unit, as in 5s"),
        ("s3://bucket", {"addressing": "dns"}, "one of auto, path, virtual"),
        ("s3://bucket", {"endpoint": "127.0.0.1:9000"}, "must start with http:// or https://"),
        ("s3://bucket", {"endpoint": "http://id:hush@127.0.0.1"}, "must not hold a user name or password"),
        ("s3://bucket", {"endpoint": "http://127.0.0.1:99999"}, "endpoint"),
        ("s3://bucket", {"region": "x/\r\ny"}, "is not a region's name"),
        ("s3://bucket", {"access_key_id": "id"}, "together"),
        ("s3://bucket", {"ca_bundle": "/no/such.pem"}, "cannot read ca_bundle '/no/such.pem'"),
        ("s3://bucket", {"ca_bundle": "/dev/null"}, "holds no PEM certificate"),
    ],
)
def test_bad_input_is_named(runtime, url, options, message):
    with pytest.raises(FerryError, match=f"INVALID: .*{re.escape(message)}") as refusal:
        Kv(runtime, url, **options)
    assert "hush" not in str(refusal.value)


def test_values_may_differ_in_case_and_spaces(runtime, s3_store):
    values = {"verify": " TRUE ", "part_size": "8 mib", "timeout": "1.5 Min", "addressing": " Path\r\n"}
    Kv(runtime, s3_store.url.replace("s3", "S3", 1) + "/", **s3_store.options, **values).ping().ok()


def test_a_secret_is_taken_exactly(runtime, s3_store):
    padded = s3_store.options | {"secret_access_key": s3_store.options["secret_access_key"] + " "}
    assert Kv(runtime, s3_store.url, **padded).ping().wait() == "DENIED"


def test_the_environment_fills_in_what_options_leave_out(runtime, minio_tls, monkeypatch):
    url = f"s3://{minio_tls.new_bucket()}"
    for name, value in minio_tls.client_env.items():
        monkeypatch.setenv(name, value)
    Kv(runtime, url).put({"k": b"x"}).ok()
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert Kv(runtime, url).ping().wait() == "DENIED"
    Kv(runtime, url, **minio_tls.options).ping().ok()


def test_a_custom_endpoint_is_path_style_unless_told_otherwise(open_kv, proxy, bucket):
    for addressing in ("auto", "virtual"):
        open_kv(endpoint=f"http://{DOMAIN}:{proxy.port}", resolve="127.0.0.1", addressing=addressing).put(
            {"k": b""}
        ).ok()
    assert [(seen.headers["Host"], seen.path) for seen in proxy.seen] == [
        (f"{DOMAIN}:{proxy.port}", f"/{bucket}/k"),
        (f"{bucket}.{DOMAIN}:{proxy.port}", "/k"),
    ]


def test_a_certificate_must_be_trusted_and_for_the_host(runtime, minio_tls, tmp_path):
    url = f"s3://{minio_tls.new_bucket()}"
    untrusted = {name: value for name, value in minio_tls.options.items() if name != "ca_bundle"}
    other_authority = untrusted | {"ca_bundle": Authority(tmp_path).bundle}
    other_host = minio_tls.options | {"endpoint": f"https://other.localhost:{minio_tls.port}", "resolve": "127.0.0.1"}
    for options in (untrusted, other_authority, other_host):
        request = Kv(runtime, url, **options).ping()
        assert request.wait() == "UNAVAILABLE" and "invalid peer certificate" in request.errors[0]


def test_the_example_trusts_the_system_roots(minio_tls):
    env = {name: value for name, value in minio_tls.client_env.items() if name != "AWS_CA_BUNDLE"}
    url = f"s3://{minio_tls.new_bucket()}/demo"
    done = run(example("kv_offload"), url, env=env | {"SSL_CERT_FILE": minio_tls.ca_bundle})
    assert "the first 16 of the next prompt's 20 chunks are cached" in done.stdout
    assert (done.stdout.splitlines()[-1], done.stderr) == ("every byte matches", "")
    assert "invalid peer certificate" in run(example("kv_offload"), url, env=env, code=1).stderr


def test_the_example_cleans_up_its_own_folder(tmp_path):
    assert "GiB/s" in run(example("kv_offload"), env={"TMPDIR": tmp_path}).stdout
    assert list(tmp_path.iterdir()) == []


def test_the_log_goes_to_stderr_only_when_asked():
    assert run(example("dlopen_host")).stderr == ""
    assert "ferry DEBUG: kv option verify" in run(example("dlopen_host"), env={"FERRY_LOG": "debug"}).stderr
