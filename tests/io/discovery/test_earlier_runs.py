import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import ensembler
from ensembler.errors import InputError


def save_run(regression, holdout):
    pool = {"a": regression.a, "b": regression.b}
    return ensembler.blend(pool, "train.csv", metric="rmse", search="greedy_blend", holdout=holdout, out="level1")


@pytest.mark.parametrize("candidates", [["level1/oof.csv"], {"stacked": "level1/oof.csv"}])
def test_earlier_run_enters_by_held_out_predictions(load, regression, candidates):
    expected = save_run(regression, holdout=5).held_out_predictions
    assert not np.allclose(expected, pd.read_csv("level1/oof.csv").pred)
    assert_allclose(load(candidates, "train.csv", "rmse").pool.values[0], expected)


def test_earlier_run_without_held_out_predictions_rejected(load, regression):
    save_run(regression, holdout=0)
    with pytest.raises(InputError, match=r"fitted to every label.*no held_out\.csv"):
        load(["level1/oof.csv"], "train.csv", "rmse")
