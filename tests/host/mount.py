"""Work on a folder whose mount lacks something: mount.py FOLDER LACK. It prints each request's status and error."""

import ctypes
import json
import os
import struct
import sys
from pathlib import Path

from support.abi import FerryError, Runtime
from support.checkpoint import Writer
from support.fs import Fs, read_tree
from support.kv import Kv
from support.mounts import refuse

FILES = {"config.json": b"{}", "model.safetensors": b"w" * 300_000}
libc = ctypes.CDLL(None, use_errno=True)


def make_read_only(folder):
    for path in [folder, *folder.rglob("*")]:
        path.chmod(0o555)
    # Without its capabilities, root too obeys the modes.
    assert libc.capset(struct.pack("Ii", 0x20080522, 0), bytes(24)) == 0


def downloads(fs, folder):
    return {
        "pull": fs.pull_model("m", folder / "model", durable=True),
        "lora": fs.pull_lora("base:m", cache=folder / "cache", durable=True),
        "tree": fs.download("m", folder / "tree", durable=True),
    }


def main(root, lack):
    store = f"file://{root}/store"
    with Runtime() as runtime, Fs(runtime, store) as fs:
        fs.put({f"m/{name}": data for name, data in FILES.items()})
        for request in downloads(fs, root / "warm").values():
            request.ok()
    make_read_only(root / "warm") if lack == "write" else refuse(lack)
    results, runtime = {}, Runtime()
    fs, cold = Fs(runtime, store), root / ("warm/cold" if lack == "write" else "cold")

    def note(prefix, requests):
        results.update({prefix + name: (request.wait(), request.errors[0]) for name, request in requests.items()})

    note("warm ", downloads(fs, root / "warm"))
    note("", downloads(fs, cold))
    note("unlocked ", downloads(Fs(runtime, store, lock=False), root / "unlocked"))
    assert results["tree"][0] != "OK" or read_tree(cold / "tree") == FILES
    note("", {"write": Fs(runtime, store).write("other", b"x")})
    version = fs.stat("m/config.json").ok().entries[0].data.decode()
    note("", {"conditional write": Writer(fs, "m/config.json", if_version=version).finish()})
    try:
        Kv(runtime, f"cache://{root}/kv", max_bytes="1MiB").put({"k": b"v"}).ok()
    except FerryError as error:
        results["cache"] = str(error).split(": ", 1)
    print(json.dumps({name: result for name, result in results.items() if result[0] != "OK"}), flush=True)
    os._exit(0)


main(Path(sys.argv[1]), sys.argv[2])
