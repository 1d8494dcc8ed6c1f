import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ensembler.data.layout import Layout
from ensembler.errors import InputError
from ensembler.io import inference_loader


def test_list_matched_to_pool_or_members(load, binary):
    layout = load([binary.a, binary.a, binary.b], binary.y).layout
    for data in ([[0.1], [0.2], [0.3]], np.array([[0.3], [0.1]]), {"0": [0.1], "2": [0.3]}):
        assert_array_equal(inference_loader.load_inference_predictions(data, layout, ["2", "0"]).values, [[0.3], [0.1]])
    with pytest.raises(InputError, match="whole pool of 3 candidates or the 2 members"):
        inference_loader.load_inference_predictions([[0.1]], layout, ["2", "0"])


def test_missing_member_or_row_rejected(load, binary):
    layout = load({"a": binary.a, "b": binary.b}, binary.y).layout
    with pytest.raises(InputError, match="members b are not among those given"):
        inference_loader.load_inference_predictions({"a": [0.1], "c": [0.2]}, layout, ["a", "b"])
    with pytest.raises(InputError, match="'b' has 2 rows"):
        inference_loader.load_inference_predictions({"a": [0.1], "b": [0.2, 0.3]}, layout, ["a", "b"])


def test_member_logits_converted_in_single_row(load, binary):
    layout = load({"a": 8 * binary.a - 4, "b": binary.b}, binary.y, logits=True).layout
    assert_allclose(
        inference_loader.load_inference_predictions({"a": [0.0], "b": [0.0]}, layout, ["a", "b"]).values, [[0.5], [0]]
    )


def test_frames_aligned_by_index_and_class(load, three):
    layout = load({"a": three.a, "b": three.b}, np.array(["ant", "bee", "cow"])[three.y]).layout
    frame = pd.DataFrame(three.a, columns=["ant", "bee", "cow"])
    inputs = inference_loader.load_inference_predictions(
        {"a": frame, "b": frame.iloc[three.shuffle, ::-1]}, layout, ["a", "b"]
    )
    assert_array_equal(inputs.values, [three.a, three.a])


def test_wide_frame_read_by_column(load, binary):
    layout = load(pd.DataFrame({"a": binary.a, "b": binary.b}), binary.y).layout
    assert_array_equal(
        inference_loader.load_inference_predictions(pd.DataFrame({"b": [1.0], "a": [0.2]}), layout, ["a", "b"]).values,
        [[0.2], [1]],
    )


@pytest.mark.parametrize("data", ["new", "new/*/*.csv", ["new/v2/submission.csv"]])
def test_files_loaded_with_saved_layout(save, read, regression, data):
    for run, y_pred in (("v1", regression.a), ("v2", regression.b)):
        save(f"oof/{run}/oof.csv", {"id": regression.ids, "pred": y_pred / 100})
        save(f"new/{run}/submission.csv", {"id": ["007"], "target": [y_pred[0] / 100]})
    layout = Layout.model_validate_json(read(metric="rmse", scale=100).layout.model_dump_json())
    inputs = inference_loader.load_inference_predictions(data, layout, ["v2"])
    assert_allclose(inputs.values, [regression.b[:1]])
    assert inputs.ids.to_list() == ["007"]


def test_training_files_accepted_as_inputs(save, read, binary):
    for fold in range(2):
        save(
            f"oof/a_fold{fold}.csv",
            {"id": binary.ids[fold::2], "target": binary.y[fold::2], "pred": binary.a[fold::2]},
        )
    save("oof/b.csv", {"id": binary.ids, "target": binary.y, "pred": binary.b})
    inputs = inference_loader.load_inference_predictions("oof", read().layout, ["b", "a"])
    assert_array_equal(inputs.values, [binary.b, binary.a])


def test_arrays_matched_in_original_file_order(save, read, binary):
    layout = read([save("m2.npy", binary.a), save("m10.npy", binary.b)]).layout
    assert_array_equal(inference_loader.load_inference_predictions([[0.2], [0.1]], layout, ["m2"]).values, [[0.2]])


def test_files_not_matched_by_position(save, load, binary):
    layout = load([binary.a, binary.b], binary.y).layout
    with pytest.raises(InputError, match="'1' has no test predictions"):
        inference_loader.load_inference_predictions([save("m10.npy", [0.2]), save("m2.npy", [0.1])], layout, ["1"])


@pytest.mark.parametrize("container", [np.array, pd.Series])
def test_single_member_accepted_without_list(load, binary, container):
    layout = load([binary.a, binary.b], binary.y).layout
    assert_array_equal(
        inference_loader.load_inference_predictions(container([0.2, 0.1]), layout, ["1"]).values, [[0.2, 0.1]]
    )
