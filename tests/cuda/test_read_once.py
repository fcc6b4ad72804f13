"""A put reads the device once, however often its stores need the bytes, in bounded memory."""

import pytest

from support.abi import Runtime
from support.cuda import DeviceMemory
from support.kv import KIB, MIB, Kv, noise
from support.processes import eventually, first_quick_result


def read_from_the_device(runtime):
    return runtime.metric("ferry_cuda_bytes_total", direction="to_host")


def held(runtime):
    return runtime.metric("ferry_resource_in_use", resource="host_copy")


def test_every_kind_of_store_and_stack(runtime, kv_store):
    data = noise(MIB + 1)
    memory = DeviceMemory(data)
    with Kv(runtime, kv_store.url, **kv_store.options) as kv:
        kv.put({"key": memory.span()}).ok()
        # A store that compresses reads four samples first.
        assert kv.read("key", len(data)) == data and read_from_the_device(runtime) - len(data) in (0, 4 * 4096)
    eventually(lambda: held(runtime) == 0)


@pytest.mark.parametrize(("last", "write"), [("file", "through"), ("file", "behind"), ("disk_cache", "through")])
def test_a_ram_tier_and_the_store_behind_it_share_one_read(request, runtime, ram_folder, last, write):
    store, memory = request.getfixturevalue(f"{last}_store"), DeviceMemory(noise(MIB))
    tier = {"tier.ram": f"cache://{ram_folder}", "tier.ram.max_bytes": "4MiB", "write": write}
    with Kv(runtime, store.url, **store.options, **tier) as kv, Kv(runtime, store.url, **store.options) as behind:
        kv.put({"key": memory.span()}).ok()
        assert eventually(behind.keys) == ["key"]
        assert behind.read("key", MIB) == noise(MIB)
        behind.delete("key").ok()
        assert (kv.read("key", MIB), read_from_the_device(runtime)) == (noise(MIB), MIB)


@pytest.mark.parametrize("kind", ["mem", "tiered"])
def test_a_batch_far_above_the_budget_takes_turns(request, kind):
    store, size, count = request.getfixturevalue(f"{kind}_store"), 100 * KIB, 40
    memory = DeviceMemory(noise(size * count))
    with Runtime(host_copy_budget="256KiB") as runtime, Kv(runtime, store.url, **store.options) as kv:

        def put():
            before = read_from_the_device(runtime)
            kv.put({str(i): memory.span(i * size, size) for i in range(count)}).ok()
            return read_from_the_device(runtime) - before

        # If the machine freezes for a second, those who are waiting give up and read again.
        assert first_quick_result(put, seconds=1) == memory.size
        assert b"".join(kv.read(str(i), size) for i in range(count)) == noise(size * count)
        eventually(lambda: held(runtime) == 0)


@pytest.mark.parametrize("budget", [0, MIB - 1])
def test_an_item_above_the_budget_is_read_twice(file_store, budget):
    memory = DeviceMemory(noise(MIB))
    with Runtime(host_copy_budget=budget) as runtime, Kv(runtime, file_store.url) as kv:
        kv.put({"key": memory.span()}).ok()
        assert (kv.read("key", MIB), read_from_the_device(runtime)) == (noise(MIB), 2 * MIB)


def test_a_stalled_server_that_holds_the_budget_stops_no_other_put(proxied_store, proxy, mem_store):
    memory = DeviceMemory(noise(MIB))
    proxy.rule = lambda exchange: exchange.stall()
    with (
        Runtime(host_copy_budget="1MiB") as runtime,
        Kv(runtime, proxied_store.url, **proxied_store.options, stall_timeout="10m") as slow,
        Kv(runtime, mem_store.url) as kv,
    ):
        stuck = slow.put({"key": memory.span()}, timeout_ms=600_000)
        proxy.await_held(1)
        kv.put({"key": memory.span()}).ok()
        assert (kv.read("key", MIB), held(runtime), read_from_the_device(runtime)) == (noise(MIB), MIB, 3 * MIB)
        stuck.cancel()
        assert stuck.wait() == "CANCELLED"
        eventually(lambda: held(runtime) == 0)
