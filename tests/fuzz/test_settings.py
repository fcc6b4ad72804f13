"""Options, URLs and names. Nothing here sends a request to an address that it made up."""

import ipaddress
import os
import re
from fractions import Fraction

import pytest

from support import mq
from support.abi import NULL, FerryError, Handle, c_text, ffi, lib, string_from
from support.cluster import Cluster
from support.fs import Fs
from support.fuzz import check_all, mutants
from support.kv import Kv
from support.tokens import Keys

SECRET = "correct/horse+battery"
KEYS = {"access_key_id": "id", "secret_access_key": SECRET}
# Unlike Unicode, Python counts four separators as white space.
SPACE = r"[^\S\x1c-\x1f]*"
SIZES = {"": 1, "b": 1} | {p + u: n ** (i + 1) for i, p in enumerate("kmgt") for u, n in [("b", 1000), ("ib", 1024)]}
MICROS = {"us": 1, "ms": 10**3, "s": 10**6, "m": 6 * 10**7, "min": 6 * 10**7, "h": 36 * 10**8, "d": 864 * 10**8}


def amount(text, units):
    """What a size or a duration means, or None."""
    found = re.fullmatch(rf"{SPACE}([0-9]+\.?[0-9]*|\.[0-9]+){SPACE}([a-z]*){SPACE}", text.lower())
    if text.rstrip().endswith("M"):
        return None
    if not found or found[2] not in units or (units[found[2]] == 1 and re.search(r"\.\d", found[1])):
        return None
    return int(Fraction(found[1]) * units[found[2]])


def opens(make):
    try:
        make().release()
    except FerryError as error:
        assert error.status == "INVALID" and SECRET not in str(error), error
        return False
    return True


def verdict(is_accepted):
    return "OK" if is_accepted else "INVALID"


def test_a_size_is_refused_or_means_what_it_says(runtime):
    def attempt(text):
        size = amount(text, SIZES)
        if not opens(lambda: Cluster.serve(runtime, None, max_value=text)):
            assert size is None or not 1 <= size <= 2**30 or len(text) > 25
            return "INVALID"
        assert size is not None
        if size < 2**21:
            store = Cluster.serve(runtime, None, max_value=text)
            store.set("k", b"x" * size).ok()
            with pytest.raises(FerryError, match="max_value"):
                store.set("k", b"x" * (size + 1))

    check_all(mutants(1500, "12", "1.5KiB", " 20 kb ", ".25MiB", "0.001GB"), attempt, {"INVALID"})


def test_only_a_duration_passes_for_one(runtime):
    def attempt(text):
        micros = 0 if re.fullmatch(f"{SPACE}0{SPACE}", text) else amount(text, MICROS)
        is_sound = micros is not None and micros <= 3650 * MICROS["d"]
        is_accepted = opens(lambda: Kv(runtime, "mem://m", hit_ttl=text))
        assert is_accepted == is_sound or (is_sound and len(text) > 25)
        return verdict(is_accepted)

    check_all(mutants(1500, "250ms", "1.5 S", "2min", "0", "7d", "10us"), attempt, {"INVALID"})


def test_a_bare_capital_m_is_refused_with_its_cause(runtime):
    for option in "hit_ttl", "timeout", "part_size":
        with pytest.raises(FerryError, match=f"INVALID.*{option} is '1M'.*minutes or months"):
            Kv(runtime, "mem://m", **{option: "1M"})


def test_any_option_is_taken_or_refused_without_showing_a_secret(runtime):
    def attempt(pair):
        words = [ffi.new("char[]", c_text(word)) for word in ["access_key_id=i", f"secret_access_key={SECRET}", pair]]
        options = ffi.new("char *[]", [*words, NULL])
        return verdict(opens(lambda: Handle("ferry_kv", lib.ferry_kv_open, runtime.c, b"s3://bucket", options)))

    seeds = ["max_connections=64", "verify=true", "addressing=virtual", "timeout=none", "region=us-east-1"]
    seeds += ["endpoint=http://127.0.0.1:9000/base", "endpoint=https://[::1]:9000", "resolve=127.0.0.1, ::1"]
    seeds += ["proxy=http://user:word@127.0.0.1:3128", "sse=aws:kms", f"sse_customer_key={'A' * 43}="]
    check_all(mutants(3000, *seeds), attempt, {"INVALID"})


