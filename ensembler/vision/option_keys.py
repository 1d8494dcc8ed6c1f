"""Cache keys for a component's options: their values, and the contents of the files that they name."""

import os
from collections.abc import Collection, Mapping
from dataclasses import fields, is_dataclass
from glob import glob
from pathlib import Path
from typing import Any, get_args

import numpy as np
from pydantic import BaseModel
from pydantic_core import to_jsonable_python

from ensembler.data.options import Location
from ensembler.utils import hashing

_LOCATION_VALIDATOR = get_args(Location)[-1]


def _contains_location(annotation: Any, visited: tuple[type, ...] = ()) -> bool:
    """Whether `Location` occurs in `annotation`, also inside a dataclass, a named tuple or a typed dict."""
    if annotation is _LOCATION_VALIDATOR:
        return True
    children = get_args(annotation)
    if isinstance(annotation, type) and not issubclass(annotation, BaseModel) and annotation not in visited:
        children, visited = tuple(getattr(annotation, "__annotations__", {}).values()), (*visited, annotation)
    # A postponed annotation is a string, or a `ForwardRef` that holds one.
    source = getattr(annotation, "__forward_arg__", annotation)
    if isinstance(source, str):
        return "Location" in source
    return any(_contains_location(child, visited) for child in children)


def _encode_fields(model: BaseModel, paths: list[str], exclude: Collection[str] = ()) -> dict[str, Any]:
    locations = {
        name
        for name, field in type(model).model_fields.items()
        if any(map(_contains_location, (field.annotation, *field.metadata)))
    }
    return {name: _encode_value(value, name in locations, paths) for name, value in model if name not in exclude}


def _encode_value(value: Any, is_location: bool, paths: list[str]) -> Any:
    """Return `value` as JSON data, and append each path in it to `paths`."""
    if isinstance(value, os.PathLike):
        value, is_location = os.fspath(value), True
    if isinstance(value, str):
        if not (value and (is_location or os.path.isfile(value))):  # noqa: PTH113 (`Path` raises on long text)
            return value
        paths.append(value)
        return ["path", Path(value).suffix] if Path(value).is_absolute() and Path(value).exists() else value
    if isinstance(value, BaseModel):
        return [
            getattr(type(value), "name", None),
            hashing.hash_class_source(type(value)),
            _encode_fields(value, paths),
        ]
    if is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in fields(value)}
    if isinstance(value, Mapping):
        return [_encode_value(item, is_location, paths) for item in value.items()]
    if isinstance(value, set | frozenset):
        value = sorted(value, key=str)
    if isinstance(value, list | tuple):
        return [_encode_value(item, is_location, paths) for item in value]
    if isinstance(value, np.ndarray):
        return hashing.hash_array(value)
    return to_jsonable_python(value, bytes_mode="hex", fallback=repr)


def _hash_path(path: Path, ancestors: tuple[Path, ...] = ()) -> str | None:
    """Hash a file's content, or a directory's names and contents. Symbolic links are followed, except into cycles."""
    if path.is_file():
        return hashing.hash_file(path)
    if not path.is_dir() or (resolved := path.resolve()) in ancestors:
        return None
    children = (child for child in sorted(path.iterdir()) if child.name != "__pycache__")
    return hashing.hash_json(*((child.name, _hash_path(child, (*ancestors, resolved))) for child in children))


def _hash_location(location: str) -> str | None:
    """A location that does not exist is treated as a glob."""
    if (path := Path(location).expanduser()).exists():
        return _hash_path(path)
    matches = map(Path, sorted(glob(str(path), recursive=True)))  # noqa: PTH207
    return hashing.hash_json(*((match.name, _hash_path(match)) for match in matches))


def hash_option_values(options: BaseModel, exclude: Collection[str] = ()) -> str:
    """Hash the options' values. Existing absolute paths are omitted, so that moving a file does not change the key."""
    return hashing.hash_json(_encode_fields(options, [], exclude))


def hash_option_files(options: BaseModel, exclude: Collection[str] = ()) -> str:
    """Hash the contents of every file, directory and glob that the options name, at any depth."""
    paths: list[str] = []
    _encode_fields(options, paths, exclude)
    return hashing.hash_json(*map(_hash_location, paths))
