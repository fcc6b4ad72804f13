"""KV-cache chunks, and their keys."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Unpack, overload

from ._convert import StrPath, c_integers, c_options, c_text, c_url
from .binding import ffi, lib
from .buffers import Borrowed, Buffer
from .errors import FerryError, Status
from .request import Entry, Request, Settings, pages
from .runtime import Handle, Runtime, Service, logger

Items = Mapping[str, Buffer] | Iterable[tuple[str, Buffer]]
# How often a close asks whether the store that it waits for still answers.
_PATIENCE_SECONDS = 5.0


class Kv(Service):
    """The chunks under a URL, and in the tiers that options put in front of it. Item i of a request answers key i."""

    _kind = "ferry_kv"

    def __init__(self, url: StrPath, *, runtime: Runtime | None = None, **options: object):
        self._open(lib.ferry_kv_open, c_url(url), runtime, options)

    def get(
        self,
        items: Items,
        *,
        prefix: bool = False,
        local: bool = False,
        allow_short: bool = False,
        **settings: Unpack[Settings],
    ) -> Request:
        """With `prefix`, leading items go first, and the first that fails ends the request. With `local`, only this
        machine's caches are asked."""
        flags = _read_flags(prefix, local) | allow_short * lib.FERRY_FLAG_ALLOW_SHORT
        borrowed = Borrowed(writable=True)
        return Request(lib.ferry_kv_get, self, *borrowed.items(items), borrowed=borrowed, flags=flags, **settings)

    def fetch(
        self, keys: Iterable[str], *, prefix: bool = False, local: bool = False, **settings: Unpack[Settings]
    ) -> Request:
        """A get that needs no buffers: the request's `entries[i].data` has the bytes of key i, or None."""
        return self._of_keys(lib.ferry_kv_fetch, keys, _read_flags(prefix, local), settings, _Fetch)

    def put(self, items: Items, *, create_only: bool = False, **settings: Unpack[Settings]) -> Request:
        """The buffers must not change until it completes."""
        borrowed, flags = Borrowed(writable=False), create_only * lib.FERRY_FLAG_CREATE_ONLY
        return Request(lib.ferry_kv_put, self, *borrowed.items(items), borrowed=borrowed, flags=flags, **settings)

    def exists(
        self,
        keys: Iterable[str],
        *,
        prefix: bool = False,
        local: bool = False,
        prefetch: bool = False,
        **settings: Unpack[Settings],
    ) -> Request:
        """With `prefetch`, the hits are also copied into the tiers, in the background."""
        flags = _read_flags(prefix, local) | prefetch * lib.FERRY_FLAG_PREFETCH
        return self._of_keys(lib.ferry_kv_exists, keys, flags, settings)

    def delete(self, keys: Iterable[str], **settings: Unpack[Settings]) -> Request:
        return self._of_keys(lib.ferry_kv_delete, keys, 0, settings)

    def watch(self, keys: Iterable[str] = (), **settings: Unpack[Settings]) -> Request:
        """Adds to the watched keys. `entries` names those that are in no cache:// store, and are watched no more."""
        return self._of_keys(lib.ferry_kv_watch, keys, 0, settings)

    def flush(self, **settings: Unpack[Settings]) -> Request:
        """With write="behind", completes when the puts before it have reached the last store."""
        return Request(lib.ferry_kv_flush, self, **settings)

    def ping(self, **settings: Unpack[Settings]) -> Request:
        return Request(lib.ferry_kv_ping, self, **settings)

    def list(self, prefix: str = "", **settings: Unpack[Settings]) -> Iterator[Entry]:
        """Waits for each page in turn."""
        return pages(lambda token: Request(lib.ferry_kv_list, self, c_text(prefix), c_text(token), **settings))

    def _finish_writes(self) -> None:
        super()._finish_writes()
        if not self._has_written:
            return
        try:
            flush = self.flush()
            flush._work.is_unread = self._has_written = False
            while flush.wait(_PATIENCE_SECONDS) == Status.PENDING:
                if self.ping(timeout=5, priority=1).wait() in (Status.UNAVAILABLE, Status.TIMEOUT):
                    return  # The library's close logs what is left, and whether the first tier keeps it.
                logger.warning("closing: still waiting for puts to reach the last store")
            flush.check()
        except FerryError as error:
            if error.status not in (Status.CLOSED, Status.FORKED, Status.WOULD_DEADLOCK):
                logger.error("some puts have not reached the last store: %s", error)

    def _of_keys(
        self, function: Any, keys: Iterable[str], flags: int, settings: Settings, kind: type[Request] = Request
    ) -> Request:
        borrowed = Borrowed(writable=False)
        return kind(function, self, *borrowed.keys(keys), flags=flags, **settings)


class _Fetch(Request):
    @property
    def entries(self) -> list[Entry]:
        entries = super().entries
        if self.ok_prefix == len(entries):
            return entries
        pairs = zip(entries, self.statuses, strict=True)
        return [entry if status == Status.OK else entry._replace(data=None) for entry, status in pairs]

    @property
    def data(self) -> bytes | None:
        if lib.ferry_request_item_count(self.check()._c) != 1:
            raise ValueError("data and text are for a fetch of one key: look at entries")
        return self.entries[0].data


def _read_flags(prefix: bool, local: bool) -> int:
    return prefix * lib.FERRY_FLAG_PREFIX | local * lib.FERRY_FLAG_LOCAL


class Keys(Sequence[str]):
    """The keys of a prompt's whole chunks, in order. The option `model` is required."""

    class _Handle(Handle):
        _kind = "ferry_keys"

    def __init__(self, tokens: Iterable[int], *, after: "Keys | None" = None, **options: object):
        """With `after`, the keys of that prompt followed by `tokens`, with no chunk hashed again."""
        array = c_integers("tokens", tokens)
        call = (lib.ferry_keys_new,) if after is None else (lib.ferry_keys_extend, after._handle._c)
        self._handle: Handle = self._Handle(*call, array, len(array), c_options(options))
        items, count = lib.ferry_keys_items(self._handle._c), lib.ferry_keys_count(self._handle._c)
        self._names: list[str] = [ffi.string(items[index].key).decode() for index in range(count)]

    def tokens(self, key_count: int) -> int:
        """Given a request's `ok_prefix`, the number of cached tokens."""
        return lib.ferry_keys_tokens(self._handle._c, key_count)

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    @overload
    def __getitem__(self, index: int) -> str: ...
    @overload
    def __getitem__(self, index: slice) -> list[str]: ...
    def __getitem__(self, index: int | slice) -> str | list[str]:
        return self._names[index]
