import shutil

import pytest

from support.minio import Minio, s3_client


class HostedBucket(Minio):
    """LMCache can address a bucket only as BUCKET.DOMAIN, and tests cannot add to DNS. So here the bucket is named
    127 and the domain is 0.0.1."""

    bucket = "127"

    def __init__(self, folder):
        super().__init__(folder)
        self.host, self.s3 = f"127.0.0.1:{self.port}", s3_client(f"http://localhost:{self.port}")
        self.s3.create_bucket(Bucket=self.bucket)

    def start(self):
        self.env["MINIO_DOMAIN"] = "0.0.1"
        super().start()

    def objects(self):
        return {row["Key"]: row for row in self.s3.list_objects_v2(Bucket=self.bucket).get("Contents", [])}


@pytest.fixture(scope="session")
def hosted_server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hosted")
    with HostedBucket(folder) as server:
        yield server
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def hosted(hosted_server):
    """An empty bucket that LMCache can reach."""
    yield hosted_server
    for key in hosted_server.objects():
        hosted_server.s3.delete_object(Bucket=hosted_server.bucket, Key=key)
