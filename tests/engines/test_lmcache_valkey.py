"""The real LMCache 0.5.7, with its native RESP client, and Ferry share one Valkey server."""

import hashlib
import json

import pytest

from support import lmcache, pytorch
from support.compression import real_kv
from support.kv import MIB, Kv, noise
from support.processes import run
from support.tokens import names

pytestmark = pytest.mark.engines

PROMPT, MODEL, CHUNK_BYTES = list(range(1000, 1768)), "org/model", 3 * MIB


def manager(action, valkey):
    adapter = {"type": "resp", "host": "127.0.0.1", "port": valkey.port, "num_workers": 2}
    script, env = lmcache.PEERS / "lmcache_manager.py", {"PYTHONPATH": lmcache.with_pytorch()}
    done = run(pytorch.python(), script, action, json.dumps(adapter), MODEL, *PROMPT, env=env, timeout=300)
    return json.loads(done.stdout.splitlines()[-1])


def digests(chunks):
    return [hashlib.sha256(chunk).hexdigest() for chunk in chunks]


def test_each_reads_what_the_other_wrote(runtime, valkey):
    kv, keys = Kv(runtime, valkey.url), names(PROMPT, model=MODEL)
    chunks = {key: noise(CHUNK_BYTES, seed) for seed, key in enumerate(keys)}
    kv.put(chunks).ok()
    assert manager("load", valkey) == digests(chunks.values())

    # It overwrites the chunks, and leaves Ferry's checksums behind.
    stored = manager("store", valkey)
    assert len(set(stored) - set(digests(chunks.values()))) == 3
    assert kv.exists(*keys).ok().sizes == [CHUNK_BYTES] * 3
    assert digests(kv.read(key, CHUNK_BYTES) for key in keys) == stored


def test_lmcache_does_not_take_a_compressed_chunk_for_its_own(runtime, valkey):
    Kv(runtime, valkey.url, compress="true").put(dict.fromkeys(names(PROMPT, model=MODEL), real_kv(CHUNK_BYTES))).ok()
    assert manager("load", valkey) == []
