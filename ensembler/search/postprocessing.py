"""Calibration and threshold tuning for a selected blend.

A fitted parameter always improves the in-sample score a little, so it is kept only if the gain is significant.
The exception is a metric with `needs_threshold_tuning`, for which the default threshold is not optimal even
with calibrated probabilities: any gain from the shared shift is accepted.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ensembler.data.pool import Array
from ensembler.data.relations import compute_sampling_units, take_rows
from ensembler.io.validation.statistics import sample_rows
from ensembler.scoring.transforms import to_logits
from ensembler.search.class_offsets import ClassOffsetScorer
from ensembler.search.greedy import SCORE_RELATIVE_TOLERANCE
from ensembler.search.metric_gain import has_significant_gain
from ensembler.search.predictor import FLOAT64_EPSILON, PostProcessor
from ensembler.search.problem import Problem
from ensembler.stacking.calibration import Calibrator
from ensembler.stacking.links import to_columns
from ensembler.stacking.losses import LogisticLoss, SoftmaxLoss
from ensembler.stacking.significance import is_significant_gain
from ensembler.stacking.training_data import encode_label_columns, normalize_weights


class _Grid(NamedTuple):
    """A search within `radius` of 0: `round_count` successively finer grids of `point_count` points per side."""

    radius: float
    point_count: int
    round_count: int


MAX_TUNED_COLUMNS = 30
"""With more classes or labels than this, only the shared shift is fitted."""
MAX_RARITY_POWER = 1.25
"""The shared shift is at most this multiple of the classes' negative log frequencies."""
MIN_CALIBRATION_ROWS, MIN_CALIBRATION_VALUES = 5000, 250_000
"""Calibration has few parameters, so a sample of this size is sufficient."""

BINARY_OFFSET_GRID = _Grid(6, 12, 2)
RARITY_POWER_GRID = _Grid(MAX_RARITY_POWER, 5, 2)
LOG2_CUT_SCALE_GRID = _Grid(2, 8, 2)
SINGLE_OFFSET_GRID = _Grid(1.0, 4, 1)
SINGLE_CUT_GRID = _Grid(0.25, 4, 1)

MIN_TEMPERATURE_Z_SCORE = 1.0
MIN_THRESHOLD_Z_SCORE = 2.0
"""The gain, in standard errors, that thresholds need. `n` separately tuned ones also need `sqrt(n)`."""


