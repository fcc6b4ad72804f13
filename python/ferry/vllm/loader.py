"""`--load-format ferry`: streams safetensors from any store, with no copy on disk."""

import re
from collections.abc import Iterator
from typing import Any

import torch
from vllm.model_executor.model_loader.base_loader import BaseModelLoader

from ..fs import Fs
from ..request import Request
from ..runtime import Runtime
from ..tensors import DTYPES, Tensors

_TORCH_DTYPES = {theirs: getattr(torch, name) for name, theirs in DTYPES.items() if hasattr(torch, name)}
# By URL. Unless it has one of its own, a draft model gets the load config of its target.
_models: dict[str, str] = {}


class FerryLoader(BaseModelLoader):
    """Its extra config has `url`, and may have `batch_bytes`, `include`, `runtime` and the options of an Fs."""

    def download_model(self, model_config: Any) -> None:
        """Nothing is kept on disk."""

    def load_weights(self, model: Any, model_config: Any) -> None:
        expected = {name for name, _ in model.named_parameters()}
        loaded = model.load_weights(self.get_all_weights(model_config, model))
        # vLLM's own loader makes this check too. A quantized model makes some parameters later.
        if loaded is not None and model_config.quantization is None and (missing := expected - loaded):
            raise ValueError(f"the model in the store has no weights for {', '.join(sorted(missing)[:5])}")

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, torch.Tensor]]:
        """While vLLM takes one batch, the next is fetched."""
        url, include, limit, options = source(self.load_config, model_config)
        if _models.setdefault(url, model_config.model) != model_config.model:
            raise ValueError(f"Ferry's url holds {_models[url]}: give {model_config.model} a draft_load_config")
        if getattr(model, "secondary_weights", ()):
            raise NotImplementedError("this model also takes weights from another, which Ferry's loader cannot")
        with Runtime(**options.pop("runtime", {})) as runtime:
            tensors = Tensors(Fs(url, runtime=runtime, **options), include=include)
            fetches = (_fetch(tensors, names) for names in _batches(tensors, limit))
            ahead = next(fetches, None)
            while ahead:
                (batch, request), ahead = ahead, next(fetches, None)
                request.check()
                yield from batch.items()


def source(load_config: Any, model_config: Any) -> tuple[str, object, int, dict[str, Any]]:
    """`url`, `include`, `batch_bytes`, and the other options."""
    options = dict(load_config.model_loader_extra_config or {})
    url, limit = options.pop("url", model_config.model), int(options.pop("batch_bytes", 1 << 30))
    return url, options.pop("include", None), limit, options


def _batches(tensors: Tensors, limit: int) -> Iterator[list[str]]:
    """Layer by layer, so that a layer that is quantized on loading need not wait for the others."""
    names, size = list[str](), 0
    for name in sorted(tensors, key=lambda name: re.sub(r"\d+", lambda digits: digits[0].zfill(9), name)):
        if names and size + tensors[name].size > limit:
            yield names
            names, size = [], 0
        names.append(name)
        size += tensors[name].size
    yield names


def _fetch(tensors: Tensors, names: list[str]) -> tuple[dict[str, torch.Tensor], Request]:
    def allocate(name: str) -> torch.Tensor:
        dtype, shape = tensors[name].dtype, tensors[name].array_shape
        if dtype not in _TORCH_DTYPES:
            raise TypeError(f"{name} is {dtype}, which this PyTorch does not have")
        return torch.empty(shape, dtype=_TORCH_DTYPES[dtype], device="cpu")

    batch = {name: allocate(name) for name in names}
    return batch, tensors.load(batch)
