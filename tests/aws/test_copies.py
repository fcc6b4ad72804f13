"""Copies inside a bucket, which are signed and encrypted differently from other requests."""

import base64

import pytest

from support.checkpoint import rename
from support.fs import Fs
from support.kv import noise

EXPRESS = "cache--use1-az4--x-s3"


def write_and_move(runtime, url, **options):
    with Fs(runtime, url, **options) as fs:
        fs.write("old name", b"data").ok()
        rename(fs, "old name", "new").ok()
        assert fs.get("new") == b"data"


@pytest.mark.parametrize(
    ("authority", "addressing"), [(EXPRESS, "auto"), (f"{EXPRESS}.s3express-use1-az4.us-east-1.amazonaws.com", "host")]
)
def test_a_copy_in_a_directory_bucket_takes_no_session(aws, aws_hosts, runtime, authority, addressing):
    write_and_move(runtime, f"s3://{authority}", addressing=addressing, sse="AES256", **aws_hosts)
    (copy,) = [served for served in aws.served if served.keys.owner != "session"]
    assert copy.headers["x-amz-copy-source"] == f"{EXPRESS}/old%20name"
    assert copy.headers["x-amz-server-side-encryption"] == "AES256"


def test_a_copy_gives_the_customer_key_for_both_objects(minio_tls, runtime):
    key = base64.b64encode(noise(32)).decode()
    write_and_move(runtime, f"s3://{minio_tls.new_bucket()}", sse_customer_key=key, **minio_tls.options)
