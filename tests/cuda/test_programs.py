"""gpu_check, its bundle and the paged example, on the stand-in and without a GPU."""

import re
import sys

import pytest

from support import BUILD, ROOT, cuda, pytorch
from support.processes import example, run

CASES = re.findall(r"^inline void (\w+)\(\)", (ROOT / "examples/gpu/cases.hpp").read_text(), re.MULTILINE)


def passed(done):
    # The stand-in prints its violations.
    assert done.stderr == ""
    return [name for name in re.findall(r"^ok +(\w+)", done.stdout, re.MULTILINE) if name != "timed_transfers"]


# The bundle's test has the third variant.
@pytest.mark.parametrize("variant", ["unbatched", "cuda13"])
def test_every_case_of_gpu_check_passes(variant):
    assert passed(run(example("gpu_check"), 0, env=cuda.standin_env(variant))) == CASES


@pytest.fixture
def bundle(tmp_path):
    run(ROOT / "tests/cuda/bundle.sh", BUILD, tmp_path / "made")
    return (tmp_path / "made").rename(tmp_path / "moved here")


def test_the_bundle_runs_from_any_folder_and_compares_each_shape_with_a_plain_copy(bundle):
    env = cuda.standin_env() | {"PYTHON": sys.executable, "LD_DEBUG": "libs", "LD_DEBUG_OUTPUT": bundle.parent / "log"}
    done = run(bundle / "run_checks.sh", 1, env=env, code=77)
    loader = "".join(log.read_text() for log in bundle.parent.glob("log.*"))
    assert set(re.findall(r"calling init: (.*libferry.*)", loader)) == {str(bundle / "libferry.so.1")}
    assert passed(done) == CASES and "RAM tier copies were direct" in done.stdout
    assert len(re.findall("^No (PyTorch|GPU) to check", done.stdout, re.MULTILINE)) == 2

    rows = re.findall(r"^(.+?) +(get|put), (\d+ \w+|70B) .* \d+% of (\w+), target (\d+)%", done.stdout, re.MULTILINE)
    shapes = [("32 MiB", "85"), ("32 KiB", "70"), ("4 KiB", "70")]
    assert [row for row in rows if "70B" in row] == [
        (it, "get", "70B", "HtoD", "70") for it in ("RAM tier", "by kernel")
    ]
    assert [row for row in rows if "70B" not in row] == [
        (store, operation, shape, direction, target)
        for store, own in [("mem://", shapes[:2]), ("RAM tier", shapes), ("by kernel", shapes[2:])]
        for shape, target in own
        for operation, direction in [("put", "DtoH"), ("get", "HtoD")]
    ]


@pytest.mark.engines
def test_the_bundles_pytorch_script_on_the_cpu(bundle):
    env = {"FERRY_LIBRARY": bundle / "libferry.so.1", "PYTHONPATH": pytorch.cffi()}
    done = run(pytorch.python(), bundle / "torch_check.py", "cpu", env=env)
    assert len(re.findall("^ok ", done.stdout, re.MULTILINE)) == 2 * 3 * 7


@pytest.mark.parametrize("variant", cuda.VARIANTS)
def test_the_paged_example(variant, file_store):
    done = run(example("paged_kv"), file_store.url, env=cuda.standin_env(variant))
    assert (done.stdout, done.stderr) == ("32 blocks went out and came back\n", "")


def test_without_a_gpu_the_paged_example_uses_host_memory():
    done = run(example("paged_kv"), env={"CUDA_VISIBLE_DEVICES": ""})
    assert re.fullmatch("Using host memory: .*\n32 blocks went out and came back\n", done.stdout)


def test_without_a_gpu_the_check_says_so():
    done = run(example("gpu_check"), env={"CUDA_VISIBLE_DEVICES": ""}, code=77)
    assert re.search("there is no CUDA driver|cuInit gave", done.stdout)
