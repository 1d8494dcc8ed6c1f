"""A small job as a pandas and AutoGluon script: read, search, cross-validate, write. Usage: DIR METRIC"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from autogluon.core.metrics import get_metric
from autogluon.core.models.greedy_ensemble.ensemble_selection import EnsembleSelection
from sklearn.model_selection import KFold, StratifiedKFold

directory, metric = Path(sys.argv[1]), sys.argv[2]
labels = pd.read_csv(directory / "labels.csv", index_col="id")["label"]
tables = [pd.read_csv(path, index_col="id").loc[labels.index] for path in sorted(directory.glob("oof/*.csv"))]
pool, y = [table.to_numpy().squeeze() for table in tables], labels.to_numpy()
task = "regression" if y.dtype.kind == "f" else "binary" if pool[0].ndim == 1 else "multiclass"


def fit_ensemble(rows):
    return EnsembleSelection(25, task, get_metric(metric, task)).fit([y_pred[rows] for y_pred in pool], y[rows])


held_out = np.empty_like(pool[0])
for train_rows, test_rows in (KFold if task == "regression" else StratifiedKFold)(
    5, shuffle=True, random_state=0
).split(y, y):
    held_out[test_rows] = fit_ensemble(train_rows).predict_proba([y_pred[test_rows] for y_pred in pool])
pd.DataFrame(held_out, labels.index).to_csv(directory / "peer_held_out.csv")
pd.DataFrame(fit_ensemble(slice(None)).predict_proba(pool), labels.index).to_csv(directory / "peer_oof.csv")
