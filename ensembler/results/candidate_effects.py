"""How each candidate relates to the ensemble: their correlation, and the held-out gain from adding or removing it.

In each outer fold, a candidate `c` is added to the fold's ensemble with the weight `a`. On the fold's training rows,
least squares gives `a = <r, c - e> / <c - e, c - e>`, for the fold's blend `e` and its residual `r`. Each inner product
expands into products of `c - f`, where `f` is the final ensemble, with vectors that all candidates share. So one pass
over the pool serves every fold.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ensembler.data.pool import Array
from ensembler.data.splits import CvSplits
from ensembler.evaluation.constant_baseline import score_synthetic
from ensembler.io.validation.statistics import sample_rows
from ensembler.results.fold_model import FoldModel
from ensembler.runtime.threads import map_in_threads
from ensembler.scoring.transforms import LazyTransformedArrays, fit_quantile_transform, to_ranks
from ensembler.search.predictor import Predictor
from ensembler.search.problem import Problem
from ensembler.stacking.head_stacker import HeadStacker

ADDED_WEIGHT_DECIMALS = 2
"""An added weight is rounded to the grid of `greedy_blend`, so that most rejected candidates need no scoring."""
MAX_SAMPLED_VALUES = 2**20
"""With more values in a candidate, correlations and added weights are computed on a random sample of the rows."""
_BATCH_VALUE_COUNT = 2**20
_MIN_VARIANCE_RATIO = 1e-5
"""A candidate with less than this fraction of the ensemble's variance is constant, up to float32 rounding."""


