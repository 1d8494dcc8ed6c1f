import numpy as np
import pytest

from ensembler.errors import InputError


@pytest.mark.parametrize(("column", "order"), [("model", "shuffled"), ("setup", "stacked"), ("setup", "interleaved")])
def test_long_format_rejected_naming_the_column(save, read, simulate, column, order):
    pool = simulate("binary", row_count=100)
    rows = np.arange(300)
    rows = {"stacked": rows, "interleaved": rows.reshape(3, -1).T.ravel(), "shuffled": pool.rng.permutation(rows)}[
        order
    ]
    table = {column: np.repeat(["knn", "svm", "mlp"], 100), "target": np.tile(pool.y, 3), "pred": pool.oof.ravel()}
    path = save("oof.csv", {name: values[rows] for name, values in table.items()})
    with pytest.raises(InputError, match=f"each value of the column '{column}'"):
        read(path, labels=None)


def test_long_format_balanced_feature_passes(save, read):
    y = np.tile(np.repeat([0, 1], 50), 3)
    predictions = 0.3 * y + 0.7 * np.random.default_rng(0).random(300)
    path = save("oof.csv", {"city": np.repeat(["a", "b", "c"], 100), "target": y, "pred": predictions})
    assert len(read(path, labels=None).labels) == 300
