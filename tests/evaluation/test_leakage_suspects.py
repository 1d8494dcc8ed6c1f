import numpy as np
import pytest
from scipy.special import expit

import ensembler
from ensembler.evaluation.leakage_suspects import find_suspects
from samples import make_problem


def make_pool(noise_scales):
    """Return regression candidates with these errors, and a target of unit variance."""
    rng = np.random.default_rng(0)
    y = rng.normal(size=1000)
    return np.array([y + scale * rng.normal(size=len(y)) for scale in noise_scales]), y


@pytest.mark.parametrize(
    ("noise_scales", "expected_count"),
    [
        ([0.1, 0.12, 0.6], 2),
        ([0.01, 0.1, 0.12, 0.6, 0.7, 3], 3),
        ([0.1] * 12 + [0.6], 12),
        ([0.1, 0.12] + [1.1] * 6, 2),
        ([0.3, 0.35, 0.4, 1.0, 1.1, 5], 0),
        ([0.3] * 20 + [0.8], 0),
        ([0.2, 0.3, 0.45, 0.7], 0),
    ],
)
def test_find_suspects_returns_all_above_lowest_gap(noise_scales, expected_count):
    suspects = find_suspects(make_problem("regression", "rmse", *make_pool(noise_scales)))
    assert sorted(map(int, suspects)) == list(range(expected_count))


def test_find_suspects_rare_class_by_accuracy():
    rng = np.random.default_rng(0)
    logits = rng.normal(size=1000) - 3
    y = (rng.random(1000) < expit(logits)).astype(int)
    pool = np.array([0.1 + 0.8 * y, 0.2 + 0.6 * y, expit(logits)])
    assert find_suspects(make_problem("binary", "accuracy", pool, y)) == ("00", "01")


@pytest.mark.parametrize("holdout", [0, 2])
def test_result_headlines_name_all_suspects(holdout, tmp_path):
    values, y = make_pool([0.1, 0.15, 0.6])
    pool = dict(zip(["forest", "trees", "linear"], values, strict=True))
    result = ensembler.blend(pool, y, metric="rmse", search="greedy_blend", holdout=holdout, out=tmp_path / "run")
    assert repr(result).startswith("Possible leak: 'forest', 'trees' are")
    assert "<h1>2 candidates may have seen the labels: forest, trees" in (tmp_path / "run" / "report.html").read_text()
