"""Ferry's gets beside those of LMCache 0.4.4's real S3Connector."""

import functools

import origin
from bench_kv import DISTINCT_BYTES, ONE_CORE
from harness import figures, report, take_turns
from origin import GIB, MIB
from support import lmcache

PEER, SIZE = "LMCache 0.4.4", 8 * MIB


def main() -> None:
    with origin.files() as files:
        chunks = files.chunks(SIZE, DISTINCT_BYTES // SIZE)
        # LMCache puts no bucket in the path.
        for path in files.bucket.iterdir():
            (files.root / path.name).symlink_to(path)
        with origin.nginx(files) as access:
            load = ONE_CORE | access | chunks | {"count": 2 * GIB // SIZE}
            command = lmcache.command(lmcache.PEERS / "lmcache_s3_load.py", *origin.words(load))
            keys = {f"AWS_{name.upper()}": access[name] for name in ("access_key_id", "secret_access_key")}
            plain, verified, peer = take_turns(
                origin.ferry(load | {"verify": "false"}),
                origin.ferry(load | {"verify": "true"}),
                functools.partial(figures, *command, env=lmcache.environment("0.4.4") | keys),
            )
    # LMCache's chunks have no checksum, so the first line compares like with like.
    report("GET 8 MiB, unverified, beside LMCache", "GiB/s", plain["gib_per_s"], PEER, peer["gib_per_s"], at_least=2.5)
    report("GET 8 MiB, verified, beside LMCache", "GiB/s", verified["gib_per_s"], PEER, peer["gib_per_s"])
