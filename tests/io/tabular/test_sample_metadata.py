import numpy as np
import pytest

from ensembler.data.options import LabelOptions
from ensembler.data.pool import MetricRequirements
from ensembler.errors import InputError
from ensembler.io.memory_loader import load_prediction_pool

REQUIREMENTS = MetricRequirements("concordance", frozenset({"regression"}), "scores", columns=("event", "absent"))


@pytest.mark.parametrize("is_in_labels", [False, True])
def test_metric_columns_follow_label_order(save, regression, is_in_labels):
    events, rows = np.arange(60) / 7, regression.shuffle
    candidate = {"id": regression.ids[rows], "model_a": regression.a[rows]}
    labels = {"id": regression.ids, "duration": regression.y}
    path = save("train.csv", labels | ({"event": events} if is_in_labels else {}))
    dataset = load_prediction_pool(
        save("oof.csv", candidate | {"event": events[rows]}), path, LabelOptions(), REQUIREMENTS
    )
    assert list(dataset.labels.columns) == ["event"]
    np.testing.assert_allclose(dataset.labels.columns["event"], events)


def test_metric_columns_argument_with_missing_value_rejected(regression):
    with pytest.raises(InputError, match=r"`columns\['event'\]` is missing or infinite in 1 row"):
        load_prediction_pool(
            [regression.a], regression.y, LabelOptions(), REQUIREMENTS, columns={"event": np.r_[np.nan, np.ones(59)]}
        )
