"""Real PyTorch tensors as buffers, beside Python's safetensors."""

from pathlib import Path

import pytest

from support import pytorch
from support.processes import run

pytestmark = pytest.mark.engines


@pytest.mark.parametrize(
    "case", ["lazy_views", "freed_storage", "every_type", "large_tensors_in_dcp", "types_that_extend_numpy"]
)
def test_tensors(case, tmp_path):
    packages = pytorch.packages("pytorch-safetensors", "--no-deps", "safetensors==0.8.0", "ml_dtypes==0.7.0")
    program = Path(__file__).with_name("torch_cases.py")
    run(pytorch.python(), program, case, tmp_path, env={"PYTHONPATH": pytorch.path_with_ferry(packages)})
