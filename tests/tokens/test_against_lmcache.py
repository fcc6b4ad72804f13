"""Random prompts and settings get the names that the real LMCache gives them."""

import json
import os
import random
from urllib.parse import unquote

import pytest

from support import lmcache, tools
from support.processes import run
from support.tokens import names

# Around each change of width in CBOR.
EDGES = [0, 23, 24, 255, 256, 65535, 65536, 2**31, 2**32 - 1]
DTYPES = ["float16", "bfloat16", "float32", "float64", "int8", "uint8", "bool", "float8_e4m3fn", "float8_e5m2fnuz"]


def random_case(rng, form, algorithm):
    chunk_size, world_size = rng.choice([1, 4, 23, 24, 256]), rng.choice([1, 2, 8, 256])
    tokens = [rng.choice([*EDGES, *[rng.randrange(200_000)] * 9]) for _ in range(3 * chunk_size + 1)]
    case = {"tokens": tokens, "format": form, "hash": algorithm, "chunk_size": chunk_size, "world_size": world_size}
    case |= {"model": rng.choice(["m", "org/m-7B", "/models/ü 1/"]), "worker_id": rng.randrange(world_size)}
    if algorithm == "builtin":
        case["root"] = rng.choice([0, -1, 2**61 - 1, -(2**61), -(2**63), rng.getrandbits(63)])
    elif algorithm != "blake3":
        case["seed"] = rng.choice(["0", "", " 42", "vllm-none-hash", "é" * 20])
    if form == "connector":
        tags = rng.sample(["user=a@b.c", "lora=x/y%z", "empty="], rng.randrange(3))
        return case | {"dtype": rng.choice(DTYPES), "layers": rng.choice([0, 12]), "tag": tags}
    case["worker_id"] = rng.choice([case["worker_id"], "all"])
    return case | {"group": rng.choice([0, 171]), "salt": rng.choice(["", "tenant 1", "é" * 128])}


@pytest.mark.parametrize(
    ("version", "kinds"),
    [
        ("0.4.4", [("connector", "builtin"), ("connector", "sha256_cbor")]),
        (
            "0.5.7",
            [("connector", "builtin"), ("connector", "sha256_cbor_64"), ("l2", "blake3"), ("l2", "sha256_cbor_mp")],
        ),
    ],
)
def test_names_are_lmcaches(tmp_path, version, kinds):
    rng = random.Random(version)
    cases = [random_case(rng, *kind) for kind in kinds for _ in range(40)]
    (tmp_path / "cases").write_text(json.dumps(cases))
    hashing = tools.pip("lmcache-hashing", "blake3==1.0.12", "cbor2==6.3.0")
    env = {"PYTHONPATH": f"{lmcache.environment(version)['PYTHONPATH']}{os.pathsep}{hashing}"}
    done = run(*lmcache.command(lmcache.PEERS / "lmcache_keys.py", tmp_path / "cases"), env=env)

    for case, paths in zip(cases, json.loads(done.stdout.splitlines()[-1]), strict=True):
        assert len(paths) >= 3
        assert names(**case) == [unquote(path[1:]) for path in paths], case
