"""Device memory on the stand-in driver of tests/cuda/standin. Once it is loaded here, Ferry finds it by its SONAME.

memory = DeviceMemory(noise(1000))  # or a size, for zeros
kv.put({"key": memory.span()}).ok()
assert memory.read() == ...
"""

import contextlib
import functools
import threading

import cffi

from . import BUILD
from .abi import lib

BUFFER_ID = 7
# The pinned bytes by which Ferry tells that a context still exists.
WITNESS = 1
VARIANTS = ["unbatched", "cuda12", "cuda13"]
INVALID_VALUE, OUT_OF_MEMORY, ILLEGAL_ADDRESS, NOT_SUPPORTED = 1, 2, 700, 801

ffi = cffi.FFI()
ffi.cdef("""
    typedef uintptr_t handle;
    int cuInit(unsigned);
    int cuDevicePrimaryCtxRetain(handle *, int);
    int cuDevicePrimaryCtxReset_v2(int);
    int cuCtxCreate_v2(handle *, unsigned, int);
    int cuCtxDestroy_v2(handle);
    int cuCtxGetId(handle, uint64_t *);
    int cuCtxGetCurrent(handle *);
    int cuCtxPushCurrent_v2(handle);
    int cuCtxPopCurrent_v2(handle *);
    int cuThreadExchangeStreamCaptureMode(unsigned *);
    int cuMemAlloc_v2(handle *, size_t);
    int cuMemAllocAsync(handle *, size_t, handle);
    int cuMemFree_v2(handle);
    int cuPointerGetAttribute(void *, int, handle);
    int cuMemAddressReserve(handle *, size_t, size_t, handle, uint64_t);
    int cuMemMap(handle, size_t, size_t, uint64_t, uint64_t);
    int cuMemUnmap(handle, size_t);
    int cuMemcpyHtoD_v2(handle, const void *, size_t);
    int cuMemcpyDtoH_v2(void *, handle, size_t);
    int cuMemsetD8Async(handle, unsigned char, size_t, handle);
    int cuStreamCreate(handle *, unsigned);
    int cuStreamDestroy_v2(handle);
    int cuStreamSynchronize(handle);
    int cuLaunchHostFunc(handle, void (*)(void *), void *);
    void standin_delay(uint64_t);
    void standin_pause(int);
    void standin_capability(int);
    void standin_fail(const char *, int, int, int);
    void standin_stall(const char *, int);
    void standin_kill(handle, int);
    int64_t standin_count(const char *);
""")


def standin_env(variant="cuda12"):
    """The environment in which a program finds the stand-in as its driver."""
    return {"LD_LIBRARY_PATH": str(BUILD / "tests" / "cuda" / variant)}


@functools.cache
def driver():
    loaded = ffi.dlopen(f"{standin_env()['LD_LIBRARY_PATH']}/libcuda.so.1")
    assert loaded.cuInit(0) == 0
    return loaded


def call(name, *arguments):
    code = getattr(driver(), name)(*arguments)
    assert code == 0, f"{name} gave {code}"


def made_by(name, *arguments):
    """The handle that a function writes to its first argument."""
    out = ffi.new("handle *")
    call(name, out, *arguments)
    return out[0]


def count(name):
    """See standin_count in standin.h."""
    return driver().standin_count(name.encode())


def counts(*names):
    """A function that gives how far each count has moved since this call."""
    before = [count(name) for name in names]
    return lambda: [count(name) - was for name, was in zip(names, before, strict=True)]


def primary_context(device=0):
    return made_by("cuDevicePrimaryCtxRetain", device)


def new_context(device=0):
    """One that a test may kill or destroy."""
    made_by("cuCtxCreate_v2", 0, device)
    return made_by("cuCtxPopCurrent_v2")


@contextlib.contextmanager
def current(context):
    call("cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        assert made_by("cuCtxPopCurrent_v2") == context


def prepare(kv, context=None):
    """A ping with the context's default stream."""
    with current(context or primary_context()):
        return kv.ping(flags=lib.FERRY_FLAG_CUDA_STREAM)


@contextlib.contextmanager
def paused():
    """Copies are queued, but none runs."""
    driver().standin_pause(1)
    try:
        yield
    finally:
        driver().standin_pause(0)


@contextlib.contextmanager
def failing(function, code, skip=0, times=1):
    driver().standin_fail(function.encode(), code, skip, times)
    try:
        yield
    finally:
        driver().standin_fail(function.encode(), 0, 0, 0)


@contextlib.contextmanager
def stalled(function):
    """The next call of the function does not return until the block ends."""
    driver().standin_stall(function.encode(), 1)
    try:
        yield
    finally:
        driver().standin_stall(function.encode(), 0)


@contextlib.contextmanager
def blocked(stream):
    """Work that is queued on the stream inside the block does not start until the block ends."""
    released = threading.Event()
    wait = ffi.callback("void(void *)", lambda _: released.wait() and None)
    call("cuLaunchHostFunc", stream, wait, ffi.NULL)
    try:
        yield
    finally:
        released.set()
        driver().cuStreamSynchronize(stream)


class DeviceMemory:
    """One allocation. Keep it until the requests that use it are complete."""

    def __init__(self, content, context=None):
        self.size = content if isinstance(content, int) else len(content)
        self.context = context or primary_context()
        with current(self.context):
            self.address = made_by("cuMemAlloc_v2", max(self.size, 1))
        if not isinstance(content, int):
            self.write(content)

    def __del__(self):
        # Its context may have taken it along.
        if driver().cuPointerGetAttribute(ffi.new("uint64_t *"), BUFFER_ID, self.address) == 0:
            call("cuMemFree_v2", self.address)

    def span(self, offset=0, size=None):
        """What c_spans takes in place of a buffer."""
        return (self.address + offset, self.size - offset if size is None else size, lib.FERRY_MEMORY_CUDA)

    def write(self, data, offset=0):
        with current(self.context):
            call("cuMemcpyHtoD_v2", self.address + offset, ffi.from_buffer(data), len(data))

    def read(self):
        """What it holds now. It does not wait for queued copies."""
        data = bytearray(self.size)
        with current(self.context):
            call("cuMemcpyDtoH_v2", ffi.from_buffer(data), self.address, self.size)
        return bytes(data)
