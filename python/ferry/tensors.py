"""Safetensors files and atomic checkpoints."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Unpack

from ._convert import FORGET, c_text, c_user, integer, text_from, user_value
from .binding import NULL, ffi, lib
from .buffers import Borrowed, Buffer, pieces
from .errors import check
from .fs import Fs
from .request import Request, Settings
from .runtime import Handle

#: Safetensors' name for each of PyTorch's and NumPy's types.
DTYPES = {
    **{"bool": "BOOL", "bfloat16": "BF16", "complex64": "C64"},
    **{"float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2", "float8_e8m0fnu": "F8_E8M0"},
    **{"float8_e4m3fnuz": "F8_E4M3FNUZ", "float8_e5m2fnuz": "F8_E5M2FNUZ", "float4_e2m1fn_x2": "F4"},
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"{kind}{bits}": f"{kind[0].upper()}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
}


class TensorInfo(NamedTuple):
    dtype: str
    shape: tuple[int, ...]
    size: int

    @property
    def array_shape(self) -> tuple[int, ...]:
        """The shape of an array that holds it. One of F4 has two values in each position of its last dimension."""
        return (*self.shape[:-1], self.shape[-1] // 2) if self.dtype == "F4" else self.shape


class Slice(NamedTuple):
    """An array or tensor that holds the positions from `start` on, along dimension `dim`, of a larger one."""

    tensor: Any
    dim: int
    start: int
    #: The larger one's length along `dim`. Only a save needs it.
    length: int = 0


def _dtype_of(tensor: Any) -> str | None:
    return DTYPES.get(str(getattr(tensor, "dtype", None)).removeprefix("torch."))


def _check_fit(name: str, stored: TensorInfo, value: Buffer | Slice) -> None:
    """Plain bytes take any type, and a flat buffer any shape. The library checks the size."""
    tensor, expected = value.tensor if isinstance(value, Slice) else value, list(stored.array_shape)
    for piece in pieces(tensor):
        if hasattr(piece, "dtype") and _dtype_of(piece) not in ("U8", stored.dtype):
            raise TypeError(f"{name} is {stored.dtype}, but its buffer is {piece.dtype}")
    if _dtype_of(tensor) != stored.dtype or len(shape := tuple(tensor.shape)) < 2:
        return
    if isinstance(value, Slice) and (dim := value.dim % len(shape)) < len(expected):
        expected[dim] = shape[dim]
    if [length for length in shape if length != 1] != [length for length in expected if length != 1]:
        raise ValueError(f"{name} has the shape {stored.array_shape}, but its buffer {shape}")


def _c_tensors(tensors: Mapping[str, Buffer | Slice], borrowed: Borrowed) -> list[Any]:
    rows = []
    for name, value in tensors.items():
        tensor = value.tensor if isinstance(value, Slice) else value
        shape, part, dtype = list(getattr(tensor, "shape", ())), (0, 0, 0, 0), _dtype_of(tensor)
        if not (dtype or borrowed.writable):
            given = getattr(tensor, "dtype", type(tensor).__name__)
            raise TypeError(f"{name} is of the type {given}, which safetensors does not have")
        packing = [2 if dtype == "F4" and dim == len(shape) - 1 else 1 for dim in range(len(shape))]
        if isinstance(value, Slice):
            start, stop = value.start, value.start + shape[value.dim]
            part = (1, value.dim % len(shape), start * packing[value.dim], stop * packing[value.dim])
            shape[value.dim] = value.length
        shape = [length * values for length, values in zip(shape, packing, strict=True)]
        rows.append(
            (c_text(name), part, *borrowed.spans(tensor), c_text(dtype), ffi.new("uint64_t[]", shape), len(shape))
        )
    return [ffi.new("ferry_tensor[]", borrowed.keep(rows)), len(rows)]


_ON_READY = ffi.callback("ferry_ready_fn", lambda user, index: user_value(user)(index))


class Tensors(Handle, Mapping[str, TensorInfo]):
    """A safetensors file, an index, a folder of shards or a checkpoint. Opening waits for the headers."""

    _kind = "ferry_tensors"

    def __init__(self, fs: Fs, path: str = "", **options: Any):
        opened = fs._call(lib.ferry_tensors_open, [c_text(path)], options).check()
        super().__init__(lib.ferry_tensors_take, opened._c, parent=fs)
        self._infos: dict[str, TensorInfo] = {}
        info = ffi.new("ferry_tensor_info *", {"struct_size": ffi.sizeof("ferry_tensor_info")})
        for index in range(lib.ferry_tensors_count(self._c)):
            check(lib.ferry_tensors_info(self._c, index, info))
            shape = tuple(info.shape[dim] for dim in range(info.dim_count))
            self._infos[ffi.string(info.name).decode()] = TensorInfo(ffi.string(info.dtype).decode(), shape, info.size)

    def __getitem__(self, name: str) -> TensorInfo:
        return self._infos[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._infos)

    def __len__(self) -> int:
        return len(self._infos)

    def metadata(self, name: str) -> str:
        return text_from(lib.ferry_tensors_metadata, self._c, c_text(name))

    def load(
        self,
        tensors: Mapping[str, Buffer | Slice],
        on_ready: Callable[[str], object] | None = None,
        **settings: Unpack[Settings],
    ) -> Request:
        """Earlier ones first. `on_ready` gets each name on one of Ferry's threads. Nothing is converted."""
        borrowed, names = Borrowed(writable=True), list(tensors)
        for name, value in tensors.items():
            if name in self:
                _check_fit(name, self[name], value)
        rows, callback = _c_tensors(tensors, borrowed), (NULL, NULL, NULL)
        if on_ready:
            callback = _ON_READY, c_user(lambda index: (on_ready(names[index]), None)[1]), FORGET
        return Request(lib.ferry_tensors_load, self, *rows, *callback, borrowed=borrowed, **settings)


class Checkpoint:
    """One rank begins, each saves, and one commits. `Tensors(fs, path)` opens the latest commit."""

    def __init__(self, fs: Fs, path: str = ""):
        self.fs, self.path = fs, path

    def begin(self, **settings: Unpack[Settings]) -> Request:
        """The request's `text` is the generation, to pass to every rank."""
        return Request(lib.ferry_checkpoint_begin, self.fs, c_text(self.path), **settings)

    def save(
        self, generation: str, tensors: Mapping[str, Any], rank: int = 0, world_size: int = 1, **options: Any
    ) -> Request:
        """Each value is an array, a tensor or a Slice. It must not change until the request completes."""
        borrowed = Borrowed(writable=False)
        arguments: Sequence[Any] = [
            c_text(self.path),
            c_text(generation),
            integer("rank", rank),
            integer("world_size", world_size),
            *_c_tensors(tensors, borrowed),
        ]
        return self.fs._call(lib.ferry_checkpoint_save, arguments, options, borrowed)

    def commit(self, generation: str, metadata: Mapping[str, object] | None = None, **settings: Any) -> Request:
        options = {"metadata": [f"{name}={value}" for name, value in (metadata or {}).items()]}
        return self.fs._call(lib.ferry_checkpoint_commit, map(c_text, [self.path, generation]), options | settings)

    def prune(self, **options: Any) -> Request:
        return self.fs._call(lib.ferry_checkpoint_prune, [c_text(self.path)], options)
