"""Python's safetensors as a judge. It prints JSON.

safetensors_peer.py FILE               the dtype, shape and SHA-256 of each tensor
safetensors_peer.py FILE RANK WORLD    the same for that rank's slice along each dimension, keyed by "NAME DIM"
"""

import hashlib
import json
import sys

import ml_dtypes  # noqa: F401 (gives NumPy its bfloat16)
from safetensors import safe_open

found = {}
with safe_open(sys.argv[1], "numpy") as file:
    for name in file.keys():  # noqa: SIM118
        view = file.get_slice(name)
        arrays = {name: file.get_tensor(name)} if len(sys.argv) == 2 else {}
        for dim, length in enumerate([] if arrays else view.get_shape()):
            rank, world = map(int, sys.argv[2:])
            own = slice(length * rank // world, length * (rank + 1) // world)
            arrays[f"{name} {dim}"] = view[(*[slice(None)] * dim, own)]
        for key, array in arrays.items():
            found[key] = [view.get_dtype(), view.get_shape(), hashlib.sha256(array.tobytes()).hexdigest()]
print(json.dumps(found))
