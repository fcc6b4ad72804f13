"""Ferry in vLLM: `connector` for its blocks, `tier` for its offloading connector, and `loader` for its weights."""

import contextlib
import logging

from .._engine import fitting
from ..runtime import logger

# vLLM gives a handler only to its own loggers.
logger.parent = logging.getLogger("vllm")


def fitting_vllm() -> contextlib.AbstractContextManager[None]:
    import vllm

    return fitting("vLLM", vllm.__version__, ("0.32", "0.36"))


def register() -> None:
    """vLLM calls this in each of its processes, through the entry point vllm.general_plugins."""
    with fitting_vllm():
        from vllm.model_executor.model_loader import register_model_loader

        from .loader import FerryLoader

        register_model_loader("ferry")(FerryLoader)