@dataclass(frozen=True)
class CandidateEffects:
    """Lazy analyses of the candidates of `problem`.

    Attributes:
        ensemble: The final model's predictions for all rows.
        held_out_predictions: Each row's prediction from its fold of `splits`.
        fold_predictors: The model of each fold. Empty if the gains cannot be measured.
    """

    problem: Problem
    ensemble: Array
    is_ranked: bool
    splits: CvSplits | None = None
    held_out_predictions: Array | None = None
    fold_predictors: Sequence[Predictor] = ()

    def compute_correlations(self) -> Array:
        """Return each candidate's weighted Pearson correlation with the ensemble, with every column centered."""
        return self._pool_statistics[0]

    def compute_addition_gains(self, names: Sequence[str]) -> Mapping[str, float]:
        """Return the held-out gain from adding each of `names` to every fold's ensemble."""
        weights = dict(zip(self.problem.pool.names, self._pool_statistics[1], strict=True))

        def compute_gain(name: str) -> float:
            folds = np.flatnonzero(weights[name]).tolist()
            return self._score_change(
                {fold: self._folds[fold].predict_with(name, weights[name][fold]) for fold in folds}
            )

        return self._map_candidates(compute_gain, names)

    def compute_removal_gains(self, names: Sequence[str]) -> Mapping[str, float]:
        """Return the held-out gain from removing each of `names` wherever it is a member, or NaN for a sole member."""

        def compute_gain(name: str) -> float:
            models = {fold: model for fold, model in enumerate(self._folds) if name in model.predictor.weights}
            if any(len(model.predictor.weights) == 1 for model in models.values()):
                return np.nan
            return self._score_change({fold: model.predict_without(name) for fold, model in models.items()})

        return self._map_candidates(compute_gain, names)

    def _map_candidates(self, compute_gain: Callable[[str], float], names: Sequence[str]) -> dict[str, float]:
        """A user's metric function or head may not be thread-safe."""
        if not self._folds:
            return {}
        has_head = any(isinstance(predictor.finish.stacker, HeadStacker) for predictor in self.fold_predictors)
        is_thread_safe = self.problem.metric.compiled and not has_head
        gains = map_in_threads(compute_gain, names) if is_thread_safe else map(compute_gain, names)
        return dict(zip(names, gains, strict=True))

    @cached_property
    def _candidates(self) -> Problem:
        """The problem with its candidates on the scale of the ensemble."""
        if not self.is_ranked:
            return self.problem
        pool = self.problem.pool
        values = LazyTransformedArrays(pool.values, lambda y_pred: to_ranks(y_pred, fit_quantile_transform(y_pred)))
        return replace(self.problem, pool=replace(pool, values=values))

    @cached_property
    def _folds(self) -> list[FoldModel]:
        if self.splits is None or self.held_out_predictions is None:
            return []
        fold_rows = (np.flatnonzero(self.splits.row_folds == fold) for fold in range(len(self.splits)))
        return [
            FoldModel(self.problem, predictor, rows, self.held_out_predictions[rows], self._candidates.values)
            for predictor, rows in zip(self.fold_predictors, fold_rows, strict=False)
        ]

    @cached_property
    def _held_out_targets(self) -> tuple[Array, Array]:
        """The labels and sample weights of the held-out rows, in fold order."""
        rows = np.concatenate([model.rows for model in self._folds])
        return self.problem.y_true[rows], self.problem.w[rows]

    @cached_property
    def _unchanged_score(self) -> float:
        return self._score_folds({})

    def _score_folds(self, changes: Mapping[int, Array]) -> float:
        outputs = [
            model.apply_post_processor(changes[fold]) if fold in changes else model.outputs
            for fold, model in enumerate(self._folds)
        ]
        y_true, sample_weight = self._held_out_targets
        return score_synthetic(self.problem.metric, y_true, np.concatenate(outputs), sample_weight)

    def _score_change(self, changes: Mapping[int, Array]) -> float:
        """Return the gain if the folds in `changes` have those predictions before their post-processing."""
        return self.problem.sign * (self._score_folds(changes) - self._unchanged_score) + 0.0 if changes else 0.0

    @cached_property
    def _pool_statistics(self) -> tuple[Array, Array]:
        """The correlations `(candidates,)`, and the weights `(candidates, folds)` with which they are added."""
        problem, rows = self.problem, self._sample_rows()
        final = self.ensemble[rows].reshape(len(problem.w[rows]), -1)
        row_weights = [problem.w[rows] / problem.w[rows].sum()]
        centered = final - row_weights[0] @ final
        offsets, residuals = [], []
        for fold, model in enumerate(self._folds):
            assert self.splits
            row_weights.append(row_weights[0] * self.splits.get_masks(fold)[0][rows])
            y_pred = model.predict_unstacked(rows).reshape(final.shape)
            offsets.append(y_pred - final)
            residuals.append(self._compute_residuals(y_pred, rows, row_weights[-1], model))
        weights = np.repeat(row_weights, final.shape[1], axis=1)
        offset_matrix, residual_matrix = (np.reshape(arrays, (-1, final.size)) for arrays in (offsets, residuals))
        vectors = np.vstack([weights[0] * centered.ravel(), weights[1:] * residual_matrix, weights[1:] * offset_matrix])
        products, squares, mean_squares = self._reduce_differences(rows, final, vectors, weights)

        variance = vectors[0] @ centered.ravel()
        residual_products, offset_products = np.hsplit(products[:, 1:], 2)
        residual_terms, offset_terms = (np.vecdot(half, offset_matrix) for half in np.vsplit(vectors[1:], 2))
        with np.errstate(all="ignore"):
            candidate_variances = variance + 2 * products[:, 0] + squares[:, 0] - mean_squares
            correlations = (variance + products[:, 0]) / np.sqrt(variance * candidate_variances)
            added = (residual_products - residual_terms) / (squares[:, 1:] - 2 * offset_products + offset_terms)
        correlations[~(candidate_variances > _MIN_VARIANCE_RATIO * variance)] = np.nan
        return np.clip(correlations, -1, 1), np.nan_to_num(added).clip(0, 1).round(ADDED_WEIGHT_DECIMALS)

    def _sample_rows(self) -> Array | slice:
        max_count = max(2, MAX_SAMPLED_VALUES // self.ensemble[0].size)
        rows = sample_rows(np.flatnonzero(self.problem.w), max_count, self.problem.seed)
        return slice(None) if len(rows) == len(self.problem.w) else rows

    def _compute_residuals(self, y_pred: Array, rows: Array | slice, row_weights: Array, model: FoldModel) -> Array:
        """Unless the metric is a squared error, first map the labels to the scale and offset of `y_pred`.

        Otherwise a candidate would get weight for correcting those two, which a rank metric ignores, a stacker,
        calibration or thresholds correct afterward, and a quantile loss sets on purpose.
        """
        problem, y = self.problem, self.problem.labels.y[rows]
        targets = (y[:, None] == np.arange(y_pred.shape[1])) * 1.0 if problem.labels.task == "multiclass" else y
        targets, loss = targets.reshape(y_pred.shape), problem.metric.get_training_loss(problem.labels.task)
        is_calibrated = model.is_post_processed or model.predictor.finish.stacker
        if loss and loss.kind != "pinball" and problem.metric.reads == "probabilities" and not is_calibrated:
            return targets - y_pred
        with np.errstate(all="ignore"):
            targets, y_pred = (values - row_weights @ values / row_weights.sum() for values in (targets, y_pred))
            slope = (row_weights @ (targets * y_pred)).sum() / (row_weights @ y_pred**2).sum()
        return (targets / slope if abs(slope) > 0 else targets) - y_pred

    def _reduce_differences(
        self, rows: Array | slice, final: Array, vectors: Array, weights: Array
    ) -> tuple[Array, Array, Array]:
        """For each `d = candidate - final`, return `vectors @ d`, `weights @ d**2` and its squared column means."""
        values, batch_size = self._candidates.pool.values, max(1, _BATCH_VALUE_COUNT // final.size)
        dtype = values[0].dtype if self.problem.is_classification else np.float64
        final, vectors, weights = final.astype(dtype), vectors.astype(dtype), weights.astype(dtype)
        row_weights = weights[0, :: final.shape[1]].copy()

        def reduce_batch(start: int) -> tuple[Array, Array, Array]:
            batch = np.empty((min(batch_size, len(values) - start), *final.shape), dtype)
            for index, difference in enumerate(batch, start):
                np.subtract(values[index][rows].reshape(final.shape), final, out=difference)
            means, flat = row_weights @ batch, batch.reshape(len(batch), -1)
            return flat @ vectors.T, np.square(flat, out=flat) @ weights.T, np.square(means).sum(axis=1)

        batches = map_in_threads(reduce_batch, range(0, len(values), batch_size))
        products, squares, mean_squares = (
            np.concatenate(arrays, dtype=np.float64) for arrays in zip(*batches, strict=True)
        )
        return products, squares, mean_squares
