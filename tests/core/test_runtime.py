"""The calls that need no store."""

import re

import pytest

from support import LIBRARY, ROOT
from support.abi import NULL, FerryError, Runtime, captured_log, ffi, lib, status_name, text
from support.processes import run


def test_the_version_and_the_fixed_numbers():
    assert lib.ferry_abi_version() == lib.FERRY_ABI_MAJOR << 16 | lib.FERRY_ABI_MINOR
    names = (
        "OK PENDING PARTIAL NOT_FOUND CANCELLED TIMEOUT BUSY CLOSED INVALID SIZE_MISMATCH DENIED UNAVAILABLE CORRUPT "
        "DEVICE UNSUPPORTED WOULD_DEADLOCK FORKED INTERNAL CONFLICT IO"
    )
    for number, name in enumerate(names.split()):
        assert (status_name(number), getattr(lib, f"FERRY_{name}")) == (name, number)
    assert status_name(-1) == "UNKNOWN"
    assert [ffi.sizeof(f"ferry_{name}") for name in ("span", "item", "submit")] == [24, 32, 48]


def test_the_library_exports_the_header_and_nothing_else():
    exported = {line.split()[-1] for line in run("nm", "-D", "--defined-only", LIBRARY).stdout.splitlines()}
    code = re.sub(r"//.*", "", (ROOT / "include" / "ferry.h").read_text())
    assert exported == set(re.findall(r"\b(ferry_\w+)\((?!\*)", code))


def test_the_library_stays_loaded_and_needs_only_the_system():
    dynamic = run("readelf", "-d", LIBRARY).stdout
    assert "soname: [libferry.so.1]" in dynamic
    assert "NODELETE" in dynamic
    needed = set(re.findall(r"Shared library: \[(lib[^.]+)", dynamic))
    assert needed <= {"libc", "libm", "libgcc_s", "libstdc++", "libdl", "libpthread", "librt"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"io_thread": 2}, "unknown runtime option 'io_thread'; the nearest valid one is 'io_threads'"),
        ({"io_threads": 0}, "io_threads is '0', but must be a whole number from 1 to 1024"),
        ({"io_threads": "2 cores"}, "io_threads is '2 cores'"),
        ({"memory_budget": "8Q"}, "memory_budget is '8Q', but must be a size from 1MiB to 1TiB"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises(FerryError, match=f"INVALID: .*{message}"):
        Runtime(**options)


def test_an_option_that_may_be_a_secret_is_not_repeated():
    secret = ffi.new("char[]", b"wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY")
    out = ffi.new("ferry_runtime **")
    assert lib.ferry_runtime_new([secret, NULL], out) == lib.FERRY_INVALID
    assert text(lib.ferry_last_error()) == "the option at index 0 is not of the form name=value"


def test_the_log_callback_gets_its_levels_and_is_destroyed_once():
    with captured_log(lib.FERRY_LOG_DEBUG) as lines:
        Runtime().release()
    assert "runtime option io_threads defaults to 4" in lines
    with captured_log(lib.FERRY_LOG_INFO) as lines:
        Runtime().release()
    assert lines == []

    destroyed = []
    destroy = ffi.callback("ferry_destroy_fn", lambda user: destroyed.append(int(ffi.cast("intptr_t", user))))
    on_log = ffi.callback("ferry_log_fn", lambda *_: None)
    assert lib.ferry_set_log(9, on_log, ffi.cast("void *", 1), destroy) == lib.FERRY_INVALID
    assert lib.ferry_set_log(lib.FERRY_LOG_WARN, on_log, ffi.cast("void *", 2), destroy) == lib.FERRY_OK
    assert destroyed == [1]
    assert lib.ferry_set_log(0, NULL, NULL, NULL) == lib.FERRY_OK
    assert destroyed == [1, 2]
