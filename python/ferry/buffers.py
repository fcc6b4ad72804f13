"""The caller's memory as spans, with no copy."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .binding import ffi, lib, quick


class Span(NamedTuple):
    """Memory by its address. Ferry cannot keep it alive, so the caller must until the request completes."""

    address: int
    size: int
    is_cuda: bool = False


#: A bytes-like object, a NumPy array, a PyTorch tensor, a CUDA array or a Span, or a list of those.
Buffer = Any

# Marks a type such as bfloat16, for which the buffer protocol has no name.
_ADDED_TO_NUMPY = 2
_SPANS = ffi.typeof("ferry_span[]")
# The types that need no checks, for a call that reads its buffers and for one that writes to them.
_PLAIN = {bytes, bytearray}, {bytearray}


def pieces(buffer: Buffer) -> Sequence[Buffer]:
    return buffer if isinstance(buffer, list | tuple) and not isinstance(buffer, Span) else [buffer]


class Borrowed:
    """The memory of one request, and all else that its arguments point at."""

    def __init__(self, writable: bool):
        self.writable = writable
        self.owners: list[object] = []
        self.streams: set[int] = set()

    def keep(self, owner: Any) -> Any:
        self.owners.append(owner)
        return owner

    def spans(self, buffer: Buffer) -> tuple[Any, int]:
        parts = pieces(buffer)
        return self._array(parts), len(parts)

    def spans_of_each(self, buffers: Sequence[Buffer]) -> tuple[Iterable[Any], Iterable[int]]:
        """Where each one's spans start, and how many it has."""
        kinds = set(map(type, buffers))
        if kinds <= _PLAIN[False] or not any(issubclass(kind, list | tuple) for kind in kinds):
            return map(self._array(buffers).__add__, range(len(buffers))), itertools.repeat(1)
        counts = [len(pieces(buffer)) for buffer in buffers]
        array = self._array([part for buffer in buffers for part in pieces(buffer)])
        return map(array.__add__, itertools.accumulate(counts, initial=0)), counts

    def _array(self, parts: Sequence[Buffer]) -> Any:
        rows: list[Any]
        if _PLAIN[self.writable].issuperset(map(type, parts)):
            rows = list(zip(map(quick.from_buffer, parts), map(len, parts), strict=True))
        else:
            rows = list(map(self._span, parts))
        self.owners += rows, (array := quick.new(_SPANS, rows))
        return array

    def _span(self, buffer: Buffer) -> tuple[Any, int, int, int]:
        if isinstance(buffer, Span):
            span = buffer
        elif hasattr(buffer, "untyped_storage"):
            span = self._tensor(buffer)
        elif hasattr(buffer, "__cuda_array_interface__"):
            span = self._cuda_array(buffer)
        else:
            if getattr(getattr(buffer, "dtype", None), "isbuiltin", None) == _ADDED_TO_NUMPY:
                buffer = buffer.view(f"u{buffer.itemsize}")
            # The view also keeps a bytearray from moving, and an mmap from closing.
            view = memoryview(buffer)
            if "O" in view.format and "O" in re.sub(":.*?:", "", view.format):
                raise ValueError("the buffer holds pointers to Python objects, and not data")
            self._check(view.c_contiguous, view.readonly)
            return quick.from_buffer(view), view.nbytes, lib.FERRY_MEMORY_HOST, 0
        memory = lib.FERRY_MEMORY_CUDA if span.is_cuda else lib.FERRY_MEMORY_HOST
        return ffi.cast("void *", span.address), span.size, memory, 0

    def _tensor(self, tensor: Any) -> Span:
        if tensor.device.type not in ("cpu", "cuda") or type(tensor).__name__ == "DTensor":
            raise ValueError(f"a {type(tensor).__name__} on {tensor.device} has no memory that Ferry can reach")
        self._check(tensor.is_contiguous(), False)
        if tensor.is_conj() or tensor.is_neg():
            raise ValueError("the tensor's memory does not hold its values: use resolve_conj() or resolve_neg()")
        _, storage = self.keep((tensor, tensor.untyped_storage()))
        end = tensor.storage_offset() * tensor.element_size() + tensor.nbytes
        if tensor.nbytes and (storage.nbytes() < end or not storage.data_ptr()):
            raise ValueError("the tensor's storage has been freed or shrunk")
        if tensor.is_cuda:
            import torch

            self.streams.add(torch.cuda.current_stream(tensor.device).cuda_stream)
        return Span(tensor.data_ptr(), tensor.nbytes, tensor.is_cuda)

    def _cuda_array(self, array: Any) -> Span:
        interface = self.keep(array).__cuda_array_interface__
        (address, is_read_only), size, is_contiguous = interface["data"], int(interface["typestr"][2:]), True
        for dim, length in reversed(list(enumerate(interface["shape"]))):
            is_contiguous &= length < 2 or not interface.get("strides") or interface["strides"][dim] == size
            size *= length
        self._check(is_contiguous, is_read_only)
        self.streams.update(filter(None, [interface.get("stream")]))
        return Span(address, size, True)

    def _check(self, is_contiguous: bool, is_read_only: bool) -> None:
        if not is_contiguous:
            raise ValueError("the buffer is not contiguous: copy it, or pass a list of its contiguous pieces")
        if is_read_only and self.writable:
            raise ValueError("the buffer is read-only, and this call writes to it")
