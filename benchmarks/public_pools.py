"""Converts other people's predictions to benchmark pools. Usage: public_pools.py CLONES_DIRECTORY DATA_DIRECTORY

CLONES_DIRECTORY holds a git clone of each GitHub repository in `SOURCES`, at `OWNER/NAME`. Files are read at a pinned
commit. The authors' blends, stacked models and pseudo-labeled models saw every fold's labels, so they are excluded.
"""

import io
import re
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from pool_files import get_pool_path, save_arrays

Arrays = tuple[np.ndarray, np.ndarray]
MIN_LABEL_Z_SCORE = 5
"""A candidate's correlation with the labels, in standard errors, below which its rows count as misaligned."""


class Commit(NamedTuple):
    """The files of one commit of a local clone."""

    clone_directory: Path
    revision: str

    def run_git(self, *arguments: str) -> bytes:
        return subprocess.check_output(["git", "-C", self.clone_directory, *arguments])

    def find_paths(self, pattern: str) -> list[str]:
        paths = self.run_git("ls-tree", "-rz", "--name-only", self.revision).decode().split("\0")
        return [path for path in paths if re.fullmatch(pattern, path)]

    def open_file(self, path: str) -> io.BytesIO:
        return io.BytesIO(self.run_git("show", f"{self.revision}:{path}"))

    def read_tables(self, pattern: str, **options: str) -> list[pd.DataFrame]:
        return [pd.read_csv(self.open_file(path), **options) for path in self.find_paths(pattern)]


def get_common_labels(label_columns: list[np.ndarray]) -> np.ndarray:
    """Returns the labels, after checking that every file stores the same ones in the same order."""
    for labels in label_columns:
        np.testing.assert_allclose(labels, label_columns[0], rtol=1e-5, atol=1e-6)
    return np.asarray(label_columns[0])


def read_regression_tables(commit: Commit, pattern: str, id_column: str, target: str) -> Arrays:
    """Each `pred*` column of each file is a candidate."""
    tables = commit.read_tables(pattern, index_col=id_column)
    tables = [table.loc[tables[0].index] for table in tables]
    pool = np.vstack([table.filter(regex="^pred").to_numpy().T for table in tables])
    return pool, get_common_labels([table[target] for table in tables])


def read_mljar_run(commit: Commit, run_directory: str) -> Arrays:
    """The first-level models of a run of mljar-supervised, without its constant baseline."""
    tables = commit.read_tables(rf"{run_directory}/(?!.*(Stacked|Baseline))\d[^/]*/predictions_\w+\.csv")
    pool = np.array([table.filter(regex="^prediction").to_numpy().squeeze() for table in tables])
    return pool, get_common_labels([table["target"] for table in tables])


def read_demand(commit: Commit) -> Arrays:
    """Each file is `(prediction | target | price, time windows, items)`. The windows overlap, so only one is used."""
    arrays = np.array([np.load(commit.open_file(path))[:2, 0] for path in commit.find_paths(r"oof_preds/.*\.npy")])
    return arrays[:, 0], get_common_labels(list(arrays[:, 1]))


def read_fraud(commit: Commit) -> Arrays:
    y = commit.read_tables("data/train.csv", sep="|")[0]["fraud"]
    row_ids = "lab_" + y.index.astype(str)
    return np.array([table.loc[row_ids, "fraud"] for table in commit.read_tables("oof_preds/.*", index_col="id")]), y


def read_plasticc(commit: Commit) -> Arrays:
    metadata = commit.read_tables("input/training_set_metadata.csv", index_col="object_id")[0]
    classes, y = np.unique(metadata["target"], return_inverse=True)
    tables = [
        table.set_index("object_id").loc[metadata.index] if "object_id" in table else table.add_prefix("class_")
        for table in commit.read_tables(r"oof_preds_\w+/.*\.csv")
    ]
    return np.array([table[[f"class_{label}" for label in classes]] for table in tables]), y


def read_financial_health(commit: Commit) -> Arrays:
    y = np.unique(commit.read_tables("Train.csv")[0]["Target"], return_inverse=True)[1]
    return np.array([np.load(commit.open_file(path)) for path in commit.find_paths(r"outputs/oof_[a-z]+\.npy")]), y


