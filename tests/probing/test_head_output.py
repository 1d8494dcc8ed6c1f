import numpy as np
import pytest

from ensembler.errors import PluginError
from samples import HEADS, make_embeddings, make_probe


@pytest.mark.parametrize(
    ("task", "corrupt", "message"),
    [
        ("regression", lambda y_pred: y_pred * np.nan, "NaN or infinity"),
        ("regression", lambda y_pred: y_pred[:, None], r"shape \(120, 1\)"),
        ("binary", lambda y_pred: np.c_[1 - y_pred, y_pred], r"shape \(120, 2\)"),
        ("binary", lambda y_pred: 4 * y_pred - 2, "must give probabilities"),
        ("multiclass", lambda y_pred: y_pred / 2, "do not sum to 1"),
    ],
)
def test_predict_rows_rejects_invalid_output(task, corrupt, message):
    class CorruptHead(HEADS["knn"]):
        def predict(self, parameters, x, task):
            return corrupt(super().predict(parameters, x, task))

    pool, y = make_embeddings(task, widths=(8,))
    heads = make_probe(task, CorruptHead(), pool, y).refit_heads({("e0",): 1.0})
    with pytest.raises(PluginError, match=message):
        heads.predict_rows(pool.__getitem__, np.arange(len(y)))


def test_probe_rejects_a_missing_class_column():
    class NarrowHead(HEADS["knn"]):
        def predict(self, parameters, x, task):
            return super().predict(parameters, x, task)[:, 1:]

    with pytest.raises(PluginError, match=r"needs numbers of shape \(\d+, 4\)"):
        make_probe("multilabel", NarrowHead(), *make_embeddings("multilabel", widths=(8,))).predict_candidates()
