"""Import this before lmcache. It stands in for heavy packages that LMCache imports but the tested code never calls."""

import importlib.abc
import importlib.machinery
import importlib.util
import sys
import types
from unittest.mock import MagicMock

PACKAGES = {
    *("torch", "numba", "numpy", "yaml", "requests", "aiohttp", "cpuinfo", "psutil", "prometheus_client"),
    *("sortedcontainers", "aiofile", "transformers", "cachetools", "cryptography"),
}
DEVICES = {"cuda", "xpu", "hpu", "musa", "npu", "mlu", "neuron", "rbln"}
# These appear in annotations and isinstance checks, so they must be real classes.
CLASSES = {"Tensor", "dtype", "Size", "device", "Event", "Stream"}


class StubClass(type):
    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return MagicMock()


class StubModule(types.ModuleType):
    __path__ = []

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, self._invent(name))
        return getattr(self, name)

    def _invent(self, name):
        if name in DEVICES:
            return StubModule(f"{self.__name__}.{name}")
        if name == "is_available":
            return lambda: False
        if name in ("inference_mode", "no_grad"):
            return lambda function=None: function or (lambda decorated: decorated)
        return StubClass(name, (), {}) if name in CLASSES else MagicMock(name=name)


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name.split(".")[0] in PACKAGES:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return StubModule(spec.name)

    def exec_module(self, module):
        pass


# Last, so that a package that is really installed wins.
sys.meta_path.append(Finder())
if isinstance(importlib.util.find_spec("torch").loader, Finder):
    # From 0.5, this extension links against libtorch.
    sys.modules["lmcache.lmcache_native"] = StubModule("lmcache.lmcache_native")
