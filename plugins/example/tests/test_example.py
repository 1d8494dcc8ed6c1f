import json
import subprocess
import sys

import numpy as np
import pytest
from PIL import Image
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.metrics import mean_poisson_deviance

import ensembler
from ensembler.testing import check_component
from ensembler_example import ColorTexture, Lda, LeastSquares, PoissonDeviance, SqlitePredictions

COMPONENTS = [ColorTexture, Lda, LeastSquares, PoissonDeviance]
RNG = np.random.default_rng(0)


@pytest.mark.parametrize("component", COMPONENTS)
def test_component_satisfies_contract(component):
    check_component(component)


def test_installed_components_appear_in_ls_and_schema():
    listing, schema = (
        subprocess.check_output([sys.executable, "-m", "ensembler", command]) for command in ("ls", "schema")
    )
    for component in (*COMPONENTS, SqlitePredictions):
        assert component.name in listing.decode() and component.__name__ in json.loads(schema)["$defs"]


def test_least_squares_recovers_weights_with_poisson_deviance():
    pool = RNG.uniform(1, 30, (3, 20_000))
    y = RNG.poisson(0.7 * pool[0] + 0.3 * pool[1]).astype(float)
    result = ensembler.blend(pool, y, metric="poisson_deviance", search="least_squares")
    assert [result.weights["0"], result.weights["1"]] == pytest.approx([0.7, 0.3], abs=0.01)
    assert result.search_score == pytest.approx(mean_poisson_deviance(y, result.oof))


@pytest.mark.parametrize("row_count", [12, 300])
def test_lda_matches_sklearn(row_count):
    y = np.arange(row_count) % 3
    x = RNG.normal(size=(row_count, 20)) + 0.3 * y[:, None]

    class ShrunkCovariance:
        def fit(self, x):
            self.covariance_ = 0.5 * np.cov(x.T, bias=True) + 0.5 * np.eye(20)

    expected = (
        LinearDiscriminantAnalysis(solver="lsqr", covariance_estimator=ShrunkCovariance()).fit(x, y).predict_proba(x)
    )
    parameters = Lda().fit(x, ensembler.Labels("multiclass", y, ("a", "b", "c")), np.ones(row_count), 0)
    np.testing.assert_allclose(Lda().predict(parameters, x, "multiclass"), expected, atol=1e-6)


def test_backbone_with_lda_classifies_stripe_orientation(tmp_path):
    for index in range(24):
        stripes = np.tile(128 + 60 * np.sin(np.arange(32) * 1.2), (32, 1))
        pixels = (stripes.T if index % 2 else stripes)[..., None] + RNG.uniform(-40, 40, (32, 32, 3))
        (directory := tmp_path / "images" / ("vertical", "horizontal")[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.astype(np.uint8)).save(directory / f"{index}.png")
    source = {"use": "images", "path": tmp_path / "images", "backbones": "colour_texture", "views": {"size": 32}}
    result = ensembler.run({"candidates": source, "metric": "accuracy", "head": "lda", "holdout": 3})
    assert result.held_out.ensemble == 1
