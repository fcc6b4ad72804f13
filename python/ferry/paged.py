"""An engine's paged KV cache, described by its own tensors. docs/paged.md is the guide."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, Unpack

from ._convert import c_integers, c_text
from .binding import NULL, ffi, lib
from .buffers import Borrowed
from .kv import Keys, Kv
from .request import Request, Settings

#: In a block table, for the leading blocks that the engine has already, or has dropped.
NO_BLOCK: int = lib.FERRY_NO_BLOCK

_SEVERAL_KEYS = 2**32 - 1


class Group(NamedTuple):
    """The keys of a prompt in one group of a model's layers."""

    keys: Sequence[str]
    chunk_tokens: int
    #: How many tokens before a boundary it needs: 0 for all of them, and 1 for a recurrent state.
    window_tokens: int = 0


class Match(Request):
    """Looks for the deepest boundary at which every group can be restored. Its numbers stand after a failure too."""

    def __init__(
        self,
        kv: Kv,
        groups: Iterable[Group],
        *,
        local: bool = False,
        prefetch: bool = False,
        **settings: Unpack[Settings],
    ):
        borrowed = Borrowed(writable=False)
        rows = [(*borrowed.keys(keys), *sizes) for keys, *sizes in groups]
        flags = local * lib.FERRY_FLAG_LOCAL | prefetch * lib.FERRY_FLAG_PREFETCH
        super().__init__(
            lib.ferry_kv_match, kv, ffi.new("ferry_paged_group[]", rows), len(rows), flags=flags, **settings
        )

    @property
    def tokens(self) -> int:
        return self.sizes[0]

    @property
    def branch(self) -> int:
        """Where the prompt leaves those that are stored. If that is past `tokens`, offload windows and states there."""
        return self.sizes[1]


class Restore(Request):
    _kv: Kv

    def layer(self, layer: int, **settings: Unpack[Settings]) -> Request:
        """Completes when that layer is in place. Its `sizes[0]` is the number of chunks that are good so far."""
        return Request(lib.ferry_kv_await_layer, self._kv, self._c, layer, **settings)


