"""The cloud filesystem through the C ABI."""

from .abi import NULL, Handle, Request, c_options, c_spans, c_text, ffi, lib, status_name, string_from

WHOLE = lib.FERRY_WHOLE_FILE


def _listed(buffers):
    return buffers if isinstance(buffers, list) else [buffers]


def url_parts(url):
    """(scheme, bucket, path, account, user)"""
    parts = [getattr(lib, f"FERRY_URL_{name}") for name in ["SCHEME", "BUCKET", "PATH", "ACCOUNT", "USER"]]
    return tuple(string_from(lib.ferry_url_parse, c_text(url), part).decode() for part in parts)


def model_folder(model_id, **options):
    return string_from(lib.ferry_model_folder, c_text(model_id), c_options(options)).decode()


def lora_folder(url, lora_id, **options):
    return string_from(lib.ferry_lora_folder, c_text(url), c_text(lora_id), c_options(options)).decode()


def read_tree(root):
    """The files under a local folder, as a dict of path to bytes."""
    return {str(path.relative_to(root)): path.read_bytes() for path in root.rglob("*") if not path.is_dir()}


def unfinished_work(model):
    """What is in a model's .ferry besides the lock and the notes on its snapshots."""
    return [name for name in read_tree(model / ".ferry") if name != "lock" and not name.startswith("snapshots/")]


def write_tree(root, files):
    for name, data in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(data)
    return root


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

    def copy(self, path, target, new_path, **settings):
        arguments = (c_text(path), target.c, c_text(new_path))
        return Request(lib.ferry_fs_copy, self.c, *arguments, keep=(self, target), **settings)

    def list(self, folder=None, token=None, **settings):
        return Request(lib.ferry_fs_list, self.c, c_text(folder), c_text(token), keep=self, **settings)

    # These take options by name, and the request's settings as a dict.

    def _tree(self, function, arguments, options, settings):
        return Request(function, self.c, *arguments, c_options(options), keep=self, **(settings or {}))

    def download(self, folder, directory, settings=None, **options):
        return self._tree(lib.ferry_fs_download, map(c_text, [folder, directory]), options, settings)

    def upload(self, directory, folder=None, settings=None, **options):
        return self._tree(lib.ferry_fs_upload, map(c_text, [directory, folder]), options, settings)

    def push_model(self, directory, folder=None, settings=None, **options):
        return self._tree(lib.ferry_fs_push_model, map(c_text, [directory, folder]), options, settings)

    def model_identity(self, path=None, settings=None, **options):
        return self._tree(lib.ferry_fs_model_identity, [c_text(path)], options, settings)

    def pull_lora(self, lora_id, settings=None, **options):
        return self._tree(lib.ferry_fs_pull_lora, [c_text(lora_id)], options, settings)

    def pull_model(self, folder, directory, extras=(), settings=None, **options):
        """Each of `extras` is (Fs, folder, directory)."""
        rows = [(fs.c, *(ffi.new("char[]", c_text(text)) for text in texts)) for fs, *texts in extras]
        arguments = (c_text(folder), c_text(directory), ffi.new("ferry_extra_files[]", rows), len(rows))
        return self._tree(lib.ferry_fs_pull_model, arguments, options, settings)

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


def finish_fetch(fetch, data=b"", status=lib.FERRY_OK):
    return status_name(lib.ferry_object_fetch_finish(fetch, status, data, len(data)))


class ObjectCache(Handle):
    """`origin` is a URL, or a function of (key, fetch) that sees to a call of finish_fetch."""

    def __init__(self, runtime, origin, **options):
        if callable(origin):
            self._fetch = ffi.callback(
                "ferry_object_fetch_fn", lambda _, key, fetch: origin(ffi.string(key).decode(), fetch)
            )
            call = (lib.ferry_object_cache_open_with, runtime.c, c_options(options), self._fetch, NULL, NULL)
        else:
            call = (lib.ferry_object_cache_open, runtime.c, c_text(origin), c_options(options))
        super().__init__("ferry_object_cache", *call)
        self.runtime = runtime

    def get(self, key, **settings):
        return Request(lib.ferry_object_cache_get, self.c, c_text(key), keep=self, **settings)

    def invalidate(self, key=None):
        return status_name(lib.ferry_object_cache_invalidate(self.c, c_text(key)))

    def __len__(self):
        return lib.ferry_object_cache_len(self.c)
