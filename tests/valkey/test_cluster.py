"""A cluster that is resharded, frozen, killed and failed over while it is in use."""

import collections
import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.abi import lib
from support.kv import KIB, Kv, noise
from support.processes import eventually
from support.valkey import ValkeyCluster

CHUNKS = {f"chunk-{i}": noise(300 * KIB if i % 4 == 0 else 2 * KIB, i) for i in range(24)}


@pytest.fixture
def cluster(tmp_path):
    with ValkeyCluster(tmp_path) as cluster:
        yield cluster


def read_all(kv, **settings):
    """Each chunk's status. One that is OK has had every byte checked."""
    buffers = {key: bytearray(len(chunk)) for key, chunk in CHUNKS.items()}
    statuses = dict(zip(CHUNKS, kv.get(buffers, **settings).statuses, strict=True))
    assert all(buffers[key] == CHUNKS[key] for key, status in statuses.items() if status == "OK")
    return statuses


def is_whole(kv):
    return set(read_all(kv).values()) == {"OK"}


@contextlib.contextmanager
def under_load(kv):
    """Puts, looks up and gets every chunk, again and again. Yields the count of each key and status."""
    seen, is_over = collections.Counter(), []

    def work():
        while not is_over:
            for request in kv.put(CHUNKS), kv.exists(*CHUNKS):
                seen.update(zip(CHUNKS, request.statuses, strict=True))
            seen.update(read_all(kv).items())

    with ThreadPoolExecutor() as pool:
        running = pool.submit(work)
        try:
            eventually(lambda: seen or running.done())
            yield seen
        finally:
            is_over.append(True)
            running.result()


def test_a_lookup_of_128_keys_is_one_pipeline_for_each_shard(runtime, valkey_cluster_store):
    kv, keys = Kv(runtime, valkey_cluster_store.url, **valkey_cluster_store.options), [f"k{i}" for i in range(128)]
    kv.put({key: b"x" for key in keys[:100]}).ok()
    kv.list().ok()
    before = runtime.metric("ferry_valkey_pipelines_total")
    assert kv.exists(*keys).ok_prefix == 100
    assert runtime.metric("ferry_valkey_pipelines_total") - before == 3


@pytest.mark.parametrize("moved", ["chunk", "record"])
def test_a_chunk_whose_keys_are_apart_in_a_resharding_has_lost_neither(runtime, cluster, moved):
    kv, shard = Kv(runtime, cluster.url), cluster.shard("k")
    source, target = cluster.primaries[shard], cluster.primaries[shard - 1]
    kv.put({"k": b"old"}).ok()
    cluster.begin_move(cluster.slot("k"), source, target)
    cluster.move_keys(source, target, "k" if moved == "chunk" else source.record_of("k"))
    assert (kv.exists("k").wait(), kv.put({"k": b"new"}, flags=lib.FERRY_FLAG_CREATE_ONLY).wait()) == ("OK", "CONFLICT")


def test_resharding_loses_no_request(runtime, cluster):
    kv, (source, target, _) = Kv(runtime, cluster.url, max_attempts=100, retry_delay="1ms"), cluster.primaries
    kv.put(CHUNKS).ok()
    first, *others = [key for key in CHUNKS if cluster.shard(key) == 0]
    slot, size = cluster.slot(first), len(CHUNKS[first])

    # A slot that is half moved: both keys are on the target, which only ASK leads to.
    cluster.begin_move(slot, source, target)
    cluster.move_keys(source, target, first, source.record_of(first))
    kv.put({first: CHUNKS[first]}).ok()
    assert (kv.read(first, size), kv.exists(first).sizes) == (CHUNKS[first], [size])
    assert kv.put({first: b"x"}, flags=lib.FERRY_FLAG_CREATE_ONLY).wait() == "CONFLICT"
    assert runtime.metric("ferry_valkey_redirects_total", kind="ask") == 4
    cluster.finish_move(slot, source, target)
    assert kv.read(first, size) == CHUNKS[first]

    kv = Kv(runtime, cluster.url, max_attempts=100)
    with under_load(kv) as seen:
        for slot in map(cluster.slot, others):
            cluster.begin_move(slot, source, target)
            cluster.finish_move(slot, source, target)
    assert {status for _, status in seen} == {"OK"} and source.call("DBSIZE") == 0
    assert is_whole(kv)
    eventually(lambda: sorted(kv.keys()) == sorted(CHUNKS))
    assert runtime.metric("ferry_valkey_redirects_total", kind="moved") > 0
    assert runtime.metric("ferry_kv_reads_total", checksum="unverified") == 0


def test_a_frozen_or_dead_shard_costs_only_its_own_keys_until_its_replica_takes_over(runtime, cluster):
    kv = Kv(runtime, cluster.url, retry_delay="5ms", breaker_probe_interval="50ms", stall_timeout="10min")
    kv.put(CHUNKS).ok()
    shards = {key: cluster.shard(key) for key in CHUNKS}
    eventually(lambda: [n.call("DBSIZE") for n in cluster.replicas] == [n.call("DBSIZE") for n in cluster.primaries])

    def failing(statuses):
        return {shards[key] for key, status in statuses if status != "OK"}

    # The URL's first host. No deadline is needed: a probe finds that it is silent.
    with under_load(kv) as seen, cluster.primaries[0].frozen():
        assert failing(read_all(kv).items()) == {0}
        assert failing(read_all(Kv(runtime, cluster.url), timeout_ms=500).items()) >= {0}
        kv.ping().ok()
        cluster.replicas[0].call("CLUSTER", "FAILOVER", "FORCE")
        eventually(lambda: is_whole(kv), 90)
    assert failing(seen) == {0}
    eventually(lambda: cluster.primaries[0].info("role") == "slave" and is_whole(kv), 90)

    with under_load(kv) as seen:
        cluster.primaries[1].stop()
        assert failing(read_all(kv).items()) == {1}
        cluster.replicas[1].call("CLUSTER", "FAILOVER", "FORCE")
        eventually(lambda: is_whole(kv), 90)
    assert failing(seen) <= {1}
    eventually(lambda: is_whole(kv) and runtime.metric("ferry_kv_breakers_open") == 0, 90)


def test_a_planned_failover_loses_no_request(runtime, cluster):
    kv = Kv(runtime, cluster.url, max_attempts=100, breaker_failures=0)
    kv.put(CHUNKS).ok()
    with under_load(kv) as seen:
        for replica in cluster.replicas[:2]:
            replica.call("CLUSTER", "FAILOVER")
            eventually(lambda replica=replica: replica.info("role") == "master", 90)
    assert {status for _, status in seen} == {"OK"} and is_whole(kv)
