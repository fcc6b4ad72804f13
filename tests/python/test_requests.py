"""Waiting, awaiting, errors and logging."""

import asyncio
import datetime
import errno
import gc
import itertools
import logging
import pickle
import re
import threading
from concurrent import futures
from pathlib import Path

import numpy as np
import pytest

import ferry
from ferry import Status
from support.abi import lib
from support.fs import read_tree, write_tree
from support.processes import eventually


def test_every_status_of_the_header_has_its_name():
    names = {number: ferry.ffi.string(lib.ferry_status_name(number)).decode() for number in range(len(Status) + 1)}
    assert {status.value: status.name for status in Status}.items() < names.items()
    assert names[len(Status)] not in Status.__members__ and not hasattr(lib, f"FERRY_{names[len(Status)]}")


def test_results_by_item_and_exceptions_by_status(kv):
    kv.put({"a": b"12345"}).check()
    request = kv.get({"a": bytearray(5), "missing": bytearray(5)})
    assert (request.statuses, request.ok_prefix) == ([Status.OK, Status.NOT_FOUND], 1)
    with pytest.raises(FileNotFoundError) as caught:
        request.check()
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), copy.status, str(copy)) == (ferry.NotFoundError, Status.NOT_FOUND, str(caught.value))
    with pytest.raises(ferry.ConflictError):
        kv.put({"a": b"other"}, create_only=True).check()
    with pytest.raises(ferry.FerryError) as caught:
        kv.get({"a": bytearray(4)}).check()
    assert caught.value.status == Status.SIZE_MISMATCH


def test_mistakes_are_named(runtime, kv):
    with pytest.raises(ValueError, match="max_bites"):
        ferry.Kv("mem://x", runtime=runtime, max_bites=1)
    with pytest.raises(ValueError, match="NUL"):
        ferry.Kv("mem://x\0y", runtime=runtime)
    with pytest.raises(TypeError, match="timeuot"):
        kv.exists(["a"], timeuot=1)
    with pytest.raises(TypeError, match="list of keys"):
        kv.delete("abc")
    with pytest.raises(TypeError, match="fetch"):
        kv.get(["ab"])
    with pytest.raises(TypeError, match="must be a str"):
        kv.put({b"a": b""})
    with pytest.raises(TypeError, match="open one there"):
        pickle.dumps(kv)
    runtime.close()
    with pytest.raises(ferry.FerryError, match="CLOSED"):
        kv.exists(["a"]).check()
    with pytest.raises(ferry.FerryError, match="CLOSED"):
        ferry.Kv("mem://x", runtime=runtime)


def test_options_take_pythons_values(runtime, tmp_path):
    tier = {"ram": {"url": f"cache://{tmp_path}/ram", "max_bytes": 1 << 20}}
    options = {"tier": tier, "timeout": datetime.timedelta(seconds=30), "require_checksum": True, "write": None}
    with ferry.Kv("mem://far", runtime=runtime, **options) as kv:
        kv.put({"a": b"near"}).check()
    assert [entry.size for entry in ferry.Kv(f"cache://{tmp_path}/ram", runtime=runtime).list()] == [4]


def test_timeouts_of_a_wait_and_of_a_request(slow_kv):
    request = slow_kv.get({"a": bytearray(4)})
    assert request.wait(0.12) == Status.PENDING and not request.done()
    with pytest.raises(TimeoutError):
        slow_kv.get({"b": bytearray(4)}, timeout=0.01).check()
    slow_kv.close()
    assert request.done()


