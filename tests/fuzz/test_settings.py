"""Options, URLs and names. Nothing here sends a request to an address that it made up."""

import ipaddress
import os
import re
from decimal import Decimal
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
PREFIXED = [("b", 1000), ("ib", 1024), ("i", 1024)]
SIZES = {"": 1, "b": 1} | {p + unit: n ** (i + 1) for i, p in enumerate("kmgtpe") for unit, n in PREFIXED}
MICROS = {"ns": Fraction(1, 1000), "us": 1, "ms": 10**3, "s": 10**6, "m": 6 * 10**7, "min": 6 * 10**7, "h": 36 * 10**8}
MICROS |= {"d": 864 * 10**8, "w": 7 * 864 * 10**8}
TERM = rf"{SPACE}([0-9]+\.?[0-9]*|\.[0-9]+)(e[-+]?[0-9]{{1,3}})?{SPACE}([a-z]*){SPACE}"


def amount(text, units, count=1):
    """What a size or a duration of so many terms means, or None."""
    found = re.fullmatch(rf"{SPACE}(?:\+(?=\S))?{TERM * count}", text.lower())
    terms = [found.groups("")[at : at + 3] for at in range(0, 3 * count, 3)] if found else []
    if not terms or any(unit not in units for *_, unit in terms) or re.search("M(?![a-zA-Z])", text):
        return None
    return sum(Fraction(Decimal(number + power)) * units[unit] for number, power, unit in terms)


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
            is_fraction = re.fullmatch(r"[^kmgtpKMGTP]*\.[^kmgtpKMGTP]*", text)
            assert size is None or not 1 <= size <= 2**30 or len(text) > 25 or is_fraction
            return "INVALID"
        assert size is not None
        if (size := int(size + Fraction(1, 2))) < 2**21:
            store = Cluster.serve(runtime, None, max_value=text)
            store.set("k", b"x" * size).ok()
            with pytest.raises(FerryError, match="max_value"):
                store.set("k", b"x" * (size + 1))

    check_all(mutants(1500, "12", "1.5KiB", " 20 kb ", ".25MiB", "0.001GB", "1Mi", "1.5e3"), attempt, {"INVALID"})


def test_a_duration_is_refused_or_means_what_it_says():
    def attempt(text):
        micros, parsed = amount(text, MICROS), ffi.new("uint64_t *")
        if lib.ferry_duration_parse(c_text(text), parsed) != lib.FERRY_OK:
            assert micros is None or micros > 3650 * MICROS["d"] or len(text) > 25
            return "INVALID"
        meanings = [micros, amount(text, MICROS, 2), 0 if re.fullmatch(r"[-+\s0.]*(e\d+)?[a-zA-Z\s]*", text) else None]
        assert any(micros is not None and abs(micros - parsed[0]) <= 1 for micros in meanings)

    check_all(mutants(1500, "250ms", "1.5 S", "2min", "0", "7d", "10us", "1h30m"), attempt, {"INVALID"})


def test_a_bare_capital_m_is_refused_with_its_cause(runtime):
    for option, cause in ("hit_ttl", "minutes or months"), ("timeout", "minutes or months"), ("part_size", "8MiB"):
        with pytest.raises(FerryError, match=f"INVALID.*{option} is '8M'.*ambiguous.*{cause}"):
            Kv(runtime, "mem://m", **{option: "8M"})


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
