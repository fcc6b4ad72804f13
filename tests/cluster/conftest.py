import contextlib
import uuid

import pytest

from support.cluster import Cluster
from support.etcd import Etcd
from support.proxy import Proxy, Reply


@pytest.fixture(scope="package")
def etcd(tmp_path_factory):
    """One member that tests share. They keep to their own keys, and leave it running."""
    with Etcd(tmp_path_factory.mktemp("etcd")) as etcd:
        yield etcd


@pytest.fixture
def name():
    return uuid.uuid4().hex


@pytest.fixture
def http_server():
    """Starts servers that reply with the (status, body) from answer(method, target, body, headers). Gives the URL."""

    def start(answer):
        def rule(exchange):
            status, body = answer(exchange.method, exchange.path, exchange.body, exchange.headers)
            exchange.send(Reply(status, body=body))

        return stack.enter_context(Proxy(rule=rule)).endpoint

    with contextlib.ExitStack() as stack:
        yield start


@pytest.fixture(params=["embedded", "http", "polling", "etcd"])
def backend(request):
    return request.param


@pytest.fixture
def store(backend, runtime, request):
    """Each backend in turn. For "polling", a host's server mounts only the five routes that TensorRT-LLM has."""
    if backend == "etcd":
        with Cluster(runtime, request.getfixturevalue("etcd").url, page_size=7) as client:
            yield client
    elif backend == "polling":
        with Cluster.serve(runtime, None, allow_unauthenticated=True) as server:

            def five_routes(method, target, body, headers):
                if target.startswith("/ferry/"):
                    return 404, b'{"detail":"Not Found"}'
                return server.answer(method, target, body, headers["Content-Type"])

            with Cluster(runtime, request.getfixturevalue("http_server")(five_routes), poll_interval="10ms") as client:
                yield client
    else:
        with Cluster.serve(runtime) as server, Cluster(runtime, server.url) as client:
            yield server if backend == "embedded" else client
