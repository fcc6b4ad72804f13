"""What is particular to GCS and Azure: credentials, generations, gzip and folder markers."""

import base64
import gzip
import json
import time
from urllib.parse import parse_qs

import pytest
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

from support.abi import FerryError, lib
from support.fs import Fs, read_tree
from support.kv import MIB, noise
from support.processes import eventually
from support.proxy import Proxy, Reply
from support.stores.cloud import ACCOUNT, ACCOUNT_KEY

AZURE_URL = f"azure://c@{ACCOUNT}.blob.core.windows.net"
FEDERATION = {"type": "external_account", "audience": "//iam/pool", "subject_token_type": "jwt", "token_url": "http://"}
OBJECT = {"etag": '"v1"', "last-modified": "Thu, 01 Jan 2026 00:00:00 GMT"}


@pytest.fixture(autouse=True)
def tokens(monkeypatch, tmp_path):
    """A token service, which stands in for every metadata address. `forms` has what it was posted."""

    def issue(exchange):
        service.forms.append({name: values[0] for name, values in parse_qs(exchange.body.decode()).items()})
        expiry = {"expires_in": service.lifetime, "expires_on": str(int(time.time()) + service.lifetime)}
        exchange.send(Reply(body=json.dumps({"access_token": f"token-{len(service.forms)}", **expiry}).encode()))

    with Proxy(rule=issue) as service:
        service.forms, service.lifetime = [], 3600
        monkeypatch.setenv("HOME", str(tmp_path))
        monkeypatch.setenv("GCE_METADATA_HOST", f"127.0.0.1:{service.port}")
        monkeypatch.setenv("AZURE_POD_IDENTITY_AUTHORITY_HOST", service.endpoint)
        monkeypatch.setenv("AZURE_AUTHORITY_HOST", f"{service.endpoint}/")
        for name in ["IDENTITY_ENDPOINT", "STORAGE_EMULATOR_HOST"]:
            monkeypatch.delenv(name, raising=False)
        yield service


@pytest.fixture
def mock():
    """A store in which every object exists and is empty."""
    with Proxy(rule=lambda exchange: exchange.send(Reply(headers=OBJECT))) as mock:
        yield mock


@pytest.fixture
def on_mock(runtime, mock):
    return lambda url, **options: Fs(runtime, url, endpoint=mock.endpoint, retry_delay="1ms", **options)


def sent_with(fs, mock):
    """The Authorization headers of a read, a write and a delete."""
    mock.seen.clear()
    fs.stat("f").ok(), fs.write("f", b"x").ok(), fs.remove("f").ok()
    return {seen.headers["Authorization"] for seen in mock.seen}


def test_gcs_takes_a_token_from_the_metadata_server_unless_told_not_to(on_mock, mock, tokens, monkeypatch):
    request = on_mock("gs://b").stat("f")
    assert request.wait() == "DENIED" and "NO_GCE_CHECK" in request.errors[0]
    assert tokens.seen == mock.seen == []
    monkeypatch.delenv("NO_GCE_CHECK")
    assert sent_with(on_mock("gs://b"), mock) == {"Bearer token-1"}
    assert [seen.headers["Metadata-Flavor"] for seen in tokens.seen] == ["Google"]


def test_gcs_renews_the_token_of_a_gcloud_user(on_mock, mock, tokens, tmp_path, monkeypatch):
    user = {"type": "authorized_user", "client_id": "i", "client_secret": "s", "refresh_token": "r"}
    (tmp_path / "application_default_credentials.json").write_text(json.dumps(user | {"token_uri": tokens.endpoint}))
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(tmp_path))
    tokens.lifetime, fs = 1, on_mock("gs://b")
    eventually(lambda: "Bearer token-3" in sent_with(fs, mock))
    assert tokens.forms[0]["refresh_token"] == "r"


