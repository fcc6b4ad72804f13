"""The LMCache plugin against its contract, without LMCache."""

import select
from concurrent.futures import ThreadPoolExecutor

import pytest

from ferry.lmcache import FerryConnector
from support.kv import KIB, Kv, noise
from support.processes import eventually
from support.tokens import names


@pytest.fixture
def connect():
    made = []

    def connect(store, **options):
        made.append(FerryConnector(store.url, **store.options | options))
        return made[-1]

    yield connect
    for connector in made:
        connector.close()


def is_readable(connector, seconds=0):
    poller = select.poll()
    poller.register(connector.event_fd(), select.POLLIN)
    return bool(poller.poll(seconds * 1000))


def outcome(connector, batch):
    """(ok, error, results) of the only batch under way."""
    assert is_readable(connector, 60)
    [(completed, *rest)] = connector.drain_completions()
    assert completed == batch and not is_readable(connector)
    return tuple(rest)


def test_each_key_has_its_own_result(connect, store):
    plugin, keys = connect(store), ["org/m@01000100@0@aa", "org/m@01000100@0@bb", "org/m@01000100@0@cc@salt"]
    first, last = noise(64 * KIB, 1), noise(64 * KIB, 2)
    stored = plugin.submit_batch_set(keys[::2], [memoryview(first), memoryview(bytearray(last)).cast("H")])
    assert outcome(plugin, stored) == (True, "", [True, True])
    assert outcome(plugin, plugin.submit_batch_exists(keys)) == (True, "", [True, False, True])

    buffers = [bytearray(64 * KIB) for _ in keys]
    assert outcome(plugin, plugin.submit_batch_get(keys, buffers)) == (True, "", [True, False, True])
    assert buffers[::2] == [first, last]
    assert outcome(plugin, plugin.submit_batch_delete(keys[:1])) == (True, "", [True])
    assert outcome(plugin, plugin.submit_batch_exists(keys)) == (True, "", [False, False, True])
    assert outcome(plugin, plugin.submit_batch_get([], [])) == (True, "", [])


def test_flatten_serves_a_model_that_is_named_by_its_path(connect, runtime, store):
    plugin, prompt = connect(store, flatten=True), {"tokens": range(256), "model": "/models/../llama/"}
    assert outcome(plugin, plugin.submit_batch_set(names(**prompt), [b"chunk"])) == (True, "", [True])
    assert outcome(plugin, plugin.submit_batch_exists(names(**prompt))) == (True, "", [True])
    assert Kv(runtime, store.url, **store.options).keys() == names(**prompt, format="l2_0.4.7")
    with pytest.raises(TypeError, match="flatten is 'false'"):
        connect(store, flatten="false")


def test_a_chunk_of_another_size_is_not_a_hit(connect, mem_store):
    plugin = connect(mem_store)
    outcome(plugin, plugin.submit_batch_set(["a", "b"], [b"1234", b"12"]))
    ok, error, results = outcome(plugin, plugin.submit_batch_get(["a", "b"], [bytearray(4), bytearray(4)]))
    assert (ok, results) == (False, [True, False]) and "/b" in error


def test_a_failed_store_is_reported_and_logged_once(connect, proxied_store, proxy, caplog):
    proxy.rule = lambda exchange: exchange.fail(403, "AccessDenied")
    plugin = connect(proxied_store)
    for _ in range(2):
        ok, error, results = outcome(plugin, plugin.submit_batch_set(["a"], [b"chunk"]))
        assert (ok, results) == (False, [False]) and "AccessDenied" in error
    # The library's own log comes through ferry.runtime.
    assert ["AccessDenied" in record.message for record in caplog.records if record.module != "runtime"] == [True]


def test_one_failed_key_does_not_cost_a_lookup_its_hits(connect, proxied_store, proxy):
    plugin = connect(proxied_store)
    outcome(plugin, plugin.submit_batch_set(["a"], [b"chunk"]))
    proxy.rule = lambda exchange: exchange.path.endswith("/b") and exchange.fail(403, "AccessDenied")
    ok, error, results = outcome(plugin, plugin.submit_batch_exists(["a", "b"]))
    assert (ok, results) == (True, [True, False]) and "403" in error


def test_a_refused_batch_completes_like_any_other(connect, proxied_store, proxy):
    proxy.rule = lambda exchange: exchange.hold()
    plugin = connect(proxied_store, runtime={"max_requests": 1})
    held = plugin.submit_batch_exists(["a"])
    ok, error, results = outcome(plugin, plugin.submit_batch_exists(["b", "c"]))
    assert (ok, results) == (False, [False, False]) and error.startswith("BUSY")
    proxy.release()
    assert outcome(plugin, held) == (True, "", [False])


def test_close_frees_the_buffers_and_completes_what_was_under_way(connect, proxied_store, proxy):
    proxy.rule = lambda exchange: exchange.stall()
    plugin, buffer = connect(proxied_store), bytearray(KIB)
    batch = plugin.submit_batch_get(["a"], [buffer])
    proxy.await_held()
    with pytest.raises(BufferError):
        buffer.clear()
    plugin.close()
    plugin.close()
    buffer.clear()
    assert [(done.id, done.ok, done.results) for done in plugin.drain_completions()] == [(batch, False, [False])]
    assert plugin.drain_completions() == []
    with pytest.raises(RuntimeError, match="closed"):
        plugin.submit_batch_exists(["a"])


def test_batches_from_many_threads_each_complete_once(connect, mem_store):
    plugin, completed = connect(mem_store), []

    def drained():
        completed.extend(done.id for done in plugin.drain_completions())
        return len(completed) >= 400

    with ThreadPoolExecutor(4) as pool:
        # An empty key is refused at once.
        batches = pool.map(lambda number: plugin.submit_batch_exists(["k" * (number % 5)]), range(400))
        eventually(lambda: is_readable(plugin) and drained())
    assert sorted(completed) == sorted(batches) == sorted(set(completed))


def test_a_misspelt_option_fails_at_the_start(connect, mem_store):
    with pytest.raises(OSError, match="nearest valid one is 'timeout'"):
        connect(mem_store, timeuot="1s")
