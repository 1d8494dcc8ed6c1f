"""The constant baseline: one prediction for every row, chosen by the metric on the training rows."""

import warnings
from collections.abc import Iterator

import numpy as np

from ensembler.data.pool import Array, Labels
from ensembler.errors import Cancelled
from ensembler.scoring.metric import Metric, compute_score
from ensembler.search.problem import Problem

MAX_ROW_COUNT = 2000
"""The metric compares the constants on about this many rows."""
MAX_CLASS_COUNT = 30
"""A metric of decisions tries this many of the most frequent classes."""
CONSTANT_QUANTILES = (0.5, 0.01, 0.05, 0.1, 0.2, 0.3, 0.4, 0.6, 0.7, 0.8, 0.9, 0.95, 0.99)
SCORE_TOLERANCE = 1e-9


def score_synthetic(metric: Metric, y: Array, y_pred: Array, sample_weight: Array) -> float:
    """Score predictions that no candidate made. Return NaN where a user's metric rejects them."""
    try:
        # `catch_warnings` is not thread-safe, and only a compiled metric is scored in threads.
        with np.errstate(all="ignore") if metric.compiled else warnings.catch_warnings(action="ignore"):
            return compute_score(metric, y, y_pred, sample_weight)
    except Cancelled:
        raise
    except Exception:
        return np.nan


def get_label_values(labels: Labels) -> Array:
    """Return the soft labels if there are any, else `labels.y`."""
    return labels.y if labels.probabilities is None else labels.probabilities


def make_perfect_predictions(labels: Labels, metric: Metric) -> Array:
    """Return the labels in the shape and orientation of the predictions that `metric` takes."""
    y = get_label_values(labels)
    if labels.task == "multiclass" and y.ndim == 1:
        return y[:, None] == np.arange(len(labels.classes))
    return -y if metric.requirements.is_inverted else y


def fit_constant(problem: Problem) -> Array:
    """Return the best constant for the rows with weight, in the shape of one row of predictions."""
    rows = problem.weighted_rows
    constants = list(_generate_constants(problem, get_label_values(problem.labels)[rows], problem.w[rows]))
    if len(constants) == 1:
        return constants[0]
    # A sample could lose a rare class, and would split groups.
    if len(rows) > MAX_ROW_COUNT and not (problem.is_classification or problem.metric.needs_groups):
        rows = np.random.default_rng(problem.seed).choice(rows, MAX_ROW_COUNT, replace=False)
    y, sample_weight = problem.y_true[rows], problem.w[rows]
    if problem.metric.compiled and y.ndim == 1 and y.dtype.kind == "i":
        # One weighted row per class is equivalent.
        sample_weight = np.bincount(y, sample_weight)
        y = np.arange(len(sample_weight), dtype=y.dtype)
    scores = [score_synthetic(problem.metric, y, repeat_constant(value, len(y)), sample_weight) for value in constants]
    signed_scores = np.nan_to_num(problem.sign * np.array(scores), nan=-np.inf, neginf=-np.inf)
    return constants[np.isclose(signed_scores, signed_scores.max(), SCORE_TOLERANCE, 0).argmax()]


def repeat_constant(constant: Array, row_count: int) -> Array:
    """Return `constant` as the predictions of `row_count` rows."""
    return np.repeat(np.asarray(constant, np.float64)[None], row_count, axis=0)


def _generate_constants(problem: Problem, y: Array, sample_weight: Array) -> Iterator[Array]:
    """Yield constants in the order that breaks ties."""
    task, reads = problem.labels.task, problem.metric.reads
    class_count = len(problem.labels.classes)
    mean = (
        np.bincount(y, sample_weight, class_count) / sample_weight.sum()
        if task == "multiclass" and y.ndim == 1
        else np.average(y, axis=0, weights=sample_weight)
    )
    if reads == "scores":
        # Folds are scored together, so constants that differ between folds would rank the rows.
        yield np.full_like(mean, 1 / class_count if problem.is_classification else 0)
        if task == "multiclass":
            yield mean
    elif levels := problem.labels.quantiles:
        yield np.quantile(y[:, 0], levels, weights=sample_weight, method="inverted_cdf")
    elif not problem.is_classification:
        yield mean
        training_loss = problem.metric.get_training_loss(task)
        if reads == "decisions" or not training_loss or training_loss.kind != "squared":  # The mean minimizes that.
            yield from np.quantile(y, CONSTANT_QUANTILES, axis=0, weights=sample_weight, method="inverted_cdf")
    else:
        floor = 0.5 / len(y)  # A class that is absent from the training rows must not get probability 0.
        prior = np.clip(mean, floor, 1 - floor)
        yield prior / prior.sum() if task == "multiclass" else prior
        if reads == "decisions" and task == "multiclass":
            for index in np.argsort(-mean, kind="stable")[:MAX_CLASS_COUNT]:
                yield (prior / prior.sum() + 2 * (np.arange(class_count) == index)) / 3
        elif reads == "decisions":
            yield from (np.zeros_like(mean), np.ones_like(mean))
