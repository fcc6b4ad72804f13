"""The start of an engine's keys, which stands for all that its KV depends on besides the prompt.

A setting counts unless it is known to be harmless, so one that is new costs at worst a miss.
"""

import dataclasses
import enum
import hashlib
import json
import os
import re
from collections.abc import Callable, Collection, Mapping, Set
from fnmatch import fnmatchcase
from typing import Any

from ._model_files import UnknownModelError, identity
from .runtime import logger

# Where a Hugging Face configuration came from.
_ORIGIN = ("_name_or_path", "name_or_path", "_commit_hash")
_HARMLESS_VARIABLE = re.compile(
    r"_(ADDR|HOST|IP|PORT|PORTS|URL|ENDPOINT|RANK|ID|IDENT|DIR|FOLDER|ROOT|PATH|LOG|LOGGING|TIMEOUT|API_KEY|BIND)(_|$)"
)


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def key_prefix(
    engine: str, path: str, model_type: str, files: Callable[[], list[str]], settings: object, namespace: str
) -> str:
    """`files` gives the identity of the weights, and then of any other files. The 2 is the version of this scheme."""
    try:
        identities = files()
    except UnknownModelError as error:
        if not namespace:
            advice = 'set "namespace" to text that names these weights and no others'
            raise UnknownModelError(f"Ferry cannot tell what the model {path} is: {error}; {advice}") from error
        logger.warning("The namespace stands in for the weights, and must change when they do: %s", error)
        identities = [digest(namespace)]
    name = f"{re.sub(r'[^A-Za-z0-9_-]', '_', model_type)[:64] or 'model'}-{identities[0][:16]}"
    facts = {"files": identities, "namespace": namespace, "settings": settings}
    whole = digest(facts)[:32]
    logger.info("Ferry keeps the KV of %s as %s, with the settings %s", path, name, whole)
    logger.debug("The settings %s are %s", whole, json.dumps(facts, sort_keys=True))
    return f"{name}@{engine}2-{whole}@"


def relevant(fields: Mapping[str, Any], harmless: Collection[str]) -> dict[str, object]:
    """As JSON, less the fields that match a pattern, here and in nested dataclasses. A file counts by content."""

    def plain(value: Any) -> object:
        if isinstance(value, enum.Enum):
            return value.name
        if value is None or isinstance(value, bool | int | float | str):
            return value
        if isinstance(value, type) or callable(value) and hasattr(value, "__qualname__"):
            return f"{value.__module__}.{value.__qualname__}"
        if hasattr(value, "to_dict"):
            return plain(value.to_dict())
        if dataclasses.is_dataclass(value):
            return relevant(
                {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}, harmless
            )
        if isinstance(value, Mapping):
            return {str(name): plain(each) for name, each in value.items() if name not in _ORIGIN}
        if isinstance(value, Set):
            return sorted(map(plain, value), key=str)
        return list(map(plain, value)) if isinstance(value, list | tuple) else str(value)

    def is_file(name: str, value: object) -> bool:
        return name.endswith(("_path", "_file")) and isinstance(value, str) and os.path.isfile(value)

    return {
        name: identity(value) if is_file(name, value) else plain(value)
        for name, value in fields.items()
        if not any(fnmatchcase(name, pattern) for pattern in harmless)
    }


def variables(*prefixes: str, harmless: Collection[str] = ()) -> dict[str, str]:
    """The engine's environment variables, less those that say where or who it is."""
    names = (name for name in os.environ if name.startswith(prefixes) and name not in harmless)
    return {name: os.environ[name] for name in names if not _HARMLESS_VARIABLE.search(name)}
