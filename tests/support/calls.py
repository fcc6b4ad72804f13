"""Calls any function of ferry.h that gives a status, with sound arguments for all but those that a test changes."""

import re
from collections import namedtuple

from . import ROOT, checkpoint, cluster, fs, mq, paged
from .abi import NULL, Handle, Request, Runtime, c_options, c_spans, ffi, lib, status_name, text
from .kv import Kv, c_items
from .processes import free_port
from .tokens import Keys

# `parameters` has each one's type, by its name.
Function = namedtuple("Function", "comment parameters")
FUNCTIONS = {
    name: Function(comment, {each[2]: each[1].strip() for each in re.finditer(r"([^,]*?)(\w+)(?:,|$)", parameters)})
    for comment, name, parameters in re.findall(
        r"((?:^//.*\n)*)^ferry_status ferry_(\w+)\(([^)]*)\);", (ROOT / "include" / "ferry.h").read_text(), re.MULTILINE
    )
    # Their handles exist only inside a callback.
    if name not in ("credentials_set", "object_fetch_finish", "mq_reply_send", "mq_reply_fail")
}
CALLBACKS = {
    kind: ffi.callback(kind, lambda *_: None)
    for kind in ("ferry_done_fn", "ferry_mq_handler_fn", "ferry_object_fetch_fn")
}
_kept = []


def keep(value):
    """C keeps only an address, so the value lives until the `Calls` ends."""
    _kept.append(value)
    return value


def string(value):
    return keep(ffi.new("char[]", value))


def struct(kind, **fields):
    size = {"struct_size": ffi.sizeof(kind)} if "struct_size" in dict(ffi.typeof(kind).fields) else {}
    return keep(ffi.new(f"{kind} *", size | fields))


def spans():
    return keep(c_spans([keep(bytearray(1))]))


def item(key=b"k"):
    return keep(c_items({key: bytearray(1)}))[0]


def tensor(**changes):
    fields = {"name": string(b"t"), "spans": spans(), "span_count": 1, "dtype": string(b"U8"), "dim_count": 1}
    return struct("ferry_tensor", **fields | {"shape": keep(ffi.new("uint64_t[65]", [1] * 65))} | changes)


def http_request(**changes):
    return struct("ferry_cluster_http_request", **{"method": string(b"GET"), "target": string(b"/get")} | changes)


def paged_cache(**changes):
    cache = keep(paged.PagedCache(chunk_tokens=4)).c
    for name, value in changes.items():
        setattr(cache, name, string(value) if isinstance(value, bytes) else value)
    return cache


