"""Small seeded pools. They share a few shapes, to limit JAX compilation."""

from importlib.metadata import distribution
from pathlib import Path

import numpy as np
import pandas as pd

from ensembler import Head, Metric, Problem, Registry, Strategy
from ensembler.data.pool import Labels, Pool
from ensembler.probing.probe import Probe
from ensembler.testing.synthetic_data import (
    OUTPUT_COLUMN_COUNT,
    make_embeddings as make_embeddings,
    make_predictions,
    make_task_labels,
)

REGISTRY = Registry()
for entry_point in distribution("keras-ensembler").entry_points.select(group="ensembler"):
    REGISTRY.add(entry_point.load())
METRICS = {
    name: metric
    for name, metric in REGISTRY.components[Metric].items()
    if not (metric.needs_groups or metric.label_columns)
}
"""The metrics that read neither groups nor other columns."""
STRATEGIES = REGISTRY.components[Strategy]
BLEND_STRATEGY_NAMES = [name for name in STRATEGIES if name not in ("greedy_concat", "fixed")]
HEADS = REGISTRY.components[Head]


def make_probe(task, head, pool, y, sample_weight=None):
    labels = make_task_labels(task, y)
    sample_weight = np.ones(len(y)) if sample_weight is None else sample_weight
    return Probe.from_pool(Pool(tuple(pool), list(pool.values())), labels, head, sample_weight, 0)


def make_problem(task, metric, pool, y, sample_weight=None):
    class_count = {"regression": 0, "binary": 2}.get(task, pool.shape[-1])
    labels = Labels(task, y if y.dtype.kind == "f" else y.astype(np.int32), tuple(map(str, range(class_count))))
    named_pool = Pool(tuple(f"{index:02}" for index in range(len(pool))), list(pool))
    metric = METRICS[metric]() if isinstance(metric, str) else metric
    return Problem(named_pool, labels, metric, np.ones(len(y)) if sample_weight is None else sample_weight)


def make_sample_weights(kind, seed, rows=120):
    rng = np.random.default_rng(seed)
    return {"equal": np.ones(rows), "counts": rng.poisson(1.0, rows) * 1.0, "any": rng.uniform(0.1, 3, rows)}[kind]


def compute_expected_blend(weights, pool):
    return sum(weight * pool[int(name)] for name, weight in weights.items())


def write_competition_files(directory=".", task="multiclass"):
    """Write `train.csv`, `runs/m*/oof.csv` and `runs/m*/submission.csv`. Return the test predictions by name."""
    pool, y = make_predictions(task, rows=150)
    ids, directory = [f"row{index:03}" for index in range(150)], Path(directory)
    columns = [f"c{index}" for index in range(OUTPUT_COLUMN_COUNT)] if pool.ndim == 3 else ["pred"]
    for index, y_pred in enumerate(pool):
        (run_directory := directory / "runs" / f"m{index}").mkdir(parents=True)
        table = pd.DataFrame(y_pred, pd.Index(ids, name="id"), columns)
        table[:120].sample(frac=1, random_state=index).to_csv(run_directory / "oof.csv")
        table[120:].to_csv(run_directory / "submission.csv")
    pd.DataFrame({"id": ids[:120], "label": y[:120]}).to_csv(directory / "train.csv", index=False)
    return {f"m{index}": y_pred[120:] for index, y_pred in enumerate(pool)}
