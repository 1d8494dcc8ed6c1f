"""Squared error at every blend weight, in float64.

Coefficients sum to 1, so a blend's residual is the same blend of the candidates' residuals. With the blend's residual
`b` and a candidate's `r`, the mean of `((1 - weight) * b + weight * r)**2` needs only the means of `b * b`, `b * r` and
`r * r`. They come from the Gram matrix of the residuals, or else from one pass over the pool for all searches.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ensembler import Estimates, Trials
from ensembler.extend import Array, BatchSweep, IdentityCache, RowSummary, broadcast_sample_weights, map_in_threads

_RELATIVE_ERROR = 4e-15
"""Bounds the rounding error of a mean, relative to the mean magnitude of its terms."""
_BLOCK_VALUES = 2**20
_MIN_GRAM_BLOCK_ELEMENTS = 4096
_GRAM_PARTITION_COUNT = 8
"""The partial sums of a Gram matrix. The count is fixed, so that rounding does not depend on the machine."""
_MAX_GRAM_VALUES = 2**25
_EXPECTED_STEP_COUNT = 20
_RESIDUAL_COST, _BLEND_UPDATE_COST = 45, 450
"""The time to read one residual, and to update and score one blended value, in BLAS floating-point operations."""


class SquaredErrorSweep(BatchSweep):
    """Computes `score_from_mse(mse, sample_weight)`, against a `target` with the shape of a candidate."""

    is_on_host = True
    supports_negative_weights = True

    def __init__(self, values: Sequence[Array], target: Array, score_from_mse: Callable[[Array, Array], Array]) -> None:
        self.values, self.target, self._score_from_mse = values, np.asarray(target, np.float64), score_from_mse
        self._gram_matrices: IdentityCache[Array, Array] = IdentityCache()
        self._candidate_errors: IdentityCache[Array, Array] = IdentityCache()

    def score_trials(self, trials: Trials) -> Estimates:
        return self.score_trial_batch([trials])[0]

    def score_candidate_batch(self, sample_weights: Sequence[Array]) -> list[Estimates]:
        pairs = zip(self._get_candidate_errors(sample_weights), sample_weights, strict=True)
        return [self._make_estimates(errors, errors.min(), sample_weight) for errors, sample_weight in pairs]

    def score_trial_batch(self, batch: Sequence[Trials]) -> list[Estimates]:
        gradients, blend_errors = np.empty((len(batch), self.target.size)), []
        for gradient, trials in zip(gradients, batch, strict=True):
            residual = trials.blend - self.target
            gradient[:] = (broadcast_sample_weights(trials.sample_weight, residual.shape) * residual).ravel()
            blend_errors.append(float(gradient @ residual.ravel()))
        products = self._map_candidate_blocks(lambda residuals: residuals @ gradients.T)
        candidate_errors = self._get_candidate_errors([trials.sample_weight for trials in batch])
        return [
            self._score_weight_grid(
                error, error**0.5, products[index], candidate_errors[index], trials.weights, trials.sample_weight
            )
            for index, (trials, error) in enumerate(zip(batch, blend_errors, strict=True))
        ]

    def summarize_rows(self, sample_weights: Sequence[Array]) -> list[RowSummary] | None:
        count, search_count = len(self.values), len(sample_weights)
        cells = _partition_rows(sample_weights)
        gram_cost = sum(len(rows) for rows, _ in cells) / len(self.target) * count * (count + _RESIDUAL_COST)
        step_cost = _RESIDUAL_COST * count + search_count * (2 * count + _BLEND_UPDATE_COST)
        if gram_cost > _EXPECTED_STEP_COUNT * step_cost or search_count * count**2 > _MAX_GRAM_VALUES:
            return None
        matrices = self._gram_matrices.get_values(sample_weights, self._compute_gram_matrices)
        self._candidate_errors.get_values(
            sample_weights, lambda keys: [gram.diagonal() for gram in self._gram_matrices.get_values(keys, list)]
        )
        return [partial(self._score_from_gram, *pair) for pair in zip(matrices, sample_weights, strict=True)]

    def _score_from_gram(self, gram: Array, sample_weight: Array, coefficients: Array, weights: Array) -> Estimates:
        members = np.flatnonzero(coefficients)
        products, errors = np.einsum("i,ij->j", coefficients[members], gram[members]), gram.diagonal()
        magnitude = float(np.abs(coefficients[members]) @ np.sqrt(errors[members]))
        blend_error = float(coefficients[members] @ products[members])
        return self._score_weight_grid(blend_error, magnitude, products, errors, weights, sample_weight)

    def _score_weight_grid(
        self, blend_error: float, magnitude: float, products: Array, errors: Array, weights: Array, sample_weight: Array
    ) -> Estimates:
        """`magnitude` is the root mean square that the blend's residual would have without cancellation."""
        mse = np.outer(products, 2 * weights * (1 - weights)) + np.outer(errors, weights**2)
        mse += (blend_error * (1 - weights) ** 2)[None]
        candidate, column = np.unravel_index(mse.argmin(), mse.shape)
        magnitude = (1 - weights[column]) * magnitude + abs(weights[column]) * errors[candidate] ** 0.5
        return self._make_estimates(np.maximum(mse, 0), magnitude**2, sample_weight)

    def _make_estimates(self, mse: Array, squared_magnitude: float, sample_weight: Array) -> Estimates:
        bounds = mse.min() + np.array([0, _RELATIVE_ERROR * squared_magnitude])
        scores = self._score_from_mse(np.append(mse, bounds), sample_weight)
        return Estimates(scores[:-2].reshape(mse.shape), abs(scores[-1] - scores[-2]))

    def _get_candidate_errors(self, sample_weights: Sequence[Array]) -> list[Array]:
        def compute_errors(keys: list[Array]) -> list[Array]:
            element_weights = np.stack([broadcast_sample_weights(key, self.target.shape).ravel() for key in keys])
            return list(self._map_candidate_blocks(lambda block: np.square(block, out=block) @ element_weights.T))

        return self._candidate_errors.get_values(sample_weights, compute_errors)

    def _map_candidate_blocks(self, function: Callable[[Array], Array]) -> Array:
        """Map residuals `(candidates, elements)` to `(candidates, searches)` in blocks, and return the transpose."""
        block_size = max(1, _BLOCK_VALUES // self.target.size)

        def map_block(start: int) -> Array:
            residuals = np.empty((min(block_size, len(self.values) - start), *self.target.shape))
            for index, residual in enumerate(residuals, start):
                np.subtract(self.values[index], self.target, out=residual)
            return function(residuals.reshape(len(residuals), -1))

        return np.concatenate(map_in_threads(map_block, range(0, len(self.values), block_size))).T

    def _compute_gram_matrices(self, sample_weights: Sequence[Array]) -> list[Array]:
        values, column_count = list(self.values), self.target[0].size
        block_rows = max(1, max(_BLOCK_VALUES // len(values), _MIN_GRAM_BLOCK_ELEMENTS) // column_count)

        def sum_products(sample_weight: Array, rows: Array) -> Array:
            total = np.zeros((len(values), len(values)))
            buffer = np.empty((len(values), min(block_rows, len(rows)), *self.target.shape[1:]))
            for start in range(0, len(rows), block_rows):
                block = rows[start : start + block_rows]
                target, residuals = self.target[block], buffer[:, : len(block)]
                for y_pred, residual in zip(values, residuals, strict=True):
                    np.subtract(y_pred.take(block, axis=0), target, out=residual)
                residuals = residuals.reshape(len(values), -1)
                if (sample_weight[block] != 1).any():
                    residuals *= np.sqrt(sample_weight[block]).repeat(column_count)[None]
                total += residuals @ residuals.T
            return total

        matrices = np.zeros((len(sample_weights), len(values), len(values)))
        for rows, searches in _partition_rows(sample_weights):
            partitions = np.array_split(rows, min(_GRAM_PARTITION_COUNT, -(-len(rows) // block_rows)))
            matrices[searches] += sum(map_in_threads(partial(sum_products, sample_weights[searches[0]]), partitions))
        return [gram / (weights.sum() * column_count) for gram, weights in zip(matrices, sample_weights, strict=True)]


def _partition_rows(sample_weights: Sequence[Array]) -> list[tuple[Array, Array]]:
    """Return cells `(rows, searches)`, so that each search's Gram matrix is the sum over its cells.

    Folds share cells, since they differ only in which weights are zero. A cell has no row that one of its searches
    holds out, so those labels cannot affect even the rounding. Bootstrap resamples get one cell each.
    """
    weights = np.stack(sample_weights)
    has_weight = weights > 0
    if len(weights) < np.iinfo(np.int64).bits and (~has_weight | (weights == weights.max(axis=0)[None])).all():
        patterns = np.einsum("s,sr->r", 1 << np.arange(len(weights)), has_weight)
        if len(distinct := np.unique(patterns[has_weight.any(axis=0)])) <= 2 * len(weights):
            cell_rows = [np.flatnonzero(patterns == pattern) for pattern in distinct]
            return [(rows, np.flatnonzero(has_weight[:, rows[0]])) for rows in cell_rows]
    return [(np.flatnonzero(mask), np.array([index])) for index, mask in enumerate(has_weight)]
