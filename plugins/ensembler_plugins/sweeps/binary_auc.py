"""Binary AUC from histograms, in NumPy. One histogram serves a batch of trials, with a range of bins for each.

The bit pattern of a positive float is about linear in its logarithm, so the leading bits of the odds `p / (1 - p)`
index bins that are evenly spaced in logits.
"""

from collections.abc import Callable, Sequence
from functools import cached_property

import numpy as np

from ensembler import Estimates, Trials
from ensembler.extend import Array, JitSweep, map_in_threads, should_use_numpy

_MAX_LOG2_ODDS = 20
_MAX_BATCH_ELEMENTS = 2**15
"""The total of rows or bins in one batch of trials, chosen to fit the CPU cache."""
_MAX_NUMPY_TRIAL_ROWS = 10_000
"""With more rows, screening trials by the gradient is faster, and that needs JAX."""
_SCREENING_MANTISSA_BITS, _EXACT_MANTISSA_BITS = 5, 8
"""The bin resolution. Screening only ranks its trials, so it needs less."""
_FLOAT32_EXPONENT_BIAS, _FLOAT32_MANTISSA_BITS = 127, 23


class BinaryAucSweep(JitSweep):
    """Scores candidates in NumPy, and also the trials of a small pool."""

    supports_negative_weights = False

    @cached_property
    def value_range(self) -> tuple[float, float]:
        return min(map(np.min, self.values)), max(map(np.max, self.values))

    @cached_property
    def scaled_pool(self) -> Array:
        return _scale_to_unit_interval(np.array(self.values, np.float64), *self.value_range)

    @property
    def _uses_numpy_trials(self) -> bool:
        return len(self.y_true) <= _MAX_NUMPY_TRIAL_ROWS and should_use_numpy(self.values)

    def score_candidate_batch(self, sample_weights: Sequence[Array]) -> list[Estimates]:
        bin_count = _count_bins(_EXACT_MANTISSA_BITS)
        class_offsets = self.y_true.astype(np.intp) * bin_count

        def score_candidate(index: int) -> Array:
            y_pred = self.values[index]
            bin_indices = _find_bins(_scale_to_unit_interval(y_pred, y_pred.min(), y_pred.max()), _EXACT_MANTISSA_BITS)
            bin_indices = bin_indices + class_offsets
            counts = np.array([np.bincount(bin_indices, weights, 2 * bin_count) for weights in sample_weights])
            return _count_ordered_pairs(counts.reshape(-1, 2, bin_count))

        value_count = len(self.values) * len(self.y_true)
        pair_counts = np.transpose(map_in_threads(score_candidate, range(len(self.values)), value_count))
        return [
            Estimates(
                counts / _count_pairs(self.y_true, weights),
                self.metric.get_estimate_tolerance(1, int(np.count_nonzero(weights))),
            )
            for counts, weights in zip(pair_counts, sample_weights, strict=True)
        ]

    def compute_directional_derivatives(self, blend: Array, sample_weight: Array) -> tuple[Array, Array] | None:
        return None if self._uses_numpy_trials else super().compute_directional_derivatives(blend, sample_weight)

    def make_trial_scorer(self, trials: Trials) -> Callable[[Array, Array], Array]:
        if not self._uses_numpy_trials:
            return super().make_trial_scorer(trials)
        rows = np.flatnonzero(trials.sample_weight)
        y_true, sample_weight = self.y_true[rows], trials.sample_weight[rows]
        blend = _scale_to_unit_interval(trials.blend[rows], *self.value_range)
        directions, pair_count = self.scaled_pool.take(rows, axis=1) - blend, _count_pairs(y_true, sample_weight)
        bit_count = _SCREENING_MANTISSA_BITS if trials.screen else _EXACT_MANTISSA_BITS
        bin_count = _count_bins(bit_count)
        batch_size = max(1, _MAX_BATCH_ELEMENTS // max(len(y_true), 2 * bin_count))
        bin_offsets = (2 * np.arange(batch_size)[:, None] + y_true) * bin_count
        tiled_weights = np.tile(sample_weight, batch_size)

        def score_batch(candidates: Array, weights: Array) -> Array:
            y_pred, trial_count = directions[candidates] * weights[:, None] + blend, len(weights)
            bin_indices = (_find_bins(y_pred, bit_count) + bin_offsets[:trial_count]).ravel()
            counts = np.bincount(bin_indices, tiled_weights[: len(bin_indices)], 2 * bin_count * trial_count)
            return _count_ordered_pairs(counts.reshape(trial_count, 2, bin_count)) / pair_count

        def score_in_batches(candidates: Array, weights: Array) -> Array:
            spans = (slice(start, start + batch_size) for start in range(0, len(weights), batch_size))
            return np.concatenate([score_batch(candidates[span], weights[span].astype(np.float32)) for span in spans])

        return score_in_batches


def _scale_to_unit_interval(y_pred: Array, low: float, high: float) -> Array:
    padding = 2.0 ** (1 - _MAX_LOG2_ODDS)
    scaled = np.clip((y_pred - np.float64(low)) / (np.float64(high) - low or 1), 0, 1)
    return (padding + scaled * (1 - 2 * padding)).astype(np.float32)


def _count_bins(bit_count: int) -> int:
    return 2 * _MAX_LOG2_ODDS << bit_count


def _find_bins(scaled: Array, bit_count: int) -> Array:
    first_bin = _FLOAT32_EXPONENT_BIAS - _MAX_LOG2_ODDS << bit_count
    return ((scaled / (1 - scaled)).view(np.int32) >> _FLOAT32_MANTISSA_BITS - bit_count) - first_bin


def _count_pairs(y_true: Array, sample_weight: Array) -> float:
    return float(np.bincount(y_true, sample_weight, 2).prod())


def _count_ordered_pairs(counts: Array) -> Array:
    """From histograms `(trials, 2, bins)`, count the positives that rank above a negative. A tie counts as half."""
    return np.einsum("tb,tb->t", counts[:, 1], counts[:, 0].cumsum(axis=1) - counts[:, 0] / 2)
