import numpy as np
import pytest
from numpy.testing import assert_allclose

from ensembler.errors import InputError
from ensembler.io import inference_loader


def make_submission(value, ids="xy"):
    return {"id": list(ids), "target": [value, value + 0.01]}


@pytest.fixture
def pool(save, binary):
    save("oof/oof_a.npy", binary.a)
    save("oof/oof_b.npy", binary.b)


@pytest.mark.parametrize(
    ("oof", "test", "names"),
    [
        ("oof/oof_{}.csv", "new/sub_{}.csv", ("oof_m1", "oof_m10")),
        ("oof/{}_oof.csv", "new/Test-{}.parquet", ("m10_oof", "m1_oof")),
        ("oof/oof_{}.csv", "oof/pred_{}.csv", ("oof_m1", "oof_m10")),
        ("oof/{}.csv", "new/{}.csv", ("m1", "m10")),
        ("oof/{}/oof.csv", "new/sub_{}.csv", ("m1", "m10")),
        ("oof/{}/oof.csv", "oof/{}/final_submission.csv", ("m1", "m10")),
        ("oof/{0}/oof_net{0}.csv", "oof/{}/submission.csv", ("oof_netm1", "oof_netm10")),
        ("oof/{}/out/val.csv", "oof/{}/out/test.csv", ("m1", "m10")),
    ],
)
def test_pairing_by_name(save, read, binary, oof, test, names):
    for model, y_pred, value in (("m1", binary.a, 0.1), ("m10", binary.b, 0.7)):
        save(oof.format(model), {"pred": y_pred})
        save(test.format(model), make_submission(value))
    dataset = read(test=test.format("*"))
    assert dataset.pool.names == names
    assert [values[0] for values in dataset.test(sorted(names, key=len)).values] == [0.1, 0.7]


def test_pairing_rejects_missing_or_duplicate_match(save, read, pool):
    save("new/sub_a.csv", make_submission(0.1))
    save("new/pred_a.csv", make_submission(0.2))
    save("new/sub_c.csv", make_submission(0.3))
    test = read(test="new").test
    with pytest.raises(InputError, match="'oof_a' has 2 sets"):
        test(["oof_a"])
    with pytest.raises(InputError, match="'oof_b' has no test predictions"):
        test(["oof_b"])


def test_pairing_without_any_match_rejected_before_search(save, read, pool):
    with pytest.raises(InputError, match="no test predictions"):
        read(test=[save("new/1.csv", make_submission(0.1)), save("new/2.csv", make_submission(0.2))])


def test_invalid_test_file_rejected_only_for_member(save, read, pool):
    save("new/sub_a.csv", make_submission(0.1))
    save("new/sub_b.csv", make_submission(np.nan))
    test = read(test="new").test
    assert_allclose(test(["oof_a"]).values, [[0.1, 0.11]])
    with pytest.raises(InputError, match=r"sub_b\.csv.*NaN.*ids x, y"):
        test(["oof_a", "oof_b"])


def test_pairing_averages_and_aligns_folds(save, read, pool):
    save("new/sub_a.csv", {"id": ["x", "y"], "pred_fold0": [0.1, 0.5], "pred_fold1": [0.3, 0.7]})
    save("new/sub_b_fold0.csv", make_submission(0.1, "yx"))
    save("new/sub_b_fold1.csv", make_submission(0.3, "yx"))
    rows = read(test="new").test(["oof_a", "oof_b"])
    assert_allclose(rows.values, [[0.2, 0.6], [0.21, 0.2]])
    assert rows.ids.to_list() == ["x", "y"]


def test_pairing_wide_table_by_column(save, read, binary):
    save("oof/all.csv", {"oof_lgb": binary.a, "oof_xgb": binary.b, "oof_knn": binary.b / 2})
    file = save("new.csv", {"id": [1, 2], "knn": [np.nan, 0.5], "xgb": [0.3, 0.4], "lgb": [0.1, 0.2]})
    assert_allclose(read(test=file, wide=True).test(["oof_lgb", "oof_xgb"]).values, [[0.1, 0.2], [0.3, 0.4]])