# Each pool's repository, commit and reader. Every third pool of each task, in this order, is held apart from tuning.
SOURCES: dict[str, dict[str, tuple[str, str, Callable[[Commit], Arrays]]]] = {
    "binary": {
        "fraud": ("kozodoi/DMC_2019", "9f4eaf67d132", read_fraud),
        "diabetes": ("YIM-GAYUN/mlops2_AutoML", "fe5d24213dfb", partial(read_mljar_run, run_directory="AutoML_1")),
        "loan_approval": ("hn-on-fire/Bureau-ID", "2833af41a172", partial(read_mljar_run, run_directory="AutoML_1")),
    },
    "multiclass": {
        "plasticc": ("kozodoi/Kaggle_Astronomical_Classification", "bf859f0e521e", read_plasticc),
        "hurricane": (
            "rkn2/hurricane_pred",
            "132e5aacaec6",
            partial(read_mljar_run, run_directory="2022_7_9_full-class2"),
        ),
        "financial_health": (
            "mandfr19/data.org-Financial-Health-Prediction-Zindi",
            "3c3a0bd89082",
            read_financial_health,
        ),
    },
    "regression": {
        "pawpularity": (
            "kozodoi/Pet_Pawpularity",
            "fc47dce315cf",
            partial(read_regression_tables, pattern=r"output/v\d+/oof.csv", id_column="Id", target="target"),
        ),
        "readability": (
            "kozodoi/Text_Readability_Prediction",
            "7ae186104f16",
            partial(read_regression_tables, pattern=r"output/v\d+/oof.csv", id_column="id", target="target"),
        ),
        "home_depot": (
            "hayabusa888a/kaggle_homedepo",
            "6145482cda3a",
            # From the 18th experiment on, other models' out-of-fold predictions are among the features.
            partial(
                read_regression_tables, pattern=r"output/exp0(0\d|1[0-7])/oof.csv", id_column="id", target="relevance"
            ),
        ),
        "demand": ("kozodoi/DMC_2020", "c29069762dc6", read_demand),
        "accidents": (
            "Daw-ny/2023_Upstage_03rd_Proj",
            "13d59830f239",
            partial(read_mljar_run, run_directory="TA/Model/AutoML_rmse_best_log1p"),
        ),
        "employment": (
            "grolls23/MScDissertation",
            "e7b07aa40e42",
            partial(read_mljar_run, run_directory="automl_results_v2/employment_cleaned_perform"),
        ),
    },
}


def compute_label_z_scores(pool: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Each non-constant candidate's correlation with the labels in standard errors; near 0 for misaligned rows."""
    targets = np.eye(pool.shape[2])[y] if pool.ndim == 3 else y
    pool = pool[np.ptp(pool, axis=1).reshape(len(pool), -1).any(axis=1)]  # a constant has no correlation
    centered_targets = (targets - targets.mean(axis=0)).ravel()
    correlations = [np.corrcoef((y_pred - y_pred.mean(axis=0)).ravel(), centered_targets)[0, 1] for y_pred in pool]
    return np.array(correlations) * len(y) ** 0.5


def main(clones_directory: Path, data_directory: Path) -> None:
    for task, sources in SOURCES.items():
        for index, (name, (repository, revision, read_pool)) in enumerate(sources.items()):
            pool, y = read_pool(Commit(clones_directory / repository, revision))
            pool, y = pool.astype(np.float32), np.asarray(y, float if task == "regression" else int)
            z_score = np.median(z_scores := compute_label_z_scores(pool, y))
            print(f"{name}: {pool.shape}, label z-scores from {z_scores.min():.1f}, median {z_score:.1f}", flush=True)
            if not z_score >= MIN_LABEL_Z_SCORE:
                raise ValueError(f"{name}: the median label z-score is under {MIN_LABEL_Z_SCORE}; check the row order.")
            save_arrays(get_pool_path(data_directory, name, index), pool=pool, y=y)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
