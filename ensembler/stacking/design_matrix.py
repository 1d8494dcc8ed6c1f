"""A linear model whose coefficients are shared by all columns, and the derivatives of its loss."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self, TypeVar

import numpy as np

from ensembler.data.pool import Array
from ensembler.runtime.threads import map_in_threads
from ensembler.stacking.correction import build_features, combine_features
from ensembler.stacking.linear_algebra import MIN_HESSIAN_VALUES, sample_by_importance, split_into_chunks
from ensembler.stacking.losses import Loss, LossExpansion
from ensembler.stacking.newton import Evaluation

R = TypeVar("R")

HESSIAN_ROWS_PER_PARAMETER = 20
"""A Newton step with the Hessian of `n` sampled rows loses about `parameters / n` of its gain, and most under a weak
penalty. With fewer rows, the inner folds select too strong a penalty."""
ROUNDING_RIDGE = 1e-6
"""The fraction of the features' squared norms that keeps a float32 Hessian positive semidefinite."""


@dataclass(frozen=True)
class DesignMatrix:
    """The features of `build_features`, of which the first `specific_count` also have a coefficient per column.

    A parameter vector holds the shared coefficient of each feature, and then each column's deviations from them.
    Only `linear` is stored: computing the others for each chunk of rows is faster than reading them from memory.
    """

    linear: Array
    specific_count: int
    hidden_weights: Array = field(default_factory=lambda: np.empty((0, 0)))
    has_cross_terms: bool = False

    @property
    def feature_count(self) -> int:
        return self.linear.shape[1] + len(self.linear) * self.has_cross_terms + len(self.hidden_weights)

    @property
    def parameter_count(self) -> int:
        return self.feature_count + len(self.linear) * self.specific_count

    def select_rows(self, rows: slice | Array) -> Self:
        linear = self.linear[..., rows] if isinstance(rows, slice) else self.linear.take(rows, axis=2)
        return replace(self, linear=linear)

    def expand_per_feature(self, shared: Array, specific: Array) -> Array:
        """Lay out two arrays `(features,)` like a parameter vector."""
        return np.concatenate([shared, *[specific[: self.specific_count]] * len(self.linear)])

    def to_coefficients(self, parameters: Array) -> Array:
        """Map parameters `(..., parameters)` to each column's coefficients `(..., columns, features)`."""
        coefficients = np.repeat(parameters[..., None, : self.feature_count], len(self.linear), axis=-2)
        deviations = parameters[..., self.feature_count :].reshape(*coefficients.shape[:-1], self.specific_count)
        coefficients[..., : self.specific_count] += deviations
        return coefficients

    def compute_outputs(self, parameters: Array) -> Array:
        """Map parameters `(..., parameters)` to outputs `(..., columns, rows)`, in one pass."""
        coefficients = self.to_coefficients(parameters).astype(self.linear.dtype)
        return np.concatenate(self._map_chunks(lambda _, blocks: combine_features(coefficients, blocks)), axis=-1)

    def compute_gradient(self, output_gradient: Array) -> Array:
        """Map the gradient for the outputs `(columns, rows)` to that for the parameters."""
        return self._sum_gradients(
            self._map_chunks(lambda rows, blocks: _multiply_features(blocks, output_gradient[:, rows]))
        )

    def evaluate_loss(self, loss: Loss, offsets: Array, parameters: Array) -> Evaluation:
        """Return the loss of `offsets` plus the outputs of `parameters`, and its gradient, in one pass."""
        coefficients = self.to_coefficients(parameters).astype(self.linear.dtype)

        def evaluate_chunk(rows: slice, blocks: list[Array]) -> tuple[Array, Array]:
            expansion = loss.select_rows(rows).expand_at(offsets[:, rows] + combine_features(coefficients, blocks))
            return expansion.row_losses, _multiply_features(blocks, expansion.gradient)

        row_losses, gradients = zip(*self._map_chunks(evaluate_chunk), strict=True)
        return Evaluation(np.concatenate(row_losses), self._sum_gradients(list(gradients)))

    def sample_hessian_rows(self, expansion: LossExpansion) -> tuple[Array, Array]:
        """Sample the rows by their share of each column's Hessian diagonal; see `sample_by_importance`."""
        variances = expansion.curvature - (0 if expansion.coupling is None else expansion.coupling**2)
        diagonals = abs(variances) * np.einsum("cfn,cfn->cn", self.linear, self.linear)
        totals = diagonals.sum(axis=1)
        importances = np.divide(1, totals, out=np.zeros_like(totals), where=totals > 0) @ diagonals
        sample_size = max(MIN_HESSIAN_VALUES // len(self.linear), HESSIAN_ROWS_PER_PARAMETER * self.parameter_count)
        return sample_by_importance(importances, sample_size)

    def compute_hessian(self, expansion: LossExpansion) -> Array:
        feature_count, count, dtype = self.feature_count, self.specific_count, self.linear.dtype
        grams = np.zeros((len(self.linear), feature_count, feature_count), dtype)
        hessian = np.zeros((self.parameter_count,) * 2, dtype)
        for rows in self._split_rows():
            scales = np.sqrt(expansion.curvature[:, rows])
            features = np.concatenate(self._build_blocks(rows), axis=1)
            if expansion.coupling is not None:
                coupling = expansion.coupling[:, rows]
                specific = (features[:, :count] * coupling[:, None]).reshape(-1, coupling.shape[1])
                coupled = np.concatenate([np.einsum("cfn,cn->fn", features, coupling), specific])
                hessian -= coupled @ coupled.T
            features *= scales[:, None]
            grams += features @ features.mT
        grams *= 1 + ROUNDING_RIDGE * np.eye(feature_count, dtype=dtype)
        hessian[:feature_count, :feature_count] += grams.sum(axis=0)
        for column, gram in enumerate(grams if count else ()):
            own = slice(feature_count + column * count, feature_count + (column + 1) * count)
            hessian[own, :feature_count] += gram[:count]
            hessian[:feature_count, own] += gram[:, :count]
            hessian[own, own] += gram[:count, :count]
        return hessian

    def _split_rows(self) -> list[slice]:
        return split_into_chunks(self.linear.shape[2], len(self.linear) * self.feature_count)

    def _build_blocks(self, rows: slice) -> list[Array]:
        return build_features(self.linear[..., rows], self.hidden_weights, self.has_cross_terms)

    def _map_chunks(self, function: Callable[[slice, list[Array]], R]) -> list[R]:
        """Call `function` with each chunk's rows and blocks of features."""
        return map_in_threads(lambda rows: function(rows, self._build_blocks(rows)), self._split_rows())

    def _sum_gradients(self, chunk_gradients: list[Array]) -> Array:
        per_column = np.array(chunk_gradients, np.float64).sum(axis=0)
        return np.concatenate([per_column.sum(axis=0), per_column[:, : self.specific_count].ravel()])


def _multiply_features(blocks: list[Array], values: Array) -> Array:
    """Return the product of each feature with `values` `(columns, rows)`: `(columns, features)`."""
    return np.concatenate([(block @ values[..., None])[..., 0] for block in blocks], axis=1)
