"""Real PyTorch, for tests marked `engines`. It is large, so they share one prefix and run it in child processes."""

from pathlib import Path

from . import tools


def python() -> Path:
    """An interpreter that has PyTorch and NumPy."""
    return tools.conda("pytorch", "python=3.12", "pytorch-cpu=2.13.0", "numpy", "pip") / "bin" / "python"


def packages(name: str, *arguments: str) -> Path:
    """A folder for that interpreter's PYTHONPATH, with these PyPI packages. Pass --no-deps if they need PyTorch."""
    return tools.pip(name, *arguments, python=python())