@pytest.mark.parametrize("duration", [0.02, np.float32(0.02), "20ms", " 0.02 S", datetime.timedelta(milliseconds=20)])
def test_a_duration_takes_the_same_forms_everywhere(runtime, slow, slow_kv, tmp_path, duration):
    hasty = ferry.Kv(slow.url, runtime=runtime, endpoint=slow.endpoint, region="r", timeout=duration)
    for request in hasty.get({"a": bytearray(4)}), slow_kv.get({"a": bytearray(4)}, timeout=duration):
        with pytest.raises(TimeoutError, match="within 20ms"):
            request.check()
    assert slow_kv.exists(["a"]).wait(duration) == Status.PENDING
    cache = ferry.Kv(f"cache://{tmp_path}/cache", runtime=runtime, max_bytes=1e6, ttl=duration)
    cluster = ferry.Cluster.serve("http://127.0.0.1:0", runtime=runtime)
    cache.put({"a": b"1"}).check(), cluster.set("a", "1", duration).check()
    eventually(lambda: cache.exists(["a"]).wait() == cluster.get("a").wait() == Status.NOT_FOUND)


def test_text_is_never_given_a_unit(runtime, kv):
    with pytest.raises(ValueError, match="timeout is '5', but"):
        kv.exists(["a"], timeout="5")
    with pytest.raises(ValueError, match="timeout is '5', but"):
        ferry.Kv("mem://x", runtime=runtime, timeout="5")
    assert kv.ping(timeout="none").wait() == Status.OK


def test_paths_and_collections_are_options_too(runtime, tmp_path, monkeypatch):
    monkeypatch.chdir(write_tree(tmp_path, {"in/a.x": b"", "in/b.y": b"", "in/c.z": b""}))
    fs = ferry.Fs(Path("store"), runtime=runtime)
    fs.upload("in", exclude={".x", ".y"}).check()
    assert list(read_tree(tmp_path / "store")) == ["c.z"]


def test_a_request_is_no_truth_value(kv):
    with pytest.raises(TypeError, match="ok_prefix"):
        bool(kv.exists(["missing"]))


def test_a_status_is_no_truth_value_and_prints_its_name(kv):
    request = kv.exists(["missing"])
    with pytest.raises(TypeError, match="compare it with Status.OK"):
        all(request.statuses)
    assert (str(request.wait()), f"{Status.OK}", f"{Status.OK:d}") == ("NOT_FOUND", "OK", "0")


def test_a_fetch_tells_a_miss_from_an_empty_chunk_and_gives_one_key_as_data(kv):
    kv.put({"a": b"hit", "empty": b""}).check()
    assert [entry.data for entry in kv.fetch(["a", "missing", "empty"]).entries] == [b"hit", None, b""]
    assert (kv.fetch(["a"]).data, kv.fetch(["a"]).text, kv.fetch(["empty"]).data) == (b"hit", "hit", b"")
    with pytest.raises(FileNotFoundError):
        _ = kv.fetch(["missing"]).data
    with pytest.raises(ValueError, match="look at entries"):
        _ = kv.fetch(["a", "empty"]).text


def test_an_argument_of_the_wrong_type_is_named(kv, fs):
    checkpoint = ferry.Checkpoint(fs)
    cache = ferry.PagedCache([np.zeros((2, 16, 8), np.float16)], dims="bt")
    for message, mistake in {
        "priority must .* not 'high'": lambda: kv.exists(["a"], priority="high"),
        "tokens must .* not 'text'": lambda: ferry.Keys("text", model="m"),
        r"tokens must .* not int64 of the shape \(1, 9\)": lambda: ferry.Keys(np.ones((1, 9), int), model="m"),
        r"blocks must .* not \[\[0\]\]": lambda: cache.offload(kv, ["a"], [[0]]),
        r"Request \w+>: pass its \.text": lambda: checkpoint.save(checkpoint.begin(), {}),
        "rank must be an integer, not '0'": lambda: checkpoint.save(checkpoint.begin().text, {}, rank="0"),
    }.items():
        with pytest.raises(TypeError, match=message):
            mistake()


@pytest.mark.parametrize("tier", [[{"url": "mem://near"}], {"url": "mem://near"}, ["mem://near"], "mem://near"])
def test_a_tier_needs_a_name(runtime, tier):
    with pytest.raises(ValueError, match="dictionary of names"):
        ferry.Kv("mem://far", runtime=runtime, tier=tier)


