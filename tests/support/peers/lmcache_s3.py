"""LMCache 0.4.4's real S3Connector, without PyTorch: only its allocator and its model's metadata are stand-ins.

lmcache_s3.py put|get HOST CHUNK_BYTES FOLDER TOKEN... moves each chunk of a prompt from or to FOLDER/INDEX, and prints
a JSON list of whether the connector then finds each.
"""

import asyncio
import ctypes
import json
import math
import os
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import lightstub  # noqa: F401
import torch
from lmcache.v1.storage_backend.connector.s3_connector import S3Connector
from lmcache.v1.token_database import ChunkedTokenDatabase

CHUNK_TOKENS = 256


class Shape(tuple):
    def numel(self):
        return math.prod(self)


class Chunk:
    def __init__(self, size):
        self.buffer = ctypes.create_string_buffer(size)
        self.data_ptr, self.byte_array = ctypes.addressof(self.buffer), memoryview(self.buffer).cast("B")

    def get_size(self):
        return len(self.buffer)

    get_physical_size = get_size

    def ref_count_down(self):
        pass


def connect(host, chunk_bytes, allocate, threads=1):
    """The connector, and a function that runs one of its calls. Leave with os._exit, since its close() hangs."""
    torch.bfloat16.itemsize = 2
    shape = Shape((2, 1, CHUNK_TOKENS, chunk_bytes // (4 * CHUNK_TOKENS)))
    metadata = SimpleNamespace(
        get_shapes=lambda: [shape],
        get_dtypes=lambda: [torch.bfloat16],
        get_num_groups=lambda: 1,
        use_mla=False,
        chunk_size=CHUNK_TOKENS,
    )
    config = SimpleNamespace(extra_config={"save_chunk_meta": False}, use_layerwise=False)
    backend = SimpleNamespace(config=config, metadata=metadata, allocate=lambda *_: allocate())
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    connector = S3Connector(
        f"s3://{host}",
        loop,
        backend,
        s3_num_io_threads=threads,
        s3_prefer_http2=False,
        s3_region="us-east-1",
        s3_enable_s3express=False,
        disable_tls=True,
        aws_access_key_id=os.environ["AWS_ACCESS_KEY_ID"],
        aws_secret_access_key=os.environ["AWS_SECRET_ACCESS_KEY"],
    )
    return connector, lambda call: asyncio.run_coroutine_threadsafe(call, loop).result(120)


def main(action, host, chunk_bytes, folder, *tokens):
    size = int(chunk_bytes)
    connector, run = connect(host, size, lambda: Chunk(size))
    model = SimpleNamespace(model_name="org/model", world_size=2, worker_id=1, kv_dtype=torch.bfloat16)
    chunks = ChunkedTokenDatabase(None, model).process_tokens(
        [int(token) for token in tokens], request_configs={"lmcache.tag.user": "a/b c+é"}
    )
    keys = [key for _, _, key in chunks]
    if action == "put":
        for index, key in enumerate(keys):
            chunk = Chunk(size)
            chunk.byte_array[:] = Path(folder, str(index)).read_bytes()
            run(connector.put(key, chunk))
    else:
        for index, chunk in enumerate(run(connector.batched_get(keys))):
            if chunk is not None:
                Path(folder, str(index)).write_bytes(chunk.byte_array)
    print(json.dumps([connector.exists_sync(key) for key in keys]), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
    os._exit(0)
