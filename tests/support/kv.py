"""The KV connector through the C ABI."""

import functools
import random

from .abi import Handle, Request, c_options, c_spans, c_text, ffi, lib

KIB, MIB = 1 << 10, 1 << 20


@functools.lru_cache(maxsize=32)
def noise(size, seed=0):
    """Repeatable bytes in which no two parts are alike. Making them takes longer than sending them."""
    return random.Random(f"{size} {seed}").randbytes(size)


def c_items(items):
    """(array, count, what must stay alive) from a dict or pairs of a key and a buffer, or a list of buffers."""
    pairs = list(items.items() if isinstance(items, dict) else items)
    keys = [c_text(key) for key, _ in pairs]
    names = [ffi.new("char[]", key) for key in keys]
    spans = [c_spans(buffers if isinstance(buffers, list) else [buffers]) for _, buffers in pairs]
    rows = [(name, len(key), each, len(each)) for name, key, each in zip(names, keys, spans, strict=True)]
    return ffi.new("ferry_item[]", rows), len(rows), (pairs, names, spans)


class Kv(Handle):
    def __init__(self, runtime, url, **options):
        super().__init__("ferry_kv", lib.ferry_kv_open, runtime.c, c_text(url), c_options(options))
        self.runtime = runtime

    def _batch(self, function, items, settings):
        array, count, keep = c_items(items)
        return Request(function, self.c, array, count, keep=(self, keep), **settings)

    def get(self, items, **settings):
        return self._batch(lib.ferry_kv_get, items, settings)

    def fetch(self, *keys, **settings):
        return self._batch(lib.ferry_kv_fetch, [(key, []) for key in keys], settings)

    def put(self, items, **settings):
        return self._batch(lib.ferry_kv_put, items, settings)

    def exists(self, *keys, **settings):
        return self._batch(lib.ferry_kv_exists, [(key, []) for key in keys], settings)

    def delete(self, *keys, **settings):
        return self._batch(lib.ferry_kv_delete, [(key, []) for key in keys], settings)

    def watch(self, *keys, **settings):
        return self._batch(lib.ferry_kv_watch, [(key, []) for key in keys], settings)

    def copy(self, *keys, target, **settings):
        array, count, keep = c_items([(key, []) for key in keys])
        return Request(lib.ferry_kv_copy, self.c, array, count, target.c, keep=(self, target, keep), **settings)

    def list(self, prefix=None, token=None, **settings):
        return Request(lib.ferry_kv_list, self.c, c_text(prefix), c_text(token), keep=self, **settings)

    def flush(self, **settings):
        return Request(lib.ferry_kv_flush, self.c, keep=self, **settings)

    def ping(self, **settings):
        return Request(lib.ferry_kv_ping, self.c, keep=self, **settings)

    def read(self, key, size, **settings):
        """The bytes of a get that must succeed."""
        buffer = bytearray(size)
        self.get({key: buffer}, **settings).ok()
        return bytes(buffer)

    def keys(self, prefix=None):
        """Every key, over all pages."""
        keys, token = [], None
        while True:
            page = self.list(prefix, token).ok()
            keys += [entry.name.decode() for entry in page.entries]
            if (token := page.data) is None:
                return keys
