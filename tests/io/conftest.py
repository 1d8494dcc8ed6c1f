"""Small seeded problems, and fixtures that save and load them."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from ensembler.data.options import FileOptions, LabelOptions, SubmissionOptions
from ensembler.data.pool import MetricRequirements
from ensembler.io import file_loader, memory_loader
from ensembler.io.pool_loader import require_valid_dataset

CLASSIFY = frozenset({"binary", "multiclass", "multilabel"})
NEEDS = {
    "accuracy": MetricRequirements("accuracy", CLASSIFY, "decisions"),
    "log_loss": MetricRequirements("log_loss", CLASSIFY, "probabilities"),
    "roc_auc": MetricRequirements("roc_auc", CLASSIFY, "scores"),
    "rmse": MetricRequirements("rmse", frozenset({"regression", "multitarget"}), "probabilities"),
    "kappa": MetricRequirements("kappa", frozenset({"regression", "multiclass"}), "decisions"),
    "soft_log_loss": MetricRequirements("log_loss", CLASSIFY, "probabilities", accepts_soft_labels=True),
    "masked_auc": MetricRequirements("roc_auc", CLASSIFY, "scores", accepts_missing_labels=True),
    "pinball": MetricRequirements("pinball", frozenset({"regression"}), "probabilities", quantiles=()),
    "pinball_10_90": MetricRequirements("pinball", frozenset({"regression"}), "probabilities", quantiles=(0.1, 0.9)),
    "risk": MetricRequirements("concordance_index", frozenset({"regression"}), "scores", is_inverted=True),
    None: None,
}
ROWS = 60


@pytest.fixture
def save():
    """Writes text, bytes, an array, a frame or a dict of columns, in the format of the file extension."""

    def save_file(name, content, index=False, **csv_options):
        path = Path(name).resolve()
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, str | bytes):
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        elif path.suffix == ".npy":
            np.save(path, content)
        elif path.suffix == ".npz":
            np.savez(path, **content)
        elif path.suffix == ".parquet":
            pd.DataFrame(content).to_parquet(path)
        else:
            pd.DataFrame(content).to_csv(path, index=index, **csv_options)
        return str(path)

    return save_file


@pytest.fixture
def inspect():
    def inspect_files(files="oof", labels="train.csv", metric="accuracy", sample=None, out_scale=1, **options):
        label_options = {key: options.pop(key) for key in list(options) if key in LabelOptions.model_fields}
        return file_loader.inspect_files(
            FileOptions(files=files, **options),
            LabelOptions(path=labels, **label_options),
            SubmissionOptions(sample=sample, scale=out_scale),
            NEEDS[metric],
        )

    return inspect_files


@pytest.fixture
def read(inspect):
    return lambda *args, **options: require_valid_dataset(inspect(*args, **options))


@pytest.fixture
def load():
    def load_pool(candidates, y, metric="accuracy", **options):
        label_options = {key: options.pop(key) for key in list(options) if key in LabelOptions.model_fields}
        return memory_loader.load_prediction_pool(
            candidates, y, LabelOptions(**label_options), NEEDS[metric], **options
        )

    return load_pool


def _make_problem(save, y, predict):
    rng = np.random.default_rng(0)
    ids = np.array([f"{index}.jpg" for index in rng.permutation(1000)[:ROWS]])
    save("train.csv", {"id": ids, "target": y})
    return SimpleNamespace(ids=ids, y=y, a=predict(rng), b=predict(rng), shuffle=rng.permutation(ROWS))


@pytest.fixture
def binary(save):
    """Labels in train.csv, and two good candidates `a` and `b`."""
    y = np.random.default_rng(1).integers(0, 2, ROWS)
    return _make_problem(save, y, lambda rng: (0.1 + 0.4 * y + 0.45 * rng.random(ROWS)).round(4))


@pytest.fixture
def three(save):
    y = np.random.default_rng(1).integers(0, 3, ROWS)
    return _make_problem(save, y, lambda rng: 0.3 * np.eye(3)[y] + 0.7 * rng.dirichlet(np.ones(3), ROWS))


@pytest.fixture
def regression(save):
    y = np.random.default_rng(1).integers(20, 100, ROWS)
    return _make_problem(save, y, lambda rng: y + rng.normal(0, 5, ROWS))
