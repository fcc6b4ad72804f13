"""Saves or loads a sharded state with torch.distributed.checkpoint: dcp_peer.py RANK WORLD MEETING_FILE STEP...

A step is a JSON list: [action, library, url, seed, strategy].
"""

import contextlib
import json
import resource
import sys
import threading
import warnings

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from s3torchconnector import S3ClientConfig
from s3torchconnector import dcp as theirs
from s3torchconnector.dcp import s3_prefix_strategy as strategies
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

import ferry
from ferry.dcp import FerryFileSystem, FerryReader, FerryWriter, prune

REGION, PATH_STYLE = "us-east-1", S3ClientConfig(force_path_style=True)
FILE_SIZE = resource.RLIMIT_FSIZE


def state(seed, mesh):
    random = torch.Generator().manual_seed(seed)

    def sharded(dim, *shape):
        return distribute_tensor(torch.randn(shape, generator=random), mesh, [Shard(dim)])

    plain = torch.randn(33, generator=random).bfloat16()
    return {"rows": sharded(0, 2500, 2000), "columns": sharded(1, 7, 9), "plain": plain, "extra": f"step {seed}"}


def their_strategy(strategy="default", epoch=None, prefix=None):
    return {
        "default": strategies.DefaultPrefixStrategy,
        "binary": lambda: strategies.BinaryPrefixStrategy(epoch_num=epoch),
        "hex": lambda: strategies.HexPrefixStrategy(epoch_num=epoch),
        "round_robin": lambda: strategies.RoundRobinPrefixStrategy(prefix, epoch_num=epoch),
    }[strategy]()


class Doomed(FerryWriter):
    """Dies at the last moment, when its shards are written."""

    def finish(self, metadata, results):
        sys.exit("doomed")


def overtaken(url, seed, moment):
    """A writer during whose save, just before the method `moment`, another saves `seed` whole."""
    writer = FerryWriter(url)
    method = getattr(writer, moment)

    def late(*args, **kwargs):
        dcp.save(state(seed, init_device_mesh("cpu", (1,))), storage_writer=FerryWriter(url))
        return method(*args, **kwargs)

    setattr(writer, moment, late)
    return writer


def with_a_full_disk_in_another_thread(url):
    """A writer whose second thread finds no room for its file, on the last rank. Then there is room again."""
    writer, failed, limits = FerryWriter(url, thread_count=2), threading.Event(), resource.getrlimit(FILE_SIZE)
    create = writer.fs.create_stream

    @contextlib.contextmanager
    def create_stream(path, mode):
        if threading.current_thread() is threading.main_thread():
            assert failed.wait(60)
        else:
            resource.setrlimit(FILE_SIZE, (100, limits[1]))
        try:
            with create(path, mode) as stream:
                yield stream
        finally:
            resource.setrlimit(FILE_SIZE, limits)
            failed.set()

    if dist.get_rank() == dist.get_world_size() - 1:
        writer.fs.create_stream = create_stream
    return writer


def flip_a_bit(url):
    fs = ferry.Fs(url)
    shard = max(fs.list(), key=lambda entry: entry.size)
    data = bytearray(fs.fetch(shard.name).data)
    data[shard.size // 2] ^= 0x40
    fs.write(shard.name, data).check()


def must_fail(state_dict, writer, cause):
    try:
        dcp.save(state_dict, storage_writer=writer)
    except dcp.CheckpointException as error:
        assert cause in str(error), error
    else:
        raise AssertionError("the save succeeded")


def step(mesh, action, library, url, seed, strategy):
    expected = state(seed, mesh)
    if action == "load":
        loaded = state(-1, mesh)
        is_ours = library == "ferry"
        reader = FerryReader(url, batch_bytes=1 << 20) if is_ours else theirs.S3StorageReader(REGION, url, PATH_STYLE)
        dcp.load(loaded, storage_reader=reader)
        assert loaded.pop("extra") == expected.pop("extra")
        assert all(torch.equal(loaded[name], expected[name]) for name in expected)
    elif action == "prune":
        assert len(prune(url, **strategy)) == seed
    elif action == "fail":
        must_fail(expected, Doomed(url), "doomed")
    elif action in ("write_data", "finish"):
        must_fail(state(-1, mesh), overtaken(url, seed, action), "CONFLICT")
    elif action == "fill_the_disk":
        must_fail(expected, with_a_full_disk_in_another_thread(url), "File too large")
    elif action == "damage":
        flip_a_bit(url)
        try:
            dcp.load(state(-1, mesh), storage_reader=FerryReader(url))
        except dcp.CheckpointException as error:
            assert "CORRUPT" in str(error) and ".distcp" in str(error), error
        else:
            raise AssertionError("the load succeeded")
    elif library == "ferry":
        dcp.save(expected, storage_writer=FerryWriter(url, strategy=strategy, thread_count=2))
    else:
        writer = theirs.S3StorageWriter(REGION, url, PATH_STYLE, their_strategy(**strategy), thread_count=2)
        dcp.save(expected, storage_writer=writer)


def main(rank, world_size, meeting_file, *steps):
    warnings.filterwarnings("ignore", "Detected an existing checkpoint")
    assert FerryFileSystem.validate_checkpoint_id("s3://b/k") and not FerryWriter.validate_checkpoint_id("s3:/b/k")
    dist.init_process_group("gloo", f"file://{meeting_file}", rank=int(rank), world_size=int(world_size))
    mesh = init_device_mesh("cpu", (int(world_size),))
    for each in steps:
        step(mesh, *json.loads(each))
        dist.barrier()
    dist.destroy_process_group()


main(*sys.argv[1:])
