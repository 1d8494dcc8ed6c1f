import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

import ensembler
from samples import make_embeddings, make_predictions

COARSE_SEARCH = {"use": "greedy_blend", "step": 0.25}


def run_blend(pool, y, metric, **options):
    return ensembler.blend(pool, y, metric=metric, **{"search": COARSE_SEARCH, "holdout": 0} | options)


@pytest.mark.parametrize(
    ("task", "function", "name", "sign"),
    [
        ("regression", metrics.mean_absolute_error, "mae", 1),
        ("regression", metrics.get_scorer("neg_root_mean_squared_error"), "rmse", -1),
        ("multitarget", metrics.r2_score, "r2", 1),
        ("binary", metrics.roc_auc_score, "roc_auc", 1),
        ("binary", metrics.get_scorer("roc_auc"), "roc_auc", 1),
        ("binary", metrics.matthews_corrcoef, "mcc", 1),
        ("multiclass", metrics.log_loss, "log_loss", 1),
        ("multiclass", metrics.get_scorer("neg_log_loss"), "log_loss", -1),
        ("multiclass", metrics.make_scorer(metrics.f1_score, average="macro"), "f1_macro", 1),
        ("multilabel", metrics.get_scorer("f1_micro"), "f1_micro", 1),
    ],
)
def test_function_or_scorer_matches_builtin_metric(task, function, name, sign):
    pool, y = make_predictions(task)
    actual, expected = run_blend(pool, y, function), run_blend(pool, y, name)
    assert actual.weights == expected.weights
    assert sign * actual.search_score == pytest.approx(expected.search_score)


def test_function_gets_original_labels_of_its_fold():
    (pool, y), sizes = make_predictions("multiclass"), set()
    names = np.array(["ant", "bee", "cat", "dog"])

    def compute_accuracy(y_true, y_pred):
        sizes.add(len(y_true))
        return np.mean([a == b for a, b in zip(y_true, y_pred.tolist(), strict=True)])

    result = run_blend(pool, names[y], compute_accuracy, holdout=2)
    assert result.held_out.ensemble == run_blend(pool, y, "accuracy", holdout=2).held_out.ensemble
    assert 60 in sizes and result.metric == "compute_accuracy"


def test_function_gets_sample_weights():
    (pool, y), sample_weight = make_predictions("regression"), np.linspace(0.1, 2, 120)
    result = run_blend(pool, y, metrics.mean_squared_error, sample_weight=sample_weight)
    assert result.search_score == pytest.approx(metrics.mean_squared_error(y, result.oof, sample_weight=sample_weight))


def test_function_works_with_default_search():
    pool, y = make_predictions("regression")
    result = ensembler.blend(pool, y, metric=lambda y, y_pred: np.abs(y - y_pred).max(), holdout=2)
    assert result.search_score == np.abs(y - result.oof).max() < np.abs(y - pool).max(axis=1).min()


def test_function_incompatible_with_task_reports_its_error():
    with pytest.raises(ensembler.EnsemblerError, match="f1_score raised ValueError"):
        run_blend(*make_predictions("regression"), metrics.f1_score)


def test_function_of_probabilities_requires_direction_for_unsorted_classes():
    pool, y = make_predictions("binary")
    labels = np.array(["ok", "fraud"])[y]
    with pytest.raises(ensembler.EnsemblerError, match="probability of 'fraud'.*sorted order"):
        run_blend(pool, labels, metrics.log_loss, positive="fraud")
    metric = ensembler.Function(
        lambda y_true, y_pred: metrics.log_loss(y_true == "fraud", y_pred), higher_is_better=False
    )
    assert run_blend(pool, labels, metric, positive="fraud").weights == run_blend(pool, y, "log_loss").weights


