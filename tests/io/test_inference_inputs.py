import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ensembler.errors import InputError
from ensembler.io import inference_loader

CLASSES = np.array(["bird", "cat", "dog"])


@pytest.fixture
def reordered_frame(three):
    return pd.DataFrame(three.a, columns=CLASSES)[["dog", "bird", "cat"]]


def test_test_array_rejected_when_oof_columns_had_another_order(save, read, three, reordered_frame):
    save("train.csv", {"target": CLASSES[three.y]})
    save("runs/oof_a.csv", reordered_frame)
    save("runs/test_a.npy", reordered_frame.to_numpy())
    with pytest.raises(InputError, match=r"test_a\.npy.*--classes dog --classes bird --classes cat"):
        read("runs", test="runs").test(["oof_a"])


def test_test_array_read_in_stated_class_order(save, read, three, reordered_frame):
    save("train.csv", {"target": CLASSES[three.y]})
    save("runs/oof_a.csv", reordered_frame)
    save("runs/test_a.npy", reordered_frame.to_numpy())
    dataset = read("runs", test="runs", classes=("dog", "bird", "cat"))
    assert_allclose(dataset.test(["oof_a"]).values, dataset.pool.values)


def test_predict_array_rejected_when_binary_frame_had_reversed_columns(load, binary):
    frame = pd.DataFrame({"yes": binary.a, "no": 1 - binary.a})
    layout = load({"a": frame}, np.array(["no", "yes"])[binary.y]).layout
    with pytest.raises(InputError, match="order yes, no that 'a' had"):
        inference_loader.load_inference_predictions({"a": frame.to_numpy()}, layout, ["a"])


def test_predict_accepts_scalar_as_one_row(load, binary):
    layout = load({"a": binary.a}, binary.y).layout
    assert_array_equal(inference_loader.load_inference_predictions({"a": 0.3}, layout, ["a"]).values, [[0.3]])


def test_predict_accepts_class_vector_as_one_row(load, three):
    layout = load({"a": three.a}, three.y).layout
    assert_array_equal(
        inference_loader.load_inference_predictions({"a": [0.2, 0.3, 0.5]}, layout, ["a"]).values, [[[0.2, 0.3, 0.5]]]
    )


def test_template_without_ids_rejected_when_test_files_differ_in_order(save, read, binary):
    for name, order in (("a", np.arange(60)), ("b", binary.shuffle)):
        frame = pd.DataFrame({"id": binary.ids, "pred": getattr(binary, name)})
        save(f"runs/oof_{name}.csv", frame)
        save(f"runs/test_{name}.csv", frame.iloc[order])
    dataset = read("runs", test="runs", sample=save("sample.csv", {"target": np.zeros(60)}))
    with pytest.raises(InputError, match=r"sample\.csv has no ids"):
        dataset.test(["oof_a", "oof_b"])
