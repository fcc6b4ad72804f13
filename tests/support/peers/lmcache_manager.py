"""LMCache 0.5.7's real storage manager, as its server runs it, with real tensors and the L2 adapter given as JSON.

lmcache_manager.py store|load ADAPTER MODEL TOKEN... prints the SHA-256 of each chunk that it stored or loaded.
"""

import hashlib
import json
import sys
import time

import lightstub  # noqa: F401
import torch
from lmcache.v1.distributed import api, config
from lmcache.v1.distributed.storage_manager import StorageManager, l1_owners_of
from lmcache.v1.multiprocess.custom_types import IPCCacheServerKey
from lmcache.v1.multiprocess.token_hasher import TokenHasher

# Two planes, 24 layers, 256 tokens and two heads of 64: 3 MiB.
LAYOUT = api.MemoryLayoutDesc([torch.Size([2, 24, 256, 128])], [torch.bfloat16])


def digest(chunk):
    return hashlib.sha256(chunk.tensor.view(torch.uint8).numpy()).hexdigest()


def store(manager, keys):
    chunks = manager.reserve_write(keys, LAYOUT)
    for chunk in chunks.values():
        chunk.tensor.normal_()
    digests = [digest(chunks[key]) for key in keys]
    manager.finish_write(keys, l1_owners_of(chunks))
    # The manager writes to L2 in the background, and counts the bytes when the adapter reports success.
    size, deadline = sum(chunk.get_size() for chunk in chunks.values()), time.monotonic() + 60
    while manager.get_l2_usages()[0][0] < size:
        assert time.monotonic() < deadline, "the chunks never reached L2"
        time.sleep(0.01)
    return digests


def load(manager, keys):
    task = manager.submit_prefetch_task(api.PrefetchTaskSpec([api.GroupedObjectKeys(keys, 0, LAYOUT)]))
    assert manager.wait_prefetch_status(task, 60)
    hits = keys[: manager.query_prefetch_status(task).l2_hit_count]
    with manager.read_prefetched_results(hits) as chunks:
        digests = [digest(chunk) for chunk in chunks]
    manager.finish_read_prefetched(hits)
    return digests


def main(action, adapter, model, *words):
    tokens = [int(word) for word in words]
    request = IPCCacheServerKey.from_token_ids(model, 1, 0, tokens)
    [keys] = api.ipc_key_to_object_keys(request, TokenHasher().compute_chunk_hashes(tokens), [0])
    l1 = ["--l1-size-gb", "0.0625", "--no-l1-use-lazy", "--eviction-policy", "LRU"]
    manager = StorageManager(config.parse_args([*l1, "--l2-adapter", adapter]))
    digests = {"store": store, "load": load}[action](manager, keys)
    manager.close()
    print(json.dumps(digests))


if __name__ == "__main__":
    main(*sys.argv[1:])
