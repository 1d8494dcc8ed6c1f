import numpy as np
import pytest

import ensembler
from ensembler.data.layout import Layout
from ensembler.data.pool import Labels, Pool
from ensembler.data.relations import compute_sampling_units
from ensembler.data.splits import make_cv_splits, split_inner_folds
from ensembler.errors import InputError
from ensembler.io.dataset import Dataset
from ensembler.io.row_relations import resolve_relations

ROWS = np.arange(240)
WEIGHTS = np.ones(len(ROWS))


def make_labels(**relations):
    return Labels("binary", (ROWS // 4 % 2).astype(np.int32), ("0", "1"), **relations)


def make_features(seed=0, width=24):
    return np.random.default_rng(seed).normal(size=(len(ROWS), width)).astype(np.float32)


def resolve_labels(matrices, **relations):
    pool = Pool(tuple(map(str, range(len(matrices)))), matrices)
    return resolve_relations(Dataset(pool, make_labels(**relations), Layout(task="binary")), is_embedded=True).labels


def test_concat_oversampled_noise_scores_at_chance():
    rng = np.random.default_rng(0)
    y = (np.arange(200) < 40).astype(int)
    rows = np.r_[np.arange(200), np.repeat(np.arange(40), 3)]
    result = ensembler.concat(rng.normal(size=(2, 200, 128))[:, rows], y[rows], metric="roc_auc", holdout=3)
    assert result.held_out.ensemble == pytest.approx(0.5, abs=0.15)


def test_resolve_relations_duplicates_in_one_candidate_are_grouped():
    labels = resolve_labels([make_features(), make_features(1)[ROWS // 4]])
    np.testing.assert_array_equal(labels.groups, ROWS // 4)


def test_resolve_relations_predefined_groups_override_duplicates_in_one_candidate():
    labels = resolve_labels([make_features(), make_features(1)[ROWS // 4]], groups=ROWS)
    np.testing.assert_array_equal(labels.groups, ROWS)


def test_resolve_relations_duplicates_link_predefined_groups():
    labels = resolve_labels([make_features()[np.r_[ROWS[:-1], 0]]], groups=ROWS // 4)
    np.testing.assert_array_equal(labels.groups, np.r_[ROWS[:-4] // 4, [0] * 4])


LOW_CARDINALITY = {
    "one_hot": np.eye(60)[ROWS % 60],
    "flags": make_features(width=8) > 0,
    "category_lookup": make_features()[ROWS % 12],
    "missing_as_zeros": make_features() * (ROWS % 3 > 0)[:, None],
    "equal_prefix": np.hstack([np.ones((len(ROWS), 20)), make_features()]),
}


@pytest.mark.parametrize("kind", LOW_CARDINALITY)
def test_resolve_relations_low_cardinality_features_are_not_grouped(kind):
    assert resolve_labels([LOW_CARDINALITY[kind].astype(np.float32)]).groups is None


def test_resolve_relations_crossed_duplicates_do_not_form_one_group():
    labels = resolve_labels([make_features()[ROWS // 4], make_features(1)[ROWS % 59]])
    assert np.bincount(labels.groups).max() == 4


def test_resolve_relations_duplicate_moves_to_fold_of_first_row():
    labels = resolve_labels([make_features()[np.r_[ROWS[:-1], 0]]], folds=ROWS % 3)
    np.testing.assert_array_equal(labels.folds, np.r_[ROWS[:-1] % 3, 0])


def test_resolve_relations_static_features_in_panel_are_not_grouped():
    assert resolve_labels([make_features()[ROWS % 36]], times=ROWS // 36).groups is None


@pytest.mark.parametrize(
    ("relations", "message"),
    [
        ({"folds": ROWS % 3, "groups": ROWS // 4}, "splits 60 groups.*--fold.*--group"),
        ({"times": ROWS // 20, "groups": ROWS % 20}, "cannot both be kept.*--group.*--time"),
    ],
)
def test_blend_conflicting_relations_are_rejected(relations, message):
    pool = make_features(width=3).T
    with pytest.raises(InputError, match=message):
        ensembler.blend(pool, pool.sum(axis=0), metric="rmse", **relations)


def test_make_cv_splits_groups_with_times_trains_on_earlier_rows_of_other_groups():
    groups = (ROWS + 3) // 7
    folds = make_cv_splits(make_labels(times=ROWS, groups=groups), WEIGHTS, 5, 0)
    for is_training, is_predicted in map(folds.get_masks, range(5)):
        np.testing.assert_array_equal(is_training, groups < groups[is_predicted].min())


@pytest.mark.parametrize("fold_count", [2, 10])
def test_split_inner_folds_predefined_folds_stay_whole(fold_count):
    predefined_folds = ROWS % 5
    inner = split_inner_folds(make_labels(folds=predefined_folds), WEIGHTS * (predefined_folds > 0), fold_count, 0)
    assert len(set(zip(predefined_folds, inner.row_folds, strict=True))) == 5


@pytest.mark.parametrize("relation", ["folds", "times"])
def test_split_inner_folds_single_value_falls_back_to_rows(relation):
    inner = split_inner_folds(make_labels(**{relation: ROWS // 120}), WEIGHTS * (ROWS < 120), 2, 0)
    assert np.bincount(inner.row_folds[:120]).tolist() == [60, 60]


@pytest.mark.parametrize("relation", ["folds", "times"])
def test_concat_embedding_that_identifies_patients_is_not_selected(relation):
    rng, patients = np.random.default_rng(0), ROWS // 8
    y = rng.integers(2, size=30)[patients]
    pool = {
        "identity": make_features(width=48)[patients] + 0.3 * make_features(1, 48),
        "signal": make_features(2, 4) + y[:, None],
    }
    values = patients % 3 if relation == "folds" else patients
    result = ensembler.concat(pool, y, metric="accuracy", holdout=0, **{relation: values})
    assert result.steps[0].name == "signal"


def test_concat_times_later_labels_do_not_reach_earlier_predictions():
    pool = [make_features(width=4)]
    y = pool[0].sum(axis=1, dtype=float)
    changed = np.where(ROWS < 160, y, -y)
    before, after = (
        ensembler.concat(pool, target, metric="rmse", head="knn", times=ROWS, holdout=0).oof for target in (y, changed)
    )
    np.testing.assert_allclose(before[80:160], after[80:160], atol=1e-5)


def test_concat_times_first_period_has_no_out_of_fold_prediction():
    pool = [make_features(width=4)]
    result = ensembler.concat(pool, pool[0].sum(axis=1), metric="rmse", times=ROWS, holdout=2)
    np.testing.assert_array_equal(np.isnan(result.oof), ROWS < 80)


@pytest.mark.parametrize(
    ("relations", "expected"),
    [
        ({"times": ROWS}, ROWS // 12),
        ({"times": ROWS % 6}, ROWS % 6),
        ({"times": ROWS // 20, "groups": ROWS % 20}, ROWS % 20),
    ],
)
def test_compute_sampling_units_related_rows_are_drawn_together(relations, expected):
    np.testing.assert_array_equal(compute_sampling_units(make_labels(**relations), ROWS), expected)
