import numpy as np
import pytest
from sklearn.decomposition import PCA
from sklearn.linear_model import LinearRegression
from sklearn.metrics import root_mean_squared_error

import ensembler
from ensembler.results.report.projection import project_embeddings
from samples import HEADS, make_embeddings, make_probe


def test_ablation_of_last_concat_member_equals_its_step_gain():
    search = {"use": "greedy_concat", "head": "linear"}
    result = ensembler.concat(*make_embeddings("regression"), metric="rmse", search=search, holdout=0)
    *_, before, last = result.steps
    losses = result.report_data.member_analysis.compute_ablation_losses(result.search_score, 60)
    assert set(losses) == set(result.weights) and losses[last.name] == pytest.approx(before.score - last.score)


def test_ablation_of_stacked_member_is_close_to_refit():
    rng = np.random.default_rng(0)
    y, shared_error = rng.normal(size=(2, 3000))
    pool = {
        name: y + scale * shared_error + 0.2 * rng.normal(size=len(y))
        for name, scale in (("a", 1.0), ("b", 2.0), ("c", 2.1))
    }
    result = ensembler.blend(pool, y, metric="rmse", holdout=0)
    losses = result.report_data.member_analysis.compute_ablation_losses(result.search_score, 60)
    assert result.record.finish.stacker and len(losses) > 1
    for name, loss in losses.items():
        others = np.column_stack([pool[other] for other in result.weights if other != name])
        refitted_rmse = root_mean_squared_error(y, LinearRegression().fit(others, y).predict(others))
        assert result.search_score + loss == pytest.approx(refitted_rmse, rel=0.03)


def test_projection_matches_sklearn_pca():
    probe = make_probe("multiclass", HEADS["linear"](), *make_embeddings("multiclass"))
    actual, expected = (
        project_embeddings(probe, ["e0", "e1"], umap=False).coordinates,
        PCA(2).fit_transform(probe.concatenate_standardized(["e0", "e1"])),
    )
    np.testing.assert_allclose(np.abs(actual), np.abs(expected), atol=0.01)
