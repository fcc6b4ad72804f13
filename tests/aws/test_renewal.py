"""Credentials over time, and from the host."""

import threading
import time
from pathlib import Path

import pytest

from support.abi import NULL, Runtime, c_text, check, ffi, lib, text
from support.kv import MIB, Kv, noise
from support.processes import cpp_cases, eventually, run_cpp_case
from support.proxy import Reply


@pytest.fixture
def kv(aws, open_kv, setenv):
    setenv(AWS_CONTAINER_CREDENTIALS_FULL_URI=f"{aws.endpoint}/agent", AWS_CONTAINER_AUTHORIZATION_TOKEN="first-token")
    with open_kv(max_connections=2, retry_delay="50ms") as kv:
        yield kv


def at_agent(action):
    return lambda exchange: exchange.path == "/agent" and action(exchange)


def lasting_longer_on_the_server(aws, seconds):
    """Ferry is told of a short life, but a slow test is not refused for it."""
    aws.lifetime = seconds

    def extend(_):
        for keys in list(aws.keys.values()):
            keys.expires = None

    return extend


def test_opening_asks_nobody_and_a_batch_shares_one_fetch(aws, kv):
    assert aws.seen == []
    kv.put({f"k{i}": b"v" for i in range(20)}).ok()
    assert aws.issued_to("container") == 1


def test_renewal_needs_no_request_and_ends_with_the_handle(aws, runtime, kv):
    aws.before = lasting_longer_on_the_server(aws, 0.2)
    kv.put({"k": b"v"}).ok()
    eventually(lambda: runtime.metric("ferry_s3_renewals_total", kind="credentials", result="ok") >= 3)
    kv.read("k", 1)
    assert aws.served[0].keys != aws.served[-1].keys
    kv.close()
    renewals = runtime.metric("ferry_s3_renewals_total")
    time.sleep(0.5)
    assert runtime.metric("ferry_s3_renewals_total") == renewals


def test_requests_go_on_while_a_renewal_fails_and_then_hangs(aws, kv):
    aws.lifetime, troubles = 12, iter([lambda exchange: exchange.send(Reply(500))])
    kv.put({"k": b"v"}).ok()
    aws.before = at_agent(lambda exchange: next(troubles, type(exchange).stall)(exchange))
    aws.await_held()
    assert (kv.read("k", 1), aws.issued_to("container")) == (b"v", 1)


def test_credentials_may_expire_in_mid_transfer(aws, kv):
    data = noise(21 * MIB)
    steps = {("part", 1), ("complete", 0), ("GET", 4)}
    aws.before = lambda exchange: (exchange.step, exchange.number) in steps and aws.expire("container")
    kv.put({"k": data}).ok()
    uploaded_with = aws.issued_to("container")
    assert kv.read("k", len(data)) == data
    assert aws.issued_to("container") > uploaded_with >= 3


def test_an_expired_token_is_noticed_without_an_error_body(aws, kv):
    kv.put({"k": b"v"}).ok()
    aws.expire("container")
    kv.exists("k").ok()


def test_a_busy_source_is_retried_and_a_dead_one_is_unavailable(aws, kv):
    aws.before = at_agent(lambda exchange: exchange.number == 0 and exchange.send(Reply(429)))
    kv.put({"k": b"v"}).ok()
    aws.expire("container")
    aws.before = at_agent(lambda exchange: exchange.send(Reply(503)))
    request = kv.get({"k": bytearray(1)})
    assert request.wait() == "UNAVAILABLE" and "ExpiredToken" in request.errors[0] and "container" in request.errors[0]
    aws.before = None
    eventually(lambda: kv.exists("k").wait() == "OK")


def test_credentials_that_only_look_expired_are_tried(aws, kv):
    aws.before = lasting_longer_on_the_server(aws, -300)
    kv.put({f"k{i}": b"v" for i in range(5)}).ok()
    assert aws.issued_to("container") == 1


def test_a_timeout_and_a_close_do_not_wait_for_a_silent_source(aws, kv):
    aws.before = at_agent(lambda exchange: exchange.stall())
    waiting = kv.exists("k")
    aws.await_held()
    assert kv.exists("k", timeout_ms=50).wait() == "TIMEOUT"
    assert (kv.close(), waiting.wait()) == ("OK", "CANCELLED")


