"""torch.distributed.checkpoint through Ferry, in the layout that s3torchconnector reads and writes.

    dcp.save(state, storage_writer=FerryWriter("s3://bucket/run", strategy={"strategy": "binary", "epoch": 3}))
    dcp.load(state, storage_reader=FerryReader("s3://bucket/run"))

`options` are those of an Fs, and `strategy` those of ferry_checkpoint_prefix.
"""

import dataclasses
import io
import itertools
import mmap
import os
import pickle
import struct
import sys
import time
import uuid
import warnings
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch.distributed.checkpoint import filesystem
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem, SavePlan, SavePlanner
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from ._convert import Duration, c_options, c_text, seconds, text_from
from ._convert import StrPath as Path
from .binding import lib, native
from .buffers import Buffer
from .errors import ConflictError, FerryError, Status, check, error_for
from .fs import Fs
from .streams import Writer

Options = Mapping[str, Any]
#: A file, and an offset in it.
Place = tuple[str, int]
#: What an archive holds, by name.
Records = dict[str, memoryview]

_ZIP_MAGIC = b"PK\3\4"
# A record's magic, and the lengths of its name and its extra field.
_ZIP_HEADER = struct.Struct("<4s22xHH")
_SMALL_ITEM = 1 << 20


class FerryFileSystem(filesystem.FileSystemBase):
    """Its paths are URLs under the one that init_path was given."""

    def __init__(self, options: Options | None = None):
        self.options, self.root = dict(options or {}), ""
        self._handles: dict[int, Fs] = {}

    @property
    def handle(self) -> Fs:
        """An asynchronous save can pass its writer to another process, which opens a handle of its own."""
        if os.getpid() not in self._handles:
            self._handles.setdefault(os.getpid(), Fs(self.root, **self.options))
        return self._handles[os.getpid()]

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_handles": {}}

    def init_path(self, path: Path) -> str:
        check(lib.ferry_checkpoint_validate_id(c_text(path)))
        self.root, self._handles = self.concat_path(path, ""), {}
        return str(path)

    def _inside(self, path: Path) -> str:
        if not str(path).startswith(self.root):
            raise ValueError(f"{path} is not under {self.root}")
        return str(path).removeprefix(self.root)

    def _open_writer(self, path: Path, **options: object) -> Writer:
        return self.handle.writer(self._inside(path), **options)

    @contextmanager
    def create_stream(self, path: Path, mode: str) -> Iterator[io.IOBase]:
        if mode == "wb":
            with self._open_writer(path) as writer:
                yield writer
        elif mode == "rb":
            with self.handle.reader(self._inside(path)) as reader:
                yield reader
        else:
            raise ValueError(f"the mode is {mode!r}, but must be 'rb' or 'wb'")

    def read_ranges(self, ranges: Mapping[Place, Buffer]) -> None:
        self.handle.read_ranges(
            (self._inside(path), offset, buffer) for (path, offset), buffer in ranges.items()
        ).check()

    def concat_path(self, path: Path, suffix: str) -> str:
        return text_from(lib.ferry_path_join, c_text(path), c_text(suffix))

    def rename(self, path: Path, new_path: Path) -> None:
        request = self.handle.rename(str(path), str(new_path))
        if request.ok_prefix == 1:
            warnings.warn(request.errors[1], stacklevel=2)
        else:
            request.check()

    def mkdir(self, path: Path) -> None:
        """A folder exists once something is in it."""

    def exists(self, path: Path) -> bool:
        return self.version(path) is not None

    def version(self, path: Path) -> str | None:
        request = self.handle.stat(self._inside(path))
        return None if request.wait() == Status.NOT_FOUND else (request.check().entries[0].data or b"").decode()

    def is_known_empty(self) -> bool:
        try:
            return next(self.handle.list(), None) is None
        except FerryError:
            return False

    def rm_file(self, path: Path) -> None:
        self.handle.remove(self._inside(path)).check()

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Path) -> bool:
        return lib.ferry_checkpoint_validate_id(c_text(checkpoint_id)) == Status.OK


class _FencedFileSystem(FerryFileSystem):
    """PyTorch writes temporary metadata, removes the old and renames. Here one conditional write does all three."""

    replaces: str | None = None
    #: What a stream last failed with, in whichever thread.
    failure: Exception | None = None

    @contextmanager
    def create_stream(self, path: Path, mode: str) -> Iterator[io.IOBase]:
        try:
            with super().create_stream(path, mode) as stream:
                yield stream
        except Exception as error:
            # torch.save hides a failed write behind an error of its own, about the archive's length.
            self.failure = error.__context__ if isinstance(error.__context__, FerryError) else error
            raise self.failure from None

    def _open_writer(self, path: Path, **options: object) -> Writer:
        if self.replaces is not None and str(path).endswith(".tmp"):
            return super()._open_writer(str(path).removesuffix(".tmp"), if_version=self.replaces)
        return super()._open_writer(str(path).removesuffix(".tmp"), create_only=True)

    def rm_file(self, path: Path) -> None:
        """The old metadata is gone already."""

    def rename(self, path: Path, new_path: Path) -> None:
        """The new metadata has its name already."""


