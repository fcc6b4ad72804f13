"""SeaweedFS, as a second implementation of S3."""

import json
import shutil
import uuid

import botocore.exceptions
import pytest

from .. import tools
from ..minio import ACCESS_KEY, SECRET_KEY, s3_client
from ..processes import Server, accepts, free_port
from . import Store

KINDS = ["seaweedfs"]


class SeaweedFs(Server):
    """It has one bucket, since each costs volumes of its own."""

    bucket = "ferry"

    def __init__(self, folder):
        program = tools.conda("seaweedfs", "seaweedfs=4.18") / "bin" / "weed"
        parts = ["master", "volume", "filer", "s3"]
        ports = {f"{part}.port{kind}": free_port() for part in parts for kind in ["", ".grpc"]}
        self.port = ports["s3.port"]
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.s3 = s3_client(self.endpoint)
        keys = {"accessKey": ACCESS_KEY, "secretKey": SECRET_KEY}
        identity = {"name": "test", "credentials": [keys], "actions": ["Admin"]}
        (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
        flags = ports | {
            "dir": folder,
            "ip": "127.0.0.1",
            "ip.bind": "127.0.0.1",
            "master.peers": "none",
            "master.telemetry": "false",
            "master.volumeSizeLimitMB": 1024,
            "volume.max": 64,
            "volume.minFreeSpace": 0,
            "s3": "true",
            "s3.config": folder / "s3.json",
            "s3.port.iceberg": 0,
            "s3.localSocket": folder / "s3.sock",
            "filer.localSocket": folder / "filer.sock",
        }
        super().__init__([program, "server", *(f"-{name}={value}" for name, value in flags.items())], self._can_store)

    def _can_store(self):
        if not accepts(self.port):
            return False
        try:
            if not self.s3.list_buckets()["Buckets"]:
                self.s3.create_bucket(Bucket=self.bucket)
            # A new server takes its first write at once, and then holds the second for 15 seconds.
            return [self.s3.put_object(Bucket=self.bucket, Key=key, Body=b"yes") for key in ["ready", "steady"]]
        except botocore.exceptions.ClientError:
            return False


@pytest.fixture(scope="session")
def seaweedfs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seaweedfs")
    with SeaweedFs(folder) as server:
        yield server
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def seaweedfs_store(seaweedfs):
    keys = {"access_key_id": ACCESS_KEY, "secret_access_key": SECRET_KEY}
    env = {"AWS_ENDPOINT_URL": seaweedfs.endpoint} | {f"AWS_{name.upper()}": value for name, value in keys.items()}
    url = f"s3://{seaweedfs.bucket}/{uuid.uuid4().hex}"
    return Store("seaweedfs", url, keys | {"endpoint": seaweedfs.endpoint}, env)
