"""Installs servers and peers under .tools, on first use and again when their pinned versions change."""

import fcntl
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from . import ROOT, USER_ENV

TOOLS = (ROOT / ".tools").resolve()

_CONDA = """
import asyncio, os, sys
from rattler import VirtualPackage, install, solve
async def main():
    records = await solve(["conda-forge"], sys.argv[2:], virtual_packages=VirtualPackage.detect())
    await install(records, sys.argv[1], show_progress=False)
asyncio.run(main())
os._exit(0)
"""


def installed(name: str, recipe: str, install: Callable[[Path], object]) -> Path:
    """Returns .tools/NAME, after filling it with install(folder) unless that was done for the same recipe."""
    folder, stamp = TOOLS / name, TOOLS / f"{name}.recipe"
    TOOLS.mkdir(exist_ok=True)
    with open(TOOLS / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder.exists() and stamp.exists() and stamp.read_text() == recipe):
            stamp.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            install(folder)
            stamp.write_text(recipe)
    return folder


def run(*command: str | Path) -> None:
    """Runs an installer."""
    subprocess.run(command, check=True, env=USER_ENV)


def conda(name: str, *specs: str) -> Path:
    """A prefix that holds these conda-forge packages."""
    return installed(name, " ".join(specs), lambda folder: run(sys.executable, "-c", _CONDA, folder, *specs))


def pip(name: str, *arguments: str, python: str | Path = sys.executable) -> Path:
    """A folder for PYTHONPATH that holds these PyPI packages."""
    command = (python, "-m", "pip", "install", "--quiet", "--no-compile", *arguments, "--target")
    return installed(name, " ".join(arguments), lambda folder: run(*command, folder))


def spare_cargo_target() -> Path:
    """For building a copy of the source. It is kept, and starts with the dependencies that are built already."""
    target = ROOT / "build" / "fetched" / "target"
    if not target.exists() and (ROOT / "target" / "debug").exists():
        ours = shutil.ignore_patterns("*ferry*", "incremental", "header-*")
        shutil.copytree(ROOT / "target" / "debug", target / "debug", ignore=ours, symlinks=True)
    return target


def rustc(*words: str) -> str:
    return subprocess.check_output(["rustc", *words], text=True).strip()


def build_with_std(target: str, folder: Path, env: dict[str, str], *action: str) -> Path:
    """A debug library, with Rust's standard library built from source too. A stable toolchain can, if told to."""
    source = conda("rust-src", f"rust-src={rustc('--version').split()[1]}") / "lib/rustlib/src/rust/library"
    unstable = {"RUSTC_BOOTSTRAP": "1", "__CARGO_TESTS_ONLY_SRC_ROOT": str(source)}
    command = [
        "cargo",
        *(action or ["build", "--package=ferry"]),
        "--locked",
        "--lib",
        "-Zbuild-std",
        "--target",
        target,
        f"--target-dir={folder}/target",
    ]
    subprocess.run(command, env=USER_ENV | unstable | env, cwd=ROOT, check=True)
    return folder / "target" / target / "debug" / "libferry.so"