@pytest.mark.parametrize("source", ["file", "url"])
@pytest.mark.parametrize("impersonates", [False, True])
def test_gcs_exchanges_a_federated_token(on_mock, mock, tokens, tmp_path, source, impersonates):
    def route(exchange):
        if exchange.path == "/oidc" and exchange.headers["Secret"] == "s":
            exchange.send(Reply(body=b'{"value": "a+b"}'))
        elif exchange.path == "/sa:generateAccessToken":
            asked = json.loads(exchange.body)
            assert exchange.headers["Authorization"] == "Bearer token-1" and asked["lifetime"] == "3600s"
            exchange.send(Reply(body=b'{"accessToken": "of-the-account", "expireTime": "2099-01-01T00:00:00Z"}'))
        else:
            issue(exchange)

    issue, tokens.rule = tokens.rule, route
    (tmp_path / "token").write_text("a+b\n")
    form = {"type": "json", "subject_token_field_name": "value"}
    sources = {
        "file": {"file": str(tmp_path / "token")},
        "url": {"url": f"{tokens.endpoint}/oidc", "headers": {"Secret": "s"}, "format": form},
    }
    account = FEDERATION | {"token_url": f"{tokens.endpoint}/v1/token", "credential_source": sources[source]}
    if impersonates:
        account["service_account_impersonation_url"] = f"{tokens.endpoint}/sa:generateAccessToken"
    (tmp_path / "key.json").write_text(json.dumps(account))
    fs = on_mock("gs://b", credentials_file=tmp_path / "key.json")
    assert sent_with(fs, mock) == {"Bearer of-the-account" if impersonates else "Bearer token-1"}
    assert tokens.forms == [
        {
            "grant_type": "urn:ietf:params:oauth:grant-type:token-exchange",
            "requested_token_type": "urn:ietf:params:oauth:token-type:access_token",
            "audience": "//iam/pool",
            "scope": "https://www.googleapis.com/auth/cloud-platform",
            "subject_token_type": "jwt",
            "subject_token": "a+b",
        }
    ]


@pytest.mark.parametrize("url", ["gs://b", AZURE_URL])
def test_a_token_serves_while_it_is_good_and_is_replaced_when_refused(on_mock, mock, tokens, monkeypatch, url):
    monkeypatch.delenv("NO_GCE_CHECK")
    tokens.lifetime, fs = 280, on_mock(url)
    assert sent_with(fs, mock) == {"Bearer token-1"}
    issue, tokens.rule = tokens.rule, lambda exchange: exchange.send(Reply(500))
    time.sleep(0.2)
    assert sent_with(fs, mock) == {"Bearer token-1"} and len(tokens.seen) == 1
    tokens.rule = issue
    mock.rule = lambda it: it.send(Reply(401 if it.headers["Authorization"].endswith("-1") else 200, OBJECT))
    assert sent_with(fs, mock) == {"Bearer token-1", "Bearer token-2"} and len(tokens.seen) == 2


@pytest.mark.parametrize("status", [404, 410])
def test_azures_metadata_service_is_asked_again(on_mock, tokens, status):
    issue = tokens.rule
    tokens.rule = lambda exchange: issue(exchange) if exchange.number else exchange.send(Reply(status))
    on_mock(AZURE_URL, max_attempts=100).stat("f").ok()


def test_gcs_signs_its_own_token_with_a_service_account_key(on_mock, mock, tmp_path, monkeypatch):
    key = rsa.generate_private_key(65537, 2048)
    pem = key.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    account = {"type": "service_account", "private_key": pem.decode(), "private_key_id": "k", "client_email": "a@b.c"}
    (tmp_path / "key.json").write_text(json.dumps(account))
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "key.json"))
    (header,) = sent_with(on_mock("gs://b"), mock)
    signed, signature = header.removeprefix("Bearer ").rsplit(".", 1)
    key.public_key().verify(
        base64.urlsafe_b64decode(signature + "=="), signed.encode(), padding.PKCS1v15(), hashes.SHA256()
    )
    assert json.loads(base64.urlsafe_b64decode(signed.split(".")[1] + "=="))["iss"] == "a@b.c"


@pytest.mark.parametrize(
    ("content", "refusal"),
    [
        ('{"type": "gdch_service_account"}', "UNSUPPORTED.*gdch_service_account"),
        ('{"type": "external_account", "audience": "hunter2"}', "INVALID.*external_account"),
        (json.dumps(FEDERATION | {"credential_source": {"executable": {}}}), "UNSUPPORTED.*by file or by url"),
        ('{"type": "service_account", "disable_oauth": "hunter2"}', "INVALID.*key.json"),
        ("hunter2", "INVALID.*not JSON"),
    ],
)
def test_a_bad_credentials_file_is_named_but_not_quoted(on_mock, tmp_path, content, refusal):
    (tmp_path / "key.json").write_text(content)
    with pytest.raises(FerryError, match=refusal) as error:
        on_mock("gs://b", credentials_file=tmp_path / "key.json")
    assert "hunter2" not in str(error.value)


def test_anonymous_urls_and_emulators_get_no_credentials(runtime, on_mock, mock, tokens, monkeypatch):
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", f"127.0.0.1:{mock.port}")
    azure = on_mock(AZURE_URL.replace("://", "://anonymous@"), account_key=ACCOUNT_KEY)
    for fs in [on_mock("gs://anonymous@b", token="t"), azure, Fs(runtime, "gs://b")]:
        assert sent_with(fs, mock) == {None}
    assert tokens.seen == []


