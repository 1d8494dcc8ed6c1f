"""Finds identical candidates without another pass over the pool."""

import hashlib
import zlib
from collections import Counter
from collections.abc import Callable, Mapping

import numpy as np

from ensembler.data.pool import Array
from ensembler.utils.messages import format_list

_FINGERPRINT_ROW_COUNT = 16


def _to_canonical_bytes(values: Array) -> memoryview:
    """Return the same bytes for equal values, regardless of dtype, memory order and the sign of zero."""
    return np.add(values, 0.0, dtype=np.float64, order="C").data


def compute_fingerprint(values: Array) -> int:
    """Hash evenly spaced rows of `values`."""
    return zlib.crc32(_to_canonical_bytes(values[:: len(values) // _FINGERPRINT_ROW_COUNT | 1]))


def find_duplicate_candidates(fingerprints: Mapping[str, int], load_values: Callable[[str], Array]) -> dict[str, str]:
    """Map each duplicate to the first equal candidate. Only candidates that share a fingerprint are loaded."""
    counts, duplicates = Counter(fingerprints.values()), {}
    name_by_digest: dict[bytes, str] = {}
    for name in (name for name, fingerprint in fingerprints.items() if counts[fingerprint] > 1):
        if (
            original := name_by_digest.setdefault(hashlib.sha256(_to_canonical_bytes(load_values(name))).digest(), name)
        ) != name:
            duplicates[name] = original
    return duplicates


def describe_duplicates(duplicates: Mapping[str, str]) -> list[str]:
    pairs = [f"{duplicate} = {original}" for duplicate, original in duplicates.items()]
    return [f"Identical, so counted once: {format_list(pairs)}."] if pairs else []