@pytest.mark.parametrize(
    ("metric", "sign"), [(metrics.mean_poisson_deviance, 1), (metrics.get_scorer("neg_mean_poisson_deviance"), -1)]
)
def test_function_poisson_deviance_accepts_zero_counts(metric, sign):
    rng = np.random.default_rng(0)
    rate = rng.uniform(0.2, 3, 120)
    y, pool = rng.poisson(rate), rate * rng.lognormal(0, 0.5, (4, 120))
    result = run_blend(pool, y, metric)
    best_single = min(metrics.mean_poisson_deviance(y, y_pred) for y_pred in pool)
    assert sign * result.search_score == pytest.approx(metrics.mean_poisson_deviance(y, result.oof))
    assert sign * result.search_score < best_single


def compute_squared_correlation(y, y_pred):
    return np.corrcoef(y, y_pred)[0, 1] ** 2


def compute_odds_ratio(y, y_pred):
    (tn, fp), (fn, tp) = metrics.confusion_matrix(y, y_pred).tolist()
    return tp * tn / (fp * fn)


@pytest.mark.parametrize(
    ("task", "function"), [("regression", compute_squared_correlation), ("binary", compute_odds_ratio)]
)
def test_function_degenerate_on_extreme_predictions_is_maximized(task, function):
    assert run_blend(*make_predictions(task), function).record.higher_is_better


@pytest.mark.parametrize("name", ["roc_auc", "average_precision"])
def test_scorer_accepts_two_label_columns(name):
    pool, y = make_predictions("multilabel")
    pool, y = pool[..., :2], y[:, :2]
    assert run_blend(pool, y, metrics.get_scorer(name)).search_score == pytest.approx(
        run_blend(pool, y, name).search_score
    )


def test_function_with_required_weight_parameter_gets_unit_weights():
    pool, y = make_predictions("regression")
    result = run_blend(pool, y, lambda y, y_pred, sample_weight: np.average(abs(y - y_pred), weights=sample_weight))
    assert result.search_score == pytest.approx(run_blend(pool, y, "mae").search_score)


def test_function_of_decisions_accepts_first_class_as_positive():
    pool, y = make_predictions("binary")
    result = run_blend(pool, np.array(["ok", "fraud"])[y], lambda y, y_pred: np.mean(y == y_pred), positive="fraud")
    assert result.search_score == run_blend(pool, y, "accuracy").search_score


def test_function_that_needs_every_class_survives_resampling_a_rare_class():
    pool, y = make_predictions("multiclass")
    y = np.where((y == 3) & (np.cumsum(y == 3) > 2), 0, y)
    result = run_blend(pool, y, metrics.log_loss, holdout=2)
    assert result.held_out.ensemble == pytest.approx(run_blend(pool, y, "log_loss", holdout=2).held_out.ensemble)


def test_function_that_writes_to_its_arguments_cannot_alter_the_labels():
    def compute_mae_destructively(y, y_pred):
        y -= y_pred
        return abs(y).mean()

    pool, y = make_predictions("regression")
    assert run_blend(pool, y, compute_mae_destructively).search_score == pytest.approx(
        run_blend(pool, y, "mae").search_score
    )


@pytest.mark.parametrize("convert", [np.array, lambda y: pd.Series(y, dtype="category")])
@pytest.mark.parametrize("classes", [[-1, 7], [False, True], ["no", "yes"], [1.0, 2.0], ["0", "1"]])
@pytest.mark.parametrize("job", ["blend", "concat"])
def test_function_gets_labels_of_the_given_type(job, classes, convert):
    (pool, y), seen = make_predictions("binary") if job == "blend" else make_embeddings("binary", widths=(8,)), set()

    def record_labels(y_true, y_pred):
        seen.update(map(repr, np.unique(np.r_[y_true, y_pred]).tolist()))
        return np.mean(y_true == y_pred)

    metric = ensembler.Function(record_labels, reads="decisions")
    getattr(ensembler, job)(
        pool, convert([classes[index] for index in y]), metric=metric, search=COARSE_SEARCH, holdout=0
    )
    assert seen == set(map(repr, classes))
