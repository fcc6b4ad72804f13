"""KV-cache chunks, and their keys."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Unpack, overload

from ._convert import StrPath, c_integers, c_options, c_text, c_url
from .binding import ffi, lib, quick
from .buffers import Borrowed, Buffer
from .errors import FerryError, Status
from .request import Entry, Request, Settings, pages
from .runtime import Handle, Runtime, Service, logger

Items = Mapping[str, Buffer] | Iterable[tuple[str, Buffer]]
_MAPPINGS = dict, Mapping
_ITEMS = ffi.typeof("ferry_item[]")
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
        return self._batch(lib.ferry_kv_get, items, flags, settings)

    def fetch(
        self, keys: Iterable[str], *, prefix: bool = False, local: bool = False, **settings: Unpack[Settings]
    ) -> Request:
        """A get that needs no buffers: the request's `entries[i].data` has the bytes of key i, or None."""
        return self._batch(lib.ferry_kv_fetch, _without_buffers(keys), _read_flags(prefix, local), settings, _Fetch)

    def put(self, items: Items, *, create_only: bool = False, **settings: Unpack[Settings]) -> Request:
        """The buffers must not change until it completes."""
        return self._batch(lib.ferry_kv_put, items, create_only * lib.FERRY_FLAG_CREATE_ONLY, settings)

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
        return self._batch(lib.ferry_kv_exists, _without_buffers(keys), flags, settings)

    def delete(self, keys: Iterable[str], **settings: Unpack[Settings]) -> Request:
        return self._batch(lib.ferry_kv_delete, _without_buffers(keys), 0, settings)

    def watch(self, keys: Iterable[str] = (), **settings: Unpack[Settings]) -> Request:
        """Adds to the watched keys. `entries` names those that are in no cache:// store, and are watched no more."""
        return self._batch(lib.ferry_kv_watch, _without_buffers(keys), 0, settings)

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

    def _batch(
        self, function: Any, items: "Items | _OnlyKeys", flags: int, settings: Settings, kind: type[Request] = Request
    ) -> Request:
        """Python's loops would cost more than the library does for small chunks, so `map` and `zip` do the looping."""
        keys, buffers = (items, ()) if type(items) is _OnlyKeys else _unzip(items)
        try:
            names = list(map(str.encode, keys))
        except TypeError:
            raise TypeError("each key must be a str") from None
        borrowed = None if keys is items else Borrowed(writable=function is lib.ferry_kv_get)
        spans = () if borrowed is None else borrowed.spans_of_each(buffers)
        array = quick.new(_ITEMS, list(zip(map(quick.from_buffer, names), map(len, names), *spans, strict=False)))
        return kind(function, self, array, len(names), borrowed=borrowed, flags=flags, **settings)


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


class _OnlyKeys(list[str]):
    pass


def _unzip(items: Any) -> tuple[Any, Any]:
    if isinstance(items, _MAPPINGS):
        return items.keys(), list(items.values())
    if (pairs := list(items)) and isinstance(pairs[0], str):
        raise TypeError("pass a buffer for each key, as in {key: buffer}; fetch() reads without buffers")
    return [key for key, _ in pairs], [buffer for _, buffer in pairs]


def _read_flags(prefix: bool, local: bool) -> int:
    return prefix * lib.FERRY_FLAG_PREFIX | local * lib.FERRY_FLAG_LOCAL


def _without_buffers(keys: Iterable[str]) -> _OnlyKeys:
    if isinstance(keys, str):
        raise TypeError("pass a list of keys, not one key")
    return _OnlyKeys(keys)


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