class FerryWriter(filesystem.FileSystemWriter):
    """Never overwrites a shard, so the old checkpoint is whole until it is replaced. Of two racing saves, one fails."""

    validate_checkpoint_id = FerryFileSystem.validate_checkpoint_id

    def __init__(self, path: Path, options: Options | None = None, strategy: Options | None = None, **settings: Any):
        super().__init__(path, sync_files=False, **settings)
        self.fs, self.strategy = _FencedFileSystem(options), dict(strategy or {})
        self.path = self.fs.init_path(path)

    @property
    def _own_rank(self) -> int | None:
        """Without collectives, each rank plans alone and has metadata of its own."""
        return None if self.use_collectives else self.rank

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        self.fs.replaces = self.fs.version(self._get_metadata_path(self._own_rank))
        mark = "" if self.fs.is_known_empty() else f"{uuid.uuid4()}_"

        def prefixed(rank: int, plan: SavePlan) -> SavePlan:
            prefix = text_from(lib.ferry_checkpoint_prefix, rank, len(plans), c_options(self.strategy))
            return dataclasses.replace(plan, storage_data=filesystem._StoragePrefix(prefix + mark))

        return [prefixed(rank, plan) for rank, plan in enumerate(plans, self._own_rank or 0)]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        """PyTorch drops the error of a thread that it started, and goes on without that thread's items."""
        try:
            written = super().write_data(plan, planner)
            if missing := len(plan.items) - len(written.wait()):
                raise self.fs.failure or RuntimeError(f"a thread of the save died, and {missing} items are missing")
            return written
        finally:
            self.fs.failure = None

    def finish(self, metadata: Any, results: Any) -> None:
        own = {result.storage_data.relative_path for rank in results for result in rank}
        name = self.fs._inside(self._get_metadata_path(self._own_rank))
        replaced = set[str]()
        with _warning_of_leftovers():
            replaced = _shards_named_by(self.fs, name)
        try:
            super().finish(metadata, results)
        except ConflictError:
            with _warning_of_leftovers():
                _remove(self.fs, own - _shards_named_by(self.fs, name))
            raise
        with _warning_of_leftovers():
            _remove(self.fs, replaced - own)


@contextmanager
def _warning_of_leftovers() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        warnings.warn(f"shards that no checkpoint uses remain: {error}", stacklevel=3)


def prune(path: Path, options: Options | None = None, older_than: Duration = 86_400) -> list[str]:
    """Removes the shards of saves that died, and returns their names.

    A shard goes if no metadata names it, and it is older than `older_than` or than the checkpoint's metadata. A
    FerryWriter that began before that metadata was written can no longer finish, so a save that can is never touched.
    """
    fs = FerryFileSystem(options)
    fs.init_path(path)
    times = {entry.name: entry.modified_ms for entry in fs.handle.list(recursive=True)}
    if others := [name for name in times if name.endswith(".metadata") and name != ".metadata"]:
        raise ValueError(f"{path} has metadata besides its own, such as {others[0]}, whose shards cannot be told apart")
    # Read after the listing, so that it names the shards of any save that has finished since.
    used = _shards_named_by(fs, ".metadata")
    limit = max(times.get(".metadata", 0), (time.time() - seconds("older_than", older_than)) * 1000)
    dead = sorted(name for name, at in times.items() if name.endswith(".distcp") and name not in used and at < limit)
    _remove(fs, dead)
    return dead


def _remove(fs: FerryFileSystem, shards: Iterable[str]) -> None:
    for name in shards:
        fs.handle.remove(name).check()


class _Inert:
    """Stands for every class and function that a pickle names, and only keeps the state that it is given."""

    state: Any = None

    def __init__(self, *_: object, **__: object):
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state

    __call__ = __setitem__ = append = extend = add = __init__


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[_Inert]:
        return _Inert


def _shards_named_by(fs: FerryFileSystem, name: str) -> set[str]:
    """Anyone who can write to the folder could have made the metadata, so nothing that it names is run."""
    try:
        with fs.handle.reader(name) as reader:
            data = reader.read()
    except FileNotFoundError:
        return set()
    try:
        places = _InertUnpickler(io.BytesIO(data)).load().state["storage_data"].values()
        return {shard for place in places if (shard := place.state["relative_path"]).endswith(".distcp")}
    except Exception as error:
        raise error_for(Status.CORRUPT, f"{fs.root}{name} is not the metadata of a checkpoint") from error


class _Item(io.RawIOBase):
    """Unlike a BytesIO, it neither clears nor copies its memory."""

    def __init__(self, content: memoryview):
        self._content, self._position = content, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, len(self._content))[whence])
        return self._position

    def readinto(self, buffer: Buffer) -> int:
        part = self._content[self._position : self._position + len(buffer)]
        memoryview(buffer).cast("B")[: len(part)] = part
        self._position += len(part)
        return len(part)


