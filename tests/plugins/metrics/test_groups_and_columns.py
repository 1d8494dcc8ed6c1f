"""The built-in metrics that read groups, an event column, soft or missing labels, or several quantiles."""

from dataclasses import replace
from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings, strategies as st
from scipy import special, stats
from sklearn import metrics as sk

import ensembler
from ensembler.data.pool import Pool
from ensembler.errors import InputError
from ensembler.scoring.sweep import Trials
from ensembler.testing.synthetic_data import bind_metric, make_task_labels
from samples import REGISTRY, make_predictions, make_sample_weights

SEEDS, VOTES = st.integers(0, 999), st.sampled_from([0, 2])
GROUPS = np.random.default_rng(0).permutation(np.repeat([0, 2, 3, 5, 6, 9], [5, 10, 15, 20, 30, 40]))


def make_problem(spec, task, pool, y, sample_weight=None, **label_fields):
    labels = replace(make_task_labels(task, y), **label_fields)
    metric = bind_metric(ensembler.Metric.model_validate(spec, context={"registry": REGISTRY}), labels)
    named_pool = Pool(tuple(map(str, range(len(pool)))), list(pool))
    return ensembler.Problem(named_pool, labels, metric, np.ones(len(y)) if sample_weight is None else sample_weight)


def average_over_groups(function, y, y_pred, groups, sample_weight=None):
    sample_weight = np.ones(len(y)) if sample_weight is None else sample_weight
    masks = [(groups == group) & (sample_weight > 0) for group in np.unique(groups[sample_weight > 0])]
    return np.average([function(y[m], y_pred[m]) for m in masks], weights=[sample_weight[m].mean() for m in masks])


def compute_ndcg(y, y_pred, k=None):
    return sk.ndcg_score([y], [y_pred], k=k) if len(y) > 1 else float(y[0] > 0)


def compute_average_precision_at_3(y, y_pred):
    hits = y[np.argsort(-y_pred)][:3] > 0
    return (hits * hits.cumsum() / np.arange(1, len(hits) + 1)).sum() / max(1, min(3, (y > 0).sum()))


def compute_concordance(times, y_pred, events, sample_weight):
    is_comparable = events[:, None] & ((times[:, None] < times) | ((times[:, None] == times) & ~events))
    pair_weights = is_comparable * np.outer(sample_weight, sample_weight)
    return np.average((1 + np.sign(y_pred - y_pred[:, None])) / 2, weights=pair_weights)


def make_graded_predictions(seed=0, votes=0):
    pool, y = make_predictions("regression", seed, votes=votes)
    return pool, np.maximum(y - 8, 0)


@pytest.mark.filterwarnings("ignore:No positive class")
@pytest.mark.parametrize(
    ("spec", "reference"),
    [
        ("ndcg", compute_ndcg),
        ({"use": "ndcg", "k": 3}, partial(compute_ndcg, k=3)),
        ({"use": "ndcg", "k": 5, "gain": "exponential"}, lambda y, y_pred: compute_ndcg(2**y - 1, y_pred, 5)),
        ("mean_average_precision", lambda y, y_pred: sk.average_precision_score(y > 0, y_pred)),
    ],
)
@settings(max_examples=10)
@given(seed=SEEDS, votes=VOTES, weighting=st.sampled_from(["equal", "counts", "any"]))
def test_ranking_metric_matches_scikit_learn(spec, reference, seed, votes, weighting):
    (pool, y), sample_weight = make_graded_predictions(seed, votes), make_sample_weights(weighting, seed)
    problem = make_problem(spec, "regression", pool, y, sample_weight, groups=GROUPS)
    assert problem.score(pool[0]) == pytest.approx(average_over_groups(reference, y, pool[0], GROUPS, sample_weight))


def test_mean_average_precision_at_k_divides_by_at_most_k():
    pool, y = make_graded_predictions()
    problem = make_problem({"use": "mean_average_precision", "k": 3}, "regression", pool, y, groups=GROUPS)
    expected = average_over_groups(compute_average_precision_at_3, y, pool[0], GROUPS)
    assert problem.score(pool[0]) == pytest.approx(expected)


def test_ndcg_orders_close_predictions_beside_an_outlier():
    pool, y = make_graded_predictions()
    y_pred = np.r_[-1e30, pool[0, 1:]]
    expected = average_over_groups(compute_ndcg, y, y_pred, GROUPS)
    assert make_problem("ndcg", "regression", pool, y, groups=GROUPS).score(y_pred) == pytest.approx(expected)


