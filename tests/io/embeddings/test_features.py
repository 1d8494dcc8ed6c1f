"""Feature column selection, and the row metadata that is loaded with embeddings."""

from types import SimpleNamespace

import jax
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import ensembler
from ensembler.data.pool import Labels
from ensembler.errors import InputError
from ensembler.estimators import ConcatRegressor


@pytest.mark.parametrize("name", ["y", "time", "weight", "label", "key", "class", "group"])
def test_fractional_feature_kept_whatever_its_name(case, pool, name):
    frame = pd.DataFrame(case.b, columns=["x", name, "z", "u", "v"])
    assert_array_equal(pool({"a": frame}, case.y).pool.values[0], case.b)


@pytest.mark.parametrize("name", ["time", "weight", "key"])
def test_integer_feature_kept_whatever_its_name(case, pool, name):
    frame = pd.DataFrame({"x": case.b[:, 0], name: np.arange(30) % 7})
    assert_array_equal(pool({"a": frame}, case.y).pool.values[0], frame.to_numpy(np.float32))


def test_label_column_dropped_in_training_and_prediction(case):
    frame = pd.DataFrame(case.b).add_prefix("f").assign(y=case.b[:, 0] ** 2, label=case.y)
    result = ensembler.concat({"a": frame}, case.y, metric="accuracy", holdout=0)
    assert_array_equal(result.predict({"a": frame}), result.predict({"a": frame.to_numpy()[:, :-1]}))


@pytest.mark.parametrize("encode", [lambda y: y, lambda y: 0.25 - y, lambda y: np.eye(3)[y]])
def test_class_copy_in_array_rejected(case, pool, encode):
    with pytest.raises(InputError, match="column 5 is a copy of the labels"):
        pool({"a": np.c_[case.b, encode(case.y)]}, case.y)


@pytest.mark.parametrize("transform", [lambda y: y, lambda y: 3 - 2 * y, np.exp])
def test_target_copy_in_array_rejected(case, pool, transform):
    y = case.a[:, 0].astype(float)
    with pytest.raises(InputError, match="column 5 is a copy of the labels"):
        pool({"a": np.c_[case.b, transform(y)]}, y, regression=True)


@pytest.mark.parametrize(("offset", "dtype"), [(1.7e9, np.float64), (-3e4, np.float32)])
def test_features_centered_before_float32(case, offset, dtype):
    shifted = (case.b.astype(float) + offset).astype(dtype)
    centered, y = shifted.astype(float) - offset, case.b[:, 0] + case.b[:, 1]
    ensembler.concat({"a": shifted}, y, metric="rmse", holdout=0, out="run")
    expected = ensembler.concat({"a": centered}, y, metric="rmse", holdout=0).predict({"a": centered})
    assert_allclose(ensembler.load("run").predict({"a": shifted}), expected, atol=1e-3)


def test_export_subtracts_feature_offsets(case):
    from ensembler.vision.networks.keras_backend import keras

    shifted = case.b + np.float32(5000)
    result = ensembler.concat({"a": shifted}, case.b[:, 0] + case.b[:, 1], metric="rmse", holdout=0)
    result.export("model.keras")
    with jax.numpy_rank_promotion("allow"):
        exported = keras.saving.load_model("model.keras")([shifted])
    assert_allclose(exported, result.predict([shifted]), atol=1e-4)


def test_integer_features_are_not_output_ids(case, pool):
    frame = pd.DataFrame({"age": np.arange(30) // 2, "rooms": np.arange(30) % 2})
    assert pool({"a": frame}, case.y).ids is None


def test_shuffled_frame_index_aligned_to_labels(case, pool):
    values = case.b + 3 * np.eye(5, dtype=np.float32)[case.y]
    assert_array_equal(pool({"a": pd.DataFrame(values).iloc[case.shuffle]}, case.y).pool.values[0], values)


def test_group_column_of_first_candidate_used(case, pool):
    frame = pd.DataFrame(case.b).add_prefix("f").assign(id=case.ids, patient_id=np.arange(30) // 5).iloc[case.shuffle]
    assert_array_equal(pool({"a": frame}, path="train.csv").labels.groups, np.arange(30) // 5)


@pytest.mark.parametrize("column", ["weight", "group", "fold", "time"])
@pytest.mark.parametrize("labels_path", [None, "train.csv"])
def test_embed_directory_metadata_reaches_labels(case, pool, save, column, labels_path):
    values = np.arange(30) // 6
    save("emb/embeddings.json", "{}")
    save("emb/labels.csv", {"id": case.ids[case.shuffle], "label": case.y[case.shuffle], column: values[case.shuffle]})
    save("emb/a.npy", case.a[case.shuffle])
    expected = values if labels_path else values[case.shuffle]
    assert_array_equal(getattr(pool("emb", path=labels_path).labels, f"{column}s"), expected)


@pytest.mark.parametrize("field", ["weights", "groups", "folds", "times"])
def test_embed_result_metadata_reaches_labels(case, pool, field):
    class EmbedResult(dict):
        labels = case.y
        rows = SimpleNamespace(labels=Labels("multiclass", case.y, **{field: np.arange(30) // 6}))

    assert_array_equal(getattr(pool(EmbedResult(a=case.a)).labels, field), np.arange(30) // 6)


def test_estimator_centers_features_before_float32(case):
    features, y = case.b.astype(float), case.b[:, 0] + case.b[:, 1]
    expected = ConcatRegressor().fit(features, y).predict(features)
    assert_allclose(ConcatRegressor().fit(features + 1.7e9, y).predict(features + 1.7e9), expected, atol=1e-3)


def test_unsupported_files_listed_in_notes(case, pool, save):
    save("emb/a.npy", case.a)
    save("emb/b.pt", b"tensor")
    save("emb/c.zip", b"archive")
    assert pool("emb", case.y).notes[-1] == "Left out (in a format that is not read): b.pt, c.zip."
