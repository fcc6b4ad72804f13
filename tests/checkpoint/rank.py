"""One of four ranks of a save: rank.py URL JSON_OPTIONS GENERATION STEP RANK.

It says "saved" when it has. Rank 0 then commits and prunes on the word "commit".
"""

import json
import sys

from support.abi import Runtime
from support.checkpoint import Checkpoint, Tensor, share, sliced
from support.fs import Fs
from support.kv import noise

WORLD_SIZE, SHAPE = 4, (64, 512)


def state(step):
    """The large tensor makes its rank's shard a multipart upload."""
    return {"rows": noise(64 * 512, step), "columns": noise(64 * 512, -step), "large": bytes([step]) * (10 << 20)}


def main(url, options, generation, step, rank):
    checkpoint, data = Checkpoint(Fs(Runtime(io_threads=1), url, **options, part_size="5MiB")), state(step)
    parts = {name: share(SHAPE, dim, rank, WORLD_SIZE) for dim, name in enumerate(["rows", "columns"])}
    tensors = [Tensor(name, sliced(data[name], SHAPE, part), part, "U8", SHAPE) for name, part in parts.items()]
    if rank == 1:
        tensors.append(Tensor("large", data["large"], None, "U8", (len(data["large"]),)))
    checkpoint.save(generation, tensors, rank, WORLD_SIZE, strategy="binary").ok()
    print("saved", flush=True)
    if sys.stdin.readline() == "commit\n":
        print(checkpoint.commit(generation, step=step).wait(), flush=True)
        checkpoint.prune(keep=1).ok()


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]), sys.argv[3], int(sys.argv[4]), int(sys.argv[5]))
