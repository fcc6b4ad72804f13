"""Streams, planned reads, tensors and checkpoints through the C ABI."""

import itertools
import json
import math
import struct
from collections import namedtuple

from .abi import NULL, Handle, Request, c_options, c_spans, c_text, check, ffi, lib, string_from, text

# `slice` is None or (dim, start, stop). A save also needs the dtype and the shape of the whole.
Tensor = namedtuple("Tensor", "name buffers slice dtype shape", defaults=(None, None, ()))
Info = namedtuple("Info", "dtype shape size")
WIDTHS = {"U8": 1, "BF16": 2, "F16": 2, "F32": 4, "I64": 8}


def _spans(buffers):
    return c_spans(buffers if isinstance(buffers, list) else [buffers])


def _c_tensors(tensors):
    """(array, count, what must stay alive)"""
    rows = []
    for name, buffers, part, dtype, shape in tensors:
        spans, sliced = _spans(buffers), (1, *part) if part else (0, 0, 0, 0)
        name, dtype = (NULL if word is None else ffi.new("char[]", c_text(word)) for word in (name, dtype))
        rows.append((name, sliced, spans, len(spans), dtype, ffi.new("uint64_t[]", list(shape)), len(shape)))
    return ffi.new("ferry_tensor[]", rows), len(rows), (tensors, rows)


def rename(fs, old, new, **settings):
    return Request(lib.ferry_fs_rename, fs.c, c_text(old), c_text(new), keep=fs, **settings)


def read_ranges(fs, ranges, options=None, **settings):
    """`ranges` are (path, offset, buffers)."""
    rows = [(ffi.new("char[]", c_text(path)), offset, s := _spans(buffers), len(s)) for path, offset, buffers in ranges]
    arguments = (ffi.new("ferry_range[]", rows), len(rows), c_options(options or {}))
    return Request(lib.ferry_fs_read_ranges, fs.c, *arguments, keep=(fs, ranges), **settings)


def prefix(rank, world_size, **options):
    return string_from(lib.ferry_checkpoint_prefix, rank, world_size, c_options(options)).decode()


class Writer(Handle):
    def __init__(self, fs, path, **options):
        super().__init__("ferry_writer", lib.ferry_writer_open, fs.c, c_text(path), c_options(options))

    def write(self, buffers, **settings):
        spans = _spans(buffers)
        return Request(lib.ferry_writer_write, self.c, spans, len(spans), keep=(self, buffers), **settings)

    def finish(self, **settings):
        return Request(lib.ferry_writer_finish, self.c, keep=self, **settings)


class _Opened(Handle):
    """A handle that a request opens. The constructor waits, and raises FerryError if the request fails."""

    KIND = None

    def __init__(self, fs, path=None, **options):
        self.opened = Request(getattr(lib, f"{self.KIND}_open"), fs.c, c_text(path), c_options(options), keep=fs)
        check(lib.ferry_request_wait(self.opened.c, 90_000))
        super().__init__(self.KIND, getattr(lib, f"{self.KIND}_take"), self.opened.c)


class Reader(_Opened):
    KIND = "ferry_reader"

    def read_into(self, buffers, **settings):
        spans = _spans(buffers)
        return Request(lib.ferry_reader_read, self.c, spans, len(spans), keep=(self, buffers), **settings)

    def read(self, size):
        buffer = bytearray(size)
        return bytes(buffer[: self.read_into(buffer).ok().sizes[0]])

    def seek(self, offset, whence=0):
        position = ffi.new("uint64_t *")
        check(lib.ferry_reader_seek(self.c, offset, whence, position))
        return position[0]


class Tensors(_Opened):
    KIND = "ferry_tensors"

    def list(self):
        found, info = {}, ffi.new("ferry_tensor_info *", {"struct_size": ffi.sizeof("ferry_tensor_info")})
        for index in range(lib.ferry_tensors_count(self.c)):
            check(lib.ferry_tensors_info(self.c, index, info))
            found[text(info.name)] = Info(text(info.dtype), tuple(info.shape[0 : info.dim_count]), info.size)
        return found

    def metadata(self, name):
        return string_from(lib.ferry_tensors_metadata, self.c, c_text(name)).decode()

    def load(self, tensors, on_ready=None, **settings):
        array, count, keep = _c_tensors(tensors)
        callback = ffi.callback("ferry_ready_fn", lambda _, index: on_ready(index)) if on_ready else NULL
        arguments = (array, count, callback, NULL, NULL)
        return Request(lib.ferry_tensors_load, self.c, *arguments, keep=(self, keep, callback), **settings)

    def read(self, slices=None):
        """The bytes of each name in a dict of name to slice, or of every tensor, from a load that must succeed."""
        infos, wanted = self.list(), []
        for name, part in (slices or dict.fromkeys(infos)).items():
            _, shape, size = infos[name]
            size = size * (part[2] - part[1]) // shape[part[0]] if part and size else size
            wanted.append(Tensor(name, bytearray(size), part))
        self.load(wanted).ok()
        return {tensor.name: bytes(tensor.buffers) for tensor in wanted}


class Checkpoint:
    def __init__(self, fs, path=None):
        self.fs, self.path = fs, path

    def _request(self, function, *arguments, keep=None, **settings):
        return Request(function, self.fs.c, c_text(self.path), *arguments, keep=(self.fs, keep), **settings)

    def begin(self):
        return self._request(lib.ferry_checkpoint_begin).ok().data.decode()

    def save(self, generation, tensors, rank=0, world_size=1, settings=None, **options):
        array, count, keep = _c_tensors(tensors)
        arguments = (c_text(generation), rank, world_size, array, count, c_options(options))
        return self._request(lib.ferry_checkpoint_save, *arguments, keep=keep, **(settings or {}))

    def commit(self, generation, **metadata):
        options = c_options({"metadata": [f"{name}={value}" for name, value in metadata.items()]})
        return self._request(lib.ferry_checkpoint_commit, c_text(generation), options)

    def prune(self, **options):
        return self._request(lib.ferry_checkpoint_prune, c_options(options))

    def open(self, **options):
        return Tensors(self.fs, self.path, **options)


def sliced(data, shape, part):
    """The bytes of a slice, worked out the slow way."""
    if not part or not data:
        return data
    dim, start, stop = part
    step = len(data) // math.prod(shape[: dim + 1])
    return b"".join(data[at + start * step : at + stop * step] for at in range(0, len(data), shape[dim] * step))


def share(shape, dim, rank, world_size):
    return dim, shape[dim] * rank // world_size, shape[dim] * (rank + 1) // world_size


def with_header(header, data=b""):
    """A safetensors file with this header, which need not be sound."""
    header = header if isinstance(header, bytes) else json.dumps(header).encode()
    return struct.pack("<Q", len(header)) + header + data


def safetensors_file(tensors, **metadata):
    """A file of whole tensors, in their order."""
    edges = itertools.pairwise(itertools.accumulate((len(tensor.buffers) for tensor in tensors), initial=0))
    header = {
        tensor.name: {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": offsets}
        for tensor, offsets in zip(tensors, edges, strict=True)
    }
    return with_header(header | {"__metadata__": metadata}, b"".join(tensor.buffers for tensor in tensors))
