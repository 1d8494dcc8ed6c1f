"""The `Sweep` base class, which scores many trial blends at once."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from ensembler.data.pool import Array
from ensembler.runtime.threads import map_in_threads

MIN_CENTERING_RATIO = 200
"""Candidates are centered if their values exceed their median difference by this factor."""
CENTERING_SAMPLE_CANDIDATES, CENTERING_SAMPLE_ROWS = 8, 1000
DISTANCE_REGULARIZATION = 1e-4
"""The fraction of the median squared distance that is added to each, so that near-duplicates do not rank first."""


@dataclass(frozen=True)
class Trials:
    """The blends `(1 - weight) * blend + weight * candidate` that one greedy step compares.

    Attributes:
        blend: The current predictions, shaped as in `Pool`.
        sample_weight: Sample weights `(rows,)`.
        weights: The blend weights to try, `(weights,)`: `step, 2 * step, ...`, at most 1. If the sweep
            `supports_negative_weights`, `-step, -2 * step, ...` may be interleaved with them.
        is_allowed: The mask `(candidates,)` of selectable candidates. The scores of the others are ignored.
        score: The exact score of `blend`, with which a sweep can remove the bias of its estimates.
        screen: Whether a sweep may skip trials that are unlikely to be best. If None, only in a large pool.
    """

    blend: Array
    sample_weight: Array
    weights: Array
    is_allowed: Array
    score: float | None = None
    screen: bool | None = None


@dataclass(frozen=True)
class Estimates:
    """Approximate scores from a sweep.

    Attributes:
        scores: Scores in the metric's units and sign. NaN marks a skipped trial.
        error: The approximate maximum absolute error of `scores`.
        is_screened: Whether trials were skipped heuristically.
    """

    scores: Array
    error: float
    is_screened: bool = False


RowSummary: TypeAlias = Callable[[Array, Array], Estimates]
"""Maps a blend's coefficients `(candidates,)` and `Trials.weights` to float64 scores `(candidates, weights)`."""


@dataclass(frozen=True)
class DeviceKernel:
    """A sweep as functions that JAX can trace, for the compiled loop on an accelerator.

    The loop also traces `Metric.score` in float64, which must then be exact.

    Attributes:
        prepare_pool: `(pool, *args) -> prepared_pool`, where `pool` stacks the candidates.
        estimate_trials: `(prepared_pool, blend, encoded_weights, weights, *args) -> (scores, error)`; see `Estimates`.
        encode_weights: Converts sample weights to `encoded_weights`, on the host. It must not reference the sweep.
        args: Arrays that all calls share, such as the labels.
    """

    prepare_pool: Callable[..., Any]
    estimate_trials: Callable[..., tuple[Any, Any]]
    encode_weights: Callable[[Array], Array]
    args: tuple[Any, ...]


class Sweep(ABC):
    """A pool preprocessed to score many blends with one metric. `Metric.sweep` returns one.

    One instance serves every fold and bootstrap resample, because those differ only in their sample weights.
    A sweep may compute in float32 on any device. The search rescores the best trials in float64 on the host,
    and breaks ties there, so that all devices select the same members.
    """

    is_on_host = False
    """Whether all its work so far was in NumPy, regardless of JAX's device."""
    supports_negative_weights = False
    """Whether `Trials.weights` may be negative. If not, such a search uses the default sweep."""

    @abstractmethod
    def score_candidates(self, sample_weight: Array) -> Estimates:
        """Estimate each candidate's score, `(candidates,)`, with `sample_weight` `(rows,)`."""

    @abstractmethod
    def score_trials(self, trials: Trials) -> Estimates:
        """Estimate each trial's score, `(candidates, weights)`."""

    def score_candidate_batch(self, sample_weights: Sequence[Array]) -> list[Estimates]:
        """Return `score_candidates` for several searches. Override it to share one pass over the pool."""
        return list(map(self.score_candidates, sample_weights))

    def score_trial_batch(self, batch: Sequence[Trials]) -> Iterable[Estimates]:
        """Return `score_trials` for several searches. Override it to share one pass over the pool."""
        return map(self.score_trials, batch)

    def summarize_rows(self, sample_weights: Sequence[Array]) -> list[RowSummary] | None:
        """Return sufficient statistics for each search, or None if there are none or passes over the pool cost less."""
        return None

    def make_device_kernel(self) -> DeviceKernel | None:
        """Return the form that lets whole searches run on an accelerator, or None to call it once per step."""
        return None

    def compute_directional_derivatives(self, blend: Array, sample_weight: Array) -> tuple[Array, Array] | None:
        """For a smooth metric, return two arrays `(candidates,)`; otherwise None.

        They hold the derivative of the score along `candidate - blend`, and that vector's weighted mean square.
        """
        return None


class BatchSweep(Sweep):
    """A sweep that scores the candidates for all searches in one pass."""

    @abstractmethod
    def score_candidate_batch(self, sample_weights: Sequence[Array]) -> list[Estimates]: ...

    def score_candidates(self, sample_weight: Array) -> Estimates:
        return self.score_candidate_batch([sample_weight])[0]


def compute_candidate_means(
    values: Sequence[Array], score_elements: Callable[[Array], Array], element_weights: Sequence[Array]
) -> Array:
    """Return the mean of `score_elements(candidate)` under each of `element_weights`, `(searches, candidates)`."""
    weights = np.array([vector / vector.sum() for vector in element_weights])
    return np.transpose(map_in_threads(lambda index: weights @ score_elements(values[index]), range(len(values))))


def find_centering_offset(values: Sequence[Array]) -> Array | None:
    """Return the first candidate if the others are so close to it that float32 should store only the differences."""
    first = np.asarray(values[0], np.float64)
    stride = len(first) // CENTERING_SAMPLE_ROWS + 1
    sample = np.array([values[index][::stride] for index in range(min(CENTERING_SAMPLE_CANDIDATES, len(values)))])
    return first if np.abs(sample[0]).mean() > MIN_CENTERING_RATIO * np.median(np.abs(sample - sample[0])) else None


def estimate_normalized_gain(derivatives: Array, squared_distances: Array) -> Array:
    """Return the signed square root of each candidate's gain, up to a factor, for an isotropic quadratic score."""
    return derivatives / np.sqrt(squared_distances + DISTANCE_REGULARIZATION * np.median(squared_distances) + 1e-30)


def broadcast_sample_weights(sample_weight: Array, shape: tuple[int, ...]) -> Array:
    """Broadcast `sample_weight` `(rows,)` to `shape`, normalized to sum to 1."""
    per_row = sample_weight.reshape(-1, *[1] * (len(shape) - 1))
    return np.broadcast_to(per_row / (sample_weight.sum() * np.prod(shape[1:])), shape)
