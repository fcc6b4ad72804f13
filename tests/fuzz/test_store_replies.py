"""Whatever a store or a proxy sends gives an answer or an error: no fault, no hang, and no byte outside the spans."""

import html
import urllib.parse

import pytest

from support.fs import Fs
from support.fuzz import check_all, http_reply, mutants
from support.kv import MIB, Kv

REFUSALS = {"NOT_FOUND", "INVALID", "SIZE_MISMATCH", "DENIED", "UNAVAILABLE", "CORRUPT", "UNSUPPORTED", "CONFLICT"}
ONCE = {"max_attempts": 1, "hedge": "false", "region": "us-east-1"}
DATA = b"123456789"
CRC = "1:crc32c:e3069283"
META = {"etag": '"v1"', "last-modified": "Wed, 21 Oct 2015 07:28:00 GMT", "x-amz-meta-ferry-crc": CRC}
RANGED = META | {"content-range": "bytes 0-8/9"}
ERROR = b"<Error><Code>NoSuchKey</Code><Message>It is &lt;gone&gt;.</Message><RequestId>R1</RequestId></Error>"
LISTING = (
    b'<?xml version="1.0"?><ListBucketResult><EncodingType>url</EncodingType><IsTruncated>true</IsTruncated>'
    b"<NextContinuationToken>t2</NextContinuationToken><KeyCount>2</KeyCount><Contents><Key>in/a%C3%A9+b</Key>"
    b"<Size>12</Size><ETag>&quot;v1&quot;</ETag><LastModified>2015-10-21T07:28:00.000Z</LastModified></Contents>"
    b"<CommonPrefixes><Prefix>in/sub/</Prefix></CommonPrefixes></ListBucketResult>"
)
CREATED = b"<InitiateMultipartUploadResult><Key>k</Key><UploadId>u1</UploadId></InitiateMultipartUploadResult>"
COMPLETED = b"<CompleteMultipartUploadResult><ETag>&quot;v1-2&quot;</ETag></CompleteMultipartUploadResult>"


@pytest.fixture
def kv(runtime, server):
    options = {"require_checksum": "true", "breaker_failures": 0, "part_size": "5MiB", "size_cache_entries": 0}
    return Kv(runtime, "s3://anonymous@b", endpoint=f"http://{server.host}", **options, **ONCE)


@pytest.fixture
def fs(runtime, server):
    return Fs(runtime, "s3://anonymous@b", endpoint=f"http://{server.host}", **ONCE)


def get(kv, server, reply):
    server.reply, memory = reply, bytearray(3 * len(DATA))
    status = kv.get({"k": memoryview(memory)[len(DATA) : -len(DATA)]}).wait()
    assert memory[: len(DATA)] == memory[-len(DATA) :] == bytes(len(DATA))
    assert status != "OK" or memory[len(DATA) : -len(DATA)] == DATA
    return status


def test_a_get_brings_the_stored_bytes_or_fails(kv, server):
    ranged = http_reply(DATA, 206, **RANGED)
    chunked = ranged.replace(b"content-length: 9", b"transfer-encoding: chunked").removesuffix(DATA)
    chunked += b"4\r\n1234\r\n5\r\n56789\r\n0\r\n\r\n"
    check_all(mutants(1500, ranged, chunked, http_reply(DATA, **META)), lambda reply: get(kv, server, reply), REFUSALS)


def test_a_head(fs, server):
    def attempt(reply):
        server.reply = reply
        stat = fs.stat("k")
        assert stat.wait() != "OK" or b"%d" % stat.sizes[0] in reply
        return stat.wait()

    check_all(mutants(600, http_reply(DATA, **META).removesuffix(DATA)), attempt, REFUSALS)


@pytest.mark.parametrize("code", [200, 403, 404, 503])
def test_an_error_is_never_taken_for_a_listing(kv, server, code):
    for document in mutants(200, ERROR):
        server.reply = http_reply(document, code)
        page = kv.list()
        assert page.wait() in REFUSALS and 0 < len(page.errors[0]) < 2000, document


def test_a_listing_names_only_what_is_in_the_folder(fs, server):
    def attempt(document):
        server.reply = http_reply(document)
        page = fs.list("in")
        assert len(page.entries) <= document.count(b"<Contents") + document.count(b"<CommonPrefixes")
        text = html.unescape(document.decode(errors="replace"))
        for name in (f"in/{entry.name.decode()}" for entry in page.entries):
            assert name in text or name in urllib.parse.unquote_plus(text)
        assert document != LISTING or {entry.name.decode() for entry in page.entries} == {"aé b", "sub"}
        return page.wait()

    check_all(mutants(1500, LISTING), attempt, REFUSALS)


@pytest.mark.parametrize("damaged", [CREATED, COMPLETED], ids=["create", "complete"])
def test_an_upload_succeeds_only_on_whole_documents(kv, server, damaged):
    data = bytes(10 * MIB)

    def attempt(document):
        def reply(head):
            sound = b"" if not head.startswith(b"POST") else COMPLETED if b"uploadId=" in head else CREATED
            return http_reply(document if sound == damaged else sound, etag='"p"')

        server.reply = reply
        status = kv.put({"k": data}).wait()
        assert status != "OK" or b"</" + damaged.rsplit(b"</", 1)[1][:-1] in document
        return status

    check_all(mutants(40, damaged), attempt, REFUSALS)


def test_a_proxy_s_answer_to_connect(runtime, server):
    options = {"endpoint": "https://s3.localhost", "proxy": f"http://{server.host}", "breaker_failures": 0}
    kv = Kv(runtime, "s3://anonymous@b", **options, **ONCE)
    seen = set()
    for server.reply in mutants(500, b"HTTP/1.1 200 Connection established\r\n\r\n", http_reply(b"no", 407)):
        seen.add(kv.ping().wait())
    # No TLS server is behind it.
    assert seen == {"UNAVAILABLE", "DENIED"}


BLOBS = (
    b"<EnumerationResults><Blobs><Blob><Name>in/a</Name><Properties><Last-Modified>Wed, 21 Oct 2015 07:28:00 GMT"
    b"</Last-Modified><Etag>0x1</Etag><Content-Length>12</Content-Length><Content-Type>t</Content-Type></Properties>"
    b"</Blob><BlobPrefix><Name>in/sub/</Name></BlobPrefix></Blobs><NextMarker>t2</NextMarker></EnumerationResults>"
)
CLOUDS = {
    "gs://anonymous@b": ({"x-goog-generation": 7, "x-goog-meta-ferry-crc": CRC}, LISTING),
    "azure://c@acct.blob.core.windows.net": ({"x-ms-meta-ferry_crc": CRC}, BLOBS),
}


@pytest.mark.parametrize("url", CLOUDS)
def test_replies_of_the_other_clouds(runtime, server, url):
    headers, listing = CLOUDS[url]
    options = {"endpoint": f"http://{server.host}", "token": "t", "max_attempts": 1, "hedge": "false"}
    kv = Kv(runtime, url, require_checksum="true", breaker_failures=0, **options)

    def page(document):
        server.reply = http_reply(document)
        listed = kv.list("in/")
        assert all(entry.name.startswith(b"in/") for entry in listed.entries)
        return listed.wait()

    ranged = http_reply(DATA, 206, **RANGED, **headers)
    overflowing = ranged.replace(b"0-8/9", b"0-%d/9" % (2**64 - 1))
    assert get(kv, server, overflowing) == "UNAVAILABLE"
    check_all(mutants(700, ranged, http_reply(ERROR, 404)), lambda reply: get(kv, server, reply), REFUSALS)
    check_all(mutants(500, listing), page, REFUSALS)
