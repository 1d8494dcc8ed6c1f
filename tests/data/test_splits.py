import numpy as np
import pytest
from hypothesis import given, strategies as st

from ensembler.data.pool import Labels
from ensembler.data.splits import make_cv_splits
from ensembler.errors import InputError

Y = np.repeat([0, 1, 2], [150, 40, 10]).astype(np.int32)


def make_splits(fold_count=5, seed=0, **sample_metadata):
    return make_cv_splits(
        Labels("multiclass", Y, ("a", "b", "c"), **sample_metadata), np.ones(len(Y)), fold_count, seed
    )


@given(seed=st.integers(0, 999))
def test_make_cv_splits_stratifies_classes(seed):
    row_folds = make_splits(seed=seed).row_folds
    assert [np.bincount(Y[row_folds == fold]).tolist() for fold in range(5)] == [[30, 8, 2]] * 5


@given(seed=st.integers(0, 999), size=st.integers(6, 60))
def test_make_cv_splits_keeps_groups_in_one_fold(seed, size):
    groups = np.random.default_rng(seed).integers(size, size=len(Y))
    row_folds = make_splits(seed=seed, groups=groups).row_folds
    assert len(set(zip(groups, row_folds, strict=True))) == len(set(groups))
    assert set(row_folds) == set(range(5))


@given(seed=st.integers(0, 999), size=st.integers(7, 300))
def test_make_cv_splits_times_train_on_earlier_rows(seed, size):
    times = np.random.default_rng(seed).integers(size, size=len(Y))
    splits = make_splits(times=times)
    assert len(splits) == 5
    for is_training, is_held_out in map(splits.get_masks, range(5)):
        assert times[is_training].max() < times[is_held_out].min()


def test_make_cv_splits_uses_fold_column():
    predefined_folds = np.arange(len(Y)) % 4
    np.testing.assert_array_equal(make_splits(folds=predefined_folds).row_folds, predefined_folds)


def test_make_cv_splits_too_few_groups_is_rejected():
    with pytest.raises(InputError, match="at least 5 groups, and there are 3"):
        make_splits(groups=Y)
