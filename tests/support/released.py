"""What tests/abi/freeze_release.py stores, and the tests beside it expect. Archives hold it, so it cannot change."""

import hashlib
import json
import os
import tarfile

from ferry._key_prefix import key_prefix, relevant

from . import ROOT
from .abi import ffi
from .checkpoint import Tensor, share, sliced
from .fs import write_tree
from .llama_server import Llama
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


def values(size, bits=16, exponent_bits=8):
    """Floats with seven usual exponents, a few smaller ones, and zeros. They repeat, to keep the archive small."""
    fraction_bits, period = bits - 1 - exponent_bits, b""
    for number in range(1021):
        sign, spread, *fraction = content(f"value {number}", 4)
        exponent = (1 << exponent_bits - 1) + spread % 7 - 7 * (number % 32 == 0)
        value = (sign % 2 << exponent_bits | exponent) << fraction_bits
        value |= int.from_bytes(fraction, "big") % (1 << fraction_bits)
        period += (value if number % 250 else 0).to_bytes(bits // 8, "little")
    return (period * (size // len(period) + 1))[:size]


# One for each type of the codec. The first has a coded segment, a raw one, and a short coded one.
COMPRESSIBLE = {
    "bf16": values(1 << 16) + content("raw", 2048) * 32 + values(5001),
    "fp16": values(9001, 16, 5),
    "e4m3": values(9001, 8, 4),
    "e5m2": values(9001, 8, 5),
}


def typed_cache(dtype=b"bfloat16"):
    """Its slices are long enough to be compressed apart."""
    cache = PagedCache(head_bytes=128)
    cache.c.dtype = cache.dtype = ffi.new("char[]", dtype)
    return cache


def compressible_cache():
    cache = typed_cache()
    cache.host[:] = values(cache.size)
    return cache


# Options of ferry_keys_new, for the prompt range(600).
KEY_OPTIONS = [
    *({"hash": name} for name in ("blake3", "sha256_cbor", "sha256_cbor_64", "sha256_cbor_mp")),
    *({"format": name} for name in ("l2_0.4.7", "l2_0.4.5")),
    {"format": "connector", "dtype": "half", "hash": "builtin", "root": 0},
    {"adapter": "sql 1", "image": ["3:ab", "300:cd"], "salt": "tenant"},
]
# Large enough for a memo of its identity.
LARGE_MODEL = {"config.json": b"{}", "model.gguf": content("gguf", 300_000)}
# In a tier, the second is too long to follow the namespace.
TIERED = {"org/model@1@0@9f3c@half": COMPRESSIBLE["fp16"], "/".join(["k" * 200] * 5): b"long"}
SLOT_STATE = content("slot", 20_000)
LLAMA_REQUEST = {"messages": [{"role": "user", "content": content("prompt", 300).hex()}]}


def steady_options(minio, proxy):
    """A tier's namespace and a snapshot's record name the endpoint, so this one is the same on every machine."""
    return minio.options | {"endpoint": "http://s3.invalid", "proxy": proxy.endpoint}


def tier_options(folder, kind):
    return {"tier.near": f"{kind}://{folder}/tier-{kind}"} | (
        {"tier.near.max_bytes": "1MiB"} if kind == "cache" else {}
    )


def engine_key(engine):
    settings = relevant({"dtype": "bfloat16", "layers": {3, 1}, "port": 1}, ["port"])
    return key_prefix(engine, "/models/m", "llama", lambda: ["0123456789abcdef" * 2], settings, "team") + "00ff"


def llama_server(store, folder):
    """`ferry llama` around a stand-in, which saves the file `saved` and restores to the file `restored`."""
    write_tree(folder, LARGE_MODEL | {"saved": SLOT_STATE})
    script = ROOT / "tests" / "support" / "peers" / "llama_slots.py"
    return Llama("-m", folder / "model.gguf", ferry=["--store", store], server=script)


def load_bucket(minio, bucket, folder):
    for key, metadata in json.loads(folder.with_name(f"{folder.name}-metadata.json").read_text()).items():
        minio.s3.put_object(Bucket=bucket, Key=key, Body=(folder / key).read_bytes(), Metadata=metadata)


def load_valkey(valkey, path):
    for key, value in json.loads(path.read_text()).items():
        valkey.call("SET", key, bytes.fromhex(value))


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
