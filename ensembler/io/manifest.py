"""The SHA-256 digests that a directory's JSON record keeps of itself and of the other files."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ensembler.errors import InputError

DIGESTS_KEY = "digests"
_FORMAT_1_KEYS = {
    "result.json": {"metric", "search_score", "members", "tree", "layout", "space", "finish", "knots", "files"},
    "embeddings.json": {"rows", "widths", "candidates", "notes", "ids", "test_ids", "files"},
}
"""Version 0.1.0 recorded no digests, so its records are recognized by their keys."""


def compute_file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _compute_record_digest(record: Mapping[str, Any], file_digests: Mapping[str, str]) -> str:
    """Hash the parsed values, so that indentation and line endings do not matter. The order of keys does."""
    return hashlib.sha256(json.dumps([record, file_digests]).encode()).hexdigest()


def add_digests(record_name: str, content: bytes, file_digests: Mapping[str, str]) -> bytes:
    """Return the JSON object `content` with the key `digests`, which lists `record_name` after `file_digests`."""
    record = json.loads(content)
    digests = {**file_digests, record_name: _compute_record_digest(record, file_digests)}
    return json.dumps(record | {DIGESTS_KEY: digests}, indent=1, ensure_ascii=False).encode() + b"\n"


def split_digests(path: Path, stored: Any) -> tuple[dict[str, Any], dict[str, str] | None]:
    """Split the parsed JSON of `path` into the record and the other files' digests, which 0.1.0 has as None.

    Raises `InputError` unless Ensembler wrote the record and it is unchanged.
    """
    record = dict(stored) if isinstance(stored, dict) else {}
    digests = record.pop(DIGESTS_KEY, None)
    if digests is None and record.get("format") == 1 and _FORMAT_1_KEYS[path.name] <= record.keys():
        return record, None
    if not isinstance(digests, dict):
        raise InputError(f"{path} is damaged, or was not written by Ensembler: it has no {DIGESTS_KEY!r}.")
    file_digests = {name: digest for name, digest in digests.items() if name != path.name}
    if digests.get(path.name) != _compute_record_digest(record, file_digests):
        raise _create_mismatch_error(path)
    return record, file_digests


def verify_file(path: Path, expected_digest: str | None) -> None:
    if not path.is_file():
        raise InputError(f"{path} is missing, and the run cannot predict without it.")
    if compute_file_digest(path) != expected_digest:
        raise _create_mismatch_error(path)


def _create_mismatch_error(path: Path) -> InputError:
    return InputError(
        f"{path} is damaged or was edited: its SHA-256 digest is not the one recorded when it was saved. "
        "Restore the original file, or repeat the run."
    )
