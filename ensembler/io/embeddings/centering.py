"""Features far from zero, such as timestamps, which float32 would round away unless they are centered first."""

from collections.abc import Mapping

import numpy as np

from ensembler.data.pool import Array

MAX_OFFSET_TO_RANGE = 64
"""A feature is centered if its distance from zero is more than this many times its range."""
OFFSET_SAMPLE_ROWS = 64


def find_feature_offsets(values: Array) -> dict[int, float]:
    """By column index, the value to subtract from each feature of `values` `(rows, width)` that is far from zero."""
    columns = np.arange(values.shape[1])
    for rows in (values[:: len(values) // OFFSET_SAMPLE_ROWS or 1], values):
        block = rows[:, columns].astype(np.float64)
        with np.errstate(all="ignore"):
            low, high = block.min(axis=0), block.max(axis=0)
            is_far = (np.abs(low) > 1) & (np.abs(low) > MAX_OFFSET_TO_RANGE * (high - low))
        columns, offsets = columns[is_far], low[is_far]
    return dict(zip(columns.tolist(), offsets.tolist(), strict=True))


def expand_offsets(offsets: Mapping[int, float], width: int) -> Array:
    dense = np.zeros(width)
    dense[list(offsets)] = list(offsets.values())
    return dense


def center_features(values: Array, offsets: Mapping[int, float]) -> Array:
    """`values` itself if there are no `offsets`, and otherwise a centered float64 copy."""
    return values - expand_offsets(offsets, values.shape[1])[None] if offsets else values
