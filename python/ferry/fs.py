"""Files, trees and models."""

from collections.abc import Iterable, Iterator
from typing import Any, Unpack

from ._convert import StrPath, c_options, c_text, c_url, text_from
from .binding import NULL, ffi, lib
from .buffers import Borrowed, Buffer
from .request import Entry, Request, Settings, pages, split_settings
from .runtime import Runtime, Service
from .streams import Reader, Writer


class Fs(Service):
    """The files under a URL. Where a call takes `options`, the request's settings may be among them."""

    _kind = "ferry_fs"

    def __init__(self, url: StrPath, *, runtime: Runtime | None = None, **options: object):
        self._open(lib.ferry_fs_open, c_url(url), runtime, options)

    def stat(self, path: str, **settings: Unpack[Settings]) -> Request:
        """The request's one entry has the file's size, version and time."""
        return Request(lib.ferry_fs_stat, self, c_text(path), **settings)

    def fetch(self, path: str, **settings: Unpack[Settings]) -> Request:
        """The whole file, as the request's `data`."""
        return Request(lib.ferry_fs_fetch, self, c_text(path), lib.FERRY_WHOLE_FILE, 2**64 - 1, **settings)

    def read(self, path: str, buffer: Buffer, offset: int | None = None, **settings: Unpack[Settings]) -> Request:
        """Fills the buffer from `offset`, or else with the whole file."""
        borrowed, start = Borrowed(writable=True), lib.FERRY_WHOLE_FILE if offset is None else offset
        spans = borrowed.spans(buffer)
        return Request(lib.ferry_fs_read, self, c_text(path), start, *spans, borrowed=borrowed, **settings)

    def read_ranges(self, ranges: Iterable[tuple[str, int, Buffer]], **options: Any) -> Request:
        """Fills the buffer of each (path, offset, buffer), with one planned read."""
        borrowed = Borrowed(writable=True)
        rows = [(c_text(path), offset, *borrowed.spans(buffer)) for path, offset, buffer in ranges]
        return self._call(lib.ferry_fs_read_ranges, [ffi.new("ferry_range[]", rows), len(rows)], options, borrowed)

    def write(self, path: str, buffer: Buffer, *, create_only: bool = False, **settings: Unpack[Settings]) -> Request:
        borrowed, flags = Borrowed(writable=False), create_only * lib.FERRY_FLAG_CREATE_ONLY
        spans = borrowed.spans(buffer)
        return Request(lib.ferry_fs_write, self, c_text(path), *spans, borrowed=borrowed, flags=flags, **settings)

    def remove(self, path: str, **settings: Unpack[Settings]) -> Request:
        return Request(lib.ferry_fs_remove, self, c_text(path), **settings)

    def rename(self, path: str, new_path: str, **settings: Unpack[Settings]) -> Request:
        """Item 0 says whether the new name is in place, and item 1 whether the old one is gone."""
        return Request(lib.ferry_fs_rename, self, c_text(path), c_text(new_path), **settings)

    def copy(self, path: str, target: "Fs", new_path: str, **settings: Unpack[Settings]) -> Request:
        """To any filesystem, with the file's checksums."""
        request = Request(lib.ferry_fs_copy, self, c_text(path), target._c, c_text(new_path), **settings)
        request._work.handles += (target,)
        return request

    def list(self, folder: str = "", *, recursive: bool = False, **settings: Unpack[Settings]) -> Iterator[Entry]:
        """Waits for each page in turn."""
        flags = recursive * lib.FERRY_FLAG_RECURSIVE
        return pages(
            lambda token: Request(lib.ferry_fs_list, self, *map(c_text, [folder, token]), flags=flags, **settings)
        )

    def reader(self, path: str, **options: Any) -> Reader:
        return Reader(self, path, options)

    def writer(self, path: str, **options: Any) -> Writer:
        return Writer(self, path, options)

    def download(self, folder: str, directory: StrPath, **options: Any) -> Request:
        return self._call(lib.ferry_fs_download, map(c_text, [folder, directory]), options)

    def upload(self, directory: StrPath, folder: str = "", **options: Any) -> Request:
        return self._call(lib.ferry_fs_upload, map(c_text, [directory, folder]), options)

    def pull_model(self, folder: str, directory: StrPath, **options: Any) -> Request:
        """The request's `text` is the snapshot's path, and its one entry's data is the model's identity."""
        arguments = [c_text(folder), c_text(directory), NULL, 0]
        return self._call(lib.ferry_fs_pull_model, arguments, {"identity": True} | options)

    def pull_lora(self, lora_id: str, **options: Any) -> Request:
        """As pull_model, for the adapter `base:adapter`."""
        return self._call(lib.ferry_fs_pull_lora, [c_text(lora_id)], {"identity": True} | options)

    def push_model(self, directory: StrPath, folder: str = "", **options: Any) -> Request:
        return self._call(lib.ferry_fs_push_model, map(c_text, [directory, folder]), options)

    def model_identity(self, path: str = "", **options: Any) -> Request:
        """The request's `text` identifies the model or adapter in that folder or file, by its contents."""
        return self._call(lib.ferry_fs_model_identity, [c_text(path)], options)

    def _call(
        self, function: Any, arguments: Iterable[Any], options: dict[str, Any], borrowed: Borrowed | None = None
    ) -> Request:
        settings = split_settings(options)
        return Request(function, self, *arguments, c_options(options), borrowed=borrowed, **settings)


def model_folder(model_id: StrPath, **options: object) -> str:
    """The directory to pull a model into, in the Hugging Face cache."""
    return text_from(lib.ferry_model_folder, c_text(model_id), c_options(options))
