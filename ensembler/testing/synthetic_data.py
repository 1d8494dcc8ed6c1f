"""Small seeded synthetic datasets. They share shapes, which limits JIT compilation."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from ensembler.data.layout import Layout
from ensembler.data.pool import Array, Labels, Task
from ensembler.scoring.metric import Metric

OUTPUT_COLUMN_COUNT = 4
GROUP_COUNT = 6


def make_predictions(
    task: Task, seed: int = 0, candidates: int = 6, rows: int = 120, votes: int = 0
) -> tuple[Array, Array]:
    """Predictions `(candidates, rows[, 4])` and labels. With `votes`, values are multiples of `1 / votes`, and tie."""
    rng = np.random.default_rng(seed)
    shape = (rows,) if task in ("binary", "regression") else (rows, OUTPUT_COLUMN_COUNT)
    noise = 0.5 * rng.normal(size=shape) + rng.normal(size=(candidates, *shape))
    if task in ("regression", "multitarget"):
        values = rng.integers(5, 12, shape).astype(float)
        return (np.rint((values + noise) * votes) / votes if votes else values + noise), values
    if task == "multiclass":
        y = rng.permutation(rows) % OUTPUT_COLUMN_COUNT
        odds = np.exp(1.5 * np.eye(OUTPUT_COLUMN_COUNT)[y] + noise)
        probabilities = odds / odds.sum(axis=-1, keepdims=True)
        return (rng.multinomial(votes, probabilities) / votes if votes else probabilities), y
    y = (rng.random(shape) < 0.4).astype(int)
    probabilities = 1 / (1 + np.exp(1 - 1.5 * y - noise))
    return (rng.binomial(votes, probabilities) / votes if votes else probabilities), y


def make_embeddings(
    task: Task, seed: int = 0, widths: Sequence[int] = (8, 8, 8, 8, 12, 12), rows: int = 120, noise: float = 1.5
) -> tuple[dict[str, Array], Array]:
    """Noisy random projections of the labels, with a random scale and offset per column."""
    rng, y = np.random.default_rng(seed), make_predictions(task, seed, 1, rows)[1]
    targets = np.eye(OUTPUT_COLUMN_COUNT)[y] if task == "multiclass" else y.reshape(rows, -1)
    targets = (targets - targets.mean(axis=0)) / targets.std(axis=0) / targets.shape[1] ** 0.5
    projections = (
        targets @ rng.normal(size=(targets.shape[1], width)) + noise * width**0.25 * rng.normal(size=(rows, width))
        for width in widths
    )
    scaled = (x * rng.uniform(0.1, 10, x.shape[1]) + rng.normal(0, 5, x.shape[1]) for x in projections)
    return {f"e{index}": x.astype(np.float32) for index, x in enumerate(scaled)}, y


def make_task_labels(task: Task, y: Array) -> Labels:
    classes = tuple(map(str, range({"regression": 0, "binary": 2}.get(task, OUTPUT_COLUMN_COUNT))))
    return Labels(task, y if y.dtype.kind == "f" else y.astype(np.int32), classes)


def add_metric_inputs(labels: Labels, metric: Metric) -> Labels:
    """Add what `metric` reads: interleaved groups of unequal sizes, and 0 or 1 in each other column."""
    rng, requirements = np.random.default_rng(0), metric.requirements
    columns = {name: (rng.random(len(labels)) < 0.7).astype(int) for name in requirements.columns}
    groups = rng.permutation(np.arange(len(labels)) ** 2 * GROUP_COUNT // len(labels) ** 2).astype(np.int32)
    return replace(labels, groups=groups if requirements.needs_groups else None, columns=columns)


def bind_metric(metric: Metric, labels: Labels) -> Metric:
    return metric.bind_labels(labels, Layout(task=labels.task, classes=labels.classes))


def make_perturbed_labels(task: Task, y: Array) -> tuple[Array, Labels, Labels]:
    """Sample weights, and two sets of labels that differ only in the zero-weight rows."""
    sample_weight, perturbed_y = (np.arange(len(y)) % 3 > 0) * 1.0, y.copy()
    perturbed_y[sample_weight == 0] = np.roll(y[sample_weight == 0], 1, axis=0)
    return sample_weight, make_task_labels(task, y), make_task_labels(task, perturbed_y)


def make_images(count: int, height: int, width: int) -> Array:
    return np.random.default_rng(0).integers(0, 256, (count, height, width, 3), np.uint8)


def _write_tables(directory: Path, prefix: str, pool: Sequence[Array], y: Array) -> None:
    directory.mkdir()
    for index, values in enumerate(pool):
        header = ",".join(["id", "label", *(f"{prefix}{column}" for column in range(values.shape[1]))])
        np.savetxt(
            directory / f"m{index}.csv", np.c_[np.arange(len(y)), y, values], "%.9g", ",", header=header, comments=""
        )


def _write_predictions(directory: Path) -> None:
    pool, y = make_predictions("multiclass")
    _write_tables(directory, "pred_", list(pool), y)


def _write_embeddings(directory: Path) -> None:
    pool, y = make_embeddings("multiclass")
    _write_tables(directory, "f", list(pool.values()), y)


def _write_images(directory: Path) -> None:
    for index, pixels in enumerate(make_images(8, 32, 32)):
        (directory / "ab"[index % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(directory / "ab"[index % 2] / f"{index}.png")


def _write_raw_table(file: Path) -> None:
    rng = np.random.default_rng(0)
    rows = (f"{'ab'[index % 2]},item {rng.integers(1000)} was late,{rng.normal():.3f}" for index in range(40))
    file.write_text("\n".join(["label,body,price", *rows]))


def _write_keras_model(is_backbone: bool, file: Path) -> None:
    from ensembler.vision.networks.keras_backend import keras, run_in_isolated_thread

    def save_model() -> None:
        layer_options = {"activation": "relu", "kernel_initializer": keras.initializers.GlorotUniform(0)}
        layer = keras.layers.Conv2D(8, 3, **layer_options) if is_backbone else keras.layers.Dense(8, **layer_options)
        keras.Sequential([keras.Input((None, None, 3) if is_backbone else (8,)), layer]).save(file)

    run_in_isolated_thread(save_model)


SAMPLE_FILE_WRITERS: dict[str, Callable[[Path], None]] = {
    "oof": _write_predictions,
    "embeddings": _write_embeddings,
    "images": _write_images,
    "train.csv": _write_raw_table,
    "backbone.keras": partial(_write_keras_model, True),
    "head.keras": partial(_write_keras_model, False),
}
