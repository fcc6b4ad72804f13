"""Ferry: the KV cache and the I/O of an LLM inference server. docs/python.md is the guide.

The modules `vllm`, `sglang`, `lmcache` and `dcp` are adapters, and need their engines.
"""

from .binding import PREFIX as CMAKE_PREFIX_PATH
from .binding import ffi, lib
from .buffers import Span
from .cluster import Cluster, Router, Watch, Worker, WorkerEvent
from .errors import (
    BusyError,
    CancelledError,
    ConflictError,
    CorruptError,
    DeniedError,
    FerryError,
    InvalidError,
    NotFoundError,
    Status,
    UnavailableError,
)
from .errors import TimeoutError as TimeoutError  # Not in __all__, where it would hide the built-in one.
from .fs import Fs, model_folder
from .kv import Keys, Kv
from .mq import MqClient, MqServer
from .paged import NO_BLOCK, Group, Match, PagedCache, Restore
from .request import Entry, Progress, Request, Settings
from .runtime import Runtime
from .streams import Reader, Writer
from .tensors import Checkpoint, Slice, TensorInfo, Tensors

__version__: str = ffi.string(lib.ferry_version()).decode()
__all__ = [
    "BusyError",
    "CMAKE_PREFIX_PATH",
    "CancelledError",
    "Checkpoint",
    "Cluster",
    "ConflictError",
    "CorruptError",
    "DeniedError",
    "Entry",
    "FerryError",
    "Fs",
    "Group",
    "InvalidError",
    "Keys",
    "Kv",
    "Match",
    "MqClient",
    "MqServer",
    "NO_BLOCK",
    "NotFoundError",
    "PagedCache",
    "Progress",
    "Reader",
    "Request",
    "Restore",
    "Router",
    "Runtime",
    "Settings",
    "Slice",
    "Span",
    "Status",
    "TensorInfo",
    "Tensors",
    "UnavailableError",
    "Watch",
    "Worker",
    "WorkerEvent",
    "Writer",
    "ffi",
    "lib",
    "model_folder",
]
