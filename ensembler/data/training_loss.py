"""The convex loss that stands in for a metric when weights are fitted by continuous optimization."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class TrainingLoss:
    """A convex loss whose minimizer also scores well by a metric. `Metric.get_training_loss` returns one.

    Attributes:
        kind: Squared error, squared error of `log(1 + value)`, pinball loss, log loss, or for a binary task the
            smoothed fraction of (positive, negative) pairs in the wrong order.
        quantile: The level of the pinball loss. At 0.5 it is half the absolute error.
    """

    kind: Literal["squared", "squared_log", "pinball", "log", "pairwise"]
    quantile: float = 0.5
