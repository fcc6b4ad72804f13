"""Sends real PyTorch tensors through Ferry and back: whole, and as the blocks of a paged cache, in stream order.

    python3 torch_check.py [DEVICE]

DEVICE is cuda by default, and cpu checks the script itself. The exit code is 0 if all pass, 1 if one fails, and 77
without PyTorch, cffi or a GPU.
"""

import contextlib
import os
import sys
import tempfile
from typing import Any

NO_GPU = 77
LAYERS, BLOCKS, BLOCKS_PER_CHUNK = 4, 256, 16
# 8 KiB in bfloat16, as on one rank of a tensor-parallel model.
BLOCK_SHAPE = (16, 2, 128)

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


def paged_cache(kv: ferry.Kv, device: Any) -> bool:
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


def main(device: Any) -> int:
    if device.type == "cuda" and not torch.cuda.is_available():
        print(f"No GPU to check: PyTorch {torch.__version__} finds none")
        return NO_GPU
    print(f"PyTorch {torch.__version__} on {device}, allocator: {os.environ.get('PYTORCH_CUDA_ALLOC_CONF', 'default')}")
    streams = {"default stream": None} | ({"own stream": torch.cuda.Stream(device)} if device.type == "cuda" else {})
    failures = 0
    with (
        tempfile.TemporaryDirectory(dir=os.environ.get("RAM_FOLDER", "/dev/shm")) as folder,
        ferry.Runtime() as runtime,
    ):
        stores = {"mem://torch": {}, f"file://{folder}/files": {}, f"cache://{folder}/cache": {"max_bytes": "24MiB"}}
        for url, options in stores.items():
            with ferry.Kv(url, runtime=runtime, **options) as kv:
                for label, stream in streams.items():
                    for case in (whole_tensor, paged_cache):
                        with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
                            passed = case(kv, device)
                        print(f"{'ok' if passed else 'FAILED':8}{case.__name__}, {url.split(':')[0]}, {label}")
                        failures += not passed
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main(torch.device(sys.argv[1] if len(sys.argv) > 1 else "cuda")))