def test_text_is_a_folder_only_if_it_cannot_be_a_mistyped_url(runtime, tmp_path, monkeypatch):
    monkeypatch.chdir(write_tree(tmp_path, {"in/a": b"1"}) / "in")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert {ferry.Fs(url, runtime=runtime).fetch("a").data for url in (".", "./", "../in", "~/in")} == {b"1"}
    with pytest.raises(ValueError, match="no scheme"):
        ferry.Kv("bucket/kv", runtime=runtime)


def test_a_request_is_a_future(kv, slow_kv):
    stuck, put, miss = slow_kv.get({"a": bytearray(4)}), kv.put({"a": b"1"}), kv.exists(["b"])
    assert set(itertools.islice(futures.as_completed([stuck, put, miss]), 2)) == {put, miss}
    assert futures.wait([stuck, miss], return_when=futures.FIRST_EXCEPTION) == ({miss}, {stuck})
    assert (put.result(), put.exception(), miss.exception().errno) == (put, None, errno.ENOENT)
    with pytest.raises(TimeoutError):
        stuck.result(timeout=0.01)
    assert (stuck.running(), stuck.cancel(), put.cancel()) == (True, True, False)
    with pytest.raises(futures.CancelledError):
        stuck.result()
    assert (stuck.cancelled(), put.cancelled(), repr(put)) == (True, False, "<ferry.Request OK>")

    async def main():
        with pytest.raises(FileNotFoundError):
            await asyncio.wrap_future(kv.exists(["b"]))
        return await asyncio.wrap_future(kv.exists(["a"]))

    assert asyncio.run(main()).sizes == [1]


@pytest.mark.parametrize("how", ["with", "async with", "close", "runtime"])
def test_closing_waits_for_writes_and_for_write_behind(runtime, tmp_path, monkeypatch, how):
    monkeypatch.setattr(ferry.kv, "_PATIENCE_SECONDS", 0.001)
    kv = ferry.Kv(tmp_path, runtime=runtime, write="behind", tier={"near": "mem://near"})
    for key in range(50):
        kv.put({str(key): bytes(1 << 18)})

    async def leave():
        async with kv:
            pass

    if how == "with":
        with kv:
            pass
    else:
        {"async with": lambda: asyncio.run(leave()), "close": kv.close, "runtime": runtime.close}[how]()
    assert len(list(ferry.Kv(tmp_path).list())) == 50


