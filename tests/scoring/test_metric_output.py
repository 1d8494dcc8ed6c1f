import numpy as np
import pytest

import ensembler
from ensembler.errors import PluginError
from samples import make_predictions


def blend_with_function(function, pool, y):
    class PluginMetric(ensembler.Metric):
        name = "plugin"
        compiled = False

        def score(self, y, p, w):
            return function(y, p)

    return ensembler.blend(pool, y, metric=PluginMetric(), holdout=0)


@pytest.mark.parametrize(
    ("function", "message"),
    [(lambda y, p: abs(y - p), r"shape \(120,\)"), (lambda y, p: None, "object"), (lambda y, p: np.nan, "finite")],
)
def test_validate_metric_output_rejects_invalid_output(function, message):
    with pytest.raises(PluginError, match=message):
        blend_with_function(function, *make_predictions("regression"))


def test_validate_metric_output_accepts_one_candidate_without_a_score():
    pool, y = make_predictions("regression")
    pool[0] = 8
    with np.errstate(all="ignore"):
        assert blend_with_function(lambda y, p: np.corrcoef(y, p)[0, 1], pool, y).search_score > 0.9
