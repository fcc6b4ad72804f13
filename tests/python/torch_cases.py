"""Run by an interpreter that has PyTorch: torch_cases.py CASE FOLDER."""

import argparse
import sys
import unittest
from pathlib import Path

import ml_dtypes
import numpy as np
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp

import ferry
from ferry.dcp import FerryReader

raises = unittest.TestCase().assertRaisesRegex


def saved(fs, tensors):
    checkpoint = ferry.Checkpoint(fs)
    generation = checkpoint.begin().text
    checkpoint.save(generation, tensors).check()
    checkpoint.commit(generation).check()
    return ferry.Tensors(fs)


def lazy_views(fs, _):
    values = torch.tensor([1 + 2j])
    for view in values.conj(), values.conj().imag:
        with raises(ValueError, "resolve_conj"):
            saved(fs, {"x": view})
    with raises(ValueError, "resolve_conj"):
        saved(fs, {"x": values}).load({"x": torch.zeros_like(values).conj()})


def freed_storage(fs, _):
    for size in 0, 1 << 10:
        whole = torch.ones(1 << 22)
        view = whole[1 << 20 :]
        whole.untyped_storage().resize_(size)
        with raises(ValueError, "storage"):
            fs.write("x", view).check()
    fs.write("x", whole[:0]).check()


def every_type(fs, folder):
    names = "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64 complex64"
    names += " float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2"
    raw = (torch.arange(48) % 3 == 0).to(torch.uint8).reshape(3, 16)
    tensors = {name: raw.clone().view(getattr(torch, name)) for name in names.split()}
    saved(fs, tensors)
    theirs = safetensors.torch.load_file(next(folder.rglob("*.safetensors")))
    safetensors.torch.save_file(tensors, folder / "theirs.safetensors")
    file = ferry.Tensors(fs, "theirs.safetensors")
    ours = {name: torch.empty(file[name].array_shape, dtype=tensor.dtype) for name, tensor in tensors.items()}
    file.load(ours).check()
    for name, tensor in tensors.items():
        for loaded in ours[name], theirs[name]:
            assert loaded.dtype == tensor.dtype and torch.equal(loaded.view(torch.uint8), raw), name
    columns = torch.zeros(3, 5, dtype=torch.uint8)
    file.load({"float4_e2m1fn_x2": ferry.Slice(columns.view(torch.float4_e2m1fn_x2), dim=1, start=2)}).check()
    assert torch.equal(columns, raw[:, 2:7])


def large_tensors_in_dcp(_, folder):
    values = torch.randn(1024, 768)
    state = {"plain": values, "bf16": values.bfloat16(), "turned": values.T, "rows": values[100:], "step": 7}
    state |= {"conjugate": torch.complex(values, values).conj(), "flags": values.repeat(2, 1) > 0, "small": values[0]}
    state["wide"] = torch.complex(values, values).to(torch.complex128)[1:, 1:].contiguous()
    dcp.save(state | {"object": argparse.Namespace(inside=values)}, checkpoint_id=folder)
    dcp.load(others := {"object": None}, storage_reader=FerryReader(f"file://{folder}"))
    assert torch.equal(others["object"].inside, values)
    for batch_bytes in 1, 5 << 20, 1 << 30:
        ours = {name: 0 if name == "step" else torch.zeros(it.shape, dtype=it.dtype) for name, it in state.items()}
        ours["bf16"] = ours["bf16"].float()
        dcp.load(ours, storage_reader=FerryReader(f"file://{folder}", batch_bytes=batch_bytes))
        assert ours.pop("step") == 7 and all(bool((tensor == state[name]).all()) for name, tensor in ours.items())
    shard = next(folder.glob("*.distcp"))
    data = shard.read_bytes()
    shard.write_bytes(data.replace(row := values[50].numpy().tobytes(), bytes(len(row))))
    with raises(dcp.CheckpointException, "bad CRC-32"):
        dcp.load(ours, storage_reader=FerryReader(f"file://{folder}"))


def types_that_extend_numpy(fs, _):
    names = "bfloat16", "float8_e4m3fnuz", "float8_e5m2"
    arrays = {name: np.arange(6).reshape(2, 3).astype(getattr(ml_dtypes, name)) for name in names}
    loaded = {name: np.zeros_like(array) for name, array in arrays.items()}
    saved(fs, arrays).load(loaded).check()
    assert all(np.array_equal(loaded[name], arrays[name]) for name in names)


globals()[sys.argv[1]](ferry.Fs(sys.argv[2]), Path(sys.argv[2]))
