"""Stacking: fit a meta-model on top of each blend, and keep it only if inner cross-validation shows a gain."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from ensembler.data.pool import Array
from ensembler.data.relations import compute_sampling_units, select_rows, take_rows
from ensembler.data.splits import split_inner_folds
from ensembler.data.training_loss import TrainingLoss
from ensembler.errors import InputError
from ensembler.io.validation.statistics import sample_rows
from ensembler.io.writers import to_pool_shape
from ensembler.probing.probe import Head
from ensembler.runtime.threads import map_in_threads
from ensembler.search.metric_gain import has_significant_gain
from ensembler.search.predictor import Stacker
from ensembler.search.problem import Problem
from ensembler.search.strategy import StackingOptions
from ensembler.stacking.correction import FEATURE_SMOOTHING, InputScaling
from ensembler.stacking.correction_fit import MIN_Z_SCORE, CorrectionTrainer
from ensembler.stacking.head_stacker import HeadStacker, encode_parameters, predict_with_head, to_head_features
from ensembler.stacking.links import Link, apply_link, to_columns
from ensembler.stacking.training_data import InnerFolds, encode_label_columns, normalize_weights, standardize_inputs
from ensembler.utils.once_cache import OnceCache

MAX_INPUT_COUNT = 48
"""The meta-model reads at most this many candidates: the heaviest members, then others at even intervals."""
MAX_FEATURE_VALUES = 2**25
"""With more values in its features, the meta-model is fitted on a random sample of the rows."""
MIN_CACHED_ROW_FRACTION = 0.2
"""For a smaller sample, linking its rows in each search costs less than linking and caching all rows once."""
MIN_ROW_COUNT = 100
HEAD_WEIGHTS = (0.1, 0.25, 0.5, 0.75, 1.0)


class LinkedPool:
    """Candidates on the scale of a link, which all searches share. Nothing here depends on the labels.

    They are stored in float32 as differences from the first candidate, so that a large common offset loses nothing.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self._differences: OnceCache[str, Array] = OnceCache()

    @cached_property
    def training_loss(self) -> TrainingLoss:
        problem = self.problem
        default = TrainingLoss("log" if problem.is_classification else "squared")
        return problem.metric.get_training_loss(problem.labels.task) or default

    @cached_property
    def link(self) -> Link:
        problem = self.problem
        if not problem.has_probabilities():
            return "log1p" if self.training_loss.kind == "squared_log" else "identity"
        return "log" if problem.labels.task == "multiclass" else "logit"

    @cached_property
    def _origin(self) -> Array:
        return self._apply_link(self.problem.pool.values[0])

    def _apply_link(self, y_pred: Array) -> Array:
        dtype = np.float32 if self.link in ("logit", "log") else np.float64
        return apply_link(to_columns(y_pred, dtype), self.link, FEATURE_SMOOTHING)

    def _subtract_origin(self, name: str, rows: Array) -> Array:
        values = self.problem.values(name)
        if len(rows) < MIN_CACHED_ROW_FRACTION * len(values):
            return (self._apply_link(take_rows(values, rows)) - self._origin.take(rows, axis=1)).astype(np.float32)
        differences = self._differences.get_value(
            name, lambda: (self._apply_link(values) - self._origin).astype(np.float32, copy=False)
        )
        return differences.take(rows, axis=1, mode="clip")  # The default mode checks every index.

    def build_linear_features(self, names: tuple[str, ...], blend: Array, rows: Array) -> tuple[InputScaling, Array]:
        """Fit the scaling on `rows`, whose blend is `(columns, rows)`. Also return `CorrectionTrainer.linear`."""
        level = apply_link(blend, self.link, FEATURE_SMOOTHING)
        blend_difference = (level - self._origin.take(rows, axis=1)).astype(np.float32)
        linear = np.empty((len(blend), 2 + len(names), len(rows)), np.float32)
        linear[:, 0] = 1

        def write_difference(index: int) -> None:
            np.subtract(self._subtract_origin(names[index], rows), blend_difference, out=linear[:, 2 + index])
            if (is_covered := self.problem.get_coverage(names[index])) is not None:
                linear[:, 2 + index] *= is_covered[rows]

        map_in_threads(write_difference, range(len(names)))
        return standardize_inputs(self.link, names, level, linear[:, 1:], self.problem.is_classification), linear


