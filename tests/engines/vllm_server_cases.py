"""What an operator and a router see of Ferry in whole `vllm serve` processes. test_adapters.py runs this."""

import json
import re
import socket
from pathlib import Path

from cases import documented, eventually, run_all
from tiny_models import model
from vllm_server import BLOCK, Server

import ferry

DASHBOARD = json.loads((Path(__file__).parents[2] / "deploy" / "grafana-dashboard.json").read_text())
CHUNK = 2 * 2 * BLOCK * 128 * 2


def prompt(seed, blocks=3):
    return [(seed + 7 * position) % 500 for position in range(blocks * BLOCK + 9)]


def as_tier(settings):
    tier = {"type": "FerryTier", "module_path": "ferry.vllm.tier"} | settings
    extra = {"spec_name": "CopyingSpec", "spec_module_path": "vllm_on_cpu", "cpu_bytes_to_use": 16 << 20}
    extra |= {"secondary_tiers": [tier]}
    return {"kv_connector": "OffloadingConnector", "kv_role": "kv_both", "kv_connector_extra_config": extra}


def as_connector(settings):
    transfer = documented("--kv-transfer-config", "FerryConnector")
    return transfer | {"kv_connector_extra_config": settings | {"chunk_tokens": BLOCK}}


def check_events(server, cache):
    router, first, second = server.router, prompt(1), prompt(2)
    server.ask(first)
    server.ask(second, cache_salt="tenant")
    eventually(lambda: len(router.read().blocks["STORAGE"]) == 6)
    assert router.blocks["STORAGE"] == router.blocks["GPU"], router.events
    assert (router.match(first), router.match(second)) == (3, 0)

    # Another process pushes a prompt's tail out, while the engine is idle.
    cache.put({"other": bytes(3 * CHUNK)}).check()
    eventually(lambda: len(router.read().blocks["STORAGE"]) == 5)
    assert [entry.name for entry in cache.list("other")] == ["other"] and len(list(cache.list())) == 6
    cache.delete([entry.name for entry in cache.list()]).check()
    eventually(lambda: not router.read().blocks["STORAGE"])

    # After a reset, what the node takes from the store behind is announced anew.
    for _ in range(2):
        eventually(lambda: json.loads(server.call("reset_prefix_cache?reset_external=true", {}))["success"])
        server.ask(prompt(3, blocks=0))
        eventually(lambda: not router.read().blocks["GPU"] and not router.blocks["STORAGE"])
        server.ask(first)
        eventually(lambda: router.match(first) == 3)


def check_metrics(server, store, load):
    """They must be complete although the engine has gone idle."""
    labels = {"model_name": "tiny", "engine": "0"}
    eventually(lambda: server.metric("ferry_item_bytes_total", operation=load, **labels) == 2 * 3 * CHUNK)
    assert server.metric("ferry_item_bytes_total", operation=store, **labels) == 6 * CHUNK
    requests = server.metric("ferry_requests_total", operation=load)
    assert server.metric("ferry_request_seconds_bucket", operation=load, le="+Inf") == requests >= 2
    assert server.metric("ferry_request_seconds_sum", operation=load) > 0
    samples = server.samples()
    for name, matchers in re.findall(r"(ferry_\w+)\{(.*?)\}", str(DASHBOARD["panels"])):
        wanted = re.findall(r'(\w+)=~?"([^$]*?)"', matchers)
        series = (each.labels for each in samples if each.name == name)
        assert any(all(labels[label] in values.split("|") for label, values in wanted) for labels in series), matchers


def check_all(folder, config, store, load):
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        tiers = {"ram": {"url": f"cache:///dev/shm/{folder.name}", "max_bytes": 8 * CHUNK}}
        tiers["pool"] = {"url": f"valkey://127.0.0.1:{dead.getsockname()[1]}"}
        settings = {"url": f"file://{folder}/far", "tier": tiers, "timeout": "60s", "lookup_timeout": "60s"}
        with Server(model(folder / "model"), config(settings), folder / "log") as server:
            check_events(server, ferry.Kv(tiers["ram"]["url"]))
            check_metrics(server, store, load)
            log = server.log.read_text().partition("Application startup complete")[2]
            assert (
                re.search(r"WARNING [\d-]+ [\d:]+ .* Ferry: tier pool is passed over", log) and "Traceback" not in log
            )


def case_the_tier_shows_its_metrics_events_and_warnings(folder):
    check_all(folder, as_tier, "put", "get")


def case_the_connector_shows_its_metrics_events_and_warnings(folder):
    check_all(folder, as_connector, "offload", "restore")


run_all(globals())
