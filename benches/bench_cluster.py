"""Cluster storage: the embedded server beside nginx, the cost of expiry, and the delay of a remote watch."""

import functools
import os
import tempfile
from pathlib import Path

from harness import Figures, compile_program, figures, report, take_turns
from origin import CLIENT_CPU, ORIGIN_CPU
from support.etcd import Etcd
from support.nginx import Nginx
from support.processes import Server, accepts, example, free_port

REQUESTS = 100_000
# How each reply must end. nginx sends one of the same length as Ferry's.
ENDINGS = {"set": '{"result":true}', "get": '0}"}'}
FIXED_VALUE = (
    r'{"result":"{\\"worker_id\\": \\"w99999\\", \\"host\\": \\"10.0.0.5\\", \\"port\\": 8001, \\"role\\": 0}"}'
)


def ferry_server(port: int) -> Server:
    return Server([example("cluster_server"), f"http://127.0.0.1:{port}"], lambda: accepts(port))


def threads(server: Server) -> list[Path]:
    return list(Path(f"/proc/{server.process.pid}/task").iterdir())


def cpu_seconds(server: Server) -> float:
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads(server)) / 1e9


def load(server: Server, port: int, op: str) -> Figures:
    arguments = {"op": op, "port": port, "count": REQUESTS, "connections": 64, "expect": ENDINGS[op], "cpu": CLIENT_CPU}
    program, began = compile_program("cluster/http_load.cpp"), cpu_seconds(server)
    rate = figures(program, *(f"{name}={value}" for name, value in arguments.items()))
    return rate | {"cpu_us": (cpu_seconds(server) - began) / REQUESTS * 1e6}


def routes(folder: Path) -> None:
    our_port, peer_port = free_port(), free_port()
    fixed = f"""server {{
        listen 127.0.0.1:{peer_port}; default_type application/json;
        location = /set {{ return 200 '{ENDINGS["set"]}'; }}
        location = /get {{ return 200 '{FIXED_VALUE}'; }}
    }}"""
    with ferry_server(our_port) as server, Nginx(folder / "nginx", peer_port, fixed, [ORIGIN_CPU]) as nginx:
        for thread in threads(server):
            os.sched_setaffinity(int(thread.name), [ORIGIN_CPU])
        # The sets make the keys that the gets read.
        for op in "set", "get":
            ours, peer = take_turns(
                functools.partial(load, server, our_port, op), functools.partial(load, nginx, peer_port, op), rounds=3
            )
            report(f"/{op}", "requests/s", ours["per_s"], "nginx", peer["per_s"], at_least=0.5)
            report(f"/{op}", "server CPU us/request", ours["cpu_us"], "nginx", peer["cpu_us"])


def store_load(*arguments: str) -> "functools.partial[Figures]":
    return functools.partial(figures, compile_program("cluster/store_load.cpp"), *arguments)


def expiry() -> None:
    many, few = take_turns(store_load("op=expiry", "live=100000"), store_load("op=expiry", "live=10000"), rounds=9)
    report("Expiry beside 100,000 keys", "CPU us/key", many["cpu_us"], "beside 10,000", few["cpu_us"], at_most=1.5)


def watch(folder: Path) -> None:
    port = free_port()
    with ferry_server(port), Etcd(folder / "etcd") as etcd:
        ours, peer = take_turns(
            store_load("op=watch", f"url=http://127.0.0.1:{port}", "count=3000"),
            store_load("op=watch", f"url={etcd.url}", "count=1000"),
            rounds=3,
        )
    for figure in "p50", "p99":
        report(
            f"Set to remote watcher, {figure}", "ms", ours[f"{figure}_ms"], "etcd as the store", peer[f"{figure}_ms"]
        )
    print(f"  (target under 5 ms: {'met' if ours['p99_ms'] < 5 else 'MISSED'})")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        routes(Path(folder))
        expiry()
        watch(Path(folder))
