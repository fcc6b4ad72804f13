"""The load of benches/kv/load.hpp, through LMCache's real S3Connector. Arguments are NAME=VALUE."""

import asyncio
import itertools
import json
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

from lmcache_s3 import Chunk, connect


def main(arguments):
    size, objects, in_flight, count = (int(arguments[name]) for name in ("size", "objects", "in_flight", "count"))
    os.sched_setaffinity(0, [int(arguments["cpu"])])
    # Like LMCache's own allocator, this hands out memory that was set aside at the start.
    slots = [Chunk(size) for _ in range(int(arguments["memory"]) // size)]
    host = arguments["endpoint"].removeprefix("http://")
    connector, run = connect(host, size, itertools.cycle(slots).__next__, int(arguments["io_threads"]))
    names, fetched = [f"{arguments['prefix']}{index}" for index in range(objects)], {}

    async def lane(numbers):
        for number in numbers:
            name = names[number % objects]
            chunk = await connector.get(SimpleNamespace(to_string=name.__str__))
            assert chunk is not None
            fetched[chunk] = name

    async def get(count):
        numbers = iter(range(count))
        await asyncio.gather(*(lane(numbers) for _ in range(in_flight)))

    # This opens the connections and fills the connector's cache of sizes, so that no HEAD is timed.
    run(get(objects))
    for chunk in slots:
        chunk.byte_array[:] = bytes(size)
    began, cpu_began = time.perf_counter(), time.process_time()
    run(get(count))
    seconds, cpu, gib = time.perf_counter() - began, time.process_time() - cpu_began, count * size / 2**30
    assert all(chunk.buffer.raw == Path(arguments["expect"], name).read_bytes() for chunk, name in fetched.items())
    print(json.dumps({"gib_per_s": gib / seconds, "cpu_per_gib": cpu / gib}), flush=True)


if __name__ == "__main__":
    main(dict(word.split("=", 1) for word in sys.argv[1:]))
    os._exit(0)
