"""Makes system calls fail with a seccomp filter, as they would on an odd or broken mount."""

import ctypes
import errno
import platform
import struct
from concurrent.futures import ThreadPoolExecutor

from .abi import Runtime

# The numbers of the calls on x86_64, and on aarch64.
CALLS = {
    "flock": ([73], [32]),
    "futimens": ([280], [88]),
    "rename": ([82, 264, 316], [38, 276]),
    "link": ([86, 265], [37]),
    "fallocate": ([285], [47]),
    "sync": ([74, 75, 306], [82, 83, 267]),
    "xattr": ([190, 193], [7, 10]),
}


def refuse(calls, error=errno.ENOSYS):
    """Applies to this thread, and to those that it starts."""
    load_number, if_equal, give, with_errno, allow = 0x20, 0x15, 0x06, 0x50000, 0x7FFF0000
    numbers = CALLS[calls][platform.machine() == "aarch64"]
    tests = [row for number in numbers for row in [(if_equal, 0, 1, number), (give, 0, 0, with_errno | error)]]
    rows = [(load_number, 0, 0, 0), *tests, (give, 0, 0, allow)]
    program = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *row) for row in rows))
    libc, no_new_privileges, set_seccomp, filter_mode = ctypes.CDLL(None), 38, 22, 2
    assert libc.prctl(no_new_privileges, 1, 0, 0, 0) == 0
    assert libc.prctl(set_seccomp, filter_mode, struct.pack("HP", len(rows), ctypes.addressof(program)), 0, 0) == 0


def runtime_without(calls, error=errno.ENOSYS):
    """A runtime whose threads alone are refused."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(lambda: refuse(calls, error) or Runtime()).result()
