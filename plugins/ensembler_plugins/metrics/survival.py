"""Harrell's concordance index for right-censored survival times."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from ensembler import Labels, Layout, Metric
from ensembler.errors import InputError
from ensembler.extend import Array, MetricRequirements, Task, TrainingLoss
from ensembler_plugins.metrics.base import PrecomputedMetric, compute_weighted_bincount, get_array_namespace
from ensembler_plugins.metrics.histograms import (
    COARSE_BIN_COUNT,
    COARSE_BIN_PADDING,
    assign_bins,
    compute_midranks,
    make_soft_histogram,
)

TIME_BIN_COUNT = 64
PREDICTION_BIN_COUNT, PREDICTION_BIN_PADDING = 512, 1e-4


def _make_exact_scorer(times: Array, is_event: Array, y_pred: Array) -> Callable[[Array], Any]:
    """Count weighted pairs in `O(n log(n)**2)`, and each further set of weights in `O(n log n)`.

    With keys that order the rows by time and put events before censored rows, an event is comparable with every row
    of a larger key. Each such pair is counted at the highest bit in which its keys differ.
    """
    keys = 2 * assign_bins(times)[0] + ~is_event
    ranks, rank_count = assign_bins(y_pred)
    order, levels = np.argsort(ranks), []
    for bit in range(int(keys.max()).bit_length())[::-1]:
        order = order[np.argsort(keys[order] >> (bit + 1), kind="stable")]
        has_bit, prefixes = keys[order] >> bit & 1 == 1, (keys[order] >> (bit + 1)) * rank_count
        is_earlier, sort_keys = ~has_bit & is_event[order], prefixes + ranks[order]
        bounds = [
            sort_keys[has_bit].searchsorted(values[is_earlier])
            for values in (prefixes, sort_keys, sort_keys + 1, prefixes + rank_count)
        ]
        levels.append((order[is_earlier], order[has_bit], np.array(bounds)))

    def score_weights(sample_weight: Array) -> Any:
        concordant_weight = pair_weight = np.float64(0)
        for earlier_rows, later_rows, bounds in levels:
            start, below, not_above, end = np.r_[0, sample_weight[later_rows].cumsum()][bounds]
            concordant_weight += (sample_weight[earlier_rows] * (end - (below + not_above) / 2)).sum()
            pair_weight += (sample_weight[earlier_rows] * (end - start)).sum()
        return concordant_weight / pair_weight

    return score_weights


def _estimate_concordance(
    times: Any, is_event: Any, y_pred: Any, sample_weight: Any, bin_count: int, bin_padding: float
) -> Any:
    """Count pairs in a histogram of time quantiles by predictions. Events in one quantile count as tied."""
    time_bins, time_bin_count = assign_bins(times)
    weights = sample_weight / sample_weight.sum()
    totals, events = (compute_weighted_bincount(time_bins, w, time_bin_count) for w in (weights, weights * is_event))
    pair_weight = (events * (1 - totals.cumsum() + totals - events)).sum()
    quantiles = (compute_midranks(totals) * TIME_BIN_COUNT).astype(np.int32).clip(0, TIME_BIN_COUNT - 1)
    strata = 2 * quantiles[time_bins] + ~is_event
    histogram = make_soft_histogram(y_pred, bin_count, bin_padding, strata, 2 * TIME_BIN_COUNT)(weights)
    histogram = histogram.reshape(2 * TIME_BIN_COUNT, -1)
    later = (histogram.sum(axis=0, keepdims=True) - histogram.cumsum(axis=0))[::2]
    above_minus_below = later.sum(axis=1, keepdims=True) - 2 * compute_midranks(later)
    return 0.5 + (histogram[::2] * above_minus_below).sum() / (2 * pair_weight)


class ConcordanceIndex(PrecomputedMetric):
    """Harrell's C: the fraction of comparable pairs of survival times that are predicted in the right order."""

    name = "concordance_index"
    tasks = frozenset({"regression"})
    reads = "scores"
    smooth = True

    event: str | None = "event"
    """The label column that is 1 if the event was observed and 0 if the time is censored. If None, none is censored."""
    risk: bool = False
    """Whether a higher prediction means an earlier event. By default it means a longer time."""

    @property
    def label_columns(self) -> tuple[str, ...]:  # type: ignore[override]
        return () if self.event is None else (self.event,)

    @property
    def requirements(self) -> MetricRequirements:
        return replace(super().requirements, is_inverted=self.risk)

    def bind_labels(self, labels: Labels, layout: Layout) -> Metric:
        if self.event is None:
            return self
        if (events := labels.columns.get(self.event)) is None:
            raise InputError(
                f"The metric {self.name!r} reads the event indicator from the column {self.event!r}, but the labels "
                "have no such column. Set metric.event to its name, or to null if no time is censored. In Python, an "
                f"array can be passed as columns={{{self.event!r}: ...}}."
            )
        if len(invalid := events[~np.isin(events, (0, 1))]):
            raise InputError(
                f"The column {self.event!r}, which metric.event names, must be 1 for an event and 0 for a censored "
                f"time; found {invalid[:1].tolist()[0]!r}."
            )
        return self

    def get_training_loss(self, task: Task) -> TrainingLoss | None:
        return None

    def _unpack_arguments(self, y: Any, y_pred: Any) -> tuple[Any, Any, Any]:
        times, *events = self.split_targets(y)
        is_event = events[0] > 0 if events else get_array_namespace(times).ones(len(times), bool)
        return times, is_event, -y_pred if self.risk else y_pred

    def scorer(self, y: Any, p: Any) -> Callable[[Any], Any]:
        return _make_exact_scorer(*self._unpack_arguments(y, p))

    def estimate(self, y: Any, p: Any, w: Any) -> Any:
        return _estimate_concordance(*self._unpack_arguments(y, p), w, PREDICTION_BIN_COUNT, PREDICTION_BIN_PADDING)

    def compute_surrogate_score(self, y: Any, p: Any, w: Any) -> Any:
        return _estimate_concordance(*self._unpack_arguments(y, p), w, COARSE_BIN_COUNT, COARSE_BIN_PADDING)

    def get_estimate_tolerance(self, score: float, row_count: int) -> float:
        return 1 / row_count + 3e-4

    def undefined(self, labels: Labels, w: Array) -> str | None:
        times, is_event, _ = self._unpack_arguments(self.encode_targets(labels)[w > 0], w)
        first_time = times[is_event].min(initial=np.inf)
        has_pair = ((times > first_time) | ((times == first_time) & ~is_event)).any()
        return None if has_pair else "no observed event precedes another row's time"
