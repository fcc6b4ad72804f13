"""Every way for pip to get Ferry, into an environment of its own. The builds are debug ones, to be quick."""

import sys
import zipfile
from pathlib import Path

import pytest

from support import ROOT, USER_ENV, tools
from support.processes import run

pytestmark = pytest.mark.pip

BIN = Path(sys.executable).parent
USE = """
import importlib.metadata, sys, ferry
kv, room = ferry.Kv("mem://x"), bytearray(5)
kv.put({"key": b"value"}).check()
kv.get({"key": room}).check()
assert room == b"value" and ferry.__version__ == importlib.metadata.version("ferry-io")
prefix = ferry.CMAKE_PREFIX_PATH
assert prefix.is_relative_to(sys.prefix) and f"{prefix}/lib/libferry" in open("/proc/self/maps").read()
[plugin] = importlib.metadata.entry_points(group="vllm.general_plugins")
assert callable(plugin.load())
print(prefix)
"""


def debug_build():
    target = tools.spare_cargo_target()
    return ["-Ccmake.define.FERRY_CARGO_PROFILE=dev", f"-Ccmake.define.FERRY_CARGO_TARGET_DIR={target}"]


def helper(*arguments):
    site = tools.pip("wheel-tools", "auditwheel==6.4.2", "build==1.3.0", "patchelf==0.17.2.4")
    env = USER_ENV | {"PYTHONPATH": site, "PATH": f"{site / 'bin'}:{USER_ENV['PATH']}"}
    run(sys.executable, "-m", *arguments, env=env, timeout=800)


def install_and_use(folder, *arguments):
    """Returns the package's folder."""
    run(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
    python = folder / "venv" / "bin" / "python"
    run(sys.executable, "-m", "pip", "--python", python, "install", *arguments, env=USER_ENV, timeout=800)
    assert "All checks passed" in run(python.with_name("ferry"), "doctor", folder, env={"FERRY_LIBRARY": ""}).stdout
    return Path(run(python, "-I", "-c", USE, env={"FERRY_LIBRARY": ""}).stdout.strip())


def test_a_wheel_passes_auditwheel_and_serves_python_and_cmake(tmp_path):
    helper("build", "--wheel", "--outdir", tmp_path, *debug_build(), ROOT)
    helper("auditwheel", "repair", "--zip-compression-level=1", "--wheel-dir", tmp_path, *tmp_path.glob("*.whl"))
    [wheel] = tmp_path.glob("ferry_io-*-cp311-abi3-manylinux*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name for name in names if ".so" in name} == {"ferry/lib/libferry.so.1", "ferry/lib/libferry_python.so"}
    assert {"ferry/py.typed", "ferry/share/doc/ferry/THIRD-PARTY-LICENSES"} < set(names)

    prefix, consumer = install_and_use(tmp_path, wheel), tmp_path / "consumer"
    settings = [f"-DSOURCE={ROOT}", f"-DCMAKE_PREFIX_PATH={prefix}"]
    run(BIN / "cmake", "-S", Path(__file__).with_name("consumer"), "-B", consumer, *settings)
    run(BIN / "cmake", "--build", consumer, timeout=800)
    assert run(consumer / "linked").stdout == "NOT_FOUND\n"


def test_an_sdist(tmp_path):
    helper("build", "--sdist", "--outdir", tmp_path, ROOT)
    assert install_and_use(tmp_path, *debug_build(), *tmp_path.glob("*.tar.gz")).exists()


def test_a_git_url(tmp_path):
    """Builds the last commit."""
    assert install_and_use(tmp_path, *debug_build(), f"git+file://{ROOT}").exists()
