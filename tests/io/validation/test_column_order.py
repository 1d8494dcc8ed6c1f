import numpy as np
import pytest
from numpy.testing import assert_allclose

from ensembler.errors import InputError

CLASSES = np.array(["ant", "bee", "cat"])


@pytest.fixture
def rotated(simulate):
    pool = simulate("multiclass")
    pool.y, pool.oof = CLASSES[pool.y], pool.oof[..., [1, 2, 0]]
    return pool


def test_column_order_error_gives_exact_classes(read_pool, rotated):
    with pytest.raises(InputError, match="State that order with `--classes bee --classes cat --classes ant`"):
        read_pool(rotated)


def test_column_order_suggested_classes_restore_accuracy(read_pool, rotated, simulate):
    dataset, clean = read_pool(rotated, classes=("bee", "cat", "ant")), simulate("multiclass")
    assert_allclose(dataset.pool.values[0].argmax(axis=1) == dataset.labels.y, clean.oof[0].argmax(axis=1) == clean.y)


@pytest.mark.parametrize("task", ["multiclass", "multilabel", "multitarget"])
def test_column_order_one_permuted_candidate_is_the_one_skipped(read_pool, simulate, task):
    pool = simulate(task)
    pool.oof[1] = pool.oof[1][:, [0, 2, 1]]
    assert read_pool(pool, skip_invalid=True).pool.names == ("oof_m0", "oof_m2")


def test_column_order_multilabel_error_gives_target_order(read_pool, simulate):
    pool = simulate("multilabel")
    pool.oof = pool.oof[..., [2, 0, 1]]
    with pytest.raises(InputError, match="`--target w --target u --target v`"):
        read_pool(pool)


def test_column_order_correlated_targets_swapped_rejected(load):
    rng = np.random.default_rng(0)
    y = rng.normal(size=(300, 1)) + 0.1 * rng.normal(size=(300, 2)) + [0, 3]
    with pytest.raises(InputError, match="far better as 1, 0"):
        load([(y + 0.5 * rng.normal(size=y.shape))[:, ::-1]], y, "rmse")


def test_column_order_binary_pair_swapped_gives_classes(load, simulate):
    pool = simulate("binary")
    with pytest.raises(InputError, match="`--classes 1 --classes 0 --positive 1`"):
        load([np.stack([pool.oof[0], 1 - pool.oof[0]], axis=1)], pool.y)


def test_column_order_numbered_columns_rotated_rejected(save, read, simulate):
    pool = simulate("multiclass")
    save("train.csv", {"target": pool.y})
    save("oof/a.csv", {f"p{index}": pool.oof[0][:, (index + 1) % 3] for index in range(3)})
    with pytest.raises(InputError, match=r"a\.csv were read as 0, 1, 2, but match the labels far better as 1, 2, 0"):
        read()


def test_column_order_rare_class_never_predicted_passes(read_pool, simulate):
    pool = simulate("multiclass", signal=0.5, bias=np.array([0, 0, -4]))
    assert (pool.oof.argmax(axis=2) < 2).all()
    assert len(read_pool(pool).pool) == 3


def test_column_order_grades_biased_by_one_passes(load):
    rng = np.random.default_rng(0)
    latent = rng.normal(2, 1.2, 3000)
    y = np.rint(latent + rng.normal(0, 0.7, 3000)).clip(0, 4).astype(int)
    odds = np.exp(-((latent[:, None] + 1 - np.arange(5)) ** 2))
    assert len(load([odds / odds.sum(axis=1, keepdims=True)], y).pool) == 1
