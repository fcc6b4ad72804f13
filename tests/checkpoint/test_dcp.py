"""Real torch.distributed.checkpoint through ferry.dcp, beside real s3torchconnector."""

import json
import os
import pickle
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support import LIBRARY, pytorch
from support.processes import run

pytestmark = pytest.mark.engines

STRATEGIES = [
    {},
    {"strategy": "binary", "epoch": 3},
    {"strategy": "hex"},
    {"strategy": "round_robin", "prefix": ["a b", "c+d"], "epoch": 0},
]
PACKAGES = ["s3torchconnector==1.5.0", "s3torchconnectorclient==1.5.0", "tenacity==9.2.1"]


@pytest.fixture
def job(minio, tmp_path):
    """Runs steps of dcp_peer.py in a group of processes."""
    packages = pytorch.packages("s3torchconnector", "--no-deps", "--only-binary=s3torchconnectorclient", *PACKAGES)
    env = minio.client_env | {
        "PYTHONPATH": pytorch.path_with_ferry(packages),
        "FERRY_LIBRARY": LIBRARY,
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": 1,
    }

    def start(world_size, steps):
        arguments = [world_size, tmp_path / uuid.uuid4().hex, *map(json.dumps, steps)]
        program = [pytorch.python(), Path(__file__).with_name("dcp_peer.py")]
        with ThreadPoolExecutor(world_size) as pool:
            list(pool.map(lambda rank: run(*program, rank, *arguments, env=env, timeout=400), range(world_size)))

    return start


def test_each_reads_what_the_other_wrote_under_the_same_names(job, bucket, direct):
    def steps(action, pairs):
        return [
            [action, library, f"s3://{bucket}/{folder}/{seed}", seed, strategy]
            for library, folder in pairs
            for seed, strategy in enumerate(STRATEGIES)
        ]

    job(2, steps("save", [("ferry", "ours"), ("s3torchconnector", "theirs")]))
    assert direct.names("ours") == direct.names("theirs")
    assert "1/1000000000/epoch_3/__1_1.distcp" in direct.names("ours")
    job(3, steps("load", [("ferry", "theirs"), ("s3torchconnector", "ours"), ("ferry", "ours")]))


def test_a_failure_in_any_thread_fails_the_save_and_leaves_the_old_checkpoint(job, tmp_path):
    steps = [("save", 1), ("fill_the_disk", 2), ("load", 1)]
    job(2, [[action, "ferry", f"file://{tmp_path}/run", seed, {}] for action, seed in steps])


@pytest.mark.parametrize("library", ["ferry", "s3torchconnector"])
def test_a_damaged_shard_is_refused_whoever_wrote_it(job, bucket, library):
    job(1, [[action, library, f"s3://{bucket}/run", 1, {}] for action in ("save", "damage")])


def test_a_save_or_a_prune_runs_nothing_that_the_old_metadata_names(job, tmp_path):
    class Maker:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    (folder := tmp_path / "run").mkdir()
    (folder / ".metadata").write_bytes(pickle.dumps(Maker()))
    (folder / "__0_0.distcp").write_bytes(b"unknown")
    with pytest.raises(AssertionError, match="CORRUPT.*not the metadata of a checkpoint"):
        job(1, [["prune", "ferry", f"file://{folder}", 1, {"older_than": -60}]])
    assert not (tmp_path / "made").exists() and (folder / "__0_0.distcp").exists()
    job(1, [[action, "ferry", f"file://{folder}", 1, {}] for action in ("save", "load")])
    assert not (tmp_path / "made").exists()


def test_an_overwrite_is_atomic_and_removes_the_old_shards(job, bucket, direct):
    url = f"s3://{bucket}/run"
    steps = [("save", "ferry", 1), ("fail", "ferry", 2), ("load", "ferry", 1), ("save", "ferry", 3)]
    steps += [("load", "ferry", 3), ("load", "s3torchconnector", 3)]
    job(2, [[action, library, url, seed, {}] for action, library, seed in steps])
    assert ".metadata" in direct.names("run") and "__0_0.distcp" not in direct.names("run")


def test_a_save_that_is_overtaken_fails_and_spoils_nothing(job, bucket, direct):
    # In an empty folder the two meet at the shards, and otherwise at the metadata.
    races = [("write_data", 1), ("load", 1), ("finish", 2), ("load", 2), ("write_data", 3), ("load", 3)]
    steps = [[action, "ferry", f"s3://{bucket}/run", seed, {}] for action, seed in races]
    first = [("finish", 4), ("load", 4)]
    after_a_crash = [("fail", 5), ("save", 6), ("load", 6)]
    for folder, actions in [("first", first), ("crashed", after_a_crash)]:
        steps += [[action, "ferry", f"s3://{bucket}/{folder}", seed, {}] for action, seed in actions]
    job(1, steps)
    assert len(direct.names("run")) == len(direct.names("first")) == 2


def test_a_prune_takes_only_the_shards_of_saves_that_cannot_finish(job, bucket, direct):
    # For a prune, the number is how many shards must go.
    steps = [("fail", 1, {}), ("prune", 0, {}), ("save", 2, {}), ("fail", 3, {}), ("prune", 1, {}), ("prune", 0, {})]
    steps += [("prune", 1, {"older_than": -60}), ("load", 2, {})]
    job(1, [[action, "ferry", f"s3://{bucket}/run", number, settings] for action, number, settings in steps])
    # The metadata, and a shard from each of the good save's two threads.
    assert len(direct.names("run")) == 3
