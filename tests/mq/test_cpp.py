from pathlib import Path

import pytest

from support.processes import cpp_cases, example, run, run_cpp_case


@pytest.mark.parametrize("case", cpp_cases(Path(__file__).with_name("mq_test.cpp")))
def test_cpp(case, tmp_path):
    # libzmq leaks the first frames of a message that is half read when its socket closes.
    (known := tmp_path / "known_leaks").write_text("leak:zmq::\n" if "close_races" in case else "")
    run_cpp_case(case, LSAN_OPTIONS=f"suppressions={known}:print_suppressions=0")


@pytest.mark.parametrize("name", ["mq_client", "mq_server"])
def test_the_examples_explain_bad_arguments(name):
    assert run(example(name), code=2).stderr.startswith("usage:")
    assert "must be one of 0.4.4" in run(example(name), "inproc://x", "--dialect", "0.4.6", code=1).stderr
