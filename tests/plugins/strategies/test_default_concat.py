from threading import get_ident

import numpy as np
import pytest

import ensembler
from ensembler.probing import probe, projection
from ensembler.search import probe_fitter
from samples import HEADS, make_embeddings

FOLDS = np.arange(120) % 3


def run_concat(pool, y, metric="rmse", **options):
    return ensembler.concat(pool, y, metric=metric, **{"holdout": 0, **options})


@pytest.fixture
def project_heads(monkeypatch):
    """Make 120 rows count as many, so that a linear head on more than 120 columns uses 16 components of each."""
    monkeypatch.setattr(probe, "MAX_GRAM_ROWS", 50)
    monkeypatch.setattr(projection, "MIN_RANK", 8)


def test_default_concat_fit_count_does_not_grow_with_pool():
    fit_counts = []

    class CountingHead(ensembler.Head):
        name = "counting"

        def fit(self, x, labels, w, seed):
            fit_counts[-1] += 1
            return HEADS["knn"]().fit(x, labels, w, seed)

        def predict(self, parameters, x, task):
            return HEADS["knn"]().predict(parameters, x, task)

    for count in (3, 30):
        fit_counts.append(0)
        run_concat(*make_embeddings("regression", widths=(8,) * count), head=CountingHead(), max_members=2)
    assert fit_counts[1] <= fit_counts[0] + 2 < 12


@pytest.mark.parametrize("head", ["linear", "knn", "rbf"])
def test_narrow_embedding_is_not_outweighed_by_wide_one(head):
    rng, y = np.random.default_rng(0), np.arange(240) % 2
    pool = {"narrow": 4 * y[:, None] + rng.normal(size=(240, 2)), "wide": rng.normal(size=(240, 2000))}
    assert run_concat(pool, y, "accuracy", head=head, holdout=2).held_out.mean_of_all > 0.95


def test_rbf_head_learns_what_linear_head_cannot():
    x = np.random.default_rng(0).normal(size=(240, 3))
    y = (x[:, 0] * x[:, 1] > 0).astype(int)
    scores = [run_concat([x], y, "accuracy", head=head).search_score for head in ("linear", "rbf")]
    assert scores[0] < 0.7 and scores[1] > 0.85


@pytest.mark.parametrize("search", ["auto", "greedy_concat", "greedy_blend"])
def test_held_out_curve_matches_refits_of_first_members(search):
    pool, y = make_embeddings("regression", widths=(8,) * 5, noise=0.8)
    result, y_pred = run_concat(pool, y, search=search, holdout=3, folds=FOLDS), np.empty(120)
    for fold, fold_score in enumerate(result.held_out.folds):
        members = dict(list(fold_score.members.items())[:2])
        terms = {(name,): weight for name, weight in members.items()} if "blend" in search else {tuple(members): 1}
        y_pred[fold == FOLDS] = 0
        for names, weight in terms.items():
            x, is_training = np.hstack([pool[name] for name in names]), fold != FOLDS
            refit = run_concat([x[is_training]], y[is_training], folds=FOLDS[is_training])
            y_pred[~is_training] += weight / sum(terms.values()) * refit.predict([x[~is_training]])
    (point,) = (point for point in result.record.curve if point.members == 2)
    assert point.held_out == pytest.approx(np.sqrt(np.mean((y_pred - y) ** 2)), rel=2e-3)


@pytest.mark.parametrize("search", ["auto", "greedy_concat"])
def test_required_embedding_is_concatenated(search):
    pool, y = make_embeddings("regression")
    pool["noise"], pool["other"] = np.random.default_rng(0).normal(size=(2, 120, 8))
    result = run_concat(pool, y, search=search, require=["noise", "other"], max_members=3)
    (concat,) = result.record.embeddings.concats
    assert concat.members == tuple(step.name for step in result.steps) and concat.members[:2] == ("noise", "other")


def test_default_concat_steps_have_scores_of_head():
    result = run_concat(*make_embeddings("regression"), head="knn")
    assert len(result.steps) > 1 and result.steps[-1].score == pytest.approx(result.search_score)


@pytest.mark.usefixtures("project_heads")
def test_projected_head_matches_exact_head_on_low_rank_embeddings():
    pool, y = make_embeddings("regression", widths=(8,) * 3)
    pool = {name: np.tile(x, 6) for name, x in pool.items()}
    options = {"head": {"use": "linear", "strength": 0.03}, "require": list(pool)}
    projected, exact = (run_concat(pool, y, search=search, **options) for search in ("auto", "greedy_concat"))
    np.testing.assert_allclose(projected.predict(pool), exact.predict(pool), rtol=1e-3)


@pytest.mark.usefixtures("project_heads")
def test_projected_head_does_not_depend_on_fold_labels():
    pool, y = make_embeddings("regression", widths=(70,) * 4, noise=1.5)
    changed = np.where(FOLDS == 0, y + 1, y)
    before, after = (run_concat(pool, labels, holdout=3, folds=FOLDS) for labels in (y, changed))
    assert len(before.held_out.folds[0].members) > 1
    assert before.record.delivered == after.record.delivered == "ensemble"
    np.testing.assert_array_equal(before.held_out_predictions[FOLDS == 0], after.held_out_predictions[FOLDS == 0])


@pytest.mark.parametrize(("has_signal", "expected"), [(True, ["visible", "hidden"]), (False, ["visible"])])
def test_default_concat_of_small_pool_keeps_signal_outside_principal_components(monkeypatch, has_signal, expected):
    monkeypatch.setattr(projection, "MIN_RANK", 4)
    rng = np.random.default_rng(0)
    first, second, noise = rng.normal(size=(3, 600))
    factors = np.tile(rng.normal(size=(600, 6)), 10)
    pool = {"visible": np.c_[first, noise], "hidden": np.c_[factors, second]}
    y = first + has_signal * second / 2 + rng.normal(size=600) / 2
    result = run_concat(pool, y)
    assert list(result.weights) == expected and ("all the candidates" in result.stop_reason) == has_signal


def test_default_concat_folds_in_threads_match_serial_folds(monkeypatch):
    pool, y = make_embeddings("regression", widths=(8,) * 5)
    predictions, reporting_threads = [], set()
    monkeypatch.setattr(probe_fitter, "MAX_GRAM_ROWS", 50)
    for cpu_count in (1, 4):
        monkeypatch.setattr(probe_fitter, "count_cpus", lambda count=cpu_count: count)
        result = run_concat(pool, y, holdout=5, progress=lambda _: reporting_threads.add(get_ident()))
        predictions.append(result.held_out_predictions)
    np.testing.assert_allclose(*predictions, rtol=1e-5)
    assert reporting_threads == {get_ident()}