def _open_item(content: memoryview) -> io.IOBase:
    """For a small one, the many calls into Python would cost more than the copy."""
    return io.BytesIO(content) if len(content) < _SMALL_ITEM else io.BufferedReader(_Item(content))


def _checked_records(content: memoryview, url: str, offset: int) -> Records:
    """torch.save makes a zip archive with a CRC-32 for each record, unless told not to, and torch.load ignores them."""
    records: Records = {}
    if content[: len(_ZIP_MAGIC)] != _ZIP_MAGIC:
        return records
    try:
        with zipfile.ZipFile(_open_item(content)) as archive:  # type: ignore[call-overload]
            for record in archive.infolist():
                magic, *lengths = _ZIP_HEADER.unpack_from(content, record.header_offset)
                start = record.header_offset + _ZIP_HEADER.size + sum(lengths)
                data = content[start : start + record.file_size]
                if record.compress_type != zipfile.ZIP_STORED:
                    data = memoryview(bytearray(archive.read(record)))
                elif magic != _ZIP_MAGIC or (record.CRC and native.crc32(data) != record.CRC):
                    raise zipfile.BadZipFile(f"bad CRC-32 for {record.filename}")
                records[record.filename.partition("/")[2]] = data
    except Exception as error:
        raise error_for(Status.CORRUPT, f"{url}: the item at byte {offset} is damaged: {error}") from error
    return records


def _tensor_in(content: memoryview, records: Records) -> torch.Tensor | None:
    """A large, plain tensor as a view of its archive, which torch.load would copy. A quantized one has no meta form."""
    storages = [data for name, data in records.items() if name.startswith("data/")]
    if len(content) >= _SMALL_ITEM and len(storages) == 1 and records.get("byteorder") == sys.byteorder.encode():
        with suppress(RuntimeError):
            like = torch.load(_open_item(content), map_location="meta", weights_only=True)
            if type(like) is torch.Tensor and like.layout == torch.strided and not (like.is_conj() or like.is_neg()):
                flat = torch.frombuffer(storages[0], dtype=like.dtype)
                if flat.data_ptr() % flat.itemsize == 0:
                    return flat.as_strided(like.shape, like.stride(), like.storage_offset())
    return None


class FerryReader(filesystem.FileSystemReader):
    """Fetches the items of a load with planned reads, of about `batch_bytes` each."""

    validate_checkpoint_id = FerryFileSystem.validate_checkpoint_id

    def __init__(self, path: Path, options: Options | None = None, batch_bytes: int = 512 << 20):
        super().__init__(path)
        self.fs, self.batch_bytes = FerryFileSystem(options), batch_bytes
        self.path = self.fs.init_path(path)
        self._fetched: dict[Place, memoryview] = {}

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        items = sorted(plan.items, key=lambda item: _key(self.storage_data[item.storage_index]))
        start, held, sizes, memory = 0, 0, {}, memoryview(bytearray())
        for end, item in enumerate(items, 1):
            place = self.storage_data[item.storage_index]
            sizes[_key(place)] = place.length
            held += _aligned(place.length)
            if held >= self.batch_bytes or end == len(items):
                # New pages cost more than the read that fills them.
                memory = memory if len(memory) >= held else _new_memory(held)
                records = self._fetch(sizes, memory)
                others = [item for item in items[start:end] if not self._copy_from(records, item, planner)]
                super().read_data(dataclasses.replace(plan, items=others), planner).wait()
                start, held, sizes, self._fetched = end, 0, {}, {}
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _fetch(self, sizes: Mapping[Place, int], memory: memoryview) -> dict[Place, Records]:
        starts = itertools.accumulate(map(_aligned, sizes.values()), initial=0)
        self._fetched = {key: memory[at : at + size] for (key, size), at in zip(sizes.items(), starts, strict=False)}
        urls = {name: self.fs.concat_path(self.path, name) for name in {name for name, _ in sizes}}
        self.fs.read_ranges({(urls[name], offset): content for (name, offset), content in self._fetched.items()})
        return {(name, at): _checked_records(content, urls[name], at) for (name, at), content in self._fetched.items()}

    def _copy_from(self, records: Mapping[Place, Records], item: ReadItem, planner: LoadPlanner) -> bool:
        key = _key(self.storage_data[item.storage_index])
        if item.type != LoadItemType.TENSOR or (whole := _tensor_in(self._fetched[key], records[key])) is None:
            return False
        part = whole[tuple(slice(at, at + size) for at, size in zip(item.storage_offsets, item.lengths, strict=True))]
        if (target := planner.resolve_tensor(item).detach()).shape != part.shape:
            raise ValueError(f"{item.storage_index.fqn} has the shape {part.shape} where {target.shape} is wanted")
        planner.commit_tensor(item, target.copy_(part))
        return True

    def _slice_file(self, file: Any, place: Any) -> Any:
        return _open_item(self._fetched[_key(place)])


def _aligned(size: int) -> int:
    """As torch.save aligns the records inside an item."""
    return size + -size % 64


def _new_memory(size: int) -> memoryview:
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(OSError):
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


def _key(place: Any) -> Place:
    return place.relative_path, place.offset
