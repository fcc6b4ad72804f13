"""Prints the object names that the real LMCache gives each case in a JSON file. A case holds Ferry's options."""

import hashlib
import importlib
import json
import os
import sys
from types import SimpleNamespace

import cbor2
import lightstub  # noqa: F401
import torch
from lmcache.v1.distributed import api
from lmcache.v1.multiprocess import custom_types, token_hasher

IS_NEW = hasattr(custom_types, "IPCCacheServerKey")
IN_PROCESS = "lmcache.inprocess.v1" if IS_NEW else "lmcache.v1"


def sha256_cbor(value):
    return hashlib.sha256(cbor2.dumps(value, canonical=True)).digest()


def stand_in_for_vllm(function, root):
    """LMCache takes its hash function and the chain's root from vLLM, which is too large to install."""
    chain = SimpleNamespace(init_none_hash=lambda _: None, NONE_HASH=root)
    sys.modules["vllm"] = sys.modules["vllm.v1"] = sys.modules["vllm.utils"] = SimpleNamespace()
    sys.modules["vllm.v1.core"] = SimpleNamespace(kv_cache_utils=chain)
    sys.modules["vllm.utils.hashing"] = SimpleNamespace(get_hash_fn_by_name=lambda _: function)


def connector_names(case):
    config = SimpleNamespace(
        pre_caching_hash_algorithm=case["hash"],
        chunk_size=case["chunk_size"],
        save_unfull_chunk=False,
        remote_url=None,
        enable_pd=False,
        get_extra_config_value=lambda _, default: default,
    )
    metadata = SimpleNamespace(
        model_name=case["model"],
        world_size=case["world_size"],
        worker_id=case["worker_id"],
        kv_dtype=getattr(torch, case["dtype"]),
        use_mla=False,
    )
    tags = dict(f"lmcache.tag.{tag}".split("=", 1) for tag in case["tag"])
    database = importlib.import_module(f"{IN_PROCESS}.token_database").ChunkedTokenDatabase(config, metadata)
    keys = [key for _, _, key in database.process_tokens(case["tokens"], request_configs=tags)]
    if case["layers"]:
        keys = [layer for key in keys for layer in key.split_layers(case["layers"])]
    connector = importlib.import_module(f"{IN_PROCESS}.storage_backend.connector.s3_connector").S3Connector
    return [connector._format_safe_path(None, key.to_string()) for key in keys]


def l2_names(case):
    from lmcache.v1.distributed.l2_adapters import s3_l2_adapter

    hashes = token_hasher.TokenHasher(case["chunk_size"], case["hash"]).compute_chunk_hashes(case["tokens"])
    worker = None if case["worker_id"] == "all" else case["worker_id"]
    request = custom_types.IPCCacheServerKey.from_token_ids(
        case["model"], case["world_size"], worker, case["tokens"], cache_salt=case["salt"]
    )
    [keys] = api.ipc_key_to_object_keys(request, hashes, [case["group"]])
    return [s3_l2_adapter._format_safe_path(s3_l2_adapter._object_key_to_string(key)) for key in keys]


def names(case):
    if case["hash"] == "builtin":
        stand_in_for_vllm(hash, case["root"])
    elif case["hash"] != "blake3":
        stand_in_for_vllm(sha256_cbor, sha256_cbor(case["seed"]))
    return connector_names(case) if case["format"] == "connector" else l2_names(case)


if __name__ == "__main__":
    with open(sys.argv[1]) as cases:
        print(json.dumps([names(case) for case in json.load(cases)]), flush=True)
    os._exit(0)
