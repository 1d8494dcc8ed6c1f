"""Every built-in metric against scikit-learn, SciPy or its definition."""

from functools import partial

import jax
import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from scipy import stats
from sklearn import metrics as sk

from samples import METRICS, make_predictions, make_problem, make_sample_weights


def wrap_label_metric(function, **options):
    def score_decisions(y, y_pred, sample_weight):
        return function(
            y, y_pred.argmax(1) if y.ndim < y_pred.ndim else y_pred > 0.5, sample_weight=sample_weight, **options
        )

    return score_decisions


def wrap_metric(function, **options):
    return lambda y, y_pred, sample_weight: function(y, y_pred, sample_weight=sample_weight, **options)


def average_over_columns(function):
    def score_columns(y, y_pred, sample_weight):
        y = np.eye(y_pred.shape[1])[y] if y.ndim < y_pred.ndim else y
        columns = (array.reshape(len(sample_weight), -1).T for array in (y, y_pred))
        return np.mean([function(*pair, sample_weight) for pair in zip(*columns, strict=True)])

    return score_columns


def compute_f_score(y, y_pred, sample_weight, beta):
    return wrap_label_metric(sk.fbeta_score, beta=beta, average="binary" if y_pred.ndim == 1 else "macro")(
        y, y_pred, sample_weight
    )


def compute_kappa(y, y_pred, sample_weight):
    if y.dtype.kind != "f":
        return wrap_label_metric(sk.cohen_kappa_score, weights="quadratic")(y, y_pred, sample_weight)
    grades = np.clip(np.rint(y_pred), y[sample_weight > 0].min(), y[sample_weight > 0].max())
    return sk.cohen_kappa_score(y, grades, weights="quadratic", sample_weight=sample_weight)


def wrap_correlation(correlation):
    return average_over_columns(
        lambda y, y_pred, sample_weight: correlation(
            np.repeat(y, sample_weight.astype(int)), np.repeat(y_pred, sample_weight.astype(int))
        )[0]
    )


def compute_map_at_3(y, y_pred, sample_weight):
    ranks = (np.argsort(-y_pred, axis=1, kind="stable") == y[:, None]).argmax(axis=1) + 1
    return np.average((ranks <= 3) / ranks, weights=sample_weight)


def wrap_probability_metric(function):
    scorer = wrap_metric(function)
    return lambda y, y_pred, sample_weight: (scorer if y.ndim == 1 else average_over_columns(scorer))(
        y, y_pred, sample_weight
    )


def compute_gini(y, y_pred, sample_weight):
    """The area between the Lorenz curve and the diagonal, with one segment for each distinct prediction."""

    def compute_area(scores):
        bins = np.unique(-scores, return_inverse=True)[1]
        x, lorenz = (np.r_[0, np.bincount(bins, w).cumsum()] / w.sum() for w in (sample_weight, sample_weight * y))
        return np.trapezoid(lorenz, x) - 0.5

    return compute_area(y_pred) / compute_area(y)


REFERENCES = {
    "normalized_gini": compute_gini,
    "partial_auc": average_over_columns(wrap_metric(sk.roc_auc_score, max_fpr=0.1)),
    "kl_divergence": wrap_metric(sk.log_loss),
    "mape": wrap_metric(sk.mean_absolute_percentage_error),
    "accuracy": wrap_label_metric(sk.accuracy_score),
    "balanced_accuracy": wrap_label_metric(sk.balanced_accuracy_score),
    "f1": partial(compute_f_score, beta=1),
    "fbeta": partial(compute_f_score, beta=2),
    "f1_macro": wrap_label_metric(sk.f1_score, average="macro"),
    "f1_micro": wrap_label_metric(sk.f1_score, average="micro"),
    "mcc": wrap_label_metric(sk.matthews_corrcoef),
    "quadratic_kappa": compute_kappa,
    "log_loss": wrap_probability_metric(sk.log_loss),
    "brier": wrap_probability_metric(sk.brier_score_loss),
    "top_k_accuracy": wrap_metric(sk.top_k_accuracy_score, k=2),
    "map_at_k": compute_map_at_3,
    "roc_auc": wrap_metric(sk.roc_auc_score, multi_class="ovr"),
    "average_precision": wrap_metric(sk.average_precision_score),
    "spearman": wrap_correlation(stats.spearmanr),
    "pearson": wrap_correlation(stats.pearsonr),
    "rmse": wrap_metric(sk.root_mean_squared_error),
    "mse": wrap_metric(sk.mean_squared_error),
    "mae": wrap_metric(sk.mean_absolute_error),
    "pinball": wrap_metric(sk.mean_pinball_loss),
    "rmsle": wrap_metric(sk.root_mean_squared_log_error),
    "r2": wrap_metric(sk.r2_score),
    "smape": average_over_columns(
        lambda y, y_pred, sample_weight: np.average(2 * abs(y_pred - y) / (abs(y_pred) + abs(y)), weights=sample_weight)
    ),
}
CASES = [(name, task) for name, metric in METRICS.items() for task in sorted(metric.tasks)]


@pytest.mark.parametrize(("name", "task"), CASES)
@settings(max_examples=6)
@given(
    seed=st.integers(0, 999), votes=st.sampled_from([None, 4]), weighting=st.sampled_from(["equal", "counts", "any"])
)
def test_metric_matches_reference(name, task, seed, votes, weighting):
    pool, y = make_predictions(task, seed, votes=votes)
    sample_weight = make_sample_weights(
        "counts" if weighting == "any" and name in ("spearman", "pearson") else weighting, seed
    )
    expected = REFERENCES[name](y, pool[0], sample_weight)
    assert make_problem(task, name, pool, y, sample_weight).score(pool[0]) == pytest.approx(
        expected, rel=1e-9, abs=1e-12
    )


@pytest.mark.parametrize(("name", "task"), CASES)
def test_metric_zero_weight_equals_dropped_row(name, task):
    (pool, y), sample_weight = make_predictions(task), make_sample_weights("counts", 0)
    dropped = make_problem(
        task, name, pool[:, sample_weight > 0], y[sample_weight > 0], sample_weight[sample_weight > 0]
    )
    assert make_problem(task, name, pool, y, sample_weight).score(pool[0]) == pytest.approx(
        dropped.score(pool[0, sample_weight > 0])
    )


@pytest.mark.parametrize(("name", "task"), CASES)
def test_metric_estimate_is_within_tolerance(name, task):
    (pool, y), sample_weight = make_predictions(task), make_sample_weights("any", 0)
    problem = make_problem(task, name, pool, y, sample_weight)
    exact, estimate = problem.score(pool[0]), jax.jit(problem.metric.estimate)(problem.y_true, pool[0], sample_weight)
    assert abs(float(estimate) - exact) <= problem.metric.get_estimate_tolerance(abs(exact), len(sample_weight))


def test_metric_applies_its_options():
    pool, y = make_predictions("regression")
    pinball = make_problem("regression", METRICS["pinball"](alpha=0.9), pool, y)
    assert pinball.score(pool[0]) == pytest.approx(sk.mean_pinball_loss(y, pool[0], alpha=0.9))
    pool, y = make_predictions("binary")
    micro = make_problem("binary", METRICS["fbeta"](beta=0.5, average="micro"), pool, y)
    assert micro.score(pool[0]) == pytest.approx(sk.fbeta_score(y, pool[0] > 0.5, beta=0.5, average="micro"))
