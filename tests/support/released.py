"""What tests/abi/freeze_release.py stores, and the tests beside it expect. Archives hold it, so it cannot change."""

import hashlib
import os
import tarfile

from . import ROOT
from .checkpoint import Tensor, share, sliced
from .paged import PagedCache

FOLDER = ROOT / "tests" / "abi"
RELEASES = sorted(path.name.split("-")[1] for path in FOLDER.glob("released-*-data.tar.gz"))
XATTR = "SCHILY.xattr."


def content(name, size):
    return hashlib.shake_128(name.encode()).digest(size)


CHUNKS = {key: content(key, size) for key, size in {"org/model@1@0@9f3c@half": 4099, "clé 1%2F": 1}.items()}
MODEL_ID, LORA_ID = "org/model", "org/model:sql"
MODEL = {"hash": b"abc123", "config.json": b"{}", "weights/model.safetensors": content("model", 500)}
ADAPTER = {"adapter_config.json": b"{}", "adapter_model.safetensors": content("adapter", 300)}
# Each tensor's shape, and the dimension along which the two ranks slice it. Rank 0 saves the last one whole.
TENSORS = {"rows": ((66, 64), 0), "columns": ((3, 10), 1), "whole": ((2, 5), None)}


def weights(step):
    return {name: content(f"{name} {step}", 2 * rows * columns) for name, ((rows, columns), _) in TENSORS.items()}


def save_step(checkpoint, step):
    generation, data = checkpoint.begin(), weights(step)
    for rank in range(2):
        tensors = []
        for name, (shape, dim) in TENSORS.items():
            part = None if dim is None else share(shape, dim, rank, 2)
            if part or rank == 0:
                tensors.append(Tensor(name, sliced(data[name], shape, part), part, "BF16", shape))
        checkpoint.save(generation, tensors, rank, 2, strategy="binary", block_size="4KiB").ok()
    checkpoint.commit(generation, step=step).ok()
    return generation


def paged_cache():
    cache = PagedCache()
    cache.host[:] = content("paged", cache.size)
    return cache


def publish_models(minio, release):
    """Gives the bucket's URL. Its name is fixed, because an adapter's folder is named after the URL."""
    bucket = f"models-{release.replace('.', '-')}"
    minio.s3.create_bucket(Bucket=bucket)
    for folder, files in {"model": MODEL, "sql": ADAPTER}.items():
        for name, data in files.items():
            minio.s3.put_object(Bucket=bucket, Key=f"{folder}/{name}", Body=data)
    return f"s3://{bucket}"


def unpack_data(release, folder):
    """tarfile drops extended attributes, and rounds the times by which a cache knows its files' versions."""
    with tarfile.open(FOLDER / f"released-{release}-data.tar.gz") as archive:
        archive.extractall(folder, filter="data")
        for member in archive:
            path, time = folder / member.name, int(member.pax_headers["mtime"].replace(".", ""))
            os.utime(path, ns=(time, time))
            for name, value in member.pax_headers.items():
                if name.startswith(XATTR):
                    os.setxattr(path, name.removeprefix(XATTR), value.encode())
    return folder
