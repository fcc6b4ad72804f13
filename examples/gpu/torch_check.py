"""Sends real PyTorch tensors through Ferry and back: whole, as lists of blocks and as a PagedCache, in stream order.

    python3 torch_check.py [DEVICE]

DEVICE is cuda by default, and cpu checks the script itself. The exit code is 0 if all pass, 1 if one fails, and 77
without PyTorch, cffi or a GPU.
"""

import contextlib
import functools
import itertools
import os
import sys
import tempfile
import uuid
from typing import Any

NO_GPU = 77
LAYERS, BLOCKS, BLOCKS_PER_CHUNK = 4, 256, 16
# 8 KiB in bfloat16, as on one rank of a tensor-parallel model.
BLOCK_SHAPE = (16, 2, 128)
# The dimensions in memory, by their first letters, and the lengths of the plane, the head and the values.
LAYOUTS = {
    "NHD": ("lpbthv", 2, 2, 128),
    "HND": ("lbphtv", 2, 2, 128),
    "cross-layer blocks": ("blphtv", 1, 2, 256),
    "MLA latent": ("lpbthv", 1, 1, 576),
}

try:
    import torch

    import ferry
except ImportError as error:
    print(f"No PyTorch to check: {error}")
    sys.exit(NO_GPU)


def transfer(call: Any, chunks: list[list[Any]]) -> None:
    """Each chunk is a list of contiguous tensors. On a GPU, the request follows the current stream."""
    call({str(index): chunk for index, chunk in enumerate(chunks)}).check()


def keep_busy(device: Any) -> None:
    """Queues enough work that a request which ignored the stream would overtake what is queued next."""
    if device.type == "cuda":
        square = torch.ones(4096, 4096, device=device)
        for _ in range(20):
            square = square @ square


def whole_tensor(kv: ferry.Kv, device: Any) -> bool:
    expected = torch.randint(256, (9_000_001,), dtype=torch.uint8)
    start = expected.to(device)
    source, target = torch.zeros_like(start), torch.zeros_like(start)
    keep_busy(device)
    source.copy_(start)
    transfer(kv.put, [[source]])
    keep_busy(device)
    target.fill_(7)
    transfer(kv.get, [[target]])
    return torch.equal(target.cpu(), expected)


def lists_of_blocks(kv: ferry.Kv, device: Any) -> bool:
    source = torch.randn(2, LAYERS, BLOCKS, *BLOCK_SHAPE).to(device, torch.bfloat16)
    target, expected = torch.zeros_like(source), torch.zeros_like(source)
    written, read = (torch.randperm(BLOCKS)[: BLOCKS // 2] for _ in range(2))

    def chunks(cache: Any, table: Any) -> list[list[Any]]:
        planes = cache.flatten(0, 1)
        return [[plane[block] for plane in planes for block in some.tolist()] for some in table.split(BLOCKS_PER_CHUNK)]

    transfer(kv.put, chunks(source, written))
    transfer(kv.get, chunks(target, read))
    expected[:, :, read] = source[:, :, written]
    return torch.equal(target, expected)


def paged_class(kv: ferry.Kv, device: Any, layout: str, window_tokens: int = 0) -> bool:
    order, planes, heads, values = LAYOUTS[layout]
    lengths = {"p": planes, "l": LAYERS, "b": 32, "t": 16, "h": heads, "v": values}
    start = torch.randn([lengths[name] for name in order]).permute([order.index(name) for name in lengths])
    start = start.to(device, torch.bfloat16)
    source, target, expected = torch.zeros_like(start), torch.zeros_like(start), torch.full_like(start, 7)
    offloaded, restored = (
        ferry.PagedCache(*map(list, tensor), dims="bth", chunk_tokens=64, window_tokens=window_tokens)
        for tensor in (source, target)
    )
    keys, (written, read) = ferry.Keys(range(256), model=uuid.uuid4().hex, chunk_size=64), torch.randperm(32).split(16)
    wanted = slice(-window_tokens // 16, None)
    expected[:, :, read[wanted]] = start[:, :, written[wanted]]

    keep_busy(device)
    source.copy_(start)
    offloaded.offload(kv, keys, written).check()
    matched = ferry.Match(kv, [restored.group(keys)]).check().tokens
    keep_busy(device)
    target.fill_(7)
    restore = restored.restore(kv, keys, read)
    layers = [
        restore.layer(layer).check().sizes[0] == len(keys) and torch.equal(target[:, layer], expected[:, layer])
        for layer in range(LAYERS)
    ]
    return restore.check().ok_prefix == len(keys) and matched == 256 and all(layers)


CASES: dict[str, Any] = {
    "a whole tensor": whole_tensor,
    "lists of blocks": lists_of_blocks,
    **{f"PagedCache, {layout}": functools.partial(paged_class, layout=layout) for layout in LAYOUTS},
    "PagedCache, sliding window": functools.partial(paged_class, layout="NHD", window_tokens=128),
}


def main(device: Any) -> int:
    if device.type == "cuda" and not torch.cuda.is_available():
        print(f"No GPU to check: PyTorch {torch.__version__} finds none")
        return NO_GPU
    print(f"PyTorch {torch.__version__} on {device}, allocator: {os.environ.get('PYTORCH_CUDA_ALLOC_CONF', 'default')}")
    streams = {"default stream": None} | ({"own stream": torch.cuda.Stream(device)} if device.type == "cuda" else {})
    failures = 0
    with tempfile.TemporaryDirectory(dir=os.environ.get("RAM_FOLDER", "/dev/shm")) as folder:
        stores = {"mem://torch": {}, f"file://{folder}/files": {}, f"cache://{folder}/cache": {"max_bytes": "24MiB"}}
        for has_kernel, (url, options) in itertools.product((False, True), stores.items()):
            with ferry.Runtime(cuda_kernel=has_kernel) as runtime, ferry.Kv(url, runtime=runtime, **options) as kv:
                if has_kernel and device.type == "cuda":
                    kv.ping(stream=torch.cuda.current_stream(device)).check()
                for (label, stream), (name, case) in itertools.product(streams.items(), CASES.items()):
                    with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
                        passed = case(kv, device)
                    print(f"{'ok' if passed else 'FAILED':8}{name}, {url.split(':')[0]}, {label}, kernel: {has_kernel}")
                    failures += not passed
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(torch.device(sys.argv[1] if len(sys.argv) > 1 else "cuda")))