def test_pairing_npz_with_oof_and_test_arrays(save, read, binary):
    save("oof/a.npz", {"oof": binary.a, "test": [0.1, 0.2]})
    save("oof/b.npz", {"oof": binary.b, "test": [0.3, 0.4]})
    assert_allclose(read(test="oof/*.npz").test(["b"]).values, [[0.3, 0.4]])


def test_test_predictions_on_other_scale_rejected(save, read, regression):
    dataset = read(save("a.npy", regression.a), metric="rmse", test=save("sub.npy", regression.a[:9] / 200))
    with pytest.raises(InputError, match=r"sub\.npy.*one scale"):
        dataset.test(["a"])


def test_pairing_ignores_score_in_candidate_name(save, read, binary):
    for name, y_pred in (("a_cv0.812", binary.a), ("b_cv0.71", binary.b), ("b_cv0.72", binary.b / 2)):
        save(f"oof/oof_{name}.npy", y_pred)
    save("new/sub_a.csv", make_submission(0.1))
    save("new/sub_b.csv", make_submission(0.2))
    test = read(test="new").test
    assert_allclose(test(["oof_a_cv0.812"]).values, [[0.1, 0.11]])
    with pytest.raises(InputError, match=r"sub_b\.csv could belong to any of .*oof_b_cv0\.71, oof_b_cv0\.72"):
        test(["oof_b_cv0.71"])


@pytest.mark.parametrize(
    ("transform", "expected_message"),
    [(np.round, "only 0 and 1"), (lambda y_pred: 8 * y_pred - 4, "predictions from -")],
)
def test_classes_or_logits_for_probability_member_rejected(save, read, binary, transform, expected_message):
    dataset = read(save("a.npy", binary.a), metric="roc_auc", test=save("sub.npy", transform(binary.b)))
    with pytest.raises(InputError, match=rf"sub\.npy has {expected_message}"):
        dataset.test(["a"])


def test_probabilities_for_logit_member_not_converted(save, read, binary):
    dataset = read(save("a.npy", 8 * binary.a - 4), logits=True, test=save("sub.npy", binary.b))
    assert_allclose(dataset.test(["a"]).values, [binary.b])


def test_feature_column_not_selected_as_test_predictions(save, read, regression):
    test = save("sub.csv", {"id": ["x", "y"], "target": [52.5, 43.5], "area": [55.5, 47.5]})
    named = read(save("a.csv", {"id": regression.ids, "target": regression.a}), metric="rmse", test=test)
    assert_allclose(named.test(["a"]).values, [[52.5, 43.5]])
    with pytest.raises(InputError, match="'target', 'area'.*--pred"):
        read(save("b.npy", regression.a), metric="rmse", test=test).test(["b"])


SIMILAR_NAMES = [
    ("lr0.01", "lr0.1"),
    ("lr0.10", "lr0.1"),
    ("lr0_01", "lr0_1"),
    ("wd1e-3", "wd1e3"),
    ("shift_-1", "shift_1"),
]


@pytest.mark.parametrize(("name_suffix", "other_suffix"), SIMILAR_NAMES)
def test_pairing_number_written_differently_is_rejected(save, read, binary, name_suffix, other_suffix):
    save(f"oof/oof_{name_suffix}.npy", binary.a)
    save(f"new/test_{other_suffix}.csv", make_submission(0.1))
    with pytest.raises(InputError, match=f"'oof_{name_suffix}' has no test predictions"):
        read(test="new")


@pytest.mark.parametrize("names", SIMILAR_NAMES)
def test_pairing_similar_numbers_get_their_own_files(save, read, binary, names):
    for name, values, test_value in zip(names, (binary.a, binary.b), (0.1, 0.7), strict=True):
        save(f"oof/oof_{name}.npy", values)
        save(f"new/test_{name}.csv", make_submission(test_value))
    assert [values[0] for values in read(test="new").test([f"oof_{name}" for name in names]).values] == [0.1, 0.7]


def test_pairing_predict_key_with_other_number_is_rejected(load, binary):
    layout = load({"lgb_lr0.01": binary.a, "xgb": binary.b}, binary.y).layout
    with pytest.raises(InputError, match=r"lgb_lr0\.01 are not among"):
        inference_loader.load_inference_predictions({"lgb_lr0.1": binary.a, "xgb": binary.b}, layout, layout.candidates)
