"""Contract checks for metrics."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np

from ensembler.data.pool import CONTINUOUS_TASKS, Array, Labels, Pool
from ensembler.data.relations import encode_values, select_rows
from ensembler.evaluation.constant_baseline import make_perfect_predictions
from ensembler.scoring.metric import Metric
from ensembler.scoring.sweep import Trials
from ensembler.search.problem import Problem
from ensembler.testing.assertions import enforce_rule, require_close, require_condition
from ensembler.testing.synthetic_data import (
    GROUP_COUNT,
    add_metric_inputs,
    bind_metric,
    make_predictions,
    make_task_labels,
)

_TRIAL_WEIGHTS = np.arange(1, 21) / 20
_SCORE_TOLERANCE = 1e-9


def check_metric(metric: Metric) -> None:
    checked_count, requirements = 0, metric.requirements
    for task in sorted(metric.tasks):
        pool, y = make_predictions(task)
        if len(levels := requirements.quantiles or ()) > 1:
            if task != "multitarget":
                continue
            pool, y = (values[..., np.arange(len(levels)) % y.shape[1]] for values in (pool, y))
        pool = -pool if requirements.is_inverted else pool
        labels = add_metric_inputs(make_task_labels(task, y), metric)
        bound_metric = bind_metric(metric, labels)
        sample_weight = np.random.default_rng(0).poisson(1.0, len(y)).astype(float)
        if bound_metric.undefined(labels, sample_weight) is None:
            for array in (pool, labels.y, sample_weight):
                array.flags.writeable = False
            with enforce_rule(f"on a {task} task"):
                _check_score(bound_metric, labels, pool[0], sample_weight)
                if metric.needs_groups:
                    _check_group_copies(metric, labels, pool[0])
                else:
                    _check_row_copies(bound_metric, labels, pool[0], sample_weight)
                _check_sweep(Problem(Pool(tuple("abcdef"), list(pool)), labels, bound_metric, sample_weight))
            checked_count += 1
    require_condition(checked_count, "it must be defined for one of its `tasks`")


def _call_score(metric: Metric, y: Array, y_pred: Array, sample_weight: Array) -> float:
    rows = slice(None) if metric.compiled else sample_weight > 0
    with jax.enable_x64(True):
        return float(metric.score(y[rows], y_pred[rows], sample_weight[rows]))


def _require_equal_scores(actual: float, expected: float) -> None:
    require_close(actual, expected, _SCORE_TOLERANCE * max(1, abs(expected)))


def _check_row_copies(metric: Metric, labels: Labels, y_pred: Array, sample_weight: Array) -> None:
    with enforce_rule("a weight of two must equal a repeated row, in any order, or bootstraps are wrong"):
        y, rows = metric.encode_targets(labels), np.repeat(np.arange(len(labels)), sample_weight.astype(int))[::-1]
        _require_equal_scores(
            _call_score(metric, y, y_pred, sample_weight),
            _call_score(metric, y[rows], y_pred[rows], np.ones(len(rows))),
        )


def _check_group_copies(metric: Metric, labels: Labels, y_pred: Array) -> None:
    def score_labels(labels: Labels, y_pred: Array, sample_weight: Array) -> float:
        bound_metric = bind_metric(metric, labels)
        return _call_score(bound_metric, bound_metric.encode_targets(labels), y_pred, sample_weight)

    assert labels.groups is not None
    counts = labels.groups % 3
    copy_indices, rows = (indices[::-1] for indices in np.nonzero(np.arange(counts.max())[:, None] < counts))
    copies = replace(select_rows(labels, rows), groups=encode_values(labels.groups[rows] + GROUP_COUNT * copy_indices))
    with enforce_rule("a group of weight two must equal two copies of it, in any order, or bootstraps are wrong"):
        _require_equal_scores(
            score_labels(labels, y_pred, counts.astype(float)), score_labels(copies, y_pred[rows], np.ones(len(rows)))
        )


def _check_score(metric: Metric, labels: Labels, y_pred: Array, sample_weight: Array) -> None:
    score = partial(_call_score, metric)
    with enforce_rule("`encode_targets` must return one entry per row"):
        require_condition(len(y := metric.encode_targets(labels)) == len(labels), f"It returned {len(y)}")
    with enforce_rule("`score` must return one finite number, and not modify its arguments"):
        require_condition(np.isfinite(full_score := score(y, y_pred, sample_weight)), f"It returned {full_score}")
    tolerance = _SCORE_TOLERANCE * max(1, abs(full_score))
    if labels.task not in CONTINUOUS_TASKS:
        with enforce_rule("`score` must not be NaN for probabilities of exactly 0 or 1"), np.errstate(all="ignore"):
            one_hot = np.eye(y_pred.shape[1])[y_pred.argmax(axis=1)] if labels.task == "multiclass" else np.rint(y_pred)
            require_condition(
                not np.isnan(score(y, one_hot, sample_weight)), "Clip them before taking a logarithm or dividing"
            )
    with enforce_rule("a weight of zero must equal a dropped row, or nested cross-validation leaks"):
        require_close(
            full_score,
            score(y[sample_weight > 0], y_pred[sample_weight > 0], sample_weight[sample_weight > 0]),
            tolerance,
        )
    with enforce_rule("`higher_is_better` must favor accurate predictions over shuffled predictions"):
        y_true = make_perfect_predictions(labels, metric)
        good_score, bad_score = (
            score(y, 0.9 * y_true + 0.1 * y_pred, sample_weight),
            score(y, np.roll(y_pred, 1, axis=0), sample_weight),
        )
        require_condition(
            good_score > bad_score if metric.higher_is_better else good_score < bad_score,
            f"They score {good_score:.4g} and {bad_score:.4g}",
        )
    with enforce_rule("`scorer` must equal `score`"), jax.enable_x64(True):
        require_close(metric.scorer(y, y_pred)(sample_weight), full_score, tolerance)
    with enforce_rule("`bundled` must equal `score`"), jax.enable_x64(True):
        counts = np.array([2.0, 0, 1, 1])
        for units in (np.arange(len(y)), *([] if labels.groups is None else [labels.groups])):
            block_ids = units % len(counts)
            require_close(
                metric.bundled(y, y_pred, sample_weight, block_ids)(counts),
                score(y, y_pred, sample_weight * counts[block_ids]),
                tolerance,
            )


def _check_sweep(problem: Problem) -> None:
    values = problem.pool.values
    blend, is_allowed = (values[0] + values[1]) / 2, np.ones(len(values), bool)
    exact = np.array(
        [[problem.score((1 - weight) * blend + weight * y_pred) for weight in _TRIAL_WEIGHTS] for y_pred in values]
    )
    with enforce_rule("`sweep`, or else the compiled `estimate`, must equal `score` within `get_estimate_tolerance`"):
        estimates = problem.sweep.score_trials(
            Trials(blend, problem.w, _TRIAL_WEIGHTS, is_allowed, problem.score(blend), screen=False)
        )
        tolerance, is_scored = 5 * estimates.error + 1e-4 * np.abs(exact).max(), np.isfinite(estimates.scores)
        require_close(problem.candidate_estimates.scores, [problem.score(y_pred) for y_pred in values], tolerance)
        require_close(estimates.scores[is_scored], exact[is_scored], tolerance)
        signed_scores = problem.sign * exact
        require_condition(
            signed_scores[is_scored].max() >= signed_scores.max() - 2 * estimates.error,
            "It screened out the best trial",
        )
    if problem.metric.smooth:
        with enforce_rule("a `smooth` metric must have a gradient"):
            derivatives = problem.sweep.compute_directional_derivatives(blend, problem.w)
            require_condition(derivatives is None or derivatives[0].any(), "It is zero everywhere")
