"""The keys of a running engine's chunks. They follow its weights and its LoRAs.

vLLM tells a connector neither when the weights change nor when a LoRA is loaded. All of that passes through the engine
core, in the scheduler's process, so this watches those of its methods.
"""

import copy
import inspect
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from fnmatch import fnmatchcase
from typing import Any

from vllm.v1.engine.core import EngineCore

from .._engine import intercept
from .._key_prefix import digest, key_prefix
from ..errors import FerryError
from ..runtime import logger
from . import model
from .loras import Cached, Loras

# The workers' methods that leave the weights as they are.
_HARMLESS_CALLS = (
    *("get_*", "has_*", "list_*", "save_*", "check_health", "compute_weight_checksums", "profile", "checkpoint_*"),
    *("*_weight_transfer_engine", "*_kv_cache_re*", "flush_aux_output", "synchronize_device", "update_max_model_len"),
    *("release_late_interaction_query_cache", "reset_*_cache", "execute_dummy_batch", "handle_ft_command"),
)


def from_callers(kind: type) -> Any:
    """The nearest variable of this type in the functions that led here, or None."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        for value in frame.f_locals.values():
            if isinstance(value, kind):
                return value
    return None


class RequestKeys:
    """The keys of one request, for as long as the weights and the LoRA are those that it began with."""

    def __init__(self, engine: "EngineKeys", lora: Future[Cached] | None, is_known: bool):
        self._engine, self._lora, self._updates, self._is_known = engine, lora, engine.updates, is_known

    def is_ready(self) -> bool:
        return self._lora is None or (self._lora.done() and self._engine.loras.is_settled())

    def names(self, hashes: Iterable[bytes]) -> list[str] | None:
        """None means that its chunks must be neither loaded nor stored."""
        engine = self._engine
        if not (self._is_known and self._updates == engine.updates and self.is_ready()):
            return None
        if self._lora is None:
            return [engine.prefix + each.hex() for each in hashes]
        identity = self._lora.result().identity
        return [engine.prefix + digest([identity, each.hex()]) for each in hashes] if identity else None


class EngineKeys:
    """Make it while vLLM makes its scheduler. `layout` is all else that decides a chunk's bytes."""

    def __init__(self, namespace: str, layout: Mapping[str, object]):
        if (core := from_callers(EngineCore)) is None:
            raise RuntimeError("Ferry was not called by vLLM's engine core")
        self.core, self._namespace, config = core, namespace, core.vllm_config
        # A reload changes the original, or not, depending on the executor.
        self._model = copy.copy(config.model_config)
        self._files: list[str] = []
        settings = {"engine": model.settings(config), "layout": layout}
        self.prefix = self._make_prefix(lambda: self._remember(model.files(config)), settings)
        self.updates, self._updates_at_version, self.loras = 0, 0, Loras()
        # The prefix is in use only if the weights are known, and vLLM's own caches hold no KV of other weights.
        self._are_weights_known, self._is_stopped = True, False
        self._has_kv, self._has_stale_kv = False, False
        for name in "collective_rpc", "sleep", "set_weight_version", "reset_prefix_cache", "add_lora", "remove_lora":
            intercept(core, name, getattr(self, f"_{name}"))

    def begin(self, request: Any) -> RequestKeys:
        """For each of vLLM's requests, before it is scheduled. None stands for one that is another engine's."""
        self._has_kv = True
        is_known = self._are_weights_known and not (self._is_stopped or self._has_stale_kv or request is None)
        self._has_stale_kv |= not self._are_weights_known
        lora = request and request.lora_request
        return RequestKeys(self, self.loras.on_request(lora) if lora else None, is_known)

    def close(self) -> None:
        self.loras.close()

    def _make_prefix(self, files: Callable[[], list[str]], settings: object) -> str:
        path, model_type = self._model.model, self._model.hf_config.model_type
        return key_prefix("vllm", path, model_type, files, settings, self._namespace)

    def _remember(self, files: list[str]) -> list[str]:
        self._files = files
        return files

    def _lose_weights(self) -> None:
        self.updates += 1
        self._are_weights_known, self._has_stale_kv = False, self._has_kv

    def _stop(self, cause: str) -> None:
        self._lose_weights()
        if not self._is_stopped:
            logger.warning("Ferry caches nothing until vLLM restarts, since it cannot tell the weights after %s", cause)
        self._is_stopped = True

    def _collective_rpc(
        self, call: Callable[[], Any], method: Any, args: Any = (), kwargs: Any = None, **_: Any
    ) -> Any:
        name = method if isinstance(method, str) else "a function that ran in the workers"
        kwargs = kwargs or {}
        if name == "reload_weights" and not args and kwargs.keys() <= {"weights_path"}:
            return self._reload(call, kwargs.get("weights_path"))
        if not any(fnmatchcase(name, pattern) for pattern in _HARMLESS_CALLS):
            self._stop(name)
        return call()

    def _reload(self, call: Callable[[], Any], path: str | None) -> Any:
        self._lose_weights()
        config, began = self.core.vllm_config, time.time()
        try:
            result = call()
        except BaseException:
            self._stop("a reload that failed")
            raise
        if path:
            self._model.model, self._model.model_weights, self._model.revision = path, "", None
        if config.speculative_config or self._is_stopped:
            self._stop("a reload beside a draft model")
            return result
        try:
            files = model.loaded(self._model, config.load_config, began)
        except (FerryError, OSError, ValueError) as error:
            self._stop(f"a reload: {error}")
            return result
        if files != self._files:
            # The new files may hold only some of the tensors, so the earlier ones still count.
            self.prefix = self._make_prefix(lambda: self._remember(files), self.prefix)
        self._are_weights_known = True
        if self._has_stale_kv:
            logger.warning("The weights were reloaded. Ferry waits for reset_prefix_cache(reset_connector=True)")
        return result

    def _sleep(self, call: Callable[[], Any], level: int = 1, **_: Any) -> Any:
        if level >= 2:
            logger.info("Sleep discards the weights. Ferry waits for reload_weights")
            self._lose_weights()
        return call()

    def _set_weight_version(self, call: Callable[[], Any], **_: Any) -> Any:
        # Without a reload of its own, it is the only sign of an update that went straight to the workers.
        if self.updates == self._updates_at_version:
            self._stop("a new weight version")
        self._updates_at_version = self.updates
        return call()

    def _reset_prefix_cache(self, call: Callable[[], Any], reset_connector: bool = False, **_: Any) -> Any:
        if (is_done := call()) and reset_connector:
            self._has_kv = self.core.scheduler.has_unfinished_requests()
            self._has_stale_kv = self._has_kv and not self._are_weights_known
            if not self._has_kv:
                self.loras.on_empty_caches()
        return is_done

    def _add_lora(self, call: Callable[[], Any], lora_request: Any) -> Any:
        began, result = time.time(), call()
        self.loras.on_load(lora_request, began)
        return result

    def _remove_lora(self, call: Callable[[], Any], lora_id: int) -> Any:
        self.loras.on_remove(lora_id)
        return call()
