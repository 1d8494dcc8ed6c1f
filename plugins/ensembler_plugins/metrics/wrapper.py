"""The base class of metrics that apply another metric to parts of the data."""

from typing import Any

from pydantic import Field

from ensembler import Metric


class InnerAttribute:
    """A class attribute of `Metric` whose value on an instance is that of the wrapped metric."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, instance: "WrapperMetric | None", owner: type) -> Any:
        return getattr(Metric if instance is None else instance.metric, self.name)


class WrapperMetric(Metric):
    """Takes its tasks, direction and other traits from `metric`."""

    tasks = InnerAttribute()
    higher_is_better = InnerAttribute()
    reads = InnerAttribute()
    has_units = InnerAttribute()
    compiled = InnerAttribute()
    smooth = InnerAttribute()
    needs_threshold_tuning = InnerAttribute()

    metric: Metric = Field(examples=["pearson"])
    """The metric to average."""

    def get_estimate_tolerance(self, score: float, row_count: int) -> float:
        return self.metric.get_estimate_tolerance(score, row_count)
