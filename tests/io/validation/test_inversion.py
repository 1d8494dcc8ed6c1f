import numpy as np
import pytest

from ensembler.errors import InputError


@pytest.mark.parametrize("task", ["binary", "regression", "multilabel"])
def test_inversion_one_candidate_rejected_by_name(read_pool, simulate, task):
    pool = simulate(task)
    pool.oof[1] = 1 - pool.oof[1]
    with pytest.raises(InputError, match=r"^[^,]*oof_m1\.npy (was read as|fall where)"):
        read_pool(pool)


def test_inversion_with_stated_positive_class_rejected(load, simulate):
    pool = simulate("binary")
    with pytest.raises(InputError, match="candidate 'b' was read as the probability of 'yes'"):
        load({"a": pool.oof[0], "b": 1 - pool.oof[1]}, np.array(["no", "yes"])[pool.y], positive="yes")


def test_inversion_training_fold_mean_passes(load):
    folds = np.arange(1000) // 200
    y = folds + np.random.default_rng(0).normal(size=1000)
    fold_means = np.array([y[folds != fold].mean() for fold in range(5)])
    assert len(load([fold_means[folds]], y, "rmse").pool) == 1
