"""The quality benchmark's losses, computed by scikit-learn, and their paired standard errors."""

import numpy as np
from scipy.stats import rankdata
from sklearn import metrics

TASK_METRICS = {
    "binary": ("log_loss", "roc_auc", "accuracy"),
    "multiclass": ("log_loss", "accuracy"),
    "regression": ("rmse", "mae"),
}
LOSS_NAMES = {"log_loss": "log loss", "rmse": "RMSE", "mae": "MAE", "roc_auc": "1 - AUC", "accuracy": "error rate"}
MIN_PROBABILITY = 1e-15


def to_class_probabilities(y_pred: np.ndarray) -> np.ndarray:
    """Returns `(rows, classes)` on the simplex, which a blend with negative weights can leave."""
    probabilities = np.column_stack([1 - y_pred, y_pred]) if y_pred.ndim == 1 else y_pred
    probabilities = probabilities.clip(MIN_PROBABILITY, 1)
    return probabilities / probabilities.sum(axis=1, keepdims=True)


def compute_loss(metric: str, y: np.ndarray, y_pred: np.ndarray) -> float:
    y_pred = y_pred.astype(float)
    match metric:
        case "log_loss":
            return metrics.log_loss(y, to_class_probabilities(y_pred))
        case "accuracy":
            return metrics.zero_one_loss(y, to_class_probabilities(y_pred).argmax(axis=1))
        case "roc_auc":
            return 1 - metrics.roc_auc_score(y, y_pred)
    return {"rmse": metrics.root_mean_squared_error, "mae": metrics.mean_absolute_error}[metric](y, y_pred)


def compute_row_influences(metric: str, y: np.ndarray, y_pred: np.ndarray) -> np.ndarray:
    """Values `(rows,)` whose mean has the sampling variance of the loss, to first order."""
    y_pred = y_pred.astype(float)
    match metric:
        case "log_loss":
            return -np.log(to_class_probabilities(y_pred)[np.arange(len(y)), y])
        case "accuracy":
            return (to_class_probabilities(y_pred).argmax(axis=1) != y).astype(float)
        case "mae":
            return np.abs(y_pred - y)
        case "rmse":  # the delta method
            return (y_pred - y) ** 2 / (2 * compute_loss(metric, y, y_pred))
    # DeLong's placement values: the fraction of the other class that is ranked below each row.
    ranks, influences = rankdata(y_pred), np.empty(len(y))
    for in_class, sign in ((y == 1, -1), (y == 0, 1)):
        placements = (ranks[in_class] - rankdata(y_pred[in_class])) / (~in_class).sum()
        influences[in_class] = sign * (placements - placements.mean()) / in_class.mean()
    return influences
