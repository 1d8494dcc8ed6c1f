"""The block bootstrap of a gain in score."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ensembler.data.pool import Array
from ensembler.runtime.threads import map_in_threads

MAX_RESAMPLING_BLOCKS = 2000
"""More rows or groups than this are resampled in random blocks, which is faster and has the same variance."""
MIN_THREADED_SECONDS = 1e-3
"""A faster resample is scored from sums over the blocks, in operations that are too short for threads."""
MIN_SCORED_FRACTION = 0.25
"""A standard error needs a finite score on at least this fraction of the resamples."""


class StandardError(NamedTuple):
    value: float
    degrees_of_freedom: int


def compute_standard_error(
    compute_gain: Callable[[Array], float],
    block_count: int,
    sample_count: int,
    rng: np.random.Generator,
    is_thread_safe: bool = False,
) -> StandardError | None:
    """Return the bootstrap standard error of `compute_gain`, which takes the multiplicity of each block.

    Returns None for one block, or if few resamples have a score.
    """
    resamples = [
        np.bincount(draws, minlength=block_count).astype(np.float64)
        for draws in rng.integers(block_count, size=(sample_count, block_count))
    ]
    start_time, first_gain = time.perf_counter(), compute_gain(resamples[0])
    is_slow = time.perf_counter() - start_time > MIN_THREADED_SECONDS
    gains = np.array(
        [first_gain, *(map_in_threads if is_thread_safe and is_slow else map)(compute_gain, resamples[1:])]
    )
    gains = gains[np.isfinite(gains)]
    if block_count < 2 or len(gains) < MIN_SCORED_FRACTION * sample_count:
        return None
    value = gains.std(ddof=1) * np.sqrt(block_count / (block_count - 1))
    return StandardError(float(value), min(block_count, len(gains)) - 1)
