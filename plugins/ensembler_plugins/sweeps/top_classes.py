"""A screening sweep for top-k metrics over many classes. It scores only each row's true and most probable classes."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ensembler import Estimates, Labels, Metric, Trials
from ensembler.extend import Array, BatchSweep, JitSweep, compute_weighted_sum

_MAX_AVERAGED_CANDIDATES = 32
"""How many candidates are summed to select the most probable classes."""


class TopClassesSweep(BatchSweep):
    """Scores all classes unless `trials.screen` is set."""

    def __init__(self, metric: Metric, values: Sequence[Array], labels: Labels, top_count: int) -> None:
        stride = len(values) // _MAX_AVERAGED_CANDIDATES + 1
        totals = compute_weighted_sum([(values[index], 1.0) for index in range(0, len(values), stride)])
        totals[np.arange(len(labels)), labels.y] = np.inf
        # Sorted, since the class order breaks ties.
        self.top_classes = np.sort(np.argpartition(totals, -top_count, axis=1)[:, -top_count:])
        y_true = (self.top_classes == labels.y[:, None]).argmax(axis=1).astype(np.int32)
        reduced_labels = Labels(labels.task, y_true, labels.classes[:top_count])
        self.reduced_sweep = JitSweep(metric, list(map(self._select_top_classes, values)), reduced_labels)
        self.exact_sweep = JitSweep(metric, values, labels)

    def _select_top_classes(self, y_pred: Array) -> Array:
        return np.take_along_axis(y_pred, self.top_classes, axis=1)

    def score_candidate_batch(self, sample_weights: Sequence[Array]) -> list[Estimates]:
        return self.exact_sweep.score_candidate_batch(sample_weights)

    def score_trials(self, trials: Trials) -> Estimates:
        if not trials.screen:
            return self.exact_sweep.score_trials(trials)
        reduced_trials = replace(trials, blend=self._select_top_classes(trials.blend))
        return replace(self.reduced_sweep.score_trials(reduced_trials), is_screened=True)
