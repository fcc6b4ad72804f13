import pytest

from support.kv import Kv


@pytest.fixture
def open_kv(runtime, proxied_store):
    """Opens connectors on the bucket behind the fault proxy."""
    return lambda **options: Kv(runtime, proxied_store.url, **proxied_store.options | {"part_size": "5MiB"} | options)
