"""Archives data that a release's library wrote. Run it once, at the release:

make release && FERRY_BUILD=build PYTHONPATH=tests .tools/venv/bin/python tests/abi/freeze_release.py
"""

import json
import os
import tarfile
import tempfile
from pathlib import Path

from support import released
from support.abi import Runtime, lib
from support.checkpoint import Checkpoint
from support.fs import Fs, model_folder, write_tree
from support.kv import Kv
from support.minio import Minio
from support.paged import offload
from support.valkey import Valkey

RELEASE = f"{lib.FERRY_ABI_MAJOR}.{lib.FERRY_ABI_MINOR}"


def write_data(folder, runtime, minio):
    bucket, metadata = minio.new_bucket(), {}
    Kv(runtime, f"file://{folder}/kv-file").put(released.CHUNKS).ok()
    Kv(runtime, f"s3://{bucket}", **minio.options).put(released.CHUNKS).ok()
    for row in minio.s3.list_objects_v2(Bucket=bucket)["Contents"]:
        stored = minio.s3.get_object(Bucket=bucket, Key=row["Key"])
        write_tree(folder / "kv-s3", {row["Key"]: stored["Body"].read()})
        metadata[row["Key"]] = stored["Metadata"]
    (folder / "kv-s3-metadata.json").write_text(json.dumps(metadata))

    models, cache = Fs(runtime, released.publish_models(minio, RELEASE), **minio.options), folder / "model-cache"
    models.pull_model("model", model_folder(released.MODEL_ID, cache=cache)).ok()
    models.pull_lora(released.LORA_ID, cache=cache).ok()

    for step in 1, 2:
        released.save_step(Checkpoint(Fs(runtime, f"file://{folder}/checkpoint")), step)


def write_offloads(folder, runtime, valkey):
    """Chunks with the checksums of their layers, in each store that has a format of its own for them."""
    stores = {f"file://{folder}/paged-file": {}, f"cache://{folder}/paged-cache": {"max_bytes": "1MiB"}, valkey.url: {}}
    for url, options in stores.items():
        kv = Kv(runtime, url, **options)
        offload(kv, released.paged_cache()).ok()
        kv.put(released.CHUNKS).ok()
    values = {key.decode(): valkey.call("GET", key).hex() for key in sorted(valkey.call("KEYS", "*"))}
    (folder / "paged-valkey.json").write_text(json.dumps(values))


def pack(root):
    """It names no owner, and keeps modes, times and extended attributes."""
    with tarfile.open(released.FOLDER / f"released-{RELEASE}-data.tar.gz", "x:gz") as archive:
        for path in sorted(filter(Path.is_file, root.rglob("*"))):
            member = tarfile.TarInfo(str(path.relative_to(root)))
            member.size, member.mode = path.stat().st_size, path.stat().st_mode & 0o777
            xattrs = {released.XATTR + name: os.getxattr(path, name).decode() for name in user_xattrs(path)}
            member.pax_headers = xattrs | {"mtime": "{}.{:09}".format(*divmod(path.stat().st_mtime_ns, 10**9))}
            with path.open("rb") as file:
                archive.addfile(member, file)


def user_xattrs(path):
    return [name for name in os.listxattr(path) if name.startswith("user.")]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, Minio(Path(scratch, "minio")) as minio, Runtime() as runtime:
        data = Path(scratch, "data")
        write_data(data, runtime, minio)
        with Valkey(Path(scratch, "valkey")) as valkey:
            write_offloads(data, runtime, valkey)
        pack(data)
