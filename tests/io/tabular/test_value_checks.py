import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ensembler.errors import InputError


@pytest.mark.parametrize(("fill", "message"), [((np.nan, 0.5, 0.5), "NaN"), (np.inf, "infinite")])
def test_invalid_rows_rejected_or_skipped(save, read, three, fill, message):
    save("oof/a.npy", three.a)
    three.b[10:20] = fill
    save("oof/b.npy", three.b)
    with pytest.raises(InputError, match=rf"b\.npy.*{message}.*10 rows \(11, 12.*--skip-invalid"):
        read()
    dataset = read(skip_invalid=True)
    assert dataset.pool.names == ("a",)
    assert "Left out as invalid: b." in dataset.notes


def test_zeros_rejected_only_if_labels_contradict(load):
    rng = np.random.default_rng(0)
    y = rng.integers(0, 2, 1000)
    y_pred = (0.5 * y + rng.normal(0.1, 0.25, 1000)).clip(0, 1)
    assert (y_pred == 0).mean() > 0.1
    assert len(load([y_pred], y).pool) == 1
    with pytest.raises(InputError, match="exactly 0 in 200 rows"):
        load([np.where(np.arange(1000) % 5, 0.01 + 0.9 * y_pred, 0)], y)


def test_logits_require_option_except_for_auc(save, read, three):
    save("oof/a.npy", three.a)
    save("oof/b.npy", np.log(three.b) + 2)
    with pytest.raises(InputError, match=r"b\.npy.*not probabilities.*--logits"):
        read()
    dataset = read(logits=True)
    assert_allclose(dataset.pool.values, [three.a, three.b])
    assert dataset.layout.logits == ("b",)
    assert_array_equal(read(metric="roc_auc").pool.values[1], np.log(three.b) + 2)


def test_binary_logits_converted_to_one_probability(load, binary):
    margin = np.log(binary.a / (1 - binary.a))
    pair = np.stack([binary.b, binary.b + margin], axis=1)
    assert_allclose(load([margin], binary.y, logits=True).pool.values[0], binary.a)
    assert_allclose(load([pair], binary.y, "roc_auc").pool.values[0], binary.a)


def test_row_sums_checked_only_for_probability_metric(load, three):
    assert len(load([three.a * 0.999, three.b.round(2)], three.y, "log_loss").pool) == 2
    assert len(load([three.a * 0.7], three.y).pool) == 1
    with pytest.raises(InputError, match="do not sum to 1 in 60 rows"):
        load([three.a * 0.7], three.y, "log_loss")


def test_scale_mismatch_rejected_or_rescaled(save, read, regression):
    file = save("a.npy", regression.a / 100)
    with pytest.raises(
        InputError, match=r"a\.npy has predictions from 0\.\d+ to .*labels run from 2\d to 9\d.*--pred-scale"
    ):
        read(file, metric="rmse")
    assert_allclose(read(file, metric="rmse", scale=100).pool.values[0], regression.a)


def test_scale_check_accepts_shrunken_predictions(load):
    y = np.random.default_rng(0).normal(0, 3, 500)
    assert len(load([(y + np.roll(y, 1)) / 200], y, "rmse").pool) == 1


def test_label_copy_rejected_unlike_near_perfect_model(load, three):
    for leak, y, metric in (
        (np.eye(3)[three.y], three.y, "accuracy"),
        (three.y > 0, three.y > 0, "roc_auc"),
        (three.a[:, 0].astype("float32"), three.a[:, 0], "rmse"),
    ):
        with pytest.raises(InputError, match=r"'copy' holds the labels themselves"):
            load({"copy": leak}, y, metric)
    assert len(load([0.97 * np.eye(3)[three.y] + 0.03 * three.a], three.y).pool) == 1
    assert len(load([np.eye(3)[three.y[:9]]], three.y[:9]).pool) == 1


def test_duplicate_candidates_removed_in_any_order(load, binary):
    near_copy = binary.a.copy()
    near_copy[7] += 1e-9
    pool = {"z": binary.a, "b": binary.a.copy(), "c": near_copy}
    for candidates in (pool, dict(reversed(pool.items()))):
        dataset = load(candidates, binary.y)
        assert dataset.pool.names == ("b", "c")
        assert "Identical, so counted once: z = b." in dataset.notes


def test_inverted_column_requires_positive_option(load, binary):
    y = np.where(binary.y, "fraud", "legit")
    with pytest.raises(InputError, match=r"higher for 'fraud'.*--positive"):
        load([binary.a], y)
    assert_array_equal(load([binary.a], y, positive="fraud").labels.y, binary.y)


def test_unfilled_fold_among_signed_values_rejected(load):
    rng = np.random.default_rng(0)
    y = rng.normal(0, 1, 1000)
    y_pred = y + rng.normal(0, 0.3, 1000)
    assert len(load([np.where(abs(y_pred) < 0.3, 0, y_pred)], y, "rmse").pool) == 1
    with pytest.raises(InputError, match="exactly 0 in 200 rows"):
        load([np.where(np.arange(1000) % 5, y_pred, 0)], y, "rmse")


def test_two_models_in_one_array_require_wide(save, read, binary):
    file = save("a.npy", np.stack([binary.a, binary.b], axis=1))
    with pytest.raises(InputError, match=r"a\.npy has two columns that rise and fall together.*--wide"):
        read(file, metric="roc_auc")
    assert_array_equal(read(file, wide=True).pool.values, [binary.a, binary.b])
