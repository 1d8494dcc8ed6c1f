from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st
from sklearn.metrics import accuracy_score

import ensembler
from ensembler.search import probe_fitter
from samples import HEADS, METRICS, STRATEGIES, make_embeddings, make_predictions, make_probe

FOLDS = np.arange(120) % 3
META_STRATEGY_OPTIONS = {
    "bagged": {"bags": 2, "inner": "greedy_concat"},
    "nested": {"starts": 2, "inner": "greedy_concat"},
}


def run_concat(pool, y, metric="accuracy", search="greedy_concat", **options):
    return ensembler.concat(pool, y, metric=metric, search=search, **{"holdout": 0, **options})


def compute_cka(first, second):
    x, y = ((array - array.mean(axis=0)) / array.std(axis=0) for array in (first.astype(float), second.astype(float)))
    return np.linalg.norm(x.T @ y) ** 2 / (np.linalg.norm(x.T @ x) * np.linalg.norm(y.T @ y))


@settings(max_examples=10)
@given(st.integers(0, 999))
def test_greedy_concat_without_screening_matches_reference_steps(seed):
    pool, y = make_embeddings("multiclass", seed, widths=(8,) * 5)
    head, members, best = HEADS["paper"](learning_rate=0.03), [], 0
    probe = make_probe("multiclass", head, pool, y)
    while candidates := [name for name in pool if name not in members]:
        scores = {name: accuracy_score(y, probe.get_oof_predictions([*members, name]).argmax(1)) for name in candidates}
        if max(scores.values()) <= best + 1e-4:
            break
        best = max(scores.values())
        tied = [name for name in candidates if scores[name] == best]
        concatenated = np.hstack([pool[name] for name in members]) if members else None
        members.append(min(tied, key=lambda name: compute_cka(concatenated, pool[name])) if members else tied[0])
    result = run_concat(pool, y, search={"use": "greedy_concat", "head": head, "screen": False})
    assert [step.name for step in result.steps] == members and result.search_score == pytest.approx(best)


@pytest.mark.parametrize(("rows", "screen"), [(120, True), (1200, False)])
def test_greedy_concat_breaks_ties_beyond_shortlist_by_cka(rows, screen):
    rng, y = np.random.default_rng(0), np.arange(rows) % 4
    shared, noise = rng.normal(size=(rows, 3)), rng.normal(size=(8, rows, 3))
    pool = {"first": np.c_[np.eye(4)[y][:, [0] * 8 + [1] * 8], shared]}
    pool |= {
        f"e{index}": np.c_[np.eye(4)[y][:, [2] * 16], noise[index] + (8 - index) / 2 * shared] for index in range(8)
    }
    step = run_concat(pool, y, search={"use": "greedy_concat", "screen": screen}).steps[1]
    expected = {name: compute_cka(pool["first"], x) for name, x in pool.items() if name != "first"}
    assert {tie.name: tie.correlation for tie in step.ties} == pytest.approx(expected, abs=1e-4)
    assert step.name == min(expected, key=expected.get) and step.score == 1


@pytest.mark.parametrize("search", [name for name in STRATEGIES if name not in ("fixed", "stack")])
@pytest.mark.parametrize(
    ("task", "metric", "options"),
    [
        ("multiclass", "log_loss", {"calibrate": True}),
        ("binary", "f1", {"thresholds": True, "head": "knn"}),
        ("regression", "rmse", {"max_members": 3}),
    ],
)
def test_held_out_predictions_do_not_depend_on_fold_labels(search, task, metric, options, monkeypatch):
    # A fallback is chosen on all folds, and would replace the ensemble's predictions with a baseline's.
    get_plan = STRATEGIES["auto"].make_plan
    monkeypatch.setattr(STRATEGIES["auto"], "make_plan", lambda *args: replace(get_plan(*args), fall_back=False))
    pool, y = make_embeddings(task, widths=(8,) * 8)
    changed, search = y.copy(), {"use": search, **META_STRATEGY_OPTIONS.get(search, {})}
    changed[FOLDS == 0] = y[FOLDS == 0][::-1] + 50 * (task == "regression")
    before, after = (
        run_concat(pool, labels, metric, search, holdout=3, folds=FOLDS, **options) for labels in (y, changed)
    )
    np.testing.assert_array_equal(before.held_out_predictions[FOLDS == 0], after.held_out_predictions[FOLDS == 0])
    assert not np.array_equal(before.held_out_predictions, after.held_out_predictions)


