"""Seeded pools of calibrated, correlated candidates, saved as files without ids."""

from types import SimpleNamespace

import numpy as np
import pytest

METRICS = {"binary": "log_loss", "multiclass": "log_loss", "multilabel": "log_loss"}


@pytest.fixture
def simulate():
    """`oof` and `test` are `(3 candidates, rows[, columns])`."""

    def simulate_pool(task, row_count=600, signal=2.0, bias=0.0, test_offset=0.0, test_spread=1.0):
        rng = np.random.default_rng(0)
        shape = (row_count,) if task in ("binary", "regression") else (row_count, 3)

        def predict(latent):
            scores = signal * (latent + 0.3 * rng.normal(size=(3, *shape))) + bias
            if task == "multiclass":
                return np.exp(scores) / np.exp(scores).sum(axis=-1, keepdims=True)
            return 1 / (1 + np.exp(-scores)) if task in METRICS else scores

        latent = rng.normal(size=shape)
        scores = signal * latent + bias
        if task == "multiclass":
            y = (scores + rng.gumbel(size=shape)).argmax(axis=1)
        elif task in METRICS:
            y = (scores + rng.logistic(size=shape) > 0).astype(int)
        else:
            y = scores + rng.normal(size=shape)
        test = predict(test_spread * rng.normal(size=shape) + test_offset)
        return SimpleNamespace(y=y, oof=predict(latent), test=test, metric=METRICS.get(task, "rmse"), rng=rng)

    return simulate_pool


@pytest.fixture
def read_pool(save, read):
    def save_and_read_pool(pool, **options):
        names = ["target"] if pool.y.ndim == 1 else ["u", "v", "w"]
        save("train.csv", dict(zip(names, pool.y.reshape(len(pool.y), -1).T, strict=True)))
        for index, (oof, test) in enumerate(zip(pool.oof, pool.test, strict=False)):
            save(f"oof/oof_m{index}.npy", oof)
            save(f"new/test_m{index}.npy", test)
        return read(metric=pool.metric, **{"test": "new", "target": tuple(names), **options})

    return save_and_read_pool