@pytest.mark.parametrize("url", ["gs://b", AZURE_URL])
def test_a_token_is_sent_as_given_or_refused(on_mock, mock, url):
    assert sent_with(on_mock(url, token="given\n"), mock) == {"Bearer given"}
    with pytest.raises(FerryError, match="INVALID"):
        on_mock(url, token="a\r\nX-Injected: 1")


@pytest.mark.parametrize("url", ["gs://b", AZURE_URL])
@pytest.mark.parametrize(("status", "ours"), [(400, "DENIED"), (404, "DENIED"), (500, "UNAVAILABLE")])
def test_a_failing_token_service_never_makes_a_file_look_missing(on_mock, tokens, monkeypatch, url, status, ours):
    monkeypatch.delenv("NO_GCE_CHECK")
    tokens.rule = lambda exchange: exchange.send(Reply(status, body=b'{"error": "invalid_grant"}'))
    fs, ours = on_mock(url), "UNAVAILABLE" if (url, status) == (AZURE_URL, 404) else ours
    for request in [fs.stat("f"), fs.remove("f")]:
        assert request.wait() == ours and "credentials" in request.errors[0] and "invalid_grant" in request.errors[0]


@pytest.mark.parametrize("kind", ["managed", "secret", "workload"])
def test_azure_gets_a_token_for_each_kind_of_identity(on_mock, mock, tokens, tmp_path, monkeypatch, kind):
    (tmp_path / "federated").write_bytes(b"\xef\xbb\xbfassertion\r\n")
    variables, path, form = {
        "managed": ({}, "/metadata/identity/oauth2/token?", {}),
        "secret": ({"CLIENT_SECRET": "s"}, "/t/oauth2/v2.0/token", {"client_secret": "s"}),
        "workload": ({"FEDERATED_TOKEN_FILE": tmp_path / "federated"}, "/t/", {"client_assertion": "assertion"}),
    }[kind]
    # A key for another account is none of ours.
    others = {"STORAGE_CONNECTION_STRING": f"AccountName=other;AccountKey={ACCOUNT_KEY}"}
    for name, value in (variables | others | {"CLIENT_ID": "c", "TENANT_ID": "t"}).items():
        monkeypatch.setenv(f"AZURE_{name}", str(value))
    assert sent_with(on_mock(AZURE_URL), mock) == {"Bearer token-1"}
    assert tokens.seen[0].path.startswith(path) and form.items() <= tokens.forms[0].items()


def test_an_empty_token_file_is_named_and_not_sent(on_mock, tokens, tmp_path, monkeypatch):
    (file := tmp_path / "token").write_text("\n")
    for name, value in {"FEDERATED_TOKEN_FILE": file, "CLIENT_ID": "c", "TENANT_ID": "t"}.items():
        monkeypatch.setenv(f"AZURE_{name}", str(value))
    account = FEDERATION | {"token_url": tokens.endpoint, "credential_source": {"file": str(file)}}
    (tmp_path / "key.json").write_text(json.dumps(account))
    for fs in on_mock(AZURE_URL), on_mock("gs://b", credentials_file=tmp_path / "key.json"):
        request = fs.stat("f")
        assert request.wait() == "DENIED" and " is empty" in request.errors[0]
    assert tokens.seen == []


