"""Soft labels, tags, votes, quantiles, stacked arrays and logarithms."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ensembler.errors import InputError
from ensembler.io import writers
from ensembler.io.inference_loader import load_inference_predictions

CLASSES = np.array(["cat", "dog", "fox"])
TAGS = np.array(["blue", "green", "red"])


def test_soft_labels_keep_probabilities(save, read, three):
    save("train.csv", {"id": three.ids, **dict(zip(CLASSES, three.b.T, strict=True))})
    path = save("a.csv", {"id": three.ids, **dict(zip(CLASSES[::-1], three.a.T[::-1], strict=True))})
    dataset = read(path, metric="soft_log_loss", target=tuple(CLASSES))
    assert_allclose([dataset.labels.probabilities, dataset.pool.values[0]], [three.b, three.a])


def test_soft_labels_follow_positive_class(load, binary):
    assert_allclose(load([1 - binary.a], binary.b, "soft_log_loss", positive="0").labels.probabilities, 1 - binary.b)


def test_soft_labels_copy_rejected(load, three):
    with pytest.raises(InputError, match="holds the labels themselves"):
        load([three.b.copy()], three.b, "soft_log_loss")


@pytest.fixture
def multilabel():
    rng = np.random.default_rng(0)
    y = rng.integers(0, 2, (60, 3))
    return y, 0.3 * y + 0.7 * rng.random((60, 3))


@pytest.mark.parametrize("separator", ["|", " ", ", "])
def test_tags_read_as_multilabel(save, read, multilabel, separator):
    y, predictions = multilabel
    rows = {"id": np.arange(60), "tags": [separator.join(TAGS[row == 1]) for row in y]}
    save("train.csv", rows)
    dataset = read(save("a.csv", rows | dict(zip(np.char.add("prob_", TAGS), predictions.T, strict=True))))
    assert_array_equal(dataset.labels.y, y)


def test_tags_written_joined_in_submission(save, read, multilabel):
    y, predictions = multilabel
    save("train.csv", {"tags": ["|".join(TAGS[row == 1]) for row in y], "id": np.arange(60)})
    test = save("test_a.npy", np.array([[0.9, 0.1, 0.8], [0.1, 0.7, 0.2]]))
    sample = save("sample.csv", {"id": ["x", "y"], "tags": "red"})
    dataset = read(save("oof_a.npy", predictions), test=test, sample=sample)
    inputs = dataset.test(["oof_a"])
    assert writers.build_submission_table(inputs, inputs.values[0], dataset.layout)["tags"].to_list() == [
        "blue|red",
        "green",
    ]


def test_tags_not_split_from_classes_with_spaces(load, three):
    assert load([three.a], np.array(["a b", "a c", "b c"])[three.y]).labels.task == "multiclass"


@pytest.mark.parametrize("classes", [CLASSES, np.array([3, 5, 9])])
@pytest.mark.parametrize("suffix", ["csv", "npy"])
def test_votes_become_indicators(save, read, three, classes, suffix):
    save("train.csv", {"id": three.ids, "target": classes[three.y]})
    votes = classes[three.a.argmax(axis=1)]
    dataset = read(save(f"a.{suffix}", votes if suffix == "npy" else {"id": three.ids, "pred": votes}))
    assert_array_equal(dataset.pool.values[0], np.eye(3)[three.a.argmax(axis=1)])


@pytest.mark.parametrize("classes", [np.array(["no", "yes"]), np.array([1, 2]), np.array([-1, 1])])
def test_votes_binary_become_positive_class_indicator(load, binary, classes):
    votes = (binary.a > 0.6).astype(int)
    assert_array_equal(load([classes[votes]], classes[binary.y]).pool.values[0], votes)


def test_votes_rejected_for_probability_metric(load, three):
    with pytest.raises(InputError, match="holds predicted classes, but the metric needs probabilities"):
        load([three.a.argmax(axis=1)], three.y, "log_loss")


def test_votes_at_inference_only_for_voting_members(load, three):
    layout = load({"a": three.a.argmax(axis=1), "b": three.b}, three.y).layout
    assert_array_equal(load_inference_predictions({"a": [2, 0, 1]}, layout, ["a"]).values[0], np.eye(3)[[2, 0, 1]])
    with pytest.raises(InputError, match="'b' had probabilities"):
        load_inference_predictions({"b": [2, 0]}, layout, ["b"])


@pytest.mark.parametrize("names", [("0.9", "0.1", "0.5"), ("q90", "q10", "q50"), ("pred_p90", "pred_p10", "pred_p50")])
def test_quantiles_ordered_by_named_level(save, read, regression, names):
    columns = dict(zip(names, regression.a + np.array([[6], [-6], [0]]), strict=True))
    dataset = read(save("a.csv", {"id": regression.ids, **columns}), metric="pinball")
    assert dataset.labels.quantiles == (0.1, 0.5, 0.9)
    assert_allclose(dataset.pool.values[0], regression.a[:, None] + [-6, 0, 6])


def test_quantiles_named_unlike_stated_levels_rejected(save, read, regression):
    with pytest.raises(InputError, match=r"quantiles 0\.25, 0\.75, expected 0\.1, 0\.9"):
        read(save("a.csv", {"q25": regression.a, "q75": regression.a + 5}), metric="pinball_10_90")


def test_quantiles_unnamed_in_reverse_order_rejected(load, regression):
    with pytest.raises(InputError, match="the lowest exceeds the highest"):
        load([regression.a[:, None] + [6, -6]], regression.y, "pinball_10_90")


def test_per_label_probability_pairs_read(load, multilabel):
    y, predictions = multilabel
    assert_allclose(load({"a": [np.c_[1 - column, column] for column in predictions.T]}, y).pool.values, [predictions])


@pytest.mark.parametrize("suffix", ["csv", "npy"])
def test_stacked_class_matrix_split_with_wide(save, read, three, suffix):
    path = save(f"stack.{suffix}", np.hstack([three.a, three.b]), **({"header": False} if suffix == "csv" else {}))
    assert_allclose(read(path, wide=True).pool.values, [three.a, three.b])
    with pytest.raises(InputError, match="--wide"):
        read(path)


def test_stacked_class_matrix_in_memory_read_and_predicted(load, binary):
    matrix = np.c_[1 - binary.a, binary.a, 1 - binary.b, binary.b]
    layout = load(matrix, binary.y, wide=True).layout
    assert_allclose(load_inference_predictions(matrix[:2], layout, ["1"]).values, [binary.b[:2]])


def test_stacked_class_matrix_grouped_by_class_rejected(load, three):
    with pytest.raises(InputError):
        load(np.stack([three.a, three.b], axis=2).reshape(60, 6), three.y, wide=True)


@pytest.mark.parametrize("scale", [0.1, 100])
def test_log1p_predictions_rejected_naming_option(load, regression, scale):
    with pytest.raises(InputError, match="--log1p"):
        load([np.log1p(scale * regression.a)], scale * regression.y, "rmse")


def test_log1p_converts_only_logarithms(load, regression):
    dataset = load({"a": np.log1p(regression.a), "b": regression.b}, regression.y, "rmse", log1p=True)
    assert_allclose(dataset.pool.values, [regression.a, regression.b])
    inputs = load_inference_predictions({"a": [np.log(51)], "b": [50.0]}, dataset.layout, "ab")
    assert_allclose(inputs.values, [[50], [50]])


def test_risk_scores_on_any_scale_accepted(load, regression):
    assert len(load([-regression.a / 1000], regression.y, "risk").pool) == 1


def test_wide_inferred_for_table_named_as_predictions(save, read, regression):
    table = pd.DataFrame({"id": regression.ids, "week": np.arange(60) % 5, "arima": regression.a})
    table = table.assign(
        naive=regression.b.round(), arima_lower=regression.a - 9, abs_error=abs(regression.a - regression.y)
    )
    test = save("test.csv", {"id": ["x", "y"], "naive": [50, 60], "arima": [51.5, 61.5]})
    dataset = read(save("backtest.csv", table), metric="rmse", test=test)
    assert dataset.pool.names == ("arima", "naive")
    assert_allclose(dataset.test(["arima", "naive"]).values, [[51.5, 61.5], [50, 60]])


def test_wide_not_inferred_beside_feature(save, read, regression):
    with pytest.raises(InputError, match=r"--pred.*--wide"):
        read(save("oof.csv", {"arima": regression.a, "price": np.linspace(0, 1, 60)}), metric="rmse")


def test_votes_unknown_class_named(load, three):
    with pytest.raises(InputError, match="predicts 'cow', which is not among the classes"):
        load([np.r_[["cow"], CLASSES[three.a.argmax(axis=1)][1:]]], CLASSES[three.y])
