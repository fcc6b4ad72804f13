import pytest

from support.abi import Runtime
from support.certs import Authority


@pytest.fixture
def runtime():
    with Runtime() as runtime:
        yield runtime


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("certs"))
