"""A cache's files as docs/formats.md describes them, and other processes that use it."""

import contextlib
import fcntl
import struct
from pathlib import Path

from . import BUILD
from .processes import Server

PAGE = 16 << 10
PEER = BUILD / "tests" / "cache" / "cache_peer"
BAD_DISK = BUILD / "tests" / "cache" / "libbad_disk.so"
# In the index, the offsets of the clock and of the checksum of the writers' state.
CLOCK, STATE = 8 * 8, 24 * 8
# The offset of the first entry, which starts with its key's hash, in a cache of up to 48 MiB.
FIRST_ENTRY = (512 + 1024 + 8192) * 8


def file_of(url: str) -> Path:
    return Path(url.removeprefix("cache://")) / "ferry-cache"


def index_of(url: str) -> Path:
    return file_of(url).with_name("ferry-index")


def overwrite(path: Path, offset: int, data: bytes) -> None:
    with open(path, "r+b") as file:
        file.seek(offset)
        file.write(data)


def damage(url: str, content: bytes) -> None:
    """Changes a byte of the chunk that starts with this content."""
    overwrite(file_of(url), file_of(url).read_bytes().index(content[:64]) + 9, bytes([content[9] ^ 1]))


@contextlib.contextmanager
def frozen_writer(url: str):
    """As a process that was stopped while it held the writers' lock."""
    with open(file_of(url), "r+b") as file:
        fcntl.fcntl(file, fcntl.F_OFD_SETLKW, struct.pack("hhqqi", fcntl.F_WRLCK, 0, 0, 1, 0))
        yield


def peer_command(command: str, number: int, url: str, options: dict) -> list[object]:
    return [PEER, command, number, url, *(f"{name}={value}" for name, value in options.items())]


class Peer(Server):
    def __init__(self, command: str, number: int, url: str, options: dict, prefix: tuple = ()):
        super().__init__([*prefix, *peer_command(command, number, url, options)], lambda: True)
