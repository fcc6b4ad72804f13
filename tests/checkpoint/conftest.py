import pytest

from support.fs import Fs


@pytest.fixture
def fs(runtime, store):
    with Fs(runtime, store.url, **store.options, part_size="5MiB") as fs:
        yield fs


@pytest.fixture
def mem(runtime, mem_store):
    """For what does not depend on the store."""
    with Fs(runtime, mem_store.url, part_size="5MiB") as fs:
        yield fs


@pytest.fixture
def proxied(runtime, proxied_store):
    with Fs(runtime, proxied_store.url, **proxied_store.options, part_size="5MiB") as fs:
        yield fs


@pytest.fixture
def direct(runtime, minio, bucket):
    """The bucket of `proxied`, without the proxy."""
    with Fs(runtime, f"s3://{bucket}", **minio.options) as fs:
        yield fs
