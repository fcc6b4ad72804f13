"""Programs that follow the last release's docs build and run."""

import numpy as np

import ferry
from support import BUILD, cli
from support.processes import run


def test_its_c_and_cpp_samples(minio, tmp_path):
    minio.s3.create_bucket(Bucket="bucket")
    minio.s3.put_object(Bucket="bucket", Key="models/smol/config.json", Body=b"{}")
    assert run(BUILD / "tests/abi/last_release", tmp_path, env=minio.client_env).stdout.splitlines() == [
        "readme 1 2 1",
        "models smol {} 44 6 1",
        "integration 512 512 2 1 v",
        "keys 512 4 2",
        "checkpoints abcdefgh",
        "queue 3",
        "cluster 200 8001 0",
    ]


def test_its_python_samples(tmp_path):
    keys, cached = ferry.Keys(range(1100), model="org/llama-8b"), []
    chunks = np.zeros((len(keys), 1 << 20), np.uint8)
    for _ in range(2):
        with ferry.Kv(
            f"file://{tmp_path}/kv", tier={"ram": {"url": f"cache://{tmp_path}/ram", "max_bytes": "32MiB"}}
        ) as kv:
            found = kv.get(zip(keys, chunks, strict=True), prefix=True).ok_prefix
            cached.append(keys.tokens(found))
            kv.put(zip(keys[found:], chunks[found:], strict=True)).check()
    assert cached == [0, 1024]


def test_its_commands(tmp_path):
    (tmp_path / "data").mkdir()
    (tmp_path / "data/config.json").write_text("{}")
    for line in [
        "cp -r {0}/data {0}/copy --exclude .tmp --durable",
        "push {0}/data {0}/llama --prune",
        "pull {0}/llama {0}/models --offline-after 10s --prune-after 30d",
        "pull {0}/llama --model-id org/llama --mode tokenizer --cache {0}/hub",
        "doctor cache://{0}/kv -o max_bytes=8MiB",
        "gc {0}/copy --older-than 7d --dry-run",
    ]:
        cli.ferry(*(word.format(tmp_path) for word in line.split()))
    assert len(list(tmp_path.rglob("config.json"))) == 5