def fit_stacker(
    problem: Problem, pool: LinkedPool, weights: Mapping[str, float], y_pred: Array, options: StackingOptions
) -> Stacker | None:
    """Fit a meta-model on the rows with weight, or return None if it does not pay.

    Args:
        problem: The candidates, the metric, the budget and the sample weights.
        pool: The candidates of `problem`.
        weights: The members of the blend.
        y_pred: The blend's predictions for all rows, shaped as in `Pool`.
        options: The meta-model.
    """
    members = sorted(weights, key=lambda name: -abs(weights[name]))[:MAX_INPUT_COUNT]
    names = (*members, *_select_other_inputs(problem, weights))
    rows = problem.weighted_rows
    if len(rows) < MIN_ROW_COUNT or problem.labels.quantiles:
        return None
    max_row_count = max(MIN_ROW_COUNT, MAX_FEATURE_VALUES // (y_pred[0].size * (len(names) + options.hidden_units)))
    rows = sample_rows(rows, max_row_count, problem.seed)
    sample_weight = np.zeros(len(problem.w))
    sample_weight[rows] = problem.w[rows]
    try:
        splits = split_inner_folds(problem.labels, sample_weight, options.folds, problem.seed)
    except InputError:  # There are too few groups or periods to validate a meta-model.
        return None
    folds = InnerFolds.from_splits(splits, rows)
    blend = to_columns(take_rows(y_pred, folds.rows))
    scaling, linear = pool.build_linear_features(names, blend, folds.rows)
    data = _StackingRows(problem, folds, blend, scaling, linear[:, 1:])
    if options.model:
        return data.fit_head_stacker(options.model)
    trainer = CorrectionTrainer(
        scaling,
        len(members),
        linear,
        blend,
        encode_label_columns(problem.labels, folds.rows),
        normalize_weights(problem.labels, problem.w, folds.rows),
        compute_sampling_units(problem.labels, folds.rows),
        folds,
        pool.training_loss,
        is_scale_free=problem.metric.reads == "scores" and pool.link != "log",
        hidden_unit_count=options.hidden_units,
        seed=problem.seed,
    )
    min_z_score = _choose_metric_z_score(problem)
    return trainer.fit_stacker(None if min_z_score is None else partial(data.has_metric_gain, min_z_score=min_z_score))


def _choose_metric_z_score(problem: Problem) -> float | None:
    """Return the gain by the metric, in standard errors, that a clear gain in the training loss must come with."""
    metric = problem.metric
    needs_thresholds = metric.needs_threshold_tuning and not problem.has_threshold_tuning
    if metric.reads == "scores" or needs_thresholds or not metric.get_training_loss(problem.labels.task):
        return MIN_Z_SCORE
    # Decisions change on few rows, so the loss is the less noisy evidence for them.
    return None if metric.reads == "decisions" else 0.0


def _select_other_inputs(problem: Problem, members: Mapping[str, float]) -> list[str]:
    """Choose without the labels, since inner cross-validation does not repeat this choice."""
    others = [name for name in problem.pool.names if name not in members]
    count = min(len(others), max(0, MAX_INPUT_COUNT - len(members)))
    selected: list[str] = []
    for index in np.linspace(0, len(others) - 1, count).round().astype(int):
        if problem.budget.is_within_budget([*members, *selected, others[index]]):
            selected.append(others[index])
    return selected


@dataclass(frozen=True)
class _StackingRows:
    """The training rows of a meta-model, in the order of `folds.rows`."""

    problem: Problem
    folds: InnerFolds
    blend: Array
    scaling: InputScaling
    inputs: Array

    @cached_property
    def _validation_problem(self) -> Problem:
        rows = self.folds.rows[self.folds.validation_rows]
        return replace(self.problem, labels=select_rows(self.problem.labels, rows), w=self.problem.w[rows])

    def _to_validation_predictions(self, columns: Array) -> Array:
        return to_pool_shape(np.ascontiguousarray(columns[:, self.folds.validation_rows].T), self.problem.labels.task)

    def has_metric_gain(self, proposal: Array, baseline: Array, min_z_score: float) -> bool:
        proposal, baseline = map(self._to_validation_predictions, (proposal, baseline))
        return has_significant_gain(self._validation_problem, proposal, baseline, min_z_score)

    def fit_head_stacker(self, head: Head) -> HeadStacker | None:
        problem, folds, features = self.problem, self.folds, to_head_features(self.inputs)

        def fit_head(indices: Array) -> dict[str, Array]:
            rows = folds.rows[indices]
            return head.fit(features[indices], select_rows(problem.labels, rows), problem.w[rows], problem.seed)

        cell_sizes, outputs = folds.cell_sizes, self.blend.copy()
        for fold, is_training in enumerate(folds.is_training):
            if (is_predicted := np.repeat(folds.validation_folds == fold, cell_sizes)).any():
                parameters = fit_head(np.flatnonzero(np.repeat(is_training, cell_sizes)))
                outputs[:, is_predicted] = predict_with_head(
                    head, parameters, features[is_predicted], problem.labels.task
                )

        def mix_predictions(weight: float) -> Array:
            return (1 - weight) * self.blend + weight * outputs

        def score_weight(weight: float) -> float:
            return problem.sign * self._validation_problem.score(
                self._to_validation_predictions(mix_predictions(weight))
            )

        weight = max(HEAD_WEIGHTS, key=score_weight)
        if not self.has_metric_gain(mix_predictions(weight), self.blend, MIN_Z_SCORE):
            return None
        stacker = HeadStacker(
            inputs=self.scaling,
            task=problem.labels.task,
            head=head.model_dump(mode="json"),
            parameters=encode_parameters(head, fit_head(np.arange(len(features)))),
            weight=weight,
        )
        stacker.bind_head(head)
        return stacker
