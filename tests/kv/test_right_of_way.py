"""Bulk work on one handle gives way to KV gets on another."""

import contextlib

import pytest

from support.abi import Runtime, lib
from support.fs import Fs
from support.kv import MIB, Kv, noise
from support.processes import eventually

WEIGHTS = noise(MIB)
BULK = lib.FERRY_PRIORITY_BULK


@pytest.fixture
def runtime():
    with Runtime(bulk_rate="1MiB") as runtime:
        yield runtime


@pytest.fixture
def fs(runtime, s3_store):
    fs = Fs(runtime, s3_store.url, **s3_store.options)
    fs.put({"weights": WEIGHTS})
    return fs


@pytest.fixture
def held_get(runtime, proxied_store, proxy):
    """A KV get that stays under way until the block ends."""

    @contextlib.contextmanager
    def hold(**settings):
        kv, chunk = Kv(runtime, proxied_store.url, **proxied_store.options, stall_timeout="5min"), bytearray(5)
        kv.put({"chunk": b"chunk"}).ok()
        proxy.rule = lambda exchange: exchange.hold()
        get = kv.get({"chunk": chunk}, **settings)
        proxy.await_held()
        yield
        proxy.release()
        get.ok()
        assert chunk == b"chunk"

    return hold


def read(fs, priority):
    assert fs.fetch("weights", priority=priority).ok().data == WEIGHTS


def write(fs, priority):
    fs.write("copy", WEIGHTS, priority=priority).ok()
    assert fs.get("copy") == WEIGHTS


def pauses(runtime):
    return runtime.metric("ferry_store_bulk_pauses_total")


@pytest.mark.parametrize("move", [read, write])
def test_bulk_work_slows_for_a_get_and_still_finishes(runtime, fs, held_get, move):
    with held_get():
        # Only a transfer that is quicker than the rate has to pause.
        eventually(lambda: move(fs, BULK) or pauses(runtime))
    before = pauses(runtime)
    move(fs, BULK)
    assert pauses(runtime) == before


@pytest.mark.parametrize("get, other", [(lib.FERRY_PRIORITY_GET, BULK - 1), (lib.FERRY_PRIORITY_GET + 1, BULK)])
def test_other_priorities_neither_pause_nor_cause_a_pause(runtime, fs, held_get, get, other):
    with held_get(priority=get):
        read(fs, other)
        write(fs, other)
    assert pauses(runtime) == 0


def test_a_paused_upload_can_be_cancelled(runtime, fs, held_get):
    with held_get():
        upload = fs.write("large", bytes(64 * MIB), priority=BULK)
        eventually(lambda: pauses(runtime))
        upload.cancel()
        assert upload.wait() == "CANCELLED"
    assert fs.names() == ["weights"]


def test_a_get_does_not_slow_the_bulk_work_whose_connection_it_waits_for(runtime, proxied_store, proxy):
    kv = Kv(runtime, proxied_store.url, **proxied_store.options, max_connections=1)
    kv.put({"weights": WEIGHTS, "chunk": b"chunk"}).ok()
    proxy.rule = lambda exchange: exchange.hold()
    bulk = kv.get({"weights": bytearray(MIB)}, priority=BULK)
    proxy.await_held()
    get = kv.get({"chunk": bytearray(5)})
    eventually(lambda: runtime.metric("ferry_resource_waiters", resource="connections"))
    proxy.release()
    bulk.ok(), get.ok()
    assert pauses(runtime) == 0
