import numpy as np
import pytest

from ensembler.data.pool import Labels
from ensembler.data.splits import split_inner_folds
from ensembler.stacking.significance import is_significant_gain
from ensembler.stacking.training_data import InnerFolds

ROWS = np.arange(200)


@pytest.mark.parametrize(
    "relations",
    [{}, {"groups": ROWS // 7}, {"folds": ROWS % 8}, {"times": ROWS // 3}, {"times": ROWS, "groups": ROWS // 9}],
)
def test_inner_folds_cells_reproduce_splits(relations):
    sample_weight = (ROWS % 5 > 0) * 1.0
    splits = split_inner_folds(Labels("regression", np.sin(ROWS), **relations), sample_weight, 4, 0)
    folds = InnerFolds.from_splits(splits, np.flatnonzero(sample_weight))
    for fold in range(len(splits)):
        cell_masks = folds.is_training[fold], folds.validation_folds == fold
        for cell_mask, row_mask in zip(cell_masks, splits.get_masks(fold), strict=True):
            actual = sorted(folds.rows[np.repeat(cell_mask, folds.cell_sizes)])
            assert actual == np.flatnonzero(row_mask * sample_weight).tolist()


def test_significant_gain_counts_each_group_once():
    gains = np.repeat([1.0, 1.0, 1.0, -2.0], 50)
    assert is_significant_gain(gains, ROWS, 2) and not is_significant_gain(gains, ROWS // 50, 2)