def test_any_store_url_opens_or_is_refused(runtime):
    seeds = ["s3://bucket/a/b", "s3://anonymous@b.c-d/", "s3://cache--apne1-az4--x-s3/kv"]
    seeds += ["s3://b.s3.us-west-2.amazonaws.com:443/p"]
    check_all(mutants(2000, *seeds), lambda url: verdict(opens(lambda: Kv(runtime, url, **KEYS))), {"INVALID"})


def test_the_parts_of_a_store_url_are_in_it():
    def attempt(url):
        names = ["SCHEME", "BUCKET", "ACCOUNT", "PATH"]
        parts = [string_from(lib.ferry_url_parse, c_text(url), getattr(lib, f"FERRY_URL_{name}")) for name in names]
        scheme, bucket, account, path = (part.decode() for part in parts)
        authority, _, rest = url.partition("://")[2].partition("/")
        assert url.lower().startswith(scheme[:2]) and path == rest.rstrip("/")
        assert bucket in authority and account.lower() in authority.lower()

    seeds = ["gs://anonymous@b/p/", "azure://c@acct.blob.core.windows.net/p", "abfss://c@acct.dfs.core.windows.net"]
    check_all(mutants(2000, *seeds, "file:///dir", "mem://m/p"), attempt, {"INVALID"})


def test_any_azure_connection_string_opens_or_is_refused(runtime, monkeypatch):
    def attempt(text):
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", text)
        return verdict(opens(lambda: Fs(runtime, "azure://c@acct.blob.core.windows.net")))

    seeds = [f"AccountName=acct;AccountKey={SECRET}AAA;BlobEndpoint=http://127.0.0.1:10000/acct"]
    seeds += [f"BlobEndpoint=http://127.0.0.1/acct;SharedAccessSignature=sv=1&sig={SECRET}"]
    check_all(mutants(500, *seeds), attempt, {"INVALID"})


def test_any_cluster_url_opens_or_is_refused(runtime):
    seeds = ["http://127.0.0.1:8000/base", "http://[::1]:80", "etcd://127.0.0.1:2379,etcd://localhost:2379,[::1]"]
    check_all(mutants(2000, *seeds), lambda url: verdict(opens(lambda: Cluster(runtime, url))), {"INVALID"})


def test_only_a_host_passes_for_one_in_a_queue_url(runtime):
    name = "[0-9A-Za-z][-.0-9A-Z_a-z]*"

    def is_host(host):
        try:
            return bool(ipaddress.IPv6Address(re.fullmatch(rf"\[([^%]*)(%{name})?\]", host)[1]))
        except (TypeError, ValueError):
            return bool(re.fullmatch(rf"\*|{name}", host))

    def attempt(host):
        # Port 0 is refused after the host has been read, so that no connection is made.
        with pytest.raises(FerryError, match="INVALID") as refusal:
            mq.Client(runtime, f"tcp://{host}:0")
        assert ("has a wildcard" in str(refusal.value)) == is_host(host)
        return verdict(is_host(host))

    check_all(mutants(2000, "127.0.0.1", "localhost", "[::1]", "[fe80::1%lo]"), attempt, {"INVALID"})


def test_no_path_leads_out_of_a_folder(runtime, tmp_path):
    for path, content in ("root/a/b", b"inside"), ("a/b", b"outside"), ("b", b"outside"):
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_bytes(content)
    fs = Fs(runtime, f"file://{tmp_path}/root")

    def attempt(path):
        stat = fs.stat(path)
        assert stat.wait() != "OK" or (stat.sizes, os.path.normpath(path)) == ([len(b"inside")], "a/b")
        return stat.wait()

    check_all(mutants(2000, "a/b", "../b", "a/../../a/b", f"{tmp_path}/b"), attempt, {"INVALID", "NOT_FOUND"})


def test_chunk_keys_are_distinct_and_storable_whatever_their_options():
    def attempt(line):
        options = dict(pair.split("=", 1) for pair in line.split("|") if "=" in pair)
        names = Keys(range(4), **options | {"chunk_size": 2, "max_keys": 1000}).names
        assert len(set(names)) == len(names) > 0 and all(0 < len(name.encode()) <= 1024 for name in names)

    seeds = ["model=org/m|world_size=4|worker_id=all|salt=s|group=3", "format=hash|hash=builtin|root=-5"]
    seeds += ["model=m|format=connector|dtype=torch.bfloat16|layers=2|tag=a=b|hash=sha256_cbor|seed=7"]
    check_all(mutants(2000, *seeds), attempt, {"INVALID"})