class Host:
    """A credentials callback. `answer` gives keys or a status."""

    def __init__(self, runtime, answer):
        self.urls, self.threads, self.destroyed = [], set(), 0

        @ffi.callback("ferry_credentials_fn")
        def provide(_user, url, out):
            self.urls.append(text(url))
            self.threads.add(Path("/proc/thread-self/comm").read_text().strip())
            if isinstance(keys := answer(), int):
                return keys
            strings = map(c_text, [keys.id, keys.secret, keys.token])
            return lib.ferry_credentials_set(out, *strings, int((keys.expires or 0) * 1000))

        @ffi.callback("ferry_destroy_fn")
        def destroy(_user):
            self.destroyed += 1

        runtime.callbacks = provide, destroy
        check(lib.ferry_runtime_set_credentials(runtime.c, provide, NULL, destroy))


def test_the_host_outranks_variables_and_is_asked_again(aws, runtime, open_kv, setenv):
    setenv(**aws.issue("variables").variables)
    host = Host(runtime, lambda: aws.issue("host", temporary=True))
    with open_kv("s3://bucket/prefix") as kv:
        kv.put({"k": b"v"}).ok()
        aws.expire("host")
        check(lib.ferry_runtime_set_credentials(runtime.c, NULL, NULL, NULL))
        assert (kv.read("k", 1), host.destroyed) == (b"v", 0)
    assert (host.urls, host.threads, aws.signers) == (["s3://bucket/prefix"] * 2, {"ferry-keys"}, {"host"})
    eventually(lambda: host.destroyed == 1)


def test_the_host_may_decline_and_options_outrank_it(aws, runtime, open_kv, setenv):
    setenv(**aws.issue("variables").variables)
    host = Host(runtime, lambda: lib.FERRY_NOT_FOUND)
    for options in ({}, aws.issue("options").options):
        open_kv(**options).put({"k": b"v"}).ok()
    assert ([served.keys.owner for served in aws.served], len(host.urls)) == (["variables", "options"], 1)


@pytest.mark.parametrize(
    ("code", "status", "cause"),
    [
        (lib.FERRY_OK, "DENIED", "no call of ferry_credentials_set"),
        (lib.FERRY_IO, "DENIED", "it gave IO"),
        (-7, "DENIED", "an unknown status"),
        (lib.FERRY_TIMEOUT, "UNAVAILABLE", "it gave TIMEOUT"),
    ],
)
def test_a_host_that_fails_is_named(aws, runtime, open_kv, setenv, code, status, cause):
    setenv(**aws.issue("variables").variables)
    Host(runtime, lambda: code)
    request = open_kv().exists("k")
    assert request.wait() == status and "the host's callback: " in request.errors[0] and cause in request.errors[0]


def test_an_empty_key_from_the_host_is_refused(aws, runtime, open_kv):
    keys = aws.issue("host")
    keys.secret = ""
    Host(runtime, lambda: keys)
    assert "it gave INVALID" in open_kv().exists("k").errors[0]


@pytest.mark.parametrize("are_new_each_time", [False, True])
def test_keys_that_stay_refused_do_not_flood_their_source(aws, runtime, open_kv, are_new_each_time):
    keys = aws.issue("host")
    aws.before = lambda _: aws.keys.clear()
    host = Host(runtime, lambda: aws.issue("host") if are_new_each_time else keys)
    request = open_kv(max_connections=1).get({f"k{i}": bytearray(1) for i in range(100)})
    assert request.wait() == "DENIED" and "InvalidAccessKeyId" in request.errors[0]
    assert 2 <= len(host.urls) < 30


def test_a_slow_host_holds_up_only_its_own_handle_and_close_waits_for_it(aws):
    entered, leave = threading.Event(), threading.Event()
    with Runtime(io_threads=1, callback_threads=1, file_threads=1) as runtime:
        host = Host(runtime, lambda: (entered.set(), leave.wait(), lib.FERRY_DENIED)[-1])
        with Kv(runtime, "s3://bucket") as kv, Kv(runtime, "s3://bucket", **aws.issue("user").options) as other:
            request = kv.exists("k")
            assert entered.wait(60)
            other.put({"k": b"v"}, on_done=lambda _: None).ok()
            closing = threading.Thread(target=kv.close)
            closing.start()
            assert request.wait() == "CANCELLED"
            closing.join(0.1)
            was_waiting = closing.is_alive()
            leave.set()
            closing.join()
    assert was_waiting
    eventually(lambda: host.destroyed == 1)


@pytest.mark.parametrize("case", cpp_cases(Path(__file__).with_name("credentials_test.cpp")))
def test_cpp(aws, case):
    keys = aws.issue("host")
    run_cpp_case(case, URL="s3://bucket", ID=keys.id, SECRET=keys.secret)
    assert aws.signers == {"host"}
