"""The caller's memory as spans, with no copy."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from .binding import ffi, native, quick


class Span(NamedTuple):
    """Memory by its address. Ferry cannot keep it alive, so the caller must until the request completes."""

    address: int
    size: int
    is_cuda: bool = False


#: A bytes-like object, a NumPy array, a PyTorch tensor, a CUDA array or a Span, or a list of those.
Buffer = Any

# Marks a type such as bfloat16, for which the buffer protocol has no name.
_ADDED_TO_NUMPY = 2
_SPANS, _ITEMS, _ADDRESS = map(ffi.typeof, ["ferry_span *", "ferry_item *", "uintptr_t"])


def pieces(buffer: Buffer) -> Sequence[Buffer]:
    return buffer if isinstance(buffer, list | tuple) and not isinstance(buffer, Span) else [buffer]


def address_of(pointer: Any) -> int:
    return int(quick.cast(_ADDRESS, pointer))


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
        return self._array(_SPANS, native.spans(buffer, self.writable, self._span))

    def items(self, items: Any) -> tuple[Any, int]:
        return self._array(_ITEMS, native.items(items, self.writable, self._span))

    def keys(self, keys: Iterable[str]) -> tuple[Any, int]:
        return self._array(_ITEMS, native.keys(keys))

    def _array(self, kind: Any, array: Any) -> tuple[Any, int]:
        self.owners.append(array)
        return quick.cast(kind, array.address), array.count

    def _span(self, buffer: Buffer) -> Span:
        """For all but plain host memory, which the extension module takes by itself."""
        if isinstance(buffer, Span):
            return Span(address_of(buffer.address), buffer.size, buffer.is_cuda)
        if hasattr(buffer, "untyped_storage"):
            return self._tensor(buffer)
        if hasattr(buffer, "__cuda_array_interface__"):
            return self._cuda_array(buffer)
        if getattr(getattr(buffer, "dtype", None), "isbuiltin", None) == _ADDED_TO_NUMPY:
            buffer = buffer.view(f"u{buffer.itemsize}")
        # The view also keeps a bytearray from moving, and an mmap from closing.
        view = memoryview(buffer)
        if "O" in view.format and "O" in re.sub(":.*?:", "", view.format):
            raise ValueError("the buffer holds pointers to Python objects, and not data")
        self._check(view.c_contiguous, view.readonly)
        return Span(address_of(self.keep(quick.from_buffer(view))), view.nbytes)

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