class Calls:
    """Has a handle of each kind. Local files go in `folder`."""

    def __init__(self, folder):
        self.folder = fs.write_tree(folder, {"f": b"x"})
        runtime = Runtime(io_threads=1, callback_threads=1)
        self.fs, self.store = fs.Fs(runtime, "mem://calls"), cluster.Cluster.serve(runtime, None, token="t")
        model = checkpoint.safetensors_file([checkpoint.Tensor("t", b"x", dtype="U8", shape=[1])], t="1")
        self.fs.put({"f": b"x", "t.safetensors": model})
        self.makers = {
            "ferry_runtime": lambda: runtime,
            "ferry_queue": lambda: Handle("ferry_queue", lib.ferry_queue_new),
            "ferry_kv": lambda: Kv(runtime, "mem://calls"),
            "ferry_keys": lambda: Keys([], model="m"),
            "ferry_fs": lambda: self.fs,
            "ferry_object_cache": lambda: fs.ObjectCache(runtime, "mem://calls"),
            "ferry_writer": lambda: checkpoint.Writer(self.fs, "w"),
            "ferry_reader": lambda: checkpoint.Reader(self.fs, "f"),
            "ferry_tensors": lambda: checkpoint.Tensors(self.fs),
            "ferry_mq_client": lambda: mq.Client(runtime, "inproc://absent"),
            "ferry_mq_server": lambda: mq.Server(runtime).on("first", 0, mq.echo),
            "ferry_cluster": lambda: self.store,
            "ferry_cluster_watch": lambda: cluster.Watch(self.store, ""),
            "ferry_cluster_router": lambda: cluster.Router(self.store, "c"),
            "ferry_cluster_worker": lambda: cluster.Worker(self.store, "c", host="127.0.0.1"),
        }
        self.handles = {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.handle("ferry_runtime").release()
        _kept.clear()

    def handle(self, kind):
        if kind not in self.handles:
            self.handles[kind] = self.makers[kind]()
        return self.handles[kind]

    def _request(self, function):
        if function == "kv_await_layer":
            request = paged.restore(self.handle("ferry_kv"), paged.PagedCache())
        elif function == "cluster_router_event":
            self.handle("ferry_cluster_worker")
            router = cluster.Router(self.store, "c")
            while not router.events(request := router.next().ok()):
                pass
        elif function == "reader_take":
            request = Request(lib.ferry_reader_open, self.fs.c, b"f", NULL)
        else:
            request = Request(lib.ferry_tensors_open, self.fs.c, NULL, NULL)
        request.wait()
        return keep(request).c

    def _sound(self, function, name, kind):
        bare, service = kind.removeprefix("const ").removesuffix(" *"), function.split("_")[0]
        match bare, name:
            case _ if bare in self.makers:
                return self.handle(bare).c
            case "ferry_request", _:
                return self._request(function)
            case "ferry_item", _:
                return item()
            case "ferry_span", _:
                return spans()
            case "ferry_tensor", _:
                return tensor()
            case "ferry_paged_cache", _:
                return paged_cache()
            case "ferry_cluster_http_request", _:
                return http_request()
            case "ferry_paged_group", _:
                return struct(bare, keys=item(), count=1, chunk_tokens=4)
            case "ferry_range", _:
                return struct(bare, path=string(b"f"), spans=spans(), span_count=1)
            case "ferry_extra_files", _:
                return struct(bare, fs=self.fs.c, directory=string(bytes(self.folder / "extra")))
            case "ferry_mq_key", _:
                return struct(bare, world_size=1)
            case _ if bare.endswith("_fn"):
                return CALLBACKS.get(bare, NULL)
            case _, "options":
                return c_options(self.options(function))
            case _, "url" if service == "cluster":
                return b"http://127.0.0.1:%d" % (0 if function == "cluster_serve" else free_port())
            case _, "url":
                return b"inproc://new" if service == "mq" else b"mem://calls"
            case _, "directory":
                return bytes(self.folder / ("f" if function in ("fs_upload", "fs_push_model") else "new"))
            case _, "generation":
                return checkpoint.Checkpoint(self.fs, "f").begin().encode()
            case _, "buffer":
                return ffi.new("char[65536]")
            case _, "data" | "len" if kind != "size_t *":
                data = mq.write_key("0.5.7", [1], world_size=1)
                return data if name == "data" else len(data)
            case _, "tokens":
                return ffi.new(f"{bare}[65536]")
            case _, "pool" | "token" | "user":
                return NULL
            case "char", _:
                words = {"text": "1s", "id": "mem://calls", "lora_id": "base:adapter", "dialect": "0.5.7", "name": "t"}
                return words.get(name, "f").encode()
            case _ if kind.endswith("*"):
                return struct(bare) if ffi.typeof(bare).kind == "struct" else ffi.new(kind)
            case _:
                return {"capacity": 65536, "rank": 0, "index": 0, "i": 0, "offset": 0}.get(name, 1)

    def options(self, function):
        """Those that it needs."""
        if function in ("model_folder", "lora_folder", "fs_pull_lora"):
            return {"cache": self.folder}
        return {"dialect": "plain"} if function.startswith("mq_") else {"model": "m"} if function == "keys_new" else {}

    def arguments(self, function, **changes):
        parameters = FUNCTIONS[function].parameters
        assert changes.keys() <= parameters.keys()
        return {
            name: changes[name] if name in changes else self._sound(function, name, kind)
            for name, kind in parameters.items()
        }

    def __call__(self, function, **changes):
        """Gives "OK", "PENDING" or "STATUS: why". A request that it makes is cancelled, and a handle is released."""
        parameters, arguments = FUNCTIONS[function].parameters, self.arguments(function, **changes)
        status = status_name(getattr(lib, f"ferry_{function}")(*arguments.values()))
        result = status if status in ("OK", "PENDING") else f"{status}: {text(lib.ferry_last_error())}"
        if out := arguments.get("out"):
            assert (out[0] != NULL) == (status == "OK")
            if "submit" in parameters and out[0]:
                lib.ferry_request_stop(out[0])
            getattr(lib, f"{parameters['out'].rstrip(' *')}_release")(out[0])
        return result
