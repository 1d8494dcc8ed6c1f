import numpy as np
import pytest

from ensembler.data.pool import Labels
from ensembler.errors import InputError
from ensembler.vision.training.fold_data import assign_training_folds, build_fold_data
from ensembler.vision.training.options import Train

Y = np.arange(60, dtype=np.int32) % 3


def make_labels(y=Y, **sample_metadata):
    return Labels("multiclass", y, ("a", "b", "c"), **sample_metadata)


def test_assign_training_folds_stratifies_and_keeps_groups():
    folds = assign_training_folds(make_labels(), 5, 0)[0].folds
    assert {np.bincount(Y[folds == fold]).tolist() == [4, 4, 4] for fold in range(5)} == {True}
    folds = assign_training_folds(make_labels(groups=np.arange(60) // 4), 5, 0)[0].folds
    assert (folds.reshape(-1, 4) == folds[::4, None]).all() and len(set(folds)) == 5


def test_assign_training_folds_keeps_identical_images_in_one_fold():
    labels, notes = assign_training_folds(make_labels(folds=np.arange(60) // 30, groups=np.r_[np.arange(59), 0]), 5, 0)
    assert labels.folds.tolist() == [0] * 30 + [1] * 29 + [0]
    assert "1 image moved to the fold of the first" in notes[1]


@pytest.mark.parametrize(
    ("labels", "cause"),
    [
        (make_labels(np.r_[[2] * 4, np.arange(56) % 2]), "'c' has 4 images, too few for 5 folds"),
        (make_labels(groups=np.where(Y == 2, 2, np.arange(60))), "'c' has 20 images, all in one fold"),
        (make_labels(groups=np.arange(60) // 20), "needs at least 5 groups of images; found 3"),
    ],
)
def test_assign_training_folds_rejects_too_few_images(labels, cause):
    with pytest.raises(InputError, match=cause):
        assign_training_folds(labels, 5, 0)


def test_build_fold_data_uses_only_other_folds_for_weights_and_smoothing():
    labels = make_labels(np.array([0, 0, 0, 1, 2, 2, 1]), folds=np.array([0, 0, 0, 0, 0, 0, 1]))
    fold_data = build_fold_data(labels, 1, Train(class_weights="balanced", label_smoothing=0.3))
    np.testing.assert_allclose(fold_data.sample_weight, [2 / 3, 2 / 3, 2 / 3, 2, 1, 1], rtol=1e-6)
    np.testing.assert_allclose(fold_data.targets.values[3], [0.1, 0.8, 0.1], rtol=1e-6)
    np.testing.assert_allclose(
        build_fold_data(labels, 1, Train(class_weights={"b": 7})).sample_weight, [0.5, 0.5, 0.5, 3.5, 0.5, 0.5]
    )
