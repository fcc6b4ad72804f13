"""Cross-builds the library, the C++ tests and four examples for aarch64, and runs their tests under qemu.

pytest and its servers stay on this machine's own build, so the two architectures also talk to each other.
"""

import os
import shlex
import shutil
import subprocess
import sys

from support import BUILD, ROOT, USER_ENV, tools

TARGET, CROSS = "aarch64-unknown-linux-gnu", "aarch64-linux-gnu"
# The tests that run the programs built here.
EMULATED = "test_cpp or (test_boundary and (rules or lifetimes)) or (kv and test_opening and example) or test_demo.py"
# These count the process's threads, and qemu has one of its own. It also crashes when a forked child starts a thread.
NATIVE_ONLY = "released_in_any_order or may_release_everything or threads_are_few or a_forked_child_is_refused"
build = ROOT / "build" / "aarch64"


def emulate(program, *sources):
    """Builds it, and puts a script that runs it where the tests look for it."""
    binary, script = build / "bin" / os.path.basename(program), build / program
    flags = ["-std=c++17", "-Wall", "-Wextra", "-Werror", "-pthread", f"-I{ROOT}/include", f"-I{ROOT}/tests/support"]
    library = [build / "bin" / "libferry.so.1", "-Wl,-rpath,$ORIGIN"]
    subprocess.run([f"{CROSS}-g++", *flags, *sources, *library, "-o", binary], check=True)
    script.parent.mkdir(parents=True, exist_ok=True)
    script.write_text(f'#!/bin/sh\nexec qemu-aarch64 -L /usr/{CROSS} {shlex.quote(str(binary))} "$@"\n')
    script.chmod(0o755)


if missing := [name for name in (f"{CROSS}-g++", "qemu-aarch64") if not shutil.which(name)]:
    sys.exit(f"{' and '.join(missing)} not found: install g++-{CROSS} and qemu-user")
prefix = "CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU"
cargo = {f"{prefix}_LINKER": f"{CROSS}-gcc", f"{prefix}_RUNNER": f"qemu-aarch64 -L /usr/{CROSS}"}
tools.build_with_std(TARGET, build, cargo, "test", "--package=ferry-segment")
library = tools.build_with_std(TARGET, build, cargo)
for folder, source in {"bin": library, "lib": BUILD / "lib" / "libferry.so.1"}.items():
    (build / folder).mkdir(exist_ok=True)
    shutil.copy(source, build / folder / "libferry.so.1")
shutil.copy(BUILD / "lib" / "libferry_python.so", build / "lib")
cases = ROOT.glob("tests/*/*_test.cpp")
emulate("tests/ferry_tests", "-include", "check.hpp", ROOT / "tests/support/main.cpp", *cases)
for example in ("shared_cache", "kv_offload", "mq_server", "mq_client"):
    emulate(f"examples/{example}", ROOT / f"examples/{example}.cpp")
chosen = f"({EMULATED}) and not ({NATIVE_ONLY})"
pytest = [sys.executable, "-m", "pytest", "--numprocesses=2", "-k", chosen, *sys.argv[1:]]
sys.exit(subprocess.run(pytest, env=USER_ENV | {"FERRY_BUILD": str(build)}).returncode)