def test_held_out_scores_match_refits_on_training_folds():
    pool, y = make_embeddings("regression", widths=(8,) * 6)  # With equal widths, stacking them changes no scale.
    predictions = np.empty((3, 120))
    for is_test in (np.equal(FOLDS, fold) for fold in range(3)):
        train, test = ({name: x[rows] for name, x in pool.items()} for rows in (~is_test, is_test))
        options = {"y": y[~is_test], "metric": "rmse", "folds": FOLDS[~is_test]}
        predictions[0, is_test] = run_concat(train, **options).predict(test)
        predictions[1, is_test] = run_concat(train, max_members=1, **options).predict(test)
        predictions[2, is_test] = run_concat([np.hstack(list(train.values()))], **options).predict(
            [np.hstack(list(test.values()))]
        )
    held_out = run_concat(pool, y, "rmse", holdout=3, folds=FOLDS).held_out
    expected = np.sqrt(((predictions - y) ** 2).mean(axis=1))
    assert [held_out.ensemble, held_out.best_single, held_out.mean_of_all] == pytest.approx(expected, rel=1e-3)
    assert held_out.gain == pytest.approx(expected[1] - expected[0], rel=1e-2)


def test_full_concatenation_baseline_is_skipped_above_memory_limit(monkeypatch):
    monkeypatch.setattr(probe_fitter, "MAX_CONCATENATED_BYTES", 1000)
    copying, streaming = (run_concat(*make_embeddings("binary"), holdout=2, head=head) for head in ("knn", "linear"))
    assert copying.held_out.mean_of_all is None and "too large to fit" in repr(copying)
    assert streaming.held_out.mean_of_all > 0.7


@pytest.mark.parametrize("search", META_STRATEGY_OPTIONS)
def test_meta_strategy_predicts_weighted_mean_of_heads(search):
    pool, y = make_embeddings("regression", widths=(8,) * 6)
    inner = {"use": "greedy_concat", "min_gain": 0.05}
    result = run_concat(pool, y, "rmse", {"use": search, "inner": inner})
    concats = result.record.embeddings.concats
    concatenated = [[np.hstack([pool[name] for name in term.members])] for term in concats]
    expected = sum(
        term.weight * run_concat(x, y, "rmse").predict(x) for term, x in zip(concats, concatenated, strict=True)
    )
    assert len(concats) > 1 and all(part.joined for part in result.record.tree.parts)
    np.testing.assert_allclose(result.predict(pool), expected, rtol=1e-3)


def test_auto_limits_concat_to_third_of_pool_by_default():
    pool, y = make_embeddings("regression", widths=(8,) * 18, noise=2.5)
    assert len(run_concat(pool, y, "rmse", "auto").weights) == 6
    assert len(run_concat(pool, y, "rmse", "auto", max_members=8).weights) == 8


def test_greedy_concat_reports_no_gain_on_noise():
    rng = np.random.default_rng(0)
    result = run_concat(rng.normal(size=(30, 120, 8)), np.arange(120) % 2, holdout=5)
    assert result.search_score > 0.6 and result.held_out.verdict != "gain"


@pytest.mark.parametrize("metric", METRICS)
def test_greedy_concat_supports_metric(metric):
    task = next(task for task in ("multiclass", "binary", "regression") if task in METRICS[metric].tasks)
    result = run_concat(*make_embeddings(task, noise=2.5), metric, task=task)
    assert all(step.gain > 0 for step in result.steps[1:]) and result.search_score == pytest.approx(
        result.steps[-1].score
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"head": "knn", "search": {"use": "bagged", "inner": {"use": "greedy_concat", "head": "ridge"}}}, "one head"),
        ({"head": "lineer"}, "Did you mean 'linear'"),
        ({"logits": True}, "concat.. has no option 'logits'"),
    ],
)
def test_concat_rejects_invalid_options(options, message):
    with pytest.raises(ensembler.EnsemblerError, match=message):
        run_concat(*make_embeddings("binary"), **options)


def test_greedy_concat_rejects_predictions():
    with pytest.raises(ensembler.EnsemblerError, match="Use greedy_blend"):
        ensembler.blend(*make_predictions("binary"), metric="accuracy", search="greedy_concat")
