import uuid

import pytest

from . import Store

KINDS = ["file", "mem"]


@pytest.fixture
def file_store(tmp_path):
    return Store("file", f"file://{tmp_path}/root")


@pytest.fixture
def mem_store():
    return Store("mem", f"mem://{uuid.uuid4().hex}/pre/fix")
