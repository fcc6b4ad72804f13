"""Ctrl-C, exit and multiprocessing, each in an interpreter of its own."""

import re
import sys

import pytest

import ferry
from support import PACKAGE
from support.fs import read_tree, write_tree
from support.processes import run


@pytest.fixture
def program(slow, tmp_path):
    def run_program(source, code=0, stderr=r"\A\Z"):
        head = f"import ferry\nFOLDER = {str(tmp_path)!r}\n"
        head += f"def slow(): return ferry.Kv({slow.url!r}, endpoint={slow.endpoint!r}, region='r', timeout='10m')\n"
        (path := tmp_path / "program.py").write_text(head + source)
        done = run(sys.executable, "-X", "dev", path, env={"PYTHONPATH": PACKAGE}, code=code)
        assert re.search(stderr, done.stderr), done.stderr
        return done.stdout

    return run_program


def test_ctrl_c_ends_a_wait_and_not_the_request(program):
    source = """
import os, signal, threading
signal.signal(signal.SIGINT, signal.default_int_handler)
request = slow().get({"a": bytearray(4)})
try:
    threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
    request.wait()
except KeyboardInterrupt:
    print("interrupted", request.done())
"""
    assert program(source) == "interrupted False\n"


def test_when_check_raises_for_ctrl_c_its_buffers_are_no_longer_written(program):
    source = """
import os, signal, threading
signal.signal(signal.SIGINT, signal.default_int_handler)
kv = slow()
for request in kv.get({"a": bytearray(4)}), kv.put({"b": b"kept"}):
    try:
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        request.check()
    except KeyboardInterrupt:
        print(request.wait(0).name)
        request.cancel()
"""
    assert program(source) == "CANCELLED\nPENDING\n"


def test_exit_with_requests_callbacks_and_daemon_threads_under_way(program):
    source = """
import sys, threading
def churn():
    kv, room = ferry.Kv("mem://x"), bytearray(1 << 16)
    started.set()
    try:
        while True:
            kv.put({"a": room}).add_done_callback(ferry.Request.wait)
            kv.get({"a": bytearray(1 << 16)}).wait()
    except ferry.FerryError:
        pass
started = threading.Event()
threading.Thread(target=churn, daemon=True).start()
started.wait()
slow().get({"dropped": bytearray(1 << 20)})
slow().get({"kept": bytearray(1 << 20)}).add_done_callback(lambda request: print(request.wait().name))
sys.exit(3)
"""
    for _ in range(3):
        assert program(source, code=3, stderr=r"\A(.*never read: CANCELLED.*\n)?\Z") == "CANCELLED\n"


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_children_open_their_own_handles_while_the_parent_has_requests_under_way(program, method):
    source = f"""
import multiprocessing
def put(number):
    return ferry.Kv(f"file://{{FOLDER}}/kv").put({{str(number): bytes(number)}}).check().sizes[0]
if __name__ == "__main__":
    pending, kv = slow().get({{"a": bytearray(4)}}), ferry.Kv(f"file://{{FOLDER}}/kv")
    with multiprocessing.get_context({method!r}).Pool(2) as pool:
        print(pool.map(put, [1, 2, 3]), kv.exists(["1", "2", "3"]).sizes, pending.done())
"""
    assert program(source) == "[1, 2, 3] [1, 2, 3] False\n"


def test_a_forked_child_is_told_not_to_use_its_parents_handles(program):
    source = """
import os, sys
kv = slow()
pending = kv.get({"a": bytearray(4)})
if not os.fork():
    for call in (pending.wait, lambda: kv.exists(["a"]), lambda: ferry.Kv("mem://x", runtime=kv.runtime)):
        try:
            call()
        except ferry.FerryError as error:
            print(error.status.name)
    sys.exit()
print(os.wait()[1])
"""
    assert program(source) == "FORKED\n" * 3 + "0\n"


def test_handles_and_requests_can_be_collected_in_the_middle_of_any_call(program):
    source = """
import gc
gc.collect()
cycle = [slow().get({"a": bytearray(4)}), ferry.Keys([], model="m")]
cycle.append(cycle)
del cycle
with ferry.ffi._lock:
    print(gc.collect() > 0)
"""
    assert program(source) == "True\n"


def test_an_interrupted_read_of_a_buffered_stream_leaves_its_memory_alone(program):
    source = """
fs = ferry.Fs("mem://x")
fs.write("a", bytes(64 << 20)).check()
stream = fs.reader("a")
def interrupted(request, timeout=None):
    requests.append(request)
    raise KeyboardInterrupt
requests, ferry.Request.wait = [], interrupted
try:
    stream.read(48 << 20)
except KeyboardInterrupt:
    print(requests[0].done())
"""
    assert program(source) == "True\n"


@pytest.mark.parametrize("ending", ["", "sys.exit()"])
def test_a_normal_exit_waits_for_writes(program, tmp_path, ending):
    source = f"""
import sys
ferry.Fs(f"{{FOLDER}}/store").upload(f"{{FOLDER}}/tree")
kv = ferry.Kv(f"file://{{FOLDER}}/kv", write="behind", tier={{"near": "mem://near"}})
kv.put({{str(key): bytes(1 << 18) for key in range(50)}})
{ending}
"""
    files = write_tree(tmp_path / "tree", {str(name): bytes(1 << 18) for name in range(50)})
    program(source)
    assert read_tree(tmp_path / "store") == read_tree(files)
    assert len(list(ferry.Kv(tmp_path / "kv").list())) == 50


def test_a_child_of_multiprocessing_waits_for_its_writes_too(program):
    source = """
import multiprocessing
def put():
    ferry.Kv(f"file://{FOLDER}/kv").put({str(key): bytes(1 << 18) for key in range(50)})
(child := multiprocessing.get_context("fork").Process(target=put)).start()
child.join()
print(len(list(ferry.Kv(f"file://{FOLDER}/kv").list())))
"""
    assert program(source) == "50\n"


def test_what_an_exit_loses_is_named(program):
    source = "kept = ferry.Fs('mem://x').upload(FOLDER + '/missing')"
    program(source, stderr="never read: NOT_FOUND.*missing")
    program("slow().put({'a': b'lost'}); raise KeyError", code=1, stderr="KeyError\n.*never read: CANCELLED")
