"""Finds the files that an engine loaded, and gives their identity."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from .errors import DeniedError, InvalidError, NotFoundError
from .fs import Fs
from .runtime import Runtime

_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".gguf")
# These cannot change the KV of given tokens, and one download of a model has them where another does not.
_IRRELEVANT = (
    *(".md", ".txt", ".pdf", ".png", ".jpg", ".jinja", ".gitattributes", "LICENSE", "NOTICE"),
    *("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json", "added_tokens.json"),
    *("special_tokens_map.json", "chat_template.json", "generation_config.json"),
)
# The load formats that take the weights from the model's own files.
_FROM_FILES = {
    *("auto", "hf", "pt", "safetensors", "fastsafetensors", "instanttensor", "npcache", "mistral", "gguf"),
    *("bitsandbytes", "layered", "sharded_state", "runai_streamer", "runai_streamer_sharded"),
}


class UnknownModelError(ValueError):
    """There is no telling which weights the engine has."""


def locate(name: str, revision: str | None = None, cache: str | None = None) -> str:
    """A path or a URL as it is, or the downloaded snapshot of a Hub id. It makes no request."""
    if "://" in name or os.path.exists(name := os.path.expanduser(name)):
        return name
    from huggingface_hub import snapshot_download

    try:
        return snapshot_download(name, revision=revision, cache_dir=cache, local_files_only=True, ignore_patterns="*")
    except (OSError, ValueError) as error:
        raise UnknownModelError(f"{name} is not a path, and is not in the Hugging Face cache") from error


def check_format(load_format: str) -> None:
    if load_format not in _FROM_FILES:
        raise UnknownModelError(f"the load format {load_format} does not take the weights from the model's files")


def weights_identity(
    name: str, revision: str | None = None, cache: str | None = None, since: float | None = None, **options: Any
) -> str:
    """`since` is a time before the engine began to load them. `options` are `runtime` and those of an Fs."""
    place = locate(name, revision, cache)
    path = Path(place.removeprefix("file://")).absolute()
    if path.is_dir() and not any(_weights(path)):
        raise UnknownModelError(f"{place} holds no weights")
    found = identity(place, **options)
    # A snapshot is named by its commit, and may have been downloaded during the start.
    if since is not None and place == name:
        changes = _local_changes(path, since) if path.exists() else _store_changes(place, since, **options)
        if changed := next(changes, None):
            raise ValueError(
                f"{changed} changed after the engine started, which may hold other weights: start it again"
            )
    return found


def config_identity(name: str, revision: str | None) -> str:
    """Of a model's code and configuration, for weights that come from elsewhere."""
    return identity(locate(name, revision), _WEIGHTS)


def identity(
    place: str, leave_out: tuple[str, ...] = (), runtime: Mapping[str, object] | None = None, **options: Any
) -> str:
    folder, name = os.path.split(os.path.abspath(place)) if os.path.isfile(place) else (place, "")
    exclude = [] if name else [f"*{ending}" for ending in _IRRELEVANT + leave_out]
    try:
        with Runtime(**runtime or {}) as own:
            return Fs(folder, runtime=own, **options).model_identity(name, exclude=exclude, timeout=None).check().text
    except (DeniedError, InvalidError, NotFoundError) as error:
        raise UnknownModelError(str(error)) from error


def _weights(folder: Path) -> Iterator[Path]:
    return (path for path in folder.rglob("*") if path.suffix in _WEIGHTS)


def _local_changes(path: Path, since: float) -> Iterator[object]:
    files = list(_weights(path)) if path.is_dir() else [path]
    yield from (file for file in files if file.stat().st_ctime > since)
    yield from (link for link in [*files, path, *path.parents] if link.is_symlink() and link.lstat().st_ctime > since)
    # A folder that was moved into place. A new file in it moves both of its times.
    if (status := path.stat()).st_ctime > max(since, status.st_mtime):
        yield path


def _store_changes(
    url: str, since: float, runtime: Mapping[str, object] | None = None, **options: Any
) -> Iterator[object]:
    with Runtime(**runtime or {}) as own:
        entries = list(Fs(url, runtime=own, **options).list(recursive=True))
    return (entry.name for entry in entries if entry.name.endswith(_WEIGHTS) and entry.modified_ms > since * 1000)
