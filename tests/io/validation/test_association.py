import numpy as np
import pytest

from ensembler.errors import InputError


@pytest.mark.parametrize("task", ["binary", "multiclass", "multilabel", "regression"])
def test_pool_association_shuffled_labels_rejected(read_pool, simulate, task):
    pool = simulate(task)
    pool.y = pool.rng.permutation(pool.y)
    with pytest.raises(InputError, match=r"better than a constant.*another order.*--confirm-alignment"):
        read_pool(pool)


def test_pool_association_confirmed_passes(read_pool, simulate):
    pool = simulate("binary")
    pool.y = pool.rng.permutation(pool.y)
    assert len(read_pool(pool, confirm_alignment=True).pool) == 3


def test_pool_association_noise_arrays_pass(load, simulate):
    pool = simulate("binary")
    assert len(load(pool.oof, pool.rng.permutation(pool.y)).pool) == 3


def test_pool_association_noise_matched_by_id_passes(save, read, simulate):
    pool, ids = simulate("binary"), np.arange(1000, 1600)
    save("train.csv", {"id": ids, "target": pool.rng.permutation(pool.y)})
    save("oof/a.csv", {"id": ids, "pred": pool.oof[0]})
    assert len(read().pool) == 1


def test_pool_association_miscalibrated_pool_passes(read_pool, simulate):
    pool = simulate("binary")
    pool.oof = pool.oof**8
    assert len(read_pool(pool).pool) == 3


def test_pool_association_weak_pool_on_few_rows_passes(read_pool, simulate):
    assert len(read_pool(simulate("binary", row_count=80, signal=0.1)).pool) == 3


@pytest.mark.parametrize("task", ["regression", "multiclass"])
def test_row_order_one_file_in_fold_order_rejected_by_name(read_pool, simulate, task):
    pool = simulate(task)
    pool.oof[2] = pool.oof[2][np.argsort(pool.rng.integers(5, size=600), kind="stable")]
    with pytest.raises(InputError, match=r"^\S*oof_m2\.npy has no ids"):
        read_pool(pool)
