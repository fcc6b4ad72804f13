"""Folders of safetensors files as they are found on the hubs."""

import json

import pytest

from support.abi import FerryError
from support.checkpoint import Tensor, Tensors, safetensors_file
from support.fs import Fs


@pytest.fixture
def folder(runtime, mem_store):
    """Makes a file for each stem, with one tensor of that name."""

    def make(*stems):
        fs = Fs(runtime, mem_store.url)
        fs.put({f"{stem}.safetensors": safetensors_file([Tensor(stem, b"x", None, "U8", [1])]) for stem in stems})
        return fs

    return make


def test_a_stale_index_is_blamed_and_can_be_passed_over(folder):
    fs = folder("model")
    fs.put({"model.safetensors.index.json": json.dumps({"weight_map": {"w": "model-1-of-2.safetensors"}}).encode()})
    with pytest.raises(FerryError, match=r"NOT_FOUND.*the index .*index\.json names a file.*option include"):
        Tensors(fs)
    assert list(Tensors(fs, include="model.").list()) == ["model"]


@pytest.mark.parametrize(
    ("ours", "other", "include"),
    [
        (["model"], ["consolidated"], "model"),
        (["consolidated.00", "consolidated.01"], ["model-1-of-2", "model-2-of-2"], "consolidated"),
        (["model-1-of-2", "model-2-of-2"], ["model"], "-of-"),
        (["model-1-of-1"], ["model-1-of-2", "model-2-of-2"], "*-of-1.safetensors"),
    ],
)
def test_two_layouts_are_never_merged(folder, ours, other, include):
    fs = folder(*ours, *other)
    with pytest.raises(FerryError, match="CONFLICT.*two layouts.*option include"):
        Tensors(fs)
    assert list(Tensors(fs, include=include).list()) == ours


@pytest.mark.parametrize(
    "pattern",
    [
        "model-{:05}-of-00012",
        "model-{}-of-12",
        "model_{:02}_of_12",
        "model.safetensors-{:05}-of-000012",
        "Model {} OF 12",
        "part{}of12.fp16",
        "model-{:05}",
    ],
)
def test_a_gap_in_a_numbered_set_is_noticed(folder, pattern):
    stems = [pattern.format(number) for number in range(1, 13)]
    fs = folder(*stems[:4], *stems[5:], "adapter_model", "layer_01", "layer_03")
    with pytest.raises(FerryError, match=f"NOT_FOUND.*{stems[4]}.safetensors is missing"):
        Tensors(fs)
    assert len(Tensors(folder(stems[4])).list()) == 15
