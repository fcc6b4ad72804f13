import pytest

from support.fs import Fs


@pytest.fixture
def fs(runtime, store):
    """Runs the test on every kind of store."""
    with Fs(runtime, store.url, **store.options, part_size="5MiB") as fs:
        yield fs


@pytest.fixture
def mem(runtime, mem_store):
    with Fs(runtime, mem_store.url) as fs:
        yield fs


@pytest.fixture
def s3(runtime, minio, bucket):
    """The bucket of `proxied`, reached directly."""
    with Fs(runtime, f"s3://{bucket}", **minio.options) as fs:
        yield fs


@pytest.fixture
def proxied(runtime, proxied_store):
    with Fs(runtime, proxied_store.url, **proxied_store.options, part_size="5MiB") as fs:
        yield fs


@pytest.fixture
def dest(tmp_path):
    return tmp_path / "deep" / "dest"


@pytest.fixture(autouse=True)
def user_cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("user-cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    return folder
