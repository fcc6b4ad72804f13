"""Files in a store as Python's binary files. Their calls wait, and one that is interrupted ends its stream."""

import io
import sys
from typing import Any

from ._convert import StrPath, c_options, c_text
from .binding import NULL, lib
from .buffers import Borrowed, Buffer
from .errors import InvalidError, check
from .request import Request, split_settings
from .runtime import Handle, logger

# Below the library's block of read-ahead, so that short reads here and there still make one request each.
_BUFFER_BYTES = 128 << 10


class _Raw(io.RawIOBase):
    # The buffered classes look at it on every call, and a plain attribute is faster than io's.
    closed = True

    def __init__(self, handle: Handle, settings: Any):
        self.handle, self.settings, self.position, self.closed = handle, settings, 0, False

    def move(self, function: Any, buffer: Buffer, writable: bool) -> int:
        borrowed = Borrowed(writable)
        spans = borrowed.spans(buffer)
        try:
            (request := Request(function, self.handle, *spans, borrowed=borrowed, **self.settings)).wait()
        except BaseException:
            # Python's buffered streams lend memory that nothing can keep alive, and free it after Ctrl-C.
            self.handle.close(cancel=True)
            raise
        self.position += (size := request.check().sizes[0])
        return size

    def tell(self) -> int:
        return self.position

    def close(self) -> None:
        if not self.closed:
            self.closed = True
            self.handle.close(cancel=True)


class _RawReader(_Raw):
    class _Handle(Handle):
        _kind = "ferry_reader"

    mode = "rb"

    def __init__(self, fs: Handle, path: StrPath, options: dict[str, Any]):
        settings = split_settings(options)
        opening = {name: value for name, value in settings.items() if name != "stream"}
        opened = Request(lib.ferry_reader_open, fs, c_text(path), c_options(options), **opening).check()
        self.size = opened.sizes[0]
        super().__init__(self._Handle(lib.ferry_reader_take, opened._c, parent=fs), settings)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer) -> int:
        # The library's position stops at the end of the file, and moves on after a read that fails.
        check(lib.ferry_reader_seek(self.handle._c, self.position, io.SEEK_SET, NULL))
        return self.move(lib.ferry_reader_read, buffer, writable=True)

    def readall(self) -> bytes:
        return self.read(max(0, self.size - self.position)) or b""

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        bases = {io.SEEK_SET: 0, io.SEEK_CUR: self.position, io.SEEK_END: self.size}
        if whence not in bases or bases[whence] + offset < 0:
            raise InvalidError(f"seek({offset}, {whence}) leads to no place in the file")
        self.position = bases[whence] + offset
        return self.position


class Reader(io.BufferedReader):
    """One version of a file, with read-ahead."""

    raw: _RawReader

    def __init__(self, fs: Handle, path: StrPath, options: dict[str, Any]):
        super().__init__(_RawReader(fs, path, options), _BUFFER_BYTES)

    def readinto(self, buffer: Buffer) -> int:
        """It takes any of Ferry's buffers."""
        try:
            return super().readinto(buffer)
        except TypeError:
            position = self.tell()
        # A seek inside the buffer would not move the raw stream, and one to the end always does.
        self.seek(0, io.SEEK_END)
        self.raw.seek(position)
        try:
            return self.raw.readinto(buffer)
        finally:
            self.tell()

    def readall(self) -> bytes:
        return self.read()


class _RawWriter(_Raw):
    class _Handle(Handle):
        _kind = "ferry_writer"

    mode = "wb"

    def __init__(self, fs: Handle, path: StrPath, options: dict[str, Any]):
        settings = split_settings(options)
        handle = self._Handle(lib.ferry_writer_open, fs._c, c_text(path), c_options(options), parent=fs)
        super().__init__(handle, settings)

    def writable(self) -> bool:
        return True

    def write(self, buffer: Buffer) -> int:
        return self.move(lib.ferry_writer_write, buffer, writable=False)


_write = io.BufferedWriter.write


class Writer(io.BufferedWriter):
    """The file appears, whole, when it is closed. An exception or garbage collection discards it."""

    raw: _RawWriter
    _path: StrPath | None = None
    _ignores_close = False

    def __init__(self, fs: Handle, path: StrPath, options: dict[str, Any]):
        super().__init__(_RawWriter(fs, path, options), _BUFFER_BYTES)
        self._path, self._earlier_error = path, sys.exception()

    def write(self, buffer: Buffer) -> int:
        """It takes any of Ferry's buffers."""
        try:
            return _write(self, buffer)
        except (TypeError, ValueError, BufferError):
            super().flush()
        return self.raw.write(buffer)

    def flush(self) -> None:
        """Nothing can be read before the close, so there is no need to pass on what is buffered."""
        if self.closed:
            raise ValueError("flush of closed file")

    def finish(self) -> str:
        """Publishes the file whatever is being raised, and returns its version."""
        try:
            super().flush()
            settings = {name: value for name, value in self.raw.settings.items() if name != "stream"}
            return Request(lib.ferry_writer_finish, self.raw.handle, **settings).text
        finally:
            self.abort()

    def abort(self) -> None:
        """Discards what was written, unless it is finished."""
        self.raw.close()

    def close(self) -> None:
        if self._ignores_close:
            self._ignores_close = False
        elif (error := sys.exception()) not in (None, self._earlier_error):
            # A wrapper's `with` closes it in the same way whether or not its block came to an end.
            self._discard(f"it was closed during {type(error).__name__}; finish() would publish it")
        elif not self.closed:
            self.finish()

    def _discard(self, why: str) -> None:
        if not self.closed:
            self.abort()
            logger.error("%s was not written, because %s", self._path, why)

    def _dealloc_warn(self, _wrapper: object) -> None:
        """The wrappers of `io` call this when they are collected, before a close that nobody asked for."""
        self._ignores_close = True

    def __exit__(self, error: object, *_: object) -> None:
        if error is None and not self.closed:
            self.finish()
        self.abort()

    def __del__(self) -> None:
        if self._path is not None:
            self._discard("its writer was never closed")
