"""The benchmark pools' file format, and their split into searched rows and test rows.

A pool is one `.npz` file with these arrays:
    pool: Out-of-fold predictions `(candidates, rows[, classes])`. Binary pools hold the positive class's probability.
    y: Class indices (integers) or regression targets (floats), `(rows,)`.
    test_pool, test_y: Optional. Fold-averaged predictions and labels of separate test rows.
"""

from pathlib import Path
from typing import NamedTuple

import numpy as np

TUNING_DIRECTORY, EVALUATION_DIRECTORY = "pools", "pools-apart"
SPLIT_COUNT = 3


class Split(NamedTuple):
    """The searched rows and the test rows of one evaluation."""

    pool: np.ndarray
    y: np.ndarray
    test_pool: np.ndarray
    test_y: np.ndarray


def infer_task(pool: np.ndarray, y: np.ndarray) -> str:
    return "regression" if y.dtype.kind == "f" else "binary" if pool.ndim == 2 else "multiclass"


def get_pool_path(data_directory: Path, name: str, index: int) -> Path:
    """Every third pool is held apart from tuning; `index` counts the pools of one script and task."""
    return data_directory / (EVALUATION_DIRECTORY if index % 3 == 2 else TUNING_DIRECTORY) / f"{name}.npz"


def save_arrays(path: Path, **arrays: np.ndarray) -> None:
    """Writes an `.npz` file atomically."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_suffix(".tmp")
    with temporary_path.open("wb") as file:
        np.savez(file, **arrays)
    temporary_path.replace(path)


def load_splits(path: Path) -> list[Split]:
    """Returns one split if the pool has test rows, and otherwise `SPLIT_COUNT` folds that test each row once."""
    from sklearn.model_selection import KFold, StratifiedKFold  # the timing scripts must not load scikit-learn

    arrays = dict(np.load(path))
    if "test_y" in arrays:
        return [Split(**arrays)]
    pool, y = arrays["pool"], arrays["y"]
    splitter = (KFold if y.dtype.kind == "f" else StratifiedKFold)(SPLIT_COUNT, shuffle=True, random_state=0)
    return [
        Split(pool.take(rows, axis=1), y[rows], pool.take(test_rows, axis=1), y[test_rows])
        for rows, test_rows in splitter.split(y, y)
    ]
