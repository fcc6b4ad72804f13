"""The cluster API."""

from collections import namedtuple

from .abi import Handle, Request, c_options, c_text, check, ffi, lib, status_name, string_from, text

CONTEXT, GENERATION = lib.FERRY_ROLE_CONTEXT, lib.FERRY_ROLE_GENERATION

Event = namedtuple("Event", "joined role host port worker_id")


def _counted(value):
    data = c_text(value)
    return data, len(data)


def _ms(seconds):
    return round(seconds * 1000)


class Cluster(Handle):
    """TTLs are in seconds. The methods give requests, except `value` and `listing`."""

    def __init__(self, runtime, url, _function=lib.ferry_cluster_open, **options):
        super().__init__("ferry_cluster", _function, runtime.c, c_text(url), c_options(options))

    @classmethod
    def serve(cls, runtime, url="http://127.0.0.1:0", **options):
        return cls(runtime, url, lib.ferry_cluster_serve, **options)

    @property
    def url(self):
        return string_from(lib.ferry_cluster_url, self.c).decode()

    def _submit(self, function, *arguments, **submit):
        return Request(function, self.c, *arguments, keep=self, **submit)

    def set(self, key, value, ttl=0, create_only=False, **submit):
        flags = lib.FERRY_FLAG_CREATE_ONLY if create_only else 0
        return self._submit(lib.ferry_cluster_set, *_counted(key), *_counted(value), _ms(ttl), flags=flags, **submit)

    def get(self, key, **submit):
        return self._submit(lib.ferry_cluster_get, *_counted(key), **submit)

    def delete(self, key, **submit):
        return self._submit(lib.ferry_cluster_delete, *_counted(key), **submit)

    def expire(self, key, ttl, **submit):
        return self._submit(lib.ferry_cluster_expire, *_counted(key), _ms(ttl), **submit)

    def get_prefix(self, prefix, keys_only=False, **submit):
        flags = lib.FERRY_FLAG_KEYS_ONLY if keys_only else 0
        return self._submit(lib.ferry_cluster_get_prefix, *_counted(prefix), flags=flags, **submit)

    def value(self, key):
        """The key's value, or None if it is missing."""
        request = self.get(key)
        return None if request.wait() == "NOT_FOUND" else request.ok().data.decode()

    def listing(self, prefix, keys_only=False):
        return {row.name.decode(): row.data.decode() for row in self.get_prefix(prefix, keys_only).ok().entries}

    def answer(self, method, target, body=b"", content_type=None, authorization=None):
        """The HTTP status and body of the reply."""
        given = dict(method=method, target=target, content_type=content_type, authorization=authorization, body=body)
        fields = {name: ffi.new("char[]", c_text(value)) for name, value in given.items() if value is not None}
        size = ffi.sizeof("ferry_cluster_http_request")
        http = ffi.new("ferry_cluster_http_request *", {"struct_size": size, "body_len": len(body), **fields})
        request = Request(lib.ferry_cluster_answer, self.c, http).ok()
        return lib.ferry_cluster_http_status(request.c), request.data


class _Reader(Handle):
    def next(self, **submit):
        return Request(getattr(lib, f"{self.kind}_next"), self.c, keep=self, **submit)

    def batch(self):
        return self.events(self.next().ok())

    def take(self, count):
        """Reads batches until they hold at least `count` events, and gives all of those."""
        events = []
        while len(events) < count:
            events += self.batch()
        return events


class Watch(_Reader):
    """Its events are ("SET", key, value) and ("DELETE", key, last value)."""

    def __init__(self, cluster, prefix, **options):
        arguments = cluster.c, *_counted(prefix), c_options(options)
        super().__init__("ferry_cluster_watch", lib.ferry_cluster_watch_open, *arguments)
        self.cluster = cluster

    @staticmethod
    def events(request):
        kinds = {lib.FERRY_ENTRY_PRESENT: "SET", lib.FERRY_ENTRY_DELETED: "DELETE"}
        return [(kinds[row.kind], row.name.decode(), row.data.decode("utf-8", "replace")) for row in request.entries]


class Router(_Reader):
    def __init__(self, cluster, name, **options):
        arguments = cluster.c, c_text(name), c_options(options)
        super().__init__("ferry_cluster_router", lib.ferry_cluster_router_open, *arguments)
        self.cluster = cluster

    @staticmethod
    def events(request):
        events, row = [], ffi.new("ferry_cluster_event *", {"struct_size": ffi.sizeof("ferry_cluster_event")})
        while (status := lib.ferry_cluster_router_event(request.c, len(events), row)) != lib.FERRY_NOT_FOUND:
            check(status)
            joined = row.kind == lib.FERRY_ENTRY_PRESENT
            events.append(Event(joined, row.role, text(row.host), row.port, text(row.worker_id)))
        return events

    @property
    def ready(self):
        """For the context role and the generation role."""
        return tuple(bool(lib.ferry_cluster_router_ready(self.c, role)) for role in (CONTEXT, GENERATION))


class Worker(Handle):
    def __init__(self, cluster, name, role=CONTEXT, host="10.0.0.5", port=8001, **options):
        arguments = cluster.c, c_text(name), role, c_text(host), port, c_options(options)
        super().__init__("ferry_cluster_worker", lib.ferry_cluster_worker_open, *arguments)
        self.cluster = cluster
        self.id = string_from(lib.ferry_cluster_worker_id, self.c).decode()
        self.key = f"/trtllm-disagg/{name}/workers/{self.id}"

    @property
    def status(self):
        return status_name(lib.ferry_cluster_worker_status(self.c))

    def pause(self, paused=True):
        check(lib.ferry_cluster_worker_pause(self.c, paused))
