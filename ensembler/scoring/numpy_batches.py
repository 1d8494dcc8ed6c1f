"""The NumPy backend, for small pools. `backend.py` selects it."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ensembler.data.pool import Array

_MAX_BATCH_VALUES = 2**15
"""Larger temporaries are mapped from the system on every call, which costs more than the arithmetic."""


class NumpyCandidateBatches:
    """`CandidateMapper` for a small pool, as one matrix with a row per candidate."""

    def __init__(self, values: Sequence[Array], flatten: Callable[[Array], Array]) -> None:
        self.matrix = np.array([flatten(candidate) for candidate in values], np.float32)

    def map_candidates(self, function: Callable[..., Any], *shared_args: Array, among: Array | None = None) -> Array:
        rows = self.matrix if among is None else self.matrix[among]
        args = [array.astype(np.float32) for array in shared_args]
        batch_size = max(1, _MAX_BATCH_VALUES // rows.shape[1])
        outputs = [function(rows[start : start + batch_size], *args) for start in range(0, len(rows), batch_size)]
        return np.concatenate(outputs, dtype=np.float64)
