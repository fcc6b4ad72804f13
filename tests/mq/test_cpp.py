from pathlib import Path

import pytest

from support.processes import cpp_cases, example, run, run_cpp_case


@pytest.mark.parametrize("case", cpp_cases(Path(__file__).with_name("mq_test.cpp")))
def test_cpp(case):
    run_cpp_case(case)


@pytest.mark.parametrize("name", ["mq_client", "mq_server"])
def test_the_examples_explain_bad_arguments(name):
    assert run(example(name), code=2).stderr.startswith("usage:")
    assert "must be one of 0.4.4" in run(example(name), "inproc://x", "--dialect", "0.4.6", code=1).stderr
