"""Runs many cases in one process, for an engine that takes long to import."""

import json
import multiprocessing
import sys
import tempfile
import time
import traceback
import unittest
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path


def run_all(names):
    """Gives each function case_* a folder, and prints what went wrong in each. Arguments pick cases by name."""
    failures = {}
    for name, case in list(names.items()):
        if name.startswith("case_") and any(part in name for part in sys.argv[1:] or [""]):
            with tempfile.TemporaryDirectory() as folder:
                try:
                    case(Path(folder))
                    failures[name] = ""
                except Exception:
                    failures[name] = traceback.format_exc()
    print(json.dumps(failures))


def in_child(function):
    """What the function returns in a forked process."""
    global _function
    _function = function
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as child:
        return child.submit(_call).result()


def _call():
    return _function()


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.05)
    return value


def refused(cause, kind=ValueError):
    return unittest.TestCase().assertRaisesRegex(kind, cause)


def documented(marker, word=""):
    """The first quoted JSON in docs/engines.md that follows `marker` and has `word` in it."""
    page = (Path(__file__).parents[3] / "docs" / "engines.md").read_text()
    return json.loads(next(text for rest in page.split(f"{marker} '")[1:] if word in (text := rest.split("'")[0])))


def damage(folder, part_of_name):
    [path] = [path for path in folder.rglob(f"*{part_of_name}*") if path.is_file()]
    with path.open("r+b") as file:
        file.seek(100)
        byte = file.read(1)[0]
        file.seek(100)
        file.write(bytes([byte ^ 1]))
