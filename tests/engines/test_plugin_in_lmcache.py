"""The real LMCache 0.5.7, with PyTorch, stores and loads through the plugin. Each step is a new process."""

import hashlib
import json
import re

import pytest

from support import LIBRARY, ROOT, lmcache, pytorch
from support.kv import MIB, Kv
from support.minio import REGION
from support.processes import free_port, run
from support.tokens import names

pytestmark = pytest.mark.engines

PROMPT, MODEL, CHUNK_BYTES = list(range(1000, 2024)), "org/model", 3 * MIB


def plugin(url, **options):
    """The configuration that the documentation shows, for another URL."""
    documented = re.search(r"--l2-adapter '(.*?)'", (ROOT / "docs" / "engines.md").read_text(), re.DOTALL)
    adapter = json.loads(documented[1])
    adapter["adapter_params"] |= {"url": url, "timeout": "60s", **options}
    return adapter


def manager(action, adapter, minio, tokens=PROMPT, model=MODEL):
    path = pytorch.path_with_ferry(lmcache.with_pytorch())
    env = minio.client_env | {"PYTHONPATH": path, "FERRY_LIBRARY": LIBRARY}
    script = lmcache.PEERS / "lmcache_manager.py"
    done = run(pytorch.python(), script, action, json.dumps(adapter), model, *tokens, env=env, timeout=300)
    return json.loads(done.stdout.splitlines()[-1])


def test_lmcache_stores_and_loads_through_ferry(runtime, minio, bucket):
    adapter = plugin(f"s3://{bucket}/kv")
    stored = manager("store", adapter, minio, PROMPT[:768])
    assert len(set(stored)) == 3
    assert manager("load", adapter, minio) == stored

    # A C++ server finds the same chunks from the tokens alone.
    kv, keys = Kv(runtime, f"s3://{bucket}/kv", **minio.options), names(PROMPT[:768], model=MODEL)
    assert [hashlib.sha256(kv.read(key, CHUNK_BYTES)).hexdigest() for key in keys] == stored

    second = {"Bucket": bucket, "Key": f"kv/{keys[1]}"}
    minio.s3.put_object(**second, Body=bytes(CHUNK_BYTES), Metadata=minio.s3.head_object(**second)["Metadata"])
    assert manager("load", adapter, minio) == stored[:1]


def test_a_dead_store_is_a_miss(minio):
    assert manager("load", plugin("s3://bucket", endpoint=f"http://127.0.0.1:{free_port()}"), minio) == []


def test_the_plugin_shares_a_bucket_with_lmcaches_own_adapter(hosted):
    own = {"type": "s3", "s3_endpoint": f"s3://{hosted.host}", "s3_region": REGION, "disable_tls": True}
    own |= {"s3_num_io_threads": 1, "s3_prefer_http2": False}
    own |= {f"aws_{name}": hosted.options[name] for name in ("access_key_id", "secret_access_key")}
    ours = plugin(f"s3://{hosted.host}", addressing="host", tls=False)
    for writer, reader, model in [(own, ours, "org/first"), (ours, own, "org/second")]:
        stored = manager("store", writer, hosted, model=model)
        assert manager("load", reader, hosted, model=model) == stored != []
