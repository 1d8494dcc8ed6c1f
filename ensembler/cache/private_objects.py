"""A cache of pickles, for compiled networks. Reading one runs code, so only the user may write to the directory."""

import os
import pickle
import secrets
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any
from zlib import crc32

from ensembler.cache.directory import evict_lru_files, get_private_cache_directory, mark_as_used

_CHECKSUM_BYTES = 4


def _get_entry_path(key: str) -> Path | None:
    directory = get_private_cache_directory("networks")
    return directory and directory / f"{key}.pickle"


def _compute_checksum(content: bytes) -> bytes:
    return crc32(content).to_bytes(_CHECKSUM_BYTES)


def read_object(key: str) -> Any:
    """Return the object that is stored under `key`, or None if it is missing or damaged."""
    if path := _get_entry_path(key):
        with suppress(OSError), path.open("rb", buffering=0) as file:
            if file.read(_CHECKSUM_BYTES) == _compute_checksum(content := file.readall()):
                mark_as_used(path)
                return pickle.loads(content)
    return None


def write_object(key: str, value: object) -> None:
    """Store `value` atomically. A disabled, read-only or full cache is not an error."""
    if (path := _get_entry_path(key)) is None:
        return
    content = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    evict_lru_files(path.parent, "*.*", len(content))
    temporary_path = path.with_suffix(f".{secrets.token_hex(4)}-part")
    with suppress(OSError):
        try:
            with open(temporary_path, "wb", opener=partial(os.open, mode=0o600)) as file:
                file.writelines([_compute_checksum(content), content])
            temporary_path.replace(path)
        finally:
            temporary_path.unlink(missing_ok=True)
