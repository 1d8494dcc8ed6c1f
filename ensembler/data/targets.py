"""Training targets and losses."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ensembler.data.pool import Array, Labels, Task, is_regression_task


@dataclass(frozen=True)
class TrainingTargets:
    """Targets `(rows, outputs)`: class indicators, or `(y - mean) / std`. Rows with zero weight are 0."""

    values: Array
    mean: Array
    std: Array

    @classmethod
    def from_labels(cls, labels: Labels, sample_weight: Array) -> "TrainingTargets":
        if labels.task == "multiclass":
            class_count = len(labels.classes)
            is_class = np.where(sample_weight > 0, labels.y, -1)[:, None] == np.arange(class_count)
            return cls(is_class.astype(np.float32), np.zeros(class_count), np.ones(class_count))
        y = np.where(sample_weight[:, None] > 0, labels.y.reshape(len(sample_weight), -1), 0)
        mean, std = np.zeros(y.shape[1]), np.ones(y.shape[1])
        if is_regression_task(labels.task):
            mean = np.average(y, axis=0, weights=sample_weight)
            std = np.sqrt(np.average((y - mean) ** 2, axis=0, weights=sample_weight))
            std[std == 0] = 1
        return cls(np.where(sample_weight[:, None] > 0, (y - mean) / std, 0).astype(np.float32), mean, std)


def get_output_activation(task: Task) -> str:
    """Return the Keras activation that converts outputs to predictions."""
    return "linear" if is_regression_task(task) else "softmax" if task == "multiclass" else "sigmoid"


def compute_losses(outputs: Any, targets: Any, task: Task, axis: int) -> Any:
    """Return the cross-entropy of logits or half the squared error, in NumPy or JAX, summed over `axis`."""
    xp = outputs.__array_namespace__()
    if task == "multiclass":
        outputs = outputs - outputs.max(axis, keepdims=True)
        return -(targets * (outputs - xp.log(xp.exp(outputs).sum(axis, keepdims=True)))).sum(axis)
    return (
        (outputs - targets) ** 2 / 2 if is_regression_task(task) else xp.logaddexp(outputs, 0) - targets * outputs
    ).sum(axis)
