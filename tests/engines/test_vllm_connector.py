"""FerryConnector in whole vLLM engines on the CPU."""

import functools
import re
from pathlib import Path

import pytest

from support import engines

pytestmark = pytest.mark.engines

SCRIPT = Path(__file__).with_name("vllm_connector_cases.py")


@functools.cache
def failures():
    return engines.run_script("vllm_cpu", SCRIPT, under=engines.OWN_SHM)


@pytest.mark.parametrize("case", re.findall(r"def (case_\w+)", SCRIPT.read_text()))
def test_case(case):
    assert not failures()[case], failures()[case]
