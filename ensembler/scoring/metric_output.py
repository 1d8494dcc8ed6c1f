"""Checks what a metric returns before a search compiles it or calls it for every trial."""

from collections.abc import Sequence

import numpy as np

from ensembler.data.pool import Array
from ensembler.errors import PluginError
from ensembler.scoring.metric import Metric


def validate_metric_output(metric: Metric, y: Array, candidates: Sequence[Array], sample_weight: Array) -> None:
    """Raise `PluginError` unless `metric` returns one number, which is finite for at least one candidate."""
    for y_pred in candidates:
        with np.errstate(all="ignore"):
            output = np.asarray(metric.scorer(y, np.asarray(y_pred, np.float64))(sample_weight))
        if output.shape != () or output.dtype.kind not in "biuf":
            raise PluginError(
                f"The metric {metric.name!r} must return one number, but returned {output.dtype} of shape "
                f"{output.shape}."
            )
        if np.isfinite(output):
            return
    raise PluginError(f"The metric {metric.name!r} is not a finite number for any candidate.")
