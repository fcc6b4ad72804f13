"""Both ends of the message queue benchmark in LMCache 0.4.4: lmcache_bench.py server|client URL."""

import json
import os
import signal
import statistics
import sys
import time
from collections import deque
from typing import Any

import lightstub  # noqa: F401
import zmq
from lmcache.v1.multiprocess.mq import MessageQueueClient, MessageQueueServer
from lmcache.v1.multiprocess.protocol import RequestType

IN_FLIGHT = 64


def serve(url: str) -> None:
    server = MessageQueueServer(url, zmq.Context())
    server.add_sync_handler(RequestType.GET_CHUNK_SIZE, [], lambda: 256)
    server.start()
    signal.pause()


def measure(url: str) -> None:
    """Follows the same steps as mq_bench.cpp."""
    client = MessageQueueClient(url, zmq.Context())
    calls: deque[Any] = deque()

    def start() -> None:
        calls.append(client.submit_request(RequestType.GET_CHUNK_SIZE, []))

    def finish() -> None:
        assert calls.popleft().result(30) == 256

    def round_trip() -> float:
        sent = time.perf_counter()
        start()
        finish()
        return time.perf_counter() - sent

    for _ in range(200):
        round_trip()
    trips, began = [], time.perf_counter()
    while time.perf_counter() - began < 0.5:
        trips.append(round_trip())

    count, began = IN_FLIGHT, time.perf_counter()
    for _ in range(IN_FLIGHT):
        start()
    while time.perf_counter() - began < 1:
        finish()
        start()
        count += 1
    while calls:
        finish()
    rate = count / (time.perf_counter() - began)
    print(json.dumps({"calls": rate, "median_us": statistics.median(trips) * 1e6}), flush=True)
    os._exit(0)


if __name__ == "__main__":
    {"server": serve, "client": measure}[sys.argv[1]](sys.argv[2])
