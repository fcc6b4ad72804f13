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


@pytest.mark.parametrize("product", ["valkey", "redis"])
def test_every_request_works_in_a_slot_that_stays_half_moved(runtime, tmp_path, product):
    with ValkeyCluster(tmp_path, has_replicas=False, product=product) as cluster:
        kv, shard = Kv(runtime, cluster.url, max_attempts=1, ttl="1h"), cluster.shard("s")
        source, target = cluster.primaries[shard], cluster.primaries[shard - 1]
        chunks = {
            f"{{s}}{moved}": noise(300 * KIB, i) for i, moved in enumerate(["", "chunk", "record", "chunk record"])
        }
        kv.put(chunks | {"{s}orphan": b"x"}).ok()
        source.call("DEL", source.record_of("{s}orphan"))
        source.call("SET", "{s}theirs", "abc")
        cluster.begin_move(cluster.slot("s"), source, target)
        for key in list(chunks)[1:]:
            cluster.move_keys(source, target, *[key] * ("chunk" in key), *[source.record_of(key)] * ("record" in key))

        def assert_holds(chunks):
            assert {key: kv.read(key, len(chunk)) for key, chunk in chunks.items()} == chunks
            assert kv.exists(*chunks).sizes == [len(chunk) for chunk in chunks.values()]

        def assert_lacks(*keys):
            assert {*kv.exists(*keys).statuses, *kv.get({key: bytearray(1) for key in keys}).statuses} == {"NOT_FOUND"}

        assert_holds(chunks)
        assert_lacks("{s}new", "{s}orphan")
        created = kv.put(dict.fromkeys([*chunks, "{s}created"], b"c"), flags=lib.FERRY_FLAG_CREATE_ONLY)
        assert created.statuses == ["CONFLICT"] * 4 + ["OK"]
        chunks = {key: key.encode() for key in [*chunks, "{s}new"]}
        kv.put(chunks).ok()
        assert_holds(chunks | {"{s}created": b"c"})
        assert runtime.metric("ferry_kv_reads_total", checksum="unverified") == 0
        assert kv.read("{s}theirs", 3) == b"abc"
        kv.delete(*chunks, "{s}created", "{s}orphan", "{s}theirs").ok()
        assert source.call("DBSIZE") == target.call("DBSIZE") == 0


@pytest.mark.parametrize("moved", ["chunk", "record"])
def test_a_delete_in_a_tier_leaves_one_tombstone_in_a_half_moved_slot(runtime, mem_store, tmp_path, moved):
    with ValkeyCluster(tmp_path, has_replicas=False) as cluster:
        kv, shard = Kv(runtime, mem_store.url, **{"tier.pool": cluster.url}), cluster.shard("s")
        source, target = cluster.primaries[shard], cluster.primaries[shard - 1]
        kv.put({"{s}": b"v"}).ok()
        names = dict(zip(["chunk", "record"], eventually(lambda: sorted(source.call("KEYS", "*"))), strict=True))
        cluster.begin_move(cluster.slot("s"), source, target)
        cluster.move_keys(source, target, names[moved])
        kv.delete("{s}").ok()
        assert source.call("KEYS", "*") + target.call("KEYS", "*") == [names["record"]]
        cluster.finish_move(cluster.slot("s"), source, target)
        assert target.call("GET", names["record"]) == b"deleted"


def test_a_redirection_to_a_dead_server_is_no_outage_of_the_one_that_gave_it(runtime, tmp_path):
    with ValkeyCluster(tmp_path, has_replicas=False) as cluster:
        kv, shard = Kv(runtime, cluster.url, max_attempts=1, breaker_probe_interval="1h"), cluster.shard("s")
        beside = next(key for key in CHUNKS if cluster.shard(key) == shard)
        cluster.begin_move(cluster.slot("s"), cluster.primaries[shard], cluster.primaries[shard - 1])
        kv.ping().ok()
        cluster.primaries[shard - 1].stop()
        assert [kv.put({"{s}": b"v"}).wait() for _ in range(4)] == ["UNAVAILABLE"] * 4
        kv.put({beside: b"v"}).ok()


def test_a_cluster_that_announces_addresses_may_have_a_certificate_for_its_name(runtime, tmp_path, authority):
    certificate, key = authority.issue("named-cluster", "localhost", address="127.0.0.9")
    tls = {"authority": authority, "tls_cert_file": certificate, "tls_key_file": key, "tls_auth_clients": "no"}
    with ValkeyCluster(tmp_path, has_replicas=False, **tls) as cluster:
        port = cluster.primaries[0].tls_port
        kv = Kv(runtime, f"valkeys://localhost:{port}", ca_bundle=authority.bundle)
        kv.put(CHUNKS).ok()
        assert is_whole(kv) and all(node.call("DBSIZE") for node in cluster.primaries)
        by_address = Kv(runtime, f"valkeys://127.0.0.1:{port}", ca_bundle=authority.bundle).ping()
        assert by_address.wait() == "UNAVAILABLE" and "not valid for name" in by_address.errors[0]


def test_an_acl_that_hides_the_slot_map_costs_only_listings(runtime, tmp_path):
    with ValkeyCluster(tmp_path, has_replicas=False) as cluster:
        for node in cluster.nodes:
            node.call("ACL", "SETUSER", "ferry", "on", ">pw", "~*", "+@all", "-cluster")
        kv = Kv(runtime, cluster.url, user="ferry", password="pw")
        kv.put(CHUNKS).ok()
        listing = kv.list()
        assert is_whole(kv) and listing.wait() == "DENIED" and "cluster|slots" in listing.errors[0]


def test_resharding_loses_no_request(runtime, cluster):
    kv, (source, target, _) = Kv(runtime, cluster.url), cluster.primaries
    kv.put(CHUNKS).ok()
    first, *others = [key for key in CHUNKS if cluster.shard(key) == 0]
    slot, size = cluster.slot(first), len(CHUNKS[first])

    # A slot that is half moved: both keys are on the target, which only ASK leads to.
    cluster.begin_move(slot, source, target)
    cluster.move_keys(source, target, first, source.record_of(first))
    kv.put({first: CHUNKS[first]}).ok()
    assert (kv.read(first, size), kv.exists(first).sizes) == (CHUNKS[first], [size])
    assert kv.put({first: b"x"}, flags=lib.FERRY_FLAG_CREATE_ONLY).wait() == "CONFLICT"
    assert runtime.metric("ferry_valkey_redirects_total", kind="ask") >= 4
    cluster.finish_move(slot, source, target)
    assert kv.read(first, size) == CHUNKS[first]

    kv = Kv(runtime, cluster.url)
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
