"""Keys with TTLs and watches, over HTTP or etcd, and the workers of a TensorRT-LLM cluster."""

import math
from typing import Literal, NamedTuple, Self, Unpack

from ._convert import Duration, c_options, c_text, integer, seconds, text_from
from .binding import ffi, lib
from .errors import Status
from .request import Request, Settings
from .runtime import Handle, Runtime, Service

Role = Literal["context", "generation"]
_ROLES: dict[Role, int] = {"context": lib.FERRY_ROLE_CONTEXT, "generation": lib.FERRY_ROLE_GENERATION}


def _sized(text: str) -> tuple[bytes, int]:
    return (encoded := text.encode()), len(encoded)


def _ttl_ms(ttl: Duration | None) -> int:
    return 0 if (limit := seconds("ttl", ttl)) == math.inf else math.ceil(limit * 1000)


class Cluster(Service):
    """A client of http://, https:// or etcd://."""

    _kind = "ferry_cluster"

    def __init__(self, url: str, *, runtime: Runtime | None = None, **options: object):
        self._open(lib.ferry_cluster_open, c_text(url), runtime, options)

    @classmethod
    def serve(cls, url: str, *, runtime: Runtime | None = None, **options: object) -> Self:
        """Makes a store in this process, and serves it on `url`. Port 0 picks a free one."""
        server = cls.__new__(cls)
        server._open(lib.ferry_cluster_serve, c_text(url), runtime, options)
        return server

    @property
    def url(self) -> str:
        return text_from(lib.ferry_cluster_url, self._c)

    def set(
        self,
        key: str,
        value: str,
        ttl: Duration | None = None,
        *,
        create_only: bool = False,
        **settings: Unpack[Settings],
    ) -> Request:
        arguments, flags = (*_sized(key), *_sized(value), _ttl_ms(ttl)), create_only * lib.FERRY_FLAG_CREATE_ONLY
        return Request(lib.ferry_cluster_set, self, *arguments, flags=flags, **settings)

    def get(self, key: str, **settings: Unpack[Settings]) -> Request:
        """The request's `text` is the value."""
        return Request(lib.ferry_cluster_get, self, *_sized(key), **settings)

    def get_prefix(self, prefix: str, **settings: Unpack[Settings]) -> Request:
        return Request(lib.ferry_cluster_get_prefix, self, *_sized(prefix), **settings)

    def delete(self, key: str, **settings: Unpack[Settings]) -> Request:
        return Request(lib.ferry_cluster_delete, self, *_sized(key), **settings)

    def expire(self, key: str, ttl: Duration | None, **settings: Unpack[Settings]) -> Request:
        return Request(lib.ferry_cluster_expire, self, *_sized(key), _ttl_ms(ttl), **settings)


class Watch(Handle):
    _kind = "ferry_cluster_watch"

    def __init__(self, cluster: Cluster, prefix: str = "", **options: object):
        super().__init__(lib.ferry_cluster_watch_open, cluster._c, *_sized(prefix), c_options(options), parent=cluster)

    def next(self, **settings: Unpack[Settings]) -> Request:
        """The request's entries are the next batch of changes. The first is a snapshot."""
        return Request(lib.ferry_cluster_watch_next, self, **settings)


class Worker(Handle):
    """Stays registered in the cluster `name` until it is closed."""

    _kind = "ferry_cluster_worker"

    def __init__(self, cluster: Cluster, name: str, role: Role, host: str, port: int, **options: object):
        arguments = c_text(name), _ROLES[role], c_text(host), integer("port", port), c_options(options)
        super().__init__(lib.ferry_cluster_worker_open, cluster._c, *arguments, parent=cluster)

    @property
    def status(self) -> Status:
        """OK while its heartbeat works."""
        return Status(lib.ferry_cluster_worker_status(self._c))


class WorkerEvent(NamedTuple):
    has_joined: bool
    role: Role
    host: str
    port: int
    worker_id: str


class Router(Handle):
    _kind = "ferry_cluster_router"

    def __init__(self, cluster: Cluster, name: str, **options: object):
        super().__init__(lib.ferry_cluster_router_open, cluster._c, c_text(name), c_options(options), parent=cluster)

    def next(self, **settings: Unpack[Settings]) -> Request:
        """`events` reads its batch."""
        return Request(lib.ferry_cluster_router_next, self, **settings)

    @staticmethod
    def events(request: Request) -> list[WorkerEvent]:
        events: list[WorkerEvent] = []
        row = ffi.new("ferry_cluster_event *", {"struct_size": ffi.sizeof("ferry_cluster_event")})
        while lib.ferry_cluster_router_event(request.check()._c, len(events), row) == Status.OK:
            role = next(name for name, number in _ROLES.items() if number == row.role)
            host, worker_id = ffi.string(row.host).decode(), ffi.string(row.worker_id).decode()
            events.append(WorkerEvent(row.kind == lib.FERRY_ENTRY_PRESENT, role, host, row.port, worker_id))
        return events
