"""Fuzz tests for the parsers that Ferry has of its own, through the C ABI.

Others are beside their code: msgpack, LMCache's keys and queue replies in src/mq/protocol/fuzz.rs, and AWS config
files in src/store/s3/config.rs.
"""

import pytest

from support.fuzz import RawServer


@pytest.fixture
def server():
    with RawServer() as server:
        yield server
