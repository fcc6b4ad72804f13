"""Workers and routers."""

import json
import os
import re

import pytest

from support.abi import FerryError, Runtime, captured_log
from support.cluster import CONTEXT, GENERATION, Cluster, Event, Router, Worker
from support.etcd import Etcd
from support.processes import eventually, free_port
from support.proxy import Proxy
from support.relay import Relay


def record(worker_id, port=8001, role=CONTEXT, host="10.0.0.5"):
    return json.dumps({"worker_id": worker_id, "host": host, "port": port, "role": role})


def registered(worker):
    eventually(lambda: worker.status == "OK")
    return worker


@pytest.fixture
def local(runtime):
    return Cluster.serve(runtime, None, allow_unauthenticated=True)


def test_workers_join_and_leave(store, name):
    early = registered(Worker(store, name))
    router = Router(store, name, min_generation=2)
    assert router.ready == (False, False)
    assert router.batch() == [Event(True, CONTEXT, "10.0.0.5", 8001, early.id)]
    assert router.ready == (True, False)
    workers = []
    for port in 1, 2:
        workers.append(Worker(store, name, GENERATION, "::1", port))
        assert router.batch() == [Event(True, GENERATION, "::1", port, workers[-1].id)]
        assert router.ready == (True, port == 2)
    assert workers[0].close() == "OK"
    assert store.value(workers[0].key) is None
    assert router.batch() == [Event(False, GENERATION, "::1", 1, workers[0].id)]
    assert router.ready == (True, False)
    assert workers[0].status == "CLOSED"


def test_a_lost_record_is_written_again(store, name):
    worker = registered(Worker(store, name, heartbeat_interval="20ms"))
    with captured_log() as log:
        store.delete(worker.key).ok()
        assert eventually(lambda: store.value(worker.key)) == record(worker.id)
    assert any("found its key gone" in line for line in log)


def test_the_record_is_exactly_tensorrt_llms(local):
    worker = registered(Worker(local, "", GENERATION))
    assert re.fullmatch(rf"GENERATION-10\.0\.0\.5:8001-\d{{13}}-{os.getpid()}-\d{{3}}", worker.id)
    assert local.listing("") == {f"/trtllm-disagg//workers/{worker.id}": record(worker.id, role=1)}
    odd = registered(Worker(local, "c", host="hôte", worker_id='w"\\/é😀'))
    assert local.value(odd.key) == record('w"\\/é😀', host="hôte")


def test_etcdctl_reads_our_records_and_we_follow_its(runtime, etcd, name):
    store, prefix = Cluster(runtime, etcd.url), f"/trtllm-disagg/{name}/workers"
    router, worker = Router(store, name), registered(Worker(store, name))
    assert etcd.ctl("get", "--prefix", prefix).stdout == f"{prefix}/{worker.id}\n{record(worker.id)}\n"
    assert etcd.json("lease", "timetolive", f"{etcd.lease_of(worker.key):x}")["granted-ttl"] == 10
    assert len(router.take(1)) == 1
    etcd.ctl("put", f"{prefix}/w1", record("w1", 9, GENERATION))
    assert (router.batch(), router.ready) == ([Event(True, GENERATION, "10.0.0.5", 9, "w1")], (True, True))
    etcd.ctl("del", f"{prefix}/w1")
    assert (router.batch(), router.ready) == ([Event(False, GENERATION, "10.0.0.5", 9, "w1")], (True, False))


def test_beats_keep_a_record_and_a_pause_lets_it_go(runtime, etcd, name):
    server = Cluster.serve(runtime)
    stores = server, Cluster(runtime, server.url), Cluster(runtime, etcd.url)
    stores += (Cluster(runtime, etcd.url, shared_lease=True),)
    cases = []
    for n, store in enumerate(stores):
        beating, paused = (registered(Worker(store, f"{name}{n}", port=port, ttl="3s")) for port in (1, 2))
        router = Router(store, f"{name}{n}")
        assert len(router.batch()) == 2
        paused.pause()
        cases.append((router, beating, paused))
    for router, beating, paused in cases:
        assert [(event.joined, event.worker_id) for event in router.batch()] == [(False, paused.id)]
        assert (beating.status, paused.status) == ("OK", "PENDING")
    for router, _, paused in cases:
        paused.pause(False)
        assert [(event.joined, event.worker_id) for event in router.batch()] == [(True, paused.id)]
    # A router can hear of a record before its writer does.
    eventually(lambda: runtime.metric("ferry_cluster_registrations_total") == 3 * len(cases))


