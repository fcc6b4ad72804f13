"""The examples, and the C++ wrapper."""

import contextlib
import re
import signal
from pathlib import Path

import pytest

from support.cluster import Cluster
from support.processes import Server, cpp_cases, eventually, example, free_port, run, run_cpp_case


@pytest.mark.parametrize("case", cpp_cases(Path(__file__).parent / "cluster_test.cpp"))
def test_cpp(case):
    run_cpp_case(case)


def start(name, *arguments):
    return Server([example(name), *arguments], lambda: True)


def interrupt(program, number=signal.SIGTERM):
    program.process.send_signal(number)
    assert program.process.wait(60) == 0


def follow_two_workers(url, name, start_store):
    def shown(count):
        eventually(lambda: len(re.findall(r"^(?:join|leave|ready|not ready)", router.output(), re.MULTILINE)) >= count)

    with start("cluster_worker", url, name, "context", "10.0.0.5:8001") as context, start_store():
        eventually(lambda: "registered CONTEXT-10.0.0.5:8001-" in context.output())
        with start("cluster_router", url, name) as router:
            shown(2)
            with start("cluster_worker", url, name, "GENERATION", "[::1]:8002", "--", "worker_id=g") as generation:
                shown(4)
                interrupt(generation)
            shown(6)
            context_id = re.search(r"^registered (.*)", context.output(), re.MULTILINE)[1]
            assert router.output().splitlines() == [
                f"join context 10.0.0.5:8001 {context_id}",
                "not ready",
                "join generation ::1:8002 g",
                "ready",
                "leave generation ::1:8002 g",
                "not ready",
            ]


def test_the_examples_over_http():
    url = f"http://127.0.0.1:{free_port()}"
    follow_two_workers(url, "", lambda: start("cluster_server", url))


def test_the_examples_over_etcd(etcd, name):
    follow_two_workers(etcd.url, name, contextlib.nullcontext)


def test_the_server_example_names_its_port_and_stops_cleanly():
    with start("cluster_server", "http://127.0.0.1:0") as server:
        eventually(lambda: re.fullmatch(r"serving http://127\.0\.0\.1:[1-9]\d+\n", server.output()))
        interrupt(server)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_the_router_example_goes_on_after_busy_and_stops_cleanly(runtime, number):
    server = Cluster.serve(runtime)
    server.set("/trtllm-disagg/c/workers/big", "v" * 2000).ok()
    with start("cluster_router", server.url, "c", "max_reply=1KiB") as router:
        eventually(lambda: "max_reply" in router.output())
        server.delete("/trtllm-disagg/c/workers/big").ok()
        eventually(lambda: "not ready" in router.output())
        interrupt(router, number)


def test_the_examples_explain_bad_arguments():
    for name in "cluster_server", "cluster_worker", "cluster_router":
        assert "usage" in run(example(name), code=2).stderr
    for role, address in ("decode", "a:1"), ("context", "a"), ("context", "a:1x"):
        assert "usage" in run(example("cluster_worker"), "http://127.0.0.1:1", "c", role, address, code=2).stderr
    assert "not redis://" in run(example("cluster_router"), "redis://127.0.0.1:1", "c", code=1).stderr
