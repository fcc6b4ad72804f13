"""The vLLM and SGLang adapters, among the real classes of each engine's own wheel, and in a whole vLLM on the CPU."""

import functools
import re
from pathlib import Path

import pytest

from support import engines

pytestmark = pytest.mark.engines

#: By script.
ENGINES = {"vllm": "vllm", "vllm_cpu": "vllm_cpu", "vllm_server": "vllm_cpu", "sglang": "sglang"}
ENGINES |= {"vllm_connector": "vllm_cpu", "vllm_scheduler": "vllm"}
SCRIPTS = {engine: Path(__file__).with_name(f"{engine}_cases.py") for engine in ENGINES}
CASES = [(engine, case) for engine in SCRIPTS for case in re.findall(r"def (case_\w+)", SCRIPTS[engine].read_text())]


@functools.cache
def failures(engine):
    return engines.run_script(ENGINES[engine], SCRIPTS[engine], under=engines.OWN_SHM)


@pytest.mark.parametrize(("engine", "case"), CASES)
def test_case(engine, case):
    assert not failures(engine)[case], failures(engine)[case]
