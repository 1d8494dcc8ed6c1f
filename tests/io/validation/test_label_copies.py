import numpy as np
import pytest
from sklearn.datasets import make_blobs
from sklearn.model_selection import cross_val_predict
from sklearn.naive_bayes import GaussianNB

from ensembler.errors import InputError


@pytest.mark.parametrize(
    ("task", "transform", "options"),
    [
        ("binary", lambda y: 0.05 + 0.9 * y, {}),
        ("binary", lambda y: 100.0 * y, {"scale": 0.01}),
        ("binary", lambda y: 6.0 * y - 3, {"logits": True}),
        ("multiclass", lambda y: 0.97 * np.eye(3)[y] + 0.01, {}),
        ("multiclass", lambda y: 5 * np.eye(3)[y], {"logits": True}),
        ("multilabel", lambda y: 0.1 + 0.8 * y, {}),
        ("regression", lambda y: (0.9 * y + 0.2).astype(np.float32), {}),
        ("regression", lambda y: y.round(2), {}),
        ("multitarget", lambda y: y / 2, {}),
    ],
)
def test_label_copy_in_any_form_rejected(load, simulate, task, transform, options):
    pool = simulate(task)
    with pytest.raises(InputError, match="'copy' holds the labels themselves"):
        load({"copy": transform(pool.y)}, pool.y, pool.metric, **options)


def test_label_copy_legitimate_perfect_classifier_passes(load):
    features, y = make_blobs(150, centers=[[0, 0], [12, 0], [0, 12]], random_state=0)
    probabilities = cross_val_predict(GaussianNB(), features, y, method="predict_proba")
    assert abs(probabilities - np.eye(3)[y]).max() < 1e-6
    assert len(load([probabilities], y).pool) == 1
