"""Content hashes for cache keys."""

import hashlib
import inspect
import json
import secrets
import sys
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ensembler.errors import InputError

_DIGEST_LENGTH = 32
_UNHASHED_PACKAGES = ("ensembler", "ensembler_plugins", "keras", "pydantic", "tensorflow", "torch", "abc", "builtins")
"""Packages whose source is excluded from keys. A format version tracks changes to Ensembler's own code."""


def hash_bytes(data: bytes | memoryview) -> str:
    return hashlib.sha256(data).hexdigest()[:_DIGEST_LENGTH]


def hash_json(*parts: object) -> str:
    """`parts` must be JSON data, so that no key depends on the name or the `repr` of a class."""
    return hash_bytes(json.dumps(parts).encode())


def hash_array(array: NDArray[Any]) -> str:
    return hash_json(array.dtype.name, array.shape, hash_bytes(np.ascontiguousarray(array).tobytes()))


def hash_file(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:_DIGEST_LENGTH]
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


@cache
def hash_class_source(cls: type) -> str:
    """Hash the modules of `cls` and its base classes, so that editing a plugin invalidates its cache entries."""
    modules = sorted(
        {name for base in cls.__mro__ if (name := base.__module__).partition(".")[0] not in _UNHASHED_PACKAGES}
    )
    if not modules:  # A built-in component is identified by its registry name.
        return ""
    try:
        sources = [Path(inspect.getfile(sys.modules[name])).read_bytes() for name in modules]
        return hash_json(cls.__qualname__, *map(hash_bytes, sources))
    except (OSError, TypeError, KeyError):  # A class defined interactively has no source file to identify it.
        return secrets.token_hex()


def verify_saved_file(path: Path, digest: str, owner: str = "this run") -> None:
    """Raise `InputError` unless `hash_file(path)` is the `digest` that was saved with `owner`."""
    if hash_file(path) != digest:
        raise InputError(f"{path} is damaged, or is not the file that was saved with {owner}.")