class PagedCache:
    """The blocks of a group of layers, as PyTorch tensors or NumPy arrays."""

    def __init__(
        self,
        k: Sequence[Any],
        v: Sequence[Any] = (),
        *,
        dims: str,
        block_tokens: int = 0,
        chunk_tokens: int = 0,
        window_tokens: int = 0,
    ):
        """`k` and `v` have a tensor for each layer. A latent, a state, or K and V that are fused, need only `k`.

        `dims` names the tensors' leading dimensions, whatever their order in memory: b for the block, t for the token
        and h for the head. Without t a block is opaque, as a state is, and `block_tokens` must be given.
        """
        if not len(k) or len(v) not in (0, len(k)):
            raise ValueError("there must be a tensor for each layer in k, and as many or none in v")
        self._tensors = [*k, *v]
        first, *others = views = [_View.of(tensor) for tensor in self._tensors]
        if any(other[1:] != first[1:] for other in others):
            raise ValueError("the tensors differ in their shape, strides, type or device: make a group of each kind")
        if "".join(sorted(dims)) not in ("b", "bt", "bht") or len(dims) > len(first.axes):
            raise ValueError(f"dims is {dims!r}, but must name b, or b and t, or b, t and h, of {len(first.axes)}")
        named, content = {"h": (1, 0)} | dict(zip(dims, first.axes, strict=False)), first.dense_bytes(len(dims))
        tokens, token_stride = named.get("t", (block_tokens, 0))
        if not tokens or block_tokens not in (0, tokens):
            raise ValueError(f"block_tokens is {block_tokens}, but must be given without t, and be its size with it")
        self.block_tokens, self.chunk_tokens, self.window_tokens = tokens, chunk_tokens or tokens, window_tokens
        self._cuda_device = None if first.device == "cpu" else first.device
        self._fields = {
            "struct_size": ffi.sizeof("ferry_paged_cache"),
            "memory": lib.FERRY_MEMORY_CUDA if self._cuda_device else lib.FERRY_MEMORY_HOST,
            "layers": len(k),
            "planes": len(views) // len(k),
            "bases": ffi.new("void *[]", [ffi.cast("void *", view.address) for view in views]),
            "block_tokens": tokens,
            "chunk_tokens": self.chunk_tokens,
            "window_tokens": window_tokens,
            "head_bytes" if "t" in dims else "block_bytes": content,
            "token_stride": token_stride,
            "dtype": c_text(first.dtype),
        }
        self._fields |= zip(("block_count", "block_stride"), named["b"], strict=True)
        self._fields |= zip(("heads", "head_stride"), named["h"], strict=True)

    def group(self, keys: Sequence[str]) -> Group:
        return Group(keys, self.chunk_tokens, self.window_tokens)

    def restore(
        self, kv: Kv, keys: Sequence[str], blocks: Iterable[int], *, local: bool = False, **settings: Unpack[Settings]
    ) -> Restore:
        """Reads the leading chunks into the prompt's `blocks`, or with a window those that end at the last key."""
        borrowed, flags = Borrowed(writable=True), local * lib.FERRY_FLAG_LOCAL
        prompt = self._prompt(keys, blocks, borrowed)
        request = Restore(
            lib.ferry_kv_restore, kv, *prompt, NULL, NULL, NULL, borrowed=borrowed, flags=flags, **settings
        )
        request._kv = kv
        return request

    def offload(self, kv: Kv, keys: Sequence[str], blocks: Iterable[int], **settings: Unpack[Settings]) -> Request:
        """Stores the same chunks, where they are missing. The blocks must not change until it completes."""
        borrowed = Borrowed(writable=False)
        return Request(lib.ferry_kv_offload, kv, *self._prompt(keys, blocks, borrowed), borrowed=borrowed, **settings)

    def _prompt(self, keys: Sequence[str], blocks: Any, borrowed: Borrowed) -> tuple[Any, ...]:
        borrowed.keep(self)
        if self._cuda_device:
            import torch

            borrowed.streams.add(torch.cuda.current_stream(self._cuda_device).cuda_stream)
        cache = ffi.new("ferry_paged_cache *", self._fields)
        cache.key_tokens = (keys.tokens(1) or _SEVERAL_KEYS) if isinstance(keys, Keys) and keys else 0
        table = c_integers("blocks", blocks)
        return cache, *borrowed.keys(keys), table, len(table)


class _View(NamedTuple):
    address: int
    #: The length of each dimension, and its stride in bytes.
    axes: list[tuple[int, int]]
    itemsize: int
    dtype: str
    device: str

    @classmethod
    def of(cls, tensor: Any) -> "_View":
        if hasattr(tensor, "untyped_storage"):
            if tensor.device.type not in ("cpu", "cuda"):
                raise ValueError(f"a tensor on {tensor.device} has no memory that Ferry can reach")
            address, device = tensor.data_ptr(), str(tensor.device)
            strides = [stride * tensor.itemsize for stride in tensor.stride()]
        else:
            (address, is_read_only), device, strides = tensor.__array_interface__["data"], "cpu", tensor.strides
            if is_read_only or tensor.dtype.hasobject or min(strides, default=0) < 0:
                raise ValueError("the array is read-only, holds Python objects, or runs backwards")
        return cls(address, list(zip(tensor.shape, strides, strict=True)), tensor.itemsize, str(tensor.dtype), device)

    def dense_bytes(self, first: int) -> int:
        """The size of the dimensions from `first` on, which may be in any order but leave no gap."""
        size = self.itemsize
        for length, stride in sorted(self.axes[first:], key=lambda axis: axis[1]):
            if length > 1 and stride != size:
                raise ValueError(f"the dimensions from {first} on are not contiguous; (length, stride) is {self.axes}")
            size *= length
        return size
