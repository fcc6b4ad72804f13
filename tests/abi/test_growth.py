"""The library says what it is, and refuses to be built as something less."""

import os
import re
import subprocess
import tomllib

from support import BUILD, ROOT
from support.abi import lib, text
from support.processes import run


def test_the_version_is_the_packages():
    version = tomllib.loads((ROOT / "Cargo.toml").read_text())["package"]["version"]
    assert text(lib.ferry_version()) == version
    assert version.startswith(f"{lib.FERRY_ABI_MAJOR}.{lib.FERRY_ABI_MINOR}.")


def test_no_byte_after_a_sized_struct_is_touched(tmp_path):
    sized = re.findall(r"uint32_t struct_size;[^}]*} (\w+);", (ROOT / "include/ferry.h").read_text())
    assert set(run(BUILD / "tests/abi/sized_structs", tmp_path).stdout.split()) == set(sized)


def test_the_build_stops_without_the_flags_for_libzmq(tmp_path):
    run("rustc", "--edition=2024", ROOT / "build.rs", "-o", tmp_path / "build")
    name = "CXXFLAGS_x86_64_unknown_linux_gnu"
    flags = tomllib.loads((ROOT / ".cargo" / "config.toml").read_text())["env"][name]

    def output(**env):
        env |= {"TARGET": "x86_64-unknown-linux-gnu", "PATH": os.environ["PATH"]}
        return subprocess.check_output([tmp_path / "build"], env=env, text=True)

    assert "cargo::error" not in output(**{name: flags})
    assert "cargo::error=libzmq would be built without -DZMQ_HAVE_EVENTFD," in output()
    assert "without -DHAVE_ACCEPT4," in output(**{name: flags.replace("-DHAVE_ACCEPT4", "-O1")})
