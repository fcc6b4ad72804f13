import shutil

import pytest

from ..minio import DOMAIN, Minio
from ..proxy import Proxy
from . import Store

KINDS = ["s3", "s3_tls_virtual"]


def _serve(tmp_path_factory, authority=None):
    folder = tmp_path_factory.mktemp("minio")
    with Minio(folder, authority) as server:
        yield server
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    yield from _serve(tmp_path_factory)


@pytest.fixture(scope="session")
def minio_tls(tmp_path_factory, authority):
    yield from _serve(tmp_path_factory, authority)


@pytest.fixture
def bucket(minio):
    return minio.new_bucket()


@pytest.fixture
def s3_store(minio, bucket):
    return Store("s3", f"s3://{bucket}/pre/fix", minio.options, minio.client_env)


@pytest.fixture
def s3_tls_virtual_store(minio_tls):
    virtual = {"endpoint": f"https://{DOMAIN}:{minio_tls.port}", "addressing": "virtual", "resolve": "127.0.0.1"}
    return Store("s3_tls_virtual", f"s3://{minio_tls.new_bucket()}", minio_tls.options | virtual, minio_tls.client_env)


@pytest.fixture
def proxy(minio):
    with Proxy(minio.port) as proxy:
        yield proxy


@pytest.fixture
def proxied_store(minio, bucket, proxy):
    """A bucket behind `proxy`, with quick retries, and no hedges to disturb a count of requests."""
    options = minio.options | {"endpoint": proxy.endpoint, "retry_delay": "1ms", "hedge": "false"}
    return Store("s3", f"s3://{bucket}", options, minio.client_env | {"AWS_ENDPOINT_URL": proxy.endpoint})
