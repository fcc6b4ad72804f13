"""Real PyTorch, for tests marked `engines`. It is large, so they share one prefix and run it in child processes."""

import os
from pathlib import Path

from . import PACKAGE, tools


def python() -> Path:
    """An interpreter that has PyTorch and NumPy."""
    return tools.conda("pytorch", "python=3.12", "pytorch-cpu=2.13.0", "numpy", "pip") / "bin" / "python"


def packages(name: str, *arguments: str) -> Path:
    """A folder for that interpreter's PYTHONPATH, with these PyPI packages. Pass --no-deps if they need PyTorch."""
    return tools.pip(name, *arguments, python=python())


def cffi() -> Path:
    return packages("pytorch-cffi", "cffi==2.1.1")


def path_with_ferry(*folders: Path) -> str:
    """A PYTHONPATH of these folders, on which that interpreter also imports the package."""
    return os.pathsep.join(map(str, [*folders, PACKAGE, cffi()]))