@pytest.mark.parametrize("spec", [{"use": "ndcg", "k": 5}, "mean_average_precision"])
def test_ranking_metric_compiled_estimate_equals_score(spec):
    (pool, y), sample_weight = make_graded_predictions(votes=2), make_sample_weights("counts", 0)
    problem = make_problem(spec, "regression", pool, y, sample_weight, groups=GROUPS)
    estimate = jax.jit(problem.metric.estimate)(problem.y_true, pool[0], sample_weight)
    assert float(estimate) == pytest.approx(problem.score(pool[0]), abs=1e-5)


def test_ranking_sweep_candidate_scores_follow_group_multiplicities():
    pool, y = make_graded_predictions()
    problem = make_problem("ndcg", "regression", pool, y, GROUPS % 3 * 1.0, groups=GROUPS)
    np.testing.assert_allclose(problem.candidate_estimates.scores, list(map(problem.score, pool)))


@pytest.mark.parametrize("spec", [{"use": "ndcg", "k": 5}, "mean_average_precision"])
def test_ranking_sweep_screening_keeps_the_informative_candidate(spec):
    rng = np.random.default_rng(0)
    y = rng.integers(3, size=4000) * 1.0
    pool = (np.arange(30) % 29 == 0)[:, None] * y + rng.normal(size=(30, 4000))
    problem = make_problem(spec, "regression", pool, y, groups=np.arange(4000) // 20)
    trials = Trials(pool[0], problem.w, np.arange(1, 21) / 20, np.ones(30, bool), screen=True)
    scores = problem.sweep.score_trials(trials).scores
    assert np.isnan(scores).all(axis=1).sum() > 20 and np.nanargmax(scores) // 20 == 29


@pytest.mark.parametrize(
    ("name", "task", "reference"),
    [
        ("pearson", "regression", lambda y, y_pred: stats.pearsonr(y, y_pred)[0]),
        ("spearman", "regression", lambda y, y_pred: stats.spearmanr(y, y_pred)[0]),
        ("rmse", "multitarget", sk.root_mean_squared_error),
        ("log_loss", "multiclass", partial(sk.log_loss, labels=range(4))),
    ],
)
@pytest.mark.parametrize("votes", [0, 4])
def test_per_group_matches_reference(name, task, reference, votes):
    (pool, y), sample_weight = make_predictions(task, votes=votes), GROUPS % 3 * 1.0
    problem = make_problem({"use": "per_group", "metric": name}, task, pool, y, sample_weight, groups=GROUPS)
    assert problem.score(pool[0]) == pytest.approx(average_over_groups(reference, y, pool[0], GROUPS, sample_weight))


def test_per_group_omits_groups_with_one_class():
    pool, y = make_predictions("binary")
    y[GROUPS < 3] = 0
    problem = make_problem({"use": "per_group", "metric": "roc_auc"}, "binary", pool, y, groups=GROUPS)
    expected = average_over_groups(sk.roc_auc_score, y, pool[0], GROUPS, (GROUPS >= 3) * 1.0)
    estimate = jax.jit(problem.metric.estimate)(problem.y_true, pool[0], problem.w)
    assert [problem.score(pool[0]), float(estimate)] == pytest.approx([expected, expected])


def test_per_group_accepts_a_function():
    pool, y = make_predictions("regression")
    metric, search = {"use": "per_group", "metric": sk.max_error}, {"use": "greedy_blend", "step": 0.5}
    result = ensembler.blend(pool, y, metric=metric, groups=GROUPS, search=search, holdout=2)
    assert not result.record.higher_is_better
    assert result.search_score == pytest.approx(average_over_groups(sk.max_error, y, result.oof, GROUPS))


@settings(max_examples=10)
@given(seed=SEEDS, votes=VOTES, weighting=st.sampled_from(["equal", "counts", "any"]), risk=st.booleans())
def test_concordance_index_matches_pair_count(seed, votes, weighting, risk):
    (pool, y), sample_weight = make_predictions("regression", seed, votes=votes), make_sample_weights(weighting, seed)
    events = np.random.default_rng(seed).random(len(y)) < 0.6
    spec = {"use": "concordance_index", "risk": risk}
    problem = make_problem(spec, "regression", pool, y, sample_weight, columns={"event": events})
    expected = compute_concordance(y, pool[0], events, sample_weight)
    assert problem.score(-pool[0] if risk else pool[0]) == pytest.approx(expected)


def test_concordance_index_reads_the_event_column_of_the_label_table():
    (pool, y), events = make_predictions("regression"), np.arange(120) % 3 > 0
    table, metric = (
        pd.DataFrame({"months": y, "died": events}),
        {"use": "concordance_index", "event": "died", "risk": True},
    )
    result = ensembler.blend(-pool, table, target="months", metric=metric, search="greedy_blend", holdout=2)
    assert result.search_score == pytest.approx(compute_concordance(y, -result.oof, events, np.ones(120)))


@pytest.mark.parametrize(("columns", "cause"), [({}, "no such column"), ({"event": np.arange(120)}, "found 2")])
def test_concordance_index_invalid_event_error_names_option(columns, cause):
    with pytest.raises(InputError, match=cause) as error:
        make_problem("concordance_index", "regression", *make_predictions("regression"), columns=columns)
    assert "metric.event" in str(error.value)


@pytest.mark.parametrize("task", ["binary", "multiclass"])
@pytest.mark.parametrize(
    ("name", "compute_terms"), [("kl_divergence", special.rel_entr), ("log_loss", lambda y, p: -special.xlogy(y, p))]
)
def test_soft_label_metric_matches_scipy(task, name, compute_terms):
    (pool, y), sample_weight = make_predictions(task), make_sample_weights("any", 0)
    shares = make_predictions(task, votes=3)[0][1]
    problem = make_problem(name, task, pool, y, sample_weight, probabilities=shares)
    terms = compute_terms(*(np.c_[1 - values, values] if task == "binary" else values for values in (shares, pool[0])))
    assert problem.score(pool[0]) == pytest.approx(np.average(terms.sum(axis=1), weights=sample_weight))


def test_log_loss_search_scores_soft_labels():
    pool, _ = make_predictions("multiclass")
    result = ensembler.blend(pool[1:], pool[0], metric="log_loss", holdout=2)
    assert result.search_score == pytest.approx(-(pool[0] * np.log(result.oof)).sum(axis=1).mean())


def test_pinball_search_averages_several_quantiles():
    (pool, y), levels = make_predictions("regression"), [0.1, 0.5, 0.8]
    quantiles = pool[..., None] + stats.norm.ppf(levels)
    result = ensembler.blend(quantiles, y, metric={"use": "pinball", "alpha": levels}, holdout=2)
    losses = [sk.mean_pinball_loss(y, result.oof[:, index], alpha=level) for index, level in enumerate(levels)]
    assert result.search_score == pytest.approx(np.mean(losses))


@pytest.mark.parametrize(("name", "reference"), [("roc_auc", sk.roc_auc_score), ("log_loss", sk.log_loss)])
def test_labelwise_metric_omits_missing_cells(name, reference):
    pool, y = make_predictions("multilabel")
    is_known = np.random.default_rng(0).random(y.shape) < [0.9, 0.7, 0.5, 0.0]
    problem = make_problem(name, "multilabel", pool, y * is_known, label_mask=is_known)
    expected = np.mean([reference(y[rows, index], pool[0, rows, index]) for index, rows in enumerate(is_known.T[:3])])
    assert problem.score(pool[0]) == pytest.approx(expected)
    assert float(jax.jit(problem.metric.estimate)(problem.y_true, pool[0], problem.w)) == pytest.approx(expected, 1e-3)


def test_mape_zero_label_is_rejected():
    pool, y = make_predictions("regression")
    with pytest.raises(InputError, match="label of 0. Use smape"):
        ensembler.blend(pool - 5, y - 5, metric="mape")


@pytest.mark.parametrize("spec", ["ndcg", {"use": "per_group", "metric": "pearson"}, lambda y, y_pred, groups: 0.0])
def test_metric_without_groups_error_names_option(spec):
    with pytest.raises(InputError, match="needs each row's group.*--group"):
        ensembler.blend(*make_predictions("regression"), metric=spec)


def test_default_search_by_ndcg_beats_best_candidate_where_squared_error_misleads():
    """The `level` candidate knows each query's mean label, which dominates the squared error and ranks nothing."""
    rng, queries = np.random.default_rng(0), np.arange(3000) // 10
    levels, utility = rng.integers(0, 8, 300)[queries], rng.integers(0, 4, 3000)
    pool = {f"ranker{index}": 0.1 * (utility + 2 * rng.normal(size=3000)) + 4 for index in range(4)}
    pool["level"] = levels + 1.5 + rng.normal(size=3000)
    result = ensembler.blend(pool, levels + utility, metric={"use": "ndcg", "k": 5}, groups=queries, holdout=2)
    pointwise = ensembler.blend(pool, levels + utility, metric="rmse", holdout=0)
    pointwise_score = sk.ndcg_score((levels + utility).reshape(-1, 10), pointwise.oof.reshape(-1, 10), k=5)
    assert result.held_out.verdict == "gain" and pointwise_score < result.held_out.best_single


def test_ndcg_search_in_logit_space_matches_scikit_learn():
    pool, y = make_predictions("binary")
    result = ensembler.blend(pool, y, metric="ndcg", groups=GROUPS, space="logit", holdout=0)
    assert result.search_score == pytest.approx(average_over_groups(compute_ndcg, y, result.oof, GROUPS))
