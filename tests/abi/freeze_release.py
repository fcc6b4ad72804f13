"""Archives data that a release's library wrote. Run it once, at the release:

make release && FERRY_BUILD=build PYTHONPATH=tests .tools/venv/bin/python tests/abi/freeze_release.py
"""

import json
import os
import shutil
import tarfile
import tempfile
from pathlib import Path

from support import released
from support.abi import Runtime, lib
from support.checkpoint import Checkpoint
from support.fs import Fs, model_folder, write_tree
from support.kv import Kv
from support.llama_server import CHAT
from support.minio import Minio
from support.mounts import runtime_without
from support.paged import offload
from support.processes import eventually
from support.proxy import Proxy
from support.tokens import names
from support.valkey import Valkey

RELEASE = f"{lib.FERRY_ABI_MAJOR}.{lib.FERRY_ABI_MINOR}"


def dump_bucket(minio, bucket, folder):
    metadata = {}
    for row in minio.s3.list_objects_v2(Bucket=bucket)["Contents"]:
        stored = minio.s3.get_object(Bucket=bucket, Key=row["Key"])
        write_tree(folder, {row["Key"]: stored["Body"].read()})
        metadata[row["Key"]] = stored["Metadata"]
    folder.with_name(f"{folder.name}-metadata.json").write_text(json.dumps(metadata))


def write_plain_chunks(folder, runtime, minio):
    Kv(runtime, f"file://{folder}/kv-file").put(released.CHUNKS).ok()
    Kv(runtime, f"s3://{(bucket := minio.new_bucket())}", **minio.options).put(released.CHUNKS).ok()
    dump_bucket(minio, bucket, folder / "kv-s3")


def write_offloads(stem, runtime, minio, cache, chunks, **options):
    """Chunks with the layers' text and without, in each store that has a format of its own for them."""
    bucket = minio.new_bucket()
    with tempfile.TemporaryDirectory() as scratch, Valkey(Path(scratch)) as valkey, runtime_without("xattr") as bare:
        for kv in [
            Kv(runtime, f"file://{stem}-file", **options),
            Kv(bare, f"file://{stem}-sidecars", **options),
            Kv(runtime, f"cache://{stem}-cache", max_bytes="1MiB", **options),
            Kv(runtime, f"s3://{bucket}", **minio.options, **options),
            Kv(runtime, valkey.url, **options),
        ]:
            offload(kv, cache).ok()
            kv.put(chunks).ok()
            kv.close()
        values = {key.decode(): valkey.call("GET", key).hex() for key in sorted(valkey.call("KEYS", "*"))}
    Path(f"{stem}-valkey.json").write_text(json.dumps(values))
    dump_bucket(minio, bucket, Path(f"{stem}-s3"))


def write_tiers(folder, runtime, minio, proxy):
    """The store takes no upload, so the tiers have the only copies. The cache's stay pinned."""
    proxy.rule = lambda exchange: exchange.fail(503, "ServiceUnavailable")
    for kind in "cache", "file":
        options = released.steady_options(minio, proxy) | released.tier_options(folder, kind)
        with Kv(runtime, f"s3://tiered-{RELEASE.replace('.', '-')}", write="behind", **options) as kv:
            kv.put(released.TIERED).ok()
    proxy.rule = None


def write_models(folder, runtime, minio, proxy):
    options, cache = released.steady_options(minio, proxy), folder / "model-cache"
    models = Fs(runtime, released.publish_models(minio, RELEASE), **options)
    pull = models.pull_model("model", model_folder(released.MODEL_ID, cache=cache), identity=True).ok()
    models.pull_lora(released.LORA_ID, cache=cache).ok()
    (folder / "pulled-identity").write_bytes(pull.entries[-1].data)

    Fs(runtime, folder / "kv-file").copy("org/model@1@0@9f3c@half", Fs(runtime, folder), "copied").ok()

    proxy.rule = lambda it: it.step == "PUT" and it.path.endswith(".safetensors") and it.fail(403, "AccessDenied")
    target = Fs(runtime, f"s3://{(bucket := minio.new_bucket())}", **options)
    assert target.push_model(pull.data.decode()).wait() == "DENIED"
    dump_bucket(minio, bucket, folder / "half-pushed")
    proxy.rule = None


def write_names(folder, runtime, scratch):
    """What finds stored data: keys, and a model's identity with its memo."""
    keys = [names(range(600), model="org/model", **options) for options in released.KEY_OPTIONS]
    (folder / "token-keys.json").write_text(json.dumps(keys))
    Kv(runtime, folder / "engines").put({released.engine_key(engine): b"x" for engine in ("vllm", "sglang")}).ok()
    model = Fs(runtime, write_tree(scratch / "model", released.LARGE_MODEL))
    (folder / "identity").write_bytes(model.model_identity(setting="half").ok().data)
    shutil.copytree(os.environ["XDG_CACHE_HOME"], folder / "user-cache")


def write_llama_state(folder, scratch):
    with released.llama_server(folder / "llama", scratch / "llama") as server:
        eventually(lambda: "caching prompts" in server.output())
        server.json(CHAT, released.LLAMA_REQUEST)
        server.await_saves(1)
        assert server.terminate() == 0


def write_all(folder, scratch, runtime, minio, proxy):
    write_plain_chunks(folder, runtime, minio)
    write_offloads(folder / "paged", runtime, minio, released.paged_cache(), released.CHUNKS)
    write_offloads(
        folder / "compressed", runtime, minio, released.compressible_cache(), released.COMPRESSIBLE, compress=True
    )
    write_tiers(folder, runtime, minio, proxy)
    write_models(folder, runtime, minio, proxy)
    write_names(folder, runtime, scratch)
    write_llama_state(folder, scratch)
    for step in 1, 2:
        released.save_step(Checkpoint(Fs(runtime, f"file://{folder}/checkpoint")), step)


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
    with tempfile.TemporaryDirectory() as name:
        scratch, os.environ["XDG_CACHE_HOME"] = Path(name), f"{name}/user-cache"
        with Minio(scratch / "minio") as minio, Proxy(minio.port) as proxy, Runtime() as runtime:
            write_all(scratch / "data", scratch, runtime, minio, proxy)
        pack(scratch / "data")