def test_azurite_accepts_a_signature_for_what_it_allows(runtime, azurite, container, azure_store, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_SAS_TOKEN", azurite.sas(container, "rwdl"))
    fs = Fs(runtime, azure_store.url, endpoint=azurite.endpoint)
    fs.put({"f": b"x", "g": b"y"})
    fs.remove("g").ok()
    assert (fs.get("f"), fs.names()) == (b"x", ["f"])
    request = Fs(runtime, azure_store.url, endpoint=azurite.endpoint, sas_token=azurite.sas(container, "r")).remove("f")
    assert request.wait() == "DENIED" and "sig=" not in request.errors[0]


def test_a_wrong_key_or_container_is_not_an_empty_folder(runtime, azurite, azure_store, gs_store):
    wrong_key = Fs(runtime, azure_store.url, endpoint=azurite.endpoint, account_key="d3Jvbmc=")
    no_container = Fs(runtime, AZURE_URL.replace("//c@", "//absent@"), **azure_store.options)
    for fs, status in [(wrong_key, "DENIED"), (no_container, "INVALID")]:
        for request in [fs.list(), fs.fetch("f")]:
            assert request.wait() == status and "request id" in request.errors[0]
    assert Fs(runtime, "gs://absent", **gs_store.options).list().wait() in ("DENIED", "INVALID")


@pytest.mark.parametrize("url", ["gs://b", AZURE_URL])
def test_replies_that_are_not_the_stores_are_errors(on_mock, mock, url):
    fs = on_mock(url, token="t", max_attempts=2)
    for reply in [Reply(body=b"<html><body>Please log in</body></html>"), Reply(503)]:
        mock.rule = lambda exchange, reply=reply: exchange.send(reply)
        mock.seen.clear()
        assert (fs.list().wait(), len(mock.seen)) == ("UNAVAILABLE", 2)
    for name in ["a//b", "/a", "a/", "a/../b"]:
        assert fs.stat(name).wait() == "INVALID"


@pytest.mark.parametrize("size", [1, 10 * MIB])
def test_gcs_makes_a_write_depend_on_the_generation(runtime, minio, gcs, gs_store, size):
    fs = Fs(runtime, gs_store.url, **gs_store.options, part_size="5MiB")
    outcomes = [fs.write("f", noise(size, seed), flags=lib.FERRY_FLAG_CREATE_ONLY).wait() for seed in range(2)]
    assert (outcomes, fs.get("f")) == (["OK", "CONFLICT"], noise(size, 0))
    assert [seen.headers["x-goog-if-generation-match"] for seen in gcs.seen].count("0") == 2
    fs.close()
    assert [row["Key"] for row in minio.s3.list_objects_v2(Bucket=gs_store.url.split("/")[2])["Contents"]] == [
        "pre/fix/f"
    ]


def test_a_gzip_object_comes_as_it_is_stored_or_not_at_all(on_mock, mock):
    def serve(exchange):
        headers = OBJECT | {"x-goog-stored-content-encoding": "gzip"}
        if always_inflates or exchange.headers["Accept-Encoding"] != "gzip":
            return exchange.send(Reply(200, headers, text))
        exchange.send(Reply(200, headers | {"content-encoding": "gzip"}, stored))

    text = b"inflated " * 1000
    stored, always_inflates, mock.rule, fs = gzip.compress(text), False, serve, on_mock("gs://anonymous@b")
    assert (fs.get("f"), fs.fetch("f", 5, 10).ok().data) == (stored, stored[5:15])
    always_inflates, memory = True, bytearray(len(text))
    request = fs.read("f", memoryview(memory)[: len(stored)])
    assert (request.wait(), memory) == ("UNSUPPORTED", bytes(len(text))) and "gzip" in request.errors[0]


def test_folder_markers_do_not_become_files(runtime, minio, gs_store, azurite, container, azure_store, tmp_path):
    for name in ["pre/fix/", "pre/fix/hollow/", "pre/fix/empty"]:
        minio.s3.put_object(Bucket=gs_store.url.split("/")[2], Key=name)
        azurite.call("PUT", f"{container}/{name}", blob_type="BlockBlob")
    for store in [gs_store, azure_store]:
        fs = Fs(runtime, store.url, **store.options)
        assert (fs.names(), fs.names(None, lib.FERRY_FLAG_FOLDERS_ONLY)) == (["empty"], ["hollow"])
        fs.download(None, tmp_path / store.kind).ok()
        assert read_tree(tmp_path / store.kind) == {"empty": b""} and (tmp_path / store.kind / "hollow").is_dir()


@pytest.mark.parametrize("order", [1, -1])
def test_a_file_is_not_confused_with_the_marker_of_its_name(on_mock, mock, order):
    time = "<LastModified>2026-01-01T00:00:00Z</LastModified>"
    objects = [("m/weights", 8), ("m/weights/", 0)][::order]
    entries = "".join(f"<Contents><Key>{name}</Key><Size>{size}</Size>{time}</Contents>" for name, size in objects)
    mock.rule = lambda exchange: exchange.send(Reply(body=f"<ListBucketResult>{entries}</ListBucketResult>".encode()))
    page = on_mock("gs://anonymous@b").list("m", flags=lib.FERRY_FLAG_RECURSIVE).ok()
    assert [(entry.name, entry.size) for entry in page.entries] == [(b"weights", 8)]


def test_a_missing_bucket_is_invalid(on_mock, mock):
    mock.rule = lambda exchange: exchange.fail(404, "NoSuchBucket")
    fs = on_mock("gs://anonymous@b")
    assert [request.wait() for request in [fs.fetch("f"), fs.list(), fs.stat("f")]] == ["INVALID"] * 3
