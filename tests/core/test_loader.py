"""Hosts that open the library at run time, and hosts whose parts were built on different headers."""

import re
import shutil

import pytest

from support import BUILD, LIBRARY, ROOT
from support.abi import lib
from support.processes import example, run

LOADER = BUILD / "lib" / "libferry_loader.a"
HOST = """
#include <ferry.hpp>
#include <iostream>
int main() try {
  const ferry::Kv kv(ferry::Runtime(), "mem://host");
  std::cout << ferry_status_name(kv.exists({{"key"}}).wait());
} catch (const ferry::Error &error) {
  std::cout << error.what();
}
"""


def symbols(path, *flags):
    return set(run("nm", "--defined-only", "--extern-only", "--just-symbols", *flags, path).stdout.splitlines())


def fake_library(folder, version):
    (folder / "fake.c").write_text(f"unsigned ferry_abi_version(void) {{ return {version}; }}")
    run("cc", "-shared", "-fPIC", folder / "fake.c", "-o", folder / "libferry.so.1")
    return folder / "libferry.so.1"


def test_the_loader_has_every_function_of_the_library():
    assert symbols(LOADER) - {"loader.c.o:", ""} == symbols(LIBRARY, "--dynamic") | {"ferry_load"}


def test_the_wrapper_works_through_it_and_says_if_the_library_is_missing(tmp_path):
    (tmp_path / "host.cpp").write_text(HOST)
    flags = ["-std=c++17", "-Wall", "-Wextra", "-Werror", f"-I{ROOT}/include", "-pthread", "-rdynamic"]
    run("c++", *flags, tmp_path / "host.cpp", LOADER, "-ldl", "-o", host := tmp_path / "host")
    assert run(host, env={"LD_LIBRARY_PATH": LIBRARY.parent}).stdout == "NOT_FOUND"
    assert run(host).stdout.startswith("UNSUPPORTED: cannot load Ferry: libferry.so.1: cannot open")
    assert not any(name.startswith("ferry_") for name in symbols(host, "--dynamic"))


@pytest.mark.parametrize(
    ("version", "cause"),
    [
        (1 << 16 | 1, r"is Ferry 1\.1, but this program needs"),
        (2 << 16, r"is Ferry 2\.0"),
        (1 << 16 | 99, "no function"),
    ],
)
def test_a_library_that_does_not_fit_is_named(tmp_path, version, cause):
    said = run(example("dlopen_host"), fake_library(tmp_path, version), code=1).stderr
    assert re.search(cause, said) and str(tmp_path) in said


def test_code_built_on_other_headers_shares_no_definition(tmp_path):
    header = shutil.copytree(ROOT / "include", tmp_path / "next") / "ferry.h"
    header.write_text(header.read_text().replace(f"ABI_MINOR {lib.FERRY_ABI_MINOR}\n", "ABI_MINOR 99\n"))
    (tmp_path / "part.cpp").write_text(
        '#include <ferry.hpp>\nbool f() { return ferry::Fs(ferry::Runtime(), "").exists(""); }'
    )
    seen = set()
    for flags in [f"-I{ROOT}/include"], [f"-I{header.parent}"], [f"-I{ROOT}/include", "-fno-exceptions"]:
        run("c++", "-std=c++17", "-c", *flags, tmp_path / "part.cpp", "-o", tmp_path / "part.o")
        own = {name for name in symbols(tmp_path / "part.o", "--demangle") if "ferry::" in name}
        assert len(own) > 20 and own & seen == set()
        seen |= own
