"""gpu_check and the paged example, on the stand-in and without a GPU."""

import re

import pytest

from support import ROOT, cuda
from support.processes import example, run


@pytest.mark.parametrize("variant", cuda.VARIANTS)
def test_every_case_of_gpu_check_passes(variant):
    cases = re.findall(r"^inline void (\w+)\(\)", (ROOT / "examples/gpu/cases.hpp").read_text(), re.MULTILINE)
    done = run(example("gpu_check"), 0, env=cuda.standin_env(variant))
    assert re.findall(r"^ok +(\w+)", done.stdout, re.MULTILINE) == cases
    # The stand-in prints its violations.
    assert done.stderr == ""


def test_gpu_check_compares_each_shape_with_a_plain_copy():
    done = run(example("gpu_check"), 1, env=cuda.standin_env())
    rows = re.findall(r"^(get|put), 32 (\w+) .* \d+% of HtoD, target (\d+)%", done.stdout, re.MULTILINE)
    assert rows == [("put", "MiB", "85"), ("get", "MiB", "85"), ("put", "KiB", "60"), ("get", "KiB", "60")]


@pytest.mark.parametrize("variant", cuda.VARIANTS)
def test_the_paged_example(variant, file_store):
    done = run(example("paged_kv"), file_store.url, env=cuda.standin_env(variant))
    assert (done.stdout, done.stderr) == ("32 blocks went out and came back\n", "")


@pytest.mark.parametrize("name", ["gpu_check", "paged_kv"])
def test_without_a_gpu_a_program_says_so(name):
    done = run(example(name), env={"CUDA_VISIBLE_DEVICES": ""}, code=77)
    assert re.search("there is no CUDA driver|cuInit gave", done.stdout)
