"""A screening sweep for confusion-count metrics, whose time per row is independent of the class count.

If the blend and a candidate have the same argmax on a row, it is the argmax at every weight. Otherwise the argmax
moves from the blend's class to the candidate's, possibly through the true class. Each probability is linear in the
weight, so a transition is the intersection of two lines, and a histogram of transitions gives the counts at every
weight. A fourth class that is the argmax in between is ignored, so the scores are approximate.
"""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TypeAlias

import numpy as np

from ensembler import Estimates, Labels, Sweep, Trials
from ensembler.extend import Array, map_in_threads

CountScorer: TypeAlias = Callable[[Array, Array, Array], Array]
"""See `ConfusionMetric.score_counts`."""


class ArgmaxCrossingSweep(Sweep):
    """Delegates to the exact sweep unless `trials.screen` is set."""

    def __init__(
        self, values: Sequence[Array], labels: Labels, score_counts: CountScorer, make_exact_sweep: Callable[[], Sweep]
    ) -> None:
        self.values, self.y_true, self.class_count = values, labels.y, len(labels.classes)
        self.score_counts, self._make_exact_sweep, self.is_on_host = score_counts, make_exact_sweep, True
        self.predicted_classes = map_in_threads(
            lambda index: values[index].argmax(axis=1).astype(np.int32), range(len(values))
        )

    @cached_property
    def exact_sweep(self) -> Sweep:
        self.is_on_host = False
        return self._make_exact_sweep()

    def _compute_confusion_counts(self, decisions: Array, sample_weight: Array) -> tuple[Array, Array, Array]:
        return (
            np.bincount(self.y_true, sample_weight * (decisions == self.y_true), self.class_count),
            np.bincount(decisions, sample_weight, self.class_count),
            np.bincount(self.y_true, sample_weight, self.class_count),
        )

    def score_candidates(self, sample_weight: Array) -> Estimates:
        all_counts = (self._compute_confusion_counts(decisions, sample_weight) for decisions in self.predicted_classes)
        return Estimates(np.array([self.score_counts(*counts) for counts in all_counts]), 1e-12)

    def score_trials(self, trials: Trials) -> Estimates:
        if not trials.screen:
            return self.exact_sweep.score_trials(trials)
        decisions, has_weight = trials.blend.argmax(axis=1), trials.sample_weight > 0
        true_positives, predicted_counts, true_counts = self._compute_confusion_counts(decisions, trials.sample_weight)
        class_count, weight_count = self.class_count, len(trials.weights)

        def accumulate_changes(crossings: Array, classes: Array, deltas: Array) -> Array:
            indices = np.minimum(crossings / trials.weights[0], weight_count).astype(int) * class_count + classes
            changes = np.bincount(indices.ravel(), deltas.ravel(), (weight_count + 1) * class_count)
            return changes.reshape(-1, class_count)[:weight_count].cumsum(axis=0)

        def score_candidate_trials(index: int) -> Array:
            rows = np.flatnonzero((self.predicted_classes[index] != decisions) & has_weight)
            y_true, sample_weight = self.y_true[rows], trials.sample_weight[rows]
            path = np.array([decisions[rows], y_true, self.predicted_classes[index][rows]])
            blend, candidate = (
                np.asarray(y_pred).take(rows * class_count + path) for y_pred in (trials.blend, self.values[index])
            )

            def find_crossing(source: int, target: int) -> Array:
                margin = blend[source] - blend[target]
                return margin / np.maximum(margin + candidate[target] - candidate[source], 1e-30)

            direct, to_true, from_true = find_crossing(0, 2), find_crossing(0, 1), find_crossing(1, 2)
            is_via_true = (path[0] != y_true) & (path[2] != y_true)
            is_via_true &= (candidate[1] > candidate[0]) & (to_true < from_true)
            start, end = np.where(is_via_true, to_true, direct), np.where(is_via_true, from_true, direct)
            crossings, classes = np.array([start, start, end, end]), path[[0, 1, 1, 2]]
            deltas = np.array([-sample_weight, sample_weight] * 2)
            return self.score_counts(
                true_positives + accumulate_changes(crossings, classes, deltas * (classes == y_true)),
                np.maximum(predicted_counts + accumulate_changes(crossings, classes, deltas), 0).round(9),
                true_counts,
            )

        scores, allowed_indices = np.full((len(self.values), weight_count), np.nan), np.flatnonzero(trials.is_allowed)
        scores[allowed_indices] = map_in_threads(score_candidate_trials, allowed_indices.tolist())
        return Estimates(scores, 0.0, is_screened=True)