def test_closing_leaves_puts_in_the_cache_while_the_last_store_is_down(runtime, slow, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(ferry.kv, "_PATIENCE_SECONDS", 0.1)
    slow.listener.close()
    tier = {"ram": {"url": f"cache://{tmp_path}/ram", "max_bytes": "1MiB"}}
    with ferry.Kv(slow.url, runtime=runtime, endpoint=slow.endpoint, region="r", write="behind", tier=tier) as kv:
        kv.put({"a": b"1"}).check()
    eventually(lambda: "they wait in tier ram" in caplog.text)
    assert "not finished within" not in caplog.text


def test_a_copy_keeps_its_target_open(runtime, fs, tmp_path):
    fs.write("a", bytes(8 << 20)).check()
    assert fs.copy("a", ferry.Fs(tmp_path / "other", runtime=runtime), "b").check().sizes == [8 << 20]


def test_only_a_failed_write_that_nobody_read_is_logged(kv, slow_kv, caplog):
    kv.put({"a": b"1"}).check()
    kv.put({"a": b"2"}, create_only=True).wait()
    kv.exists(["missing"])
    slow_kv.put({"given up": b""}).cancel()
    with pytest.raises(KeyError), slow_kv:
        slow_kv.put({"a": b"cut short"})
        raise KeyError
    with kv:
        kv.put({"a": b"3"}, create_only=True)
    assert [re.search("never read: (\\w+)", line)[1] for line in caplog.messages] == ["CANCELLED", "CONFLICT"]


def test_other_threads_run_during_a_wait(slow, slow_kv):
    request = slow_kv.get({"a": (room := bytearray(4))})
    threading.Timer(0.1, slow.answer, [b"late"]).start()
    assert (request.wait(), room) == (Status.OK, b"late")


def test_each_callback_runs_once_whenever_it_is_added(slow, slow_kv):
    request, calls = slow_kv.get({"a": bytearray(4)}), []
    for name in "ab":
        request.add_done_callback(lambda done, name=name: calls.append((name, done.statuses)))
    slow.answer(b"late")
    eventually(lambda: len(calls) == 2)
    request.add_done_callback(lambda done: calls.append(("c", done.statuses)))
    assert calls == [(name, [Status.OK]) for name in "abc"]


def test_await_gives_the_request_and_a_cancelled_task_frees_its_buffers(kv, slow_kv):
    async def main():
        puts = await asyncio.gather(*(kv.put({f"k{size}": bytes(size)}) for size in range(50)))
        assert [put.sizes for put in puts] == [[size] for size in range(50)]
        request = slow_kv.get({"a": bytearray(4)})
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(request, 0.05)
        assert request.done() and request.wait() == Status.CANCELLED
        task = asyncio.ensure_future(request := slow_kv.get({"b": bytearray(4)}))
        request.cancel = lambda: None
        for _ in range(5):
            await asyncio.sleep(0)
            task.cancel()
        assert not task.done()
        slow_kv.close()
        await asyncio.wait([task])
        assert task.cancelled()

    asyncio.run(main())


def test_a_wait_that_is_cancelled_before_it_begins_frees_the_buffers_too(slow_kv):
    async def main():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(request := slow_kv.get({"a": (room := bytearray(4))}), 0)
        assert request.done() and request.wait() == Status.CANCELLED
        room.extend(b"free")
        tasks = [asyncio.ensure_future(request := slow_kv.get({"b": bytearray(4)})), asyncio.ensure_future(request)]
        tasks[0].cancel()
        await asyncio.wait(tasks, timeout=30)
        assert tasks[0].cancelled() and tasks[1].result().wait() == Status.CANCELLED

    asyncio.run(main())


def test_asyncio_wait_refuses_a_request_at_once_and_takes_its_task(slow, slow_kv):
    async def main():
        request = slow_kv.get({"a": (room := bytearray(4))})
        with pytest.raises(TypeError, match="use tasks"):
            await asyncio.wait([request], timeout=1)
        threading.Timer(0.1, slow.answer, [b"late"]).start()
        [done], _ = await asyncio.wait([asyncio.create_task(request)])
        assert done.result() is request and room == b"late"

    asyncio.run(main())


def test_the_log_goes_through_logging(caplog):
    caplog.set_level(logging.DEBUG, "ferry")
    with ferry.Runtime() as runtime:
        ferry.Kv("mem://x", runtime=runtime)
        [record, *_] = eventually(lambda: [each for each in caplog.records if "kv option" in each.getMessage()])
    assert (record.name, record.levelno) == ("ferry", logging.DEBUG)
    caplog.set_level(logging.WARNING, "ferry")
    ferry.Runtime().close()


def test_a_request_in_a_cycle_goes_on_when_that_is_collected(runtime, slow):
    room = bytearray(4)
    cycle = [ferry.Kv(slow.url, runtime=runtime, endpoint=slow.endpoint, region="r", timeout="10m").get({"a": room})]
    cycle.append(cycle)
    del cycle
    gc.collect()
    slow.answer(b"late")
    eventually(lambda: room == b"late")


def test_a_finalizer_that_comes_after_a_handles_own_gets_an_error(kv):
    request = kv.ping().check()
    request.__del__()
    kv.__del__()
    assert request.wait() == Status.INVALID
    kv.close()
    with pytest.raises(ferry.InvalidError):
        kv.flush()