def test_a_worker_can_start_before_its_server_and_outlive_it(runtime):
    url = f"http://127.0.0.1:{free_port()}"
    client = Cluster(runtime, url)
    worker = Worker(client, "c", heartbeat_interval="50ms")
    eventually(lambda: worker.status == "UNAVAILABLE")
    for _ in range(2):
        with Cluster.serve(runtime, url) as server:
            assert eventually(lambda: server.value(worker.key)) == record(worker.id)


def test_a_worker_and_a_router_can_start_before_etcd(runtime, tmp_path):
    with Etcd(tmp_path, 1, "--heartbeat-interval=20", "--election-timeout=200") as etcd:
        etcd.members[0].stop()
        store = Cluster(runtime, etcd.url)
        worker, router = Worker(store, "c"), Router(store, "c", report_after=0)
        assert router.next().wait() == "UNAVAILABLE"
        eventually(lambda: worker.status == "UNAVAILABLE")
        etcd.members[0].start()
        assert [event.worker_id for event in router.take(1)] == [worker.id]
        store.close()


def test_a_failed_beat_is_tried_again_within_the_ttl(runtime, local, http_server):
    beats = []

    def flaky(method, target, body, headers):
        if target.startswith("/expire"):
            beats.append(target)
            if len(beats) <= 7:
                return 503, b""
        return local.answer(method, target, body, headers["Content-Type"])

    client = Cluster(runtime, http_server(flaky))
    worker = registered(Worker(client, "c", ttl="2h", heartbeat_interval="1h"))
    # Resuming beats at once, and the interval leaves no chance of a second try other than a retry.
    worker.pause()
    worker.pause(False)
    eventually(lambda: len(beats) >= 8)
    assert worker.status == "OK" and runtime.metric("ferry_cluster_registrations_total") == 1
    worker.close()


def test_close_is_bounded_when_the_store_is_silent(runtime):
    port = free_port()
    with Cluster.serve(runtime, f"http://127.0.0.1:{port}") as server, Relay(port) as relay:
        client = Cluster(runtime, f"http://127.0.0.1:{relay.port}", stall_timeout="1h")
        worker = registered(Worker(client, "c", ttl="1h", close_timeout="100ms"))
        relay.mute()
        with captured_log() as log:
            assert worker.close() == "OK"
        assert any("close_timeout" in line for line in log) and server.value(worker.key)


@pytest.mark.parametrize("scheme", ["http", "etcd"])
def test_releasing_the_runtime_removes_its_workers(runtime, etcd, name, scheme):
    observer = Cluster.serve(runtime) if scheme == "http" else Cluster(runtime, etcd.url)
    with Runtime() as own:
        store = Cluster(own, observer.url)
        workers = [registered(Worker(store, name, ttl="1h")), Worker(store, name, port=2, ttl="1h")]
    assert observer.listing(f"/trtllm-disagg/{name}/") == {}
    assert {worker.status for worker in workers} == {"CLOSED"}


def test_a_restart_on_the_same_address_does_not_lose_the_live_worker(local):
    prefix, router = "/trtllm-disagg/c/workers/", Router(local, "c", min_context=2)
    old, new = (Event(True, CONTEXT, "10.0.0.5", 8001, worker_id) for worker_id in ("old", "new"))
    local.set(prefix + "old", record("old")).ok()
    assert router.take(1) == [old]
    local.set(prefix + "new", record("new")).ok()
    assert (router.batch(), router.ready[0]) == ([old._replace(joined=False), new], False)
    local.delete(prefix + "old").ok()
    local.set(prefix + "other", record("other", 2)).ok()
    assert ([event.worker_id for event in router.batch()], router.ready[0]) == (["other"], True)
    local.set(prefix + "new", record("new", 3, GENERATION)).ok()
    assert router.batch() == [new._replace(joined=False), new._replace(port=3, role=GENERATION)]
    assert router.ready == (False, True)


