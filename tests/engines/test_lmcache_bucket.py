"""One bucket, shared with LMCache 0.4.4's real S3Connector. Each side makes its own keys from the tokens."""

import json

import pytest

from support import lmcache
from support.abi import FerryError
from support.compression import real_kv
from support.kv import KIB, MIB, Kv, noise
from support.minio import ACCESS_KEY, DOMAIN, SECRET_KEY
from support.processes import run
from support.tokens import Keys

PROMPT = [token * 7919 % 150_000 for token in range(768)]
NAMING = {
    "format": "connector",
    "hash": "builtin",
    "model": "org/model",
    "world_size": 2,
    "worker_id": 1,
    "dtype": "bfloat16",
    "tag": "user=a/b c+é",
}
BY_HOST = {"addressing": "host", "access_key_id": ACCESS_KEY, "secret_access_key": SECRET_KEY}
SIZES = pytest.mark.parametrize(("size", "in_parts"), [(64 * KIB, False), (3 * MIB, False), (20 * MIB, True)])


def connector(action, hosted, size, folder, tokens):
    command = lmcache.command(lmcache.PEERS / "lmcache_s3.py", action, hosted.host, size, folder, *tokens)
    credentials = {"AWS_ACCESS_KEY_ID": ACCESS_KEY, "AWS_SECRET_ACCESS_KEY": SECRET_KEY}
    return json.loads(run(*command, env=lmcache.environment("0.4.4") | credentials).stdout.splitlines()[-1])


def were_multipart(hosted):
    return ["-" in row["ETag"] for row in hosted.objects().values()]


@SIZES
def test_ferry_finds_and_reads_what_lmcache_wrote(runtime, hosted, tmp_path, size, in_parts):
    for index in range(2):
        (tmp_path / str(index)).write_bytes(noise(size, index))
    assert connector("put", hosted, size, tmp_path, PROMPT[:512]) == [True, True]
    assert were_multipart(hosted) == [in_parts] * 2

    kv, keys = Kv(runtime, f"s3://{hosted.host}", tls=False, **BY_HOST), Keys(PROMPT, **NAMING)
    lookup = kv.exists(*keys.names)
    assert (keys.tokens(lookup.ok_prefix), lookup.sizes) == (512, [size, size, 0])
    assert all(kv.read(keys.names[index], size) == noise(size, index) for index in range(2))


@SIZES
def test_lmcache_finds_and_reads_what_ferry_wrote(runtime, hosted, tmp_path, size, in_parts):
    kv = Kv(runtime, f"s3://{hosted.host}", tls=False, **BY_HOST)
    kv.put({key: noise(size, index) for index, key in enumerate(Keys(PROMPT[:512], **NAMING).names)}).ok()
    assert were_multipart(hosted) == [in_parts] * 2

    assert connector("get", hosted, size, tmp_path, PROMPT) == [True, True, False]
    assert all((tmp_path / str(index)).read_bytes() == noise(size, index) for index in range(2))
    assert not (tmp_path / "2").exists()


def test_lmcache_does_not_take_a_compressed_chunk_for_its_own(runtime, hosted, tmp_path):
    kv = Kv(runtime, f"s3://{hosted.host}", tls=False, compress="true", **BY_HOST)
    kv.put(dict.fromkeys(Keys(PROMPT[:256], **NAMING).names, real_kv(MIB))).ok()
    assert connector("get", hosted, MIB, tmp_path, PROMPT[:256]) == [True] and not (tmp_path / "0").exists()


def test_require_checksum_refuses_only_chunks_that_have_none(runtime, minio, bucket):
    kv = Kv(runtime, f"s3://{bucket}", **minio.options, require_checksum=True)
    minio.s3.put_object(Bucket=bucket, Key="theirs", Body=b"chunk")
    kv.put({"ours": b"chunk"}).ok()
    get = kv.get({"ours": bytearray(5), "theirs": bytearray(5)})
    assert get.statuses == ["OK", "CORRUPT"] and "require_checksum" in get.errors[1]
    with pytest.raises(FerryError, match="INVALID.*needs verify=true"):
        Kv(runtime, "mem://any", require_checksum=True, verify=False)


def test_the_host_form_works_over_tls(runtime, minio_tls):
    bucket = minio_tls.new_bucket()
    trust = {"resolve": "127.0.0.1", "ca_bundle": minio_tls.ca_bundle}
    kv = Kv(runtime, f"s3://{bucket}.{DOMAIN}:{minio_tls.port}", **trust, **BY_HOST)
    kv.put({"org_m@1@0@-ff@half": b"chunk"}).ok()
    assert minio_tls.s3.get_object(Bucket=bucket, Key="org_m@1@0@-ff@half")["Body"].read() == b"chunk"
    assert kv.keys() == ["org_m@1@0@-ff@half"]


def test_the_host_form_without_its_option_names_the_option(runtime):
    with pytest.raises(FerryError, match="INVALID.*addressing=host"):
        Kv(runtime, "s3://127.0.0.1:9000")
