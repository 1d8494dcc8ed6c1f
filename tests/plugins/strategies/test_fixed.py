import numpy as np
import pytest

import ensembler
from ensembler.cli import main
from ensembler.errors import RecipeError
from samples import compute_expected_blend, make_predictions, write_competition_files

POOL, Y = make_predictions("binary")


@pytest.mark.parametrize("metric", ["log_loss", "f1", "roc_auc"])
def test_fixed_weights_are_delivered_even_if_worse(metric):
    pool, weights = np.stack([POOL.mean(axis=0), np.full(120, 0.9) + POOL[1] / 1e3]), {"0": 0.001, "1": 0.999}
    result = ensembler.blend(pool, Y, metric=metric, fixed_weights=weights)
    assert result.weights == weights
    np.testing.assert_allclose(result.held_out_predictions, compute_expected_blend(weights, pool), rtol=1e-6)


def test_fixed_without_weights_is_simple_average():
    result = ensembler.blend(POOL, Y, metric="log_loss", search="fixed")
    assert result.held_out.ensemble == pytest.approx(result.held_out.mean_of_all)


def test_fixed_weights_flag_is_kept_in_recipe():
    write_competition_files(task="regression")
    command = "blend runs/*/oof.csv --labels train.csv --metric rmse --out run"
    assert main([*command.split(), "--fixed-weights", "m1=0.75", "--fixed-weights", "m3=0.25"]) == 0
    assert ensembler.run("run").weights == {"m1": 0.75, "m3": 0.25}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"fixed_weights": {"0": 2, "1": 1}}, "sum to 3, expected 1"),
        ({"fixed_weights": {"9": 1}}, "'9', which is not a candidate"),
        ({"fixed_weights": ["0=0.5", "0=0.5"]}, "one weight for each name"),
        ({"fixed_weights": [0.5, 0.5]}, "NAME=WEIGHT"),
        ({"fixed_weights": {"0": 1}, "max_members": 1}, "never altered"),
        ({"fixed_weights": {"0": 1}, "search": "auto"}, "Remove search"),
    ],
)
def test_fixed_weights_invalid_options_are_refused(options, cause):
    with pytest.raises(RecipeError, match=cause):
        ensembler.blend(POOL, Y, metric="log_loss", **options)