def write_records(store, *worker_ids):
    for worker_id in worker_ids:
        store.set(f"/trtllm-disagg/c/workers/{worker_id}", record(worker_id)).ok()


def remove_record(store, worker_id):
    store.delete(f"/trtllm-disagg/c/workers/{worker_id}").ok()


def moves(router):
    return [(event.joined, event.worker_id) for event in router.batch()]


def started_at(ms, role="CONTEXT"):
    return f"{role}-10.0.0.5:8001-{ms}-42-007"


@pytest.mark.parametrize("dead, live", [("old", "new"), (started_at(1), started_at(2))])
def test_a_superseded_record_does_not_come_back(local, dead, live):
    write_records(local, dead)
    router = Router(local, "c")
    assert moves(router) == [(True, dead)]
    write_records(local, live)
    assert moves(router) == [(False, dead), (True, live)]
    remove_record(local, live)
    assert (moves(router), router.ready[0]) == ([(False, live)], False)


@pytest.mark.parametrize("dead", [started_at(1), started_at(9), started_at(1, "GENERATION")])
def test_a_late_router_picks_the_worker_that_started_last(local, dead):
    live = started_at(10)
    write_records(local, dead, live)
    router = Router(local, "c")
    assert moves(router) == [(True, live)]
    remove_record(local, live)
    assert moves(router) == [(False, live)]


@pytest.mark.parametrize("dead, live, late", [("z", "a", True), (started_at(2), started_at(1), False)])
def test_a_live_worker_that_was_taken_for_the_older_joins_when_the_other_lapses(local, dead, live, late):
    write_records(local, dead, *[live] * late)
    router = Router(local, "c")
    assert moves(router) == [(True, dead)]
    write_records(local, live)
    remove_record(local, dead)
    assert moves(router) == [(False, dead), (True, live)]


def test_close_leaves_the_record_of_a_successor(store, name):
    old, new = (registered(Worker(store, name, port=port, worker_id="w", ttl="1h")) for port in (1, 2))
    assert old.close() == "OK"
    assert store.value(new.key) == record("w", 2)
    assert new.close() == "OK"
    assert store.value(new.key) is None


def test_bad_records_are_passed_over(runtime, local):
    prefix, router = "/trtllm-disagg/c/workers/", Router(local, "c")
    assert router.batch() == []
    bad = (
        "",
        "{",
        "{}",
        record("else"),
        record("w", 0),
        record("w", 70000),
        record("w", role=2),
        record("w", host="a/b"),
    )
    for value in bad:
        local.set(prefix + "w", value).ok()
    local.set("/trtllm-disagg/c/workers-meta/w", record("w")).ok()
    local.set(prefix + "good", record("good", 2)[:-1] + ', "later": 1}').ok()
    assert [event.worker_id for event in router.batch()] == ["good"]
    assert runtime.metric("ferry_cluster_bad_records_total") == len(bad)
    local.set(prefix + "good", "spoilt").ok()
    assert [(event.joined, event.worker_id) for event in router.batch()] == [(False, "good")]


@pytest.mark.parametrize(
    "arguments, cause",
    [
        ({"role": 2}, "role is 2"),
        ({"host": ""}, "not a host"),
        ({"host": "http://a"}, "not a host"),
        ({"port": 0}, "port"),
        ({"port": 65536}, "port"),
        ({"worker_id": ""}, "id must not be empty"),
        ({"ttl": "2s", "heartbeat_interval": "2s"}, "below the ttl of 2s"),
    ],
)
def test_a_bad_worker_is_refused(local, arguments, cause):
    with pytest.raises(FerryError, match=f"INVALID.*{cause}"):
        Worker(local, "c", **arguments)


def test_a_heartbeat_does_not_wait_behind_other_calls(runtime):
    port = free_port()
    with Cluster.serve(runtime, f"http://127.0.0.1:{port}"), Proxy(port) as proxy:
        proxy.rule = lambda exchange: exchange.method == "DELETE" and "stuck" in exchange.path and exchange.hold()
        with Cluster(runtime, proxy.endpoint, max_connections=1, timeout="none", stall_timeout="1h") as client:
            stuck = client.delete("stuck")
            proxy.await_held()
            registered(Worker(client, "c"))
            assert stuck.wait(0) == "PENDING"
