"""Safetensors headers, indexes, manifests and receipts."""

import json

import pytest

from support.checkpoint import Checkpoint, Tensor, Tensors, prefix, safetensors_file, with_header
from support.fs import Fs
from support.fuzz import check_all, mutants
from support.kv import noise

MANIFEST = "ferry-checkpoint.json"
DATA = noise(6000)
REFUSALS = {"CORRUPT", "NOT_FOUND", "UNSUPPORTED", "INVALID"}


@pytest.fixture
def fs(runtime):
    return Fs(runtime, "mem://fuzz")


def saved(checkpoint):
    generation = checkpoint.begin()
    for rank in range(2):
        half = Tensor("w", DATA[rank * 3000 :][:3000], (0, rank * 15, rank * 15 + 15), "BF16", (30, 100))
        checkpoint.save(generation, [half], rank, 2, block_size="4KiB").ok()
    return generation


def test_a_header_gives_the_bytes_that_python_finds_or_is_refused(fs):
    def attempt(header):
        fs.put({"m.safetensors": with_header(header, DATA[:28])})
        loaded = Tensors(fs, "m.safetensors").read()
        rows = {name: row for name, row in json.loads(header).items() if name != "__metadata__"}
        assert loaded == {name: DATA[slice(*row["data_offsets"])] for name, row in rows.items()}

    header = {"a": {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]}, "__metadata__": {"k": "v"}}
    header |= {"b": {"dtype": "U8", "shape": [4], "data_offsets": [24, 28]}}
    header |= {"empty": {"dtype": "I64", "shape": [0, 5], "data_offsets": [28, 28]}}
    check_all(mutants(2000, json.dumps(header).encode()), attempt, REFUSALS)


def test_an_index_gives_only_tensors_from_its_own_folder(fs):
    shards = {"m/1.safetensors": ("a", b"A"), "m/2.safetensors": ("b", b"B"), "1.safetensors": ("a", b"X")}
    fs.put({path: safetensors_file([Tensor(*shard, None, "U8", (1,))]) for path, shard in shards.items()})

    def attempt(index):
        fs.put({"m/model.safetensors.index.json": index})
        assert Tensors(fs, "m").read().items() <= {"a": b"A", "b": b"B"}.items()

    index = {"metadata": {"total_size": 2}, "weight_map": {"a": "1.safetensors", "b": "2.safetensors"}}
    escaping = {"weight_map": {"a": "../1.safetensors"}}
    check_all(mutants(1500, *(json.dumps(seed).encode() for seed in (index, escaping))), attempt, REFUSALS)


def load(checkpoint):
    """The status of loading the whole tensor, which must be right if it is OK."""
    room = bytearray(len(DATA))
    status = checkpoint.open().load([Tensor("w", room)]).wait()
    assert status != "OK" or room == DATA
    return status


def test_a_manifest_gives_the_saved_bytes_or_is_refused(fs):
    checkpoint = Checkpoint(fs)
    checkpoint.commit(saved(checkpoint), step=7).ok()

    def attempt(manifest):
        fs.put({MANIFEST: manifest})
        return load(checkpoint)

    check_all(mutants(2000, fs.get(MANIFEST)), attempt, REFUSALS)


def test_a_receipt_is_committed_only_if_it_gives_no_wrong_bytes(fs):
    checkpoint = Checkpoint(fs)
    generation = saved(checkpoint)
    (receipt,) = [name for name in fs.names() if name.endswith("rank-00001.json")]

    def attempt(document):
        fs.remove(MANIFEST).ok()
        fs.put({receipt: document})
        status = checkpoint.commit(generation).wait()
        assert (status == "OK") == (fs.stat(MANIFEST).wait() == "OK")
        return load(checkpoint) if status == "OK" else status

    check_all(mutants(1000, fs.get(receipt)), attempt, REFUSALS)


def test_only_its_own_text_names_a_generation(fs):
    checkpoint = Checkpoint(fs)
    generation = saved(checkpoint)
    checkpoint.commit(generation).ok()

    def attempt(text):
        checkpoint.open(generation=text)
        assert text == generation

    check_all(mutants(500, generation), attempt, {"INVALID", "NOT_FOUND"})


def test_a_prefix_ends_in_its_rank_whatever_its_options():
    def attempt(line):
        assert prefix(3, 4, **dict(pair.split("=", 1) for pair in line.split("|") if "=" in pair)).endswith("__3_")

    seeds = ["strategy=binary|min_prefix_length=10|prefix_count=8|epoch=2", "strategy=hex|prefix_count=4"]
    check_all(mutants(1000, *seeds), attempt, {"INVALID"})
