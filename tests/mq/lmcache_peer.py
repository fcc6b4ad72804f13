"""The real LMCache as a peer. Frames travel to and from the tests as hex.

lmcache_peer.py describe        prints each operation with sample payloads and a sample reply, made from its own types
lmcache_peer.py server URL      answers with those replies, except that it lacks `clear` and end_session("raise") raises
lmcache_peer.py client URL JSON makes the calls [[name, payloads], ...] and prints what came of each
"""

import json
import os
import pickle
import signal
import sys
import threading

import lightstub  # noqa: F401
import msgspec
import zmq
from lmcache.v1.multiprocess import custom_types
from msgspec import inspect

OLD = hasattr(custom_types, "CudaIPCWrapper")
if OLD:
    from lmcache.v1.multiprocess import mq, protocol

    OPERATIONS = {
        kind.name.lower(): (kind, protocol.get_payload_classes(kind), protocol.get_response_class(kind))
        for kind in protocol.RequestType
    }
else:
    from lmcache.v1.multiprocess import rpc
    from lmcache.v1.multiprocess.transport.zmq_impl import mq

    OPERATIONS = {
        name: (name, list(spec.payload_types), spec.response_type)
        for name, spec in rpc.get_rpc_specs().items()
        if not spec.streaming
    }

SCALARS = {"Int": 300, "Str": "text", "Bytes": b"\0\1\2\xff", "Bool": True, "Float": 0.5, "None": None, "Any": "any"}


def sample(kind):
    """A value of this type, as builtins, with every optional field present."""
    match kind:
        case inspect.UnionType():
            return sample(kind.types[0])
        case inspect.ListType(item_type=inspect.CustomType(cls=cls)):
            # The other custom types need PyTorch or a device.
            return [msgspec.msgpack.Ext(1, pickle.dumps(object.__new__(cls)))] if OLD else []
        case inspect.ListType() | inspect.VarTupleType():
            return [sample(kind.item_type)] * 2
        case inspect.TupleType():
            return [sample(item) for item in kind.item_types]
        case inspect.DictType(value_type=inspect.CustomType()):
            return {}
        case inspect.DictType():
            return {sample(kind.key_type): sample(kind.value_type)}
        case inspect.EnumType():
            return next(iter(kind.cls)).value
        case inspect.LiteralType():
            return kind.values[0]
        case inspect.DataclassType() | inspect.StructType() | inspect.TypedDictType():
            return {field.encode_name: sample(field.type) for field in kind.fields}
    return SCALARS[type(kind).__name__.removesuffix("Type")]


def frame(cls):
    return msgspec.msgpack.encode(sample(inspect.type_info(cls)))


def describe():
    return {
        name: {"payloads": [frame(cls).hex() for cls in payloads], "reply": frame(reply).hex()}
        for name, (_, payloads, reply) in OPERATIONS.items()
    }


def server(url):
    def handler(reply):
        def handle(*payloads):
            if payloads == ("raise",):
                raise RuntimeError("as asked")
            return mq.msgspec_decode(frame(reply), reply)

        return handle

    real = mq.MessageQueueServer(url, zmq.Context())
    served = {name: operation for name, operation in OPERATIONS.items() if name != "clear"}
    for name, (kind, payloads, reply) in served.items():
        add = real.add_blocking_handler if name == "ping" else real.add_sync_handler
        add(*([kind, payloads] if OLD else [rpc.get_rpc_spec(name)]), handler(reply))
    real.add_normal_thread_pool([OPERATIONS["ping"][0]], 2)
    real.start()
    signal.pause()


def client(url, calls):
    real, outcomes = mq.MessageQueueClient(url, zmq.Context()), []
    threads = threading.enumerate()
    for name, payloads in json.loads(calls):
        future = real.submit_request(OPERATIONS[name][0], [msgspec.msgpack.decode(bytes.fromhex(p)) for p in payloads])
        try:
            outcomes.append({"value": msgspec.msgpack.encode(future.result(30)).hex()})
        except RuntimeError as error:
            outcomes.append({"raised": str(error)})
    assert len(threads) > 1 and all(thread.is_alive() for thread in threads)
    return outcomes


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*sys.argv[2:])), flush=True)
    os._exit(0)
