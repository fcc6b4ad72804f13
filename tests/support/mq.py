"""The message queue's C API, and raw ZeroMQ sockets to stand in for a peer."""

import sys

from . import lmcache
from .abi import NULL, Handle, Request, c_options, c_text, check, ffi, lib, status_name, string_from

# Only for these imports: the folder also holds awscrt, which would change how boto3 behaves.
sys.path.append(str(lmcache.dependencies()))
import msgspec  # noqa: E402
import zmq  # noqa: E402

sys.path.pop()

pack, unpack, Ext = msgspec.msgpack.encode, msgspec.msgpack.decode, msgspec.msgpack.Ext
ANY_PORT = "tcp://127.0.0.1:0"


class Client(Handle):
    def __init__(self, runtime, url, dialect="plain", **options):
        options = c_options({"dialect": dialect, **options} if dialect else options)
        super().__init__("ferry_mq_client", lib.ferry_mq_client_open, runtime.c, c_text(url), options)

    def call(self, request_type, *payloads, **settings):
        frames = ffi.new("ferry_mq_frame[]", [(ffi.from_buffer(payload), len(payload)) for payload in payloads])
        return Request(lib.ferry_mq_client_call, self.c, c_text(request_type), frames, len(payloads), **settings)


class Reply:
    """Owns a reference to a ferry_mq_reply."""

    def __init__(self, borrowed):
        self.c = lib.ferry_mq_reply_retain(borrowed)

    def send(self, value=b""):
        return status_name(lib.ferry_mq_reply_send(self.c, ffi.from_buffer(value), len(value)))

    def fail(self, status, message):
        return status_name(lib.ferry_mq_reply_fail(self.c, getattr(lib, f"FERRY_{status}"), c_text(message)))

    def release(self):
        handle, self.c = self.c, NULL
        lib.ferry_mq_reply_release(handle)

    __del__ = release


class Server(Handle):
    def __init__(self, runtime, url=ANY_PORT, dialect="plain", **options):
        options = c_options({"dialect": dialect, **options} if dialect else options)
        self._callbacks, self.destroyed = [], []
        super().__init__("ferry_mq_server", lib.ferry_mq_server_open, runtime.c, c_text(url), options)
        self.url = string_from(lib.ferry_mq_server_url, self.c).decode()

    def pool(self, name, threads=1, kind=lib.FERRY_MQ_POOL_NORMAL):
        check(lib.ferry_mq_server_add_pool(self.c, c_text(name), kind, threads))
        return self

    def on(self, request_type, count, handler, pool=None):
        """Adds handler(reply, *payloads). `destroyed` lists the types whose handlers Ferry has let go of."""
        destroyed = self.destroyed

        def run(_, reply, frames, count):
            handler(Reply(reply), *(ffi.buffer(frames[i].data, frames[i].len)[:] for i in range(count)))

        run = ffi.callback("ferry_mq_handler_fn", run)
        destroy = ffi.callback("ferry_destroy_fn", lambda _: destroyed.append(request_type))
        self._callbacks += [run, destroy]
        check(lib.ferry_mq_server_add_handler(self.c, c_text(request_type), count, c_text(pool), run, NULL, destroy))
        return self

    def start(self):
        check(lib.ferry_mq_server_start(self.c))
        return self


def echo(reply, *payloads):
    reply.send(b"".join(payloads))


def answer(value):
    return lambda reply, *_: reply.send(pack(value))


class Raw:
    """A DEALER connected to `url`, or without one a ROUTER on a free port. Keywords are socket options."""

    def __init__(self, url=None, **options):
        self.socket = zmq.Context.instance().socket(zmq.DEALER if url else zmq.ROUTER)
        for name, value in {"linger": 0, "rcvtimeo": 60_000, "sndtimeo": 60_000, "sndhwm": 0, **options}.items():
            setattr(self.socket, name, value)
        self.socket.connect(url) if url else self.socket.bind(ANY_PORT)
        self.url = self.socket.last_endpoint.decode()

    def send(self, *frames):
        self.socket.send_multipart(frames)

    def receive(self):
        return self.socket.recv_multipart()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()


def write_key(dialect, tokens=(), worker_id=-1, **fields):
    """Encodes a ferry_mq_key. Text fields are given as bytes."""
    key, ids = ffi.new("ferry_mq_key *", {"struct_size": ffi.sizeof("ferry_mq_key")}), ffi.new("uint32_t[]", tokens)
    key.tokens, key.token_count, key.worker_id = ids, len(tokens), worker_id
    for name, value in fields.items():
        if isinstance(value, bytes):
            setattr(key, f"{name}_len", len(value))
        setattr(key, name, ffi.from_buffer(value) if isinstance(value, bytes) else value)
    return string_from(lib.ferry_mq_key_write, key, c_text(dialect))
