"""Which LoRA a request's KV is made with.

vLLM knows one only by its name and path. Its workers read the files once, or again after an eviction, and its own
caches keep what an earlier LoRA of that name made. So a LoRA has an identity only while both agree with its files.
"""

import functools
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from .._model_files import weights_identity
from ..errors import FerryError
from ..runtime import logger


@dataclass(eq=False)
class Cached:
    """What made the KV that vLLM keeps under a name and path. None is a mixture, or is unknown."""

    identity: str | None


@dataclass
class _Loaded:
    """What the workers hold under a number, and the KV that has been made with it."""

    identity: str | None
    made: set[Cached] = field(default_factory=set)


class Loras:
    """No call waits. One thread reads the files and keeps the records, in the order of the calls."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "ferry-lora")
        self._cached: dict[tuple[str, str], Cached] = {}
        self._loaded: dict[int, _Loaded] = {}
        self._last_load = self._thread.submit(lambda: None)

    def is_settled(self) -> bool:
        return self._last_load.done()

    def on_request(self, lora: Any) -> Future[Cached]:
        return self._thread.submit(self._use, lora)

    def on_load(self, lora: Any, began: float) -> None:
        self._last_load = self._thread.submit(self._load, lora, began)

    def on_remove(self, number: int) -> None:
        self._thread.submit(self._loaded.pop, number, None)

    def on_empty_caches(self) -> None:
        self._thread.submit(self._forget_kv)

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _use(self, lora: Any) -> Cached:
        now = _read(lora)
        loaded = self._check(lora, now)
        cached = self._cached.setdefault((lora.lora_name, lora.lora_path), Cached(now))
        loaded.made.add(cached)
        if cached.identity != loaded.identity:
            _spoil(cached, lora)
        return cached

    def _load(self, lora: Any, began: float) -> None:
        now = _read(lora, began)
        loaded = self._check(lora, now)
        if lora.load_inplace:
            loaded.identity = now

    def _forget_kv(self) -> None:
        self._cached.clear()
        for loaded in self._loaded.values():
            loaded.made.clear()

    def _check(self, lora: Any, now: str | None) -> _Loaded:
        loaded = self._loaded.setdefault(lora.lora_int_id, _Loaded(now))
        if loaded.identity != now:
            loaded.identity = None
            while loaded.made:
                _spoil(loaded.made.pop(), lora)
        return loaded


def _read(lora: Any, since: float | None = None) -> str | None:
    try:
        return f"{weights_identity(lora.lora_path, since=since)} {lora.is_3d_lora_weight}"
    except (FerryError, OSError, ValueError) as error:
        _warn_once(f"Ferry does not cache the LoRA {lora.lora_name}: {error}")
        return None


@functools.lru_cache
def _warn_once(text: str) -> None:
    logger.warning("%s", text)


def _spoil(cached: Cached, lora: Any) -> None:
    cached.identity = None
    _warn_once(
        f"The LoRA {lora.lora_name} has changed, and vLLM may hold the old one or its KV. Ferry caches it again "
        "after a load from a new path, or a load and then reset_prefix_cache(reset_connector=True)"
    )
