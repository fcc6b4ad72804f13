import pytest

from support import cuda
from support.abi import Runtime
from support.kv import Kv


@pytest.fixture(autouse=True)
def _no_violations():
    before = cuda.count("violations")
    yield
    assert cuda.count("violations") == before


@pytest.fixture
def runtime():
    """With a pool that the tests' transfers overflow."""
    with Runtime(pinned_pool="2MiB") as runtime:
        yield runtime


@pytest.fixture
def kv(runtime, mem_store):
    with Kv(runtime, mem_store.url) as kv:
        yield kv
