from typing import Any

import numpy as np
from pydantic import Field

import ensembler


class Lda(ensembler.Head):
    """Linear discriminant analysis with covariance shrinkage."""

    name = "lda"
    tasks = frozenset({"binary", "multiclass"})

    shrinkage: float = Field(0.5, gt=0, le=1)
    """The weight of the identity matrix in the covariance estimate."""

    def fit(self, x: Any, labels: ensembler.Labels, w: Any, seed: int) -> dict[str, Any]:
        class_weights = np.eye(len(labels.classes))[labels.y] * (w / w.sum())[:, None]
        priors = np.maximum(class_weights.sum(axis=0), 1e-12)  # A fold may lack a class.
        means = (class_weights.T @ x / priors[:, None]).astype(x.dtype)
        residuals = (x - means[labels.y]) * np.sqrt((1 - self.shrinkage) * w / w.sum(), dtype=x.dtype)[:, None]
        if len(x) < x.shape[1]:  # The Woodbury identity gives a smaller linear system.
            gram = residuals @ residuals.T + self.shrinkage * np.eye(len(x))
            kernel = (means.T - residuals.T @ np.linalg.solve(gram, residuals @ means.T)) / self.shrinkage
        else:
            kernel = np.linalg.solve(residuals.T @ residuals + self.shrinkage * np.eye(x.shape[1]), means.T)
        return {"kernel": kernel, "bias": np.log(priors) - (means.T * kernel).sum(axis=0) / 2}

    def predict(self, parameters: dict[str, Any], x: Any, task: str) -> Any:
        logits = x @ parameters["kernel"] + parameters["bias"]
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        y_pred = odds / odds.sum(axis=1, keepdims=True)
        return y_pred[:, 1] if task == "binary" else y_pred
