"""The C ABI as ferry.h declares it, through cffi. Each call releases the GIL.

The library is $FERRY_LIBRARY, or else the one that is installed beside this file.
"""

import importlib.util
import os
import re
from pathlib import Path
from typing import Any

import _cffi_backend
import cffi

#: Holds include/ and lib/, as a CMake prefix does. In a checkout, only the headers are there.
PREFIX = next(path for path in Path(__file__).resolve().parents if (path / "include" / "ferry.h").exists())


def _declarations() -> str:
    header = (PREFIX / "include" / "ferry.h").read_text(encoding="utf-8")
    header = re.sub(r"#ifdef __cplusplus.*?#endif[^\n]*", "", header, flags=re.DOTALL)
    return re.sub(r"^#(?!define \w+ \d).*", "", header, flags=re.MULTILINE)


def _extension_module() -> Any:
    """That of python/native. A checkout has none of its own, and uses the one that was built with the library."""
    folder = PREFIX / "lib" if (PREFIX / "lib").is_dir() else Path(_LIBRARY).parent
    spec: Any = importlib.util.spec_from_file_location("ferry._native", folder / "libferry_python.so")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


ffi: Any = cffi.FFI()
ffi.cdef(_declarations())
_LIBRARY = os.environ.get("FERRY_LIBRARY") or str(PREFIX / "lib" / "libferry.so.1")
lib: Any = ffi.dlopen(_LIBRARY)
native: Any = _extension_module()
NULL = ffi.NULL
#: The same methods with no Python in between, for what every request calls. It takes types, and not their names.
quick: Any = _cffi_backend.FFI()

# cffi resolves a name under a lock, on its first use. A finalizer that ran meanwhile and needed another would deadlock.
for _name in dir(lib):
    getattr(lib, _name)
ffi.typeof("void *"), ffi.typeof("uintptr_t")