def sample_calibration_rows(problem: Problem) -> Array:
    max_row_count = max(MIN_CALIBRATION_ROWS, MIN_CALIBRATION_VALUES // problem.pool.values[0][0].size)
    return sample_rows(problem.weighted_rows, max_row_count, problem.seed)


def fit_temperature(problem: Problem, y_pred: Array) -> PostProcessor:
    """Fit a temperature and, if they gain more, a bias for each class. Both minimize the log loss."""
    labels, rows = problem.labels, sample_calibration_rows(problem)
    logits = to_logits(to_columns(take_rows(y_pred, rows)), labels.task, FLOAT64_EPSILON).astype(np.float32)
    loss_class = SoftmaxLoss if labels.task == "multiclass" else LogisticLoss
    loss = loss_class(encode_label_columns(labels, rows).astype(np.float32), normalize_weights(labels, problem.w, rows))
    calibrator, units = Calibrator(logits, loss), compute_sampling_units(labels, rows)
    best, best_losses = PostProcessor(), calibrator.uncalibrated_losses
    for slope, biases, losses in map(calibrator.fit_calibration, (False, True)):
        # Fitting `n` parameters to noise gains about `n / 2` with a standard error of `sqrt(n)`.
        min_z_score = max(MIN_TEMPERATURE_Z_SCORE, np.sqrt(np.count_nonzero(biases) / 2))
        if is_significant_gain(best_losses - losses, units, min_z_score):
            offsets = biases.tolist() if biases.any() else ()
            best, best_losses = PostProcessor(temperature=1 / slope, offsets=offsets), losses
    if problem.metric.get_training_loss(labels.task):
        return best
    return _select_if_significant(problem, y_pred, PostProcessor(), best, MIN_TEMPERATURE_Z_SCORE)


def fit_thresholds(problem: Problem, y_pred: Array) -> PostProcessor:
    """Fit one shift for all thresholds, which is hard to overfit, and then each threshold by coordinate search."""
    task = problem.labels.task
    make_search = _make_cut_point_search if task == "regression" else _make_offset_search
    make_post_processor, fit_shared_shift, grid = make_search(problem, y_pred)

    objective = _make_threshold_objective(problem, y_pred, make_post_processor)
    values = fit_shared_shift(objective)
    min_z_score = 0.0 if problem.metric.needs_threshold_tuning else MIN_THRESHOLD_Z_SCORE
    best = _select_if_significant(problem, y_pred, PostProcessor(), make_post_processor(values), min_z_score)
    if 1 < len(values) <= MAX_TUNED_COLUMNS:
        for unit in np.eye(len(values)):
            values = _search_line(objective, values, unit, grid)
        min_z_score = max(MIN_THRESHOLD_Z_SCORE, len(values) ** 0.5)
        best = _select_if_significant(problem, y_pred, best, make_post_processor(values), min_z_score)
    return best


ThresholdObjective = Callable[[Array], Sequence[float]]
"""Maps thresholds `(points, thresholds)`, which lie in order on a line, to their signed scores."""
ThresholdSearchSpace = tuple[Callable[[Array], PostProcessor], Callable[[ThresholdObjective], Array], _Grid]
"""The constructor of a post-processor, the function that fits the shared shift, and the per-threshold grid."""


def _make_threshold_objective(
    problem: Problem, y_pred: Array, make_post_processor: Callable[[Array], PostProcessor]
) -> ThresholdObjective:
    task = problem.labels.task
    if task == "multiclass" and problem.metric.compiled and problem.y_true is problem.labels.y:
        return ClassOffsetScorer(problem, y_pred).score_line
    return lambda points: [
        problem.sign * problem.score(make_post_processor(values).to_decision_values(y_pred, task)) for values in points
    ]


def _compute_rarity(problem: Problem, y_pred: Array) -> Array:
    """Return each class's or label's negative log frequency."""
    y, sample_weight = problem.labels.y, problem.w
    counts = (
        np.bincount(y, sample_weight, y_pred.shape[1]) if problem.labels.task == "multiclass" else sample_weight @ y
    )
    return -np.log(np.maximum(counts, sample_weight[sample_weight > 0].min()) / sample_weight.sum())


def _make_offset_search(problem: Problem, y_pred: Array) -> ThresholdSearchSpace:
    """For classification. The shared shift is proportional to each class's negative log frequency."""

    def fit_shared_shift(objective: ThresholdObjective) -> Array:
        if problem.labels.task == "binary":
            return _search_line(objective, np.zeros(1), np.ones(1), BINARY_OFFSET_GRID)
        rarity = _compute_rarity(problem, y_pred)
        return _search_line(objective, np.zeros_like(rarity), rarity, RARITY_POWER_GRID)

    return lambda offsets: PostProcessor(offsets=tuple(offsets)), fit_shared_shift, SINGLE_OFFSET_GRID


def _make_cut_point_search(problem: Problem, y_pred: Array) -> ThresholdSearchSpace:
    """For ordinal regression. The shared shift scales the cut points about the mean, to match shrunken predictions."""
    y = problem.labels.y[problem.w > 0]
    boundaries, center = np.arange(y.min(), y.max()) + 0.5, np.average(problem.labels.y, weights=problem.w)

    def fit_shared_shift(objective: ThresholdObjective) -> Array:
        power = _maximize_by_grid_search(
            lambda powers: objective(center + np.outer(2**powers, boundaries - center)), LOG2_CUT_SCALE_GRID
        )
        return center + (boundaries - center) * 2**power

    def make_post_processor(cuts: Array) -> PostProcessor:
        return PostProcessor(cuts=tuple(zip(np.sort(cuts), boundaries, strict=True)))

    return make_post_processor, fit_shared_shift, SINGLE_CUT_GRID


def _select_if_significant(
    problem: Problem, y_pred: Array, baseline: PostProcessor, proposal: PostProcessor, min_z_score: float
) -> PostProcessor:
    """Return `proposal` if its gain exceeds `min_z_score` standard errors of a block jackknife, else `baseline`."""
    if proposal == baseline:
        return baseline
    reads_decisions = problem.metric.compiled and problem.metric.reads == "decisions"
    transform = PostProcessor.to_decision_values if reads_decisions else PostProcessor.transform_predictions
    proposed, current = (transform(finish, y_pred, problem.labels.task) for finish in (proposal, baseline))
    return proposal if has_significant_gain(problem, proposed, current, min_z_score) else baseline


def _search_line(objective: ThresholdObjective, origin: Array, direction: Array, grid: _Grid) -> Array:
    shift = _maximize_by_grid_search(lambda shifts: objective(origin + np.outer(shifts, direction)), grid)
    return origin + shift * direction


def _maximize_by_grid_search(score_points: Callable[[Array], Sequence[float]], grid: _Grid) -> float:
    """`score_points` takes increasing points. Among equal scores, the point nearest to the grid's center wins."""
    radius, point_count, round_count = grid
    best = 0.0
    for _ in range(round_count):
        offsets = radius * np.arange(-point_count, point_count + 1) / point_count
        offsets = offsets[abs(best + offsets) <= grid.radius]
        scores = score_points(best + offsets)
        best_index, *others = np.lexsort((-offsets, abs(offsets)))
        for index in others:
            if scores[index] > scores[best_index] + SCORE_RELATIVE_TOLERANCE * abs(scores[best_index]):
                best_index = index
        best, radius = best + float(offsets[best_index]), radius / point_count
    return best
