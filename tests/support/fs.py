"""The cloud filesystem through the C ABI."""

from .abi import Handle, Request, c_options, c_spans, c_text, lib

WHOLE = lib.FERRY_WHOLE_FILE


def _listed(buffers):
    return buffers if isinstance(buffers, list) else [buffers]


class Fs(Handle):
    def __init__(self, runtime, url, **options):
        super().__init__("ferry_fs", lib.ferry_fs_open, runtime.c, c_text(url), c_options(options))
        self.runtime = runtime

    def stat(self, path, **settings):
        return Request(lib.ferry_fs_stat, self.c, c_text(path), keep=self, **settings)

    def read(self, path, buffers, offset=WHOLE, **settings):
        spans = c_spans(_listed(buffers))
        arguments = (c_text(path), offset, spans, len(spans))
        return Request(lib.ferry_fs_read, self.c, *arguments, keep=(self, buffers), **settings)

    def fetch(self, path, offset=WHOLE, max_len=2**64 - 1, **settings):
        return Request(lib.ferry_fs_fetch, self.c, c_text(path), offset, max_len, keep=self, **settings)

    def write(self, path, buffers, **settings):
        spans = c_spans(_listed(buffers))
        return Request(lib.ferry_fs_write, self.c, c_text(path), spans, len(spans), keep=(self, buffers), **settings)

    def remove(self, path, **settings):
        return Request(lib.ferry_fs_remove, self.c, c_text(path), keep=self, **settings)

    def list(self, folder=None, token=None, **settings):
        return Request(lib.ferry_fs_list, self.c, c_text(folder), c_text(token), keep=self, **settings)

    # The calls below wait, and must succeed.

    def get(self, path):
        return self.fetch(path).ok().data

    def put(self, files):
        """Writes a dict of path to bytes."""
        for request in [self.write(path, data) for path, data in files.items()]:
            request.ok()

    def names(self, folder=None, flags=lib.FERRY_FLAG_RECURSIVE):
        """The sorted names on all pages."""
        names, token = [], None
        while True:
            page = self.list(folder, token, flags=flags).ok()
            names += [entry.name.decode() for entry in page.entries]
            if (token := page.data) is None:
                return sorted(names)
