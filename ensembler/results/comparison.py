"""The paired comparison of two runs on their held-out rows."""

import math
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from ensembler.data.duplicate_rows import find_first_rows, merge_partitions
from ensembler.data.options import Options
from ensembler.data.pool import Array, Labels, Pool
from ensembler.data.relations import encode_values
from ensembler.errors import InputError
from ensembler.evaluation.confidence_interval import (
    apply_nadeau_bengio_correction,
    compute_gain_interval,
)
from ensembler.registry import Registry
from ensembler.results import text_summary
from ensembler.results.compared_run import ComparedRun
from ensembler.results.held_out_rows import HeldOutRows
from ensembler.results.number_format import choose_score_format
from ensembler.results.row_pairing import align_rows
from ensembler.results.summary_tables import format_weight
from ensembler.results.text_table import TextTable
from ensembler.scoring.metric import compute_score, make_block_scorer
from ensembler.search.bootstrap import MAX_RESAMPLING_BLOCKS
from ensembler.search.greedy import SCORE_RELATIVE_TOLERANCE
from ensembler.search.problem import Problem
from ensembler.utils.messages import escape_unprintable, pluralize

BOOTSTRAP_SAMPLE_COUNT, FUNCTION_BOOTSTRAP_SAMPLE_COUNT = 1000, 200
"""A metric that is not compiled is slow, so it gets fewer resamples."""
RESCORING_TOLERANCE = 1e-5
"""The relative difference allowed between a run's recorded held-out score and its score in the comparison."""
MIN_WEIGHT_CHANGE = 0.0005
MAX_PRINTED_CHANGES = 20


class Comparison(Options):
    """Two runs' held-out scores on the same rows, as `compare` returns them. `print(comparison)` summarizes them.

    Attributes:
        before, after: The held-out score of each run's final model.
        gain: The improvement in the metric's units: positive if `after` is better.
        gain_interval: The 95% confidence interval of `gain`, or None if the rows cannot be resampled.
        verdict: "gain", "worse", or "no clear gain" if the interval includes zero.
        rows: The number of rows that both runs held out.
        added, removed: The weight of each member that only `after`, or only `before`, has.
        moved: The weights before and after of each other member whose weight changed.
        notes: Differences between the runs that affect the comparison.
    """

    metric: str
    before: float
    after: float
    gain: float
    gain_interval: tuple[float, float] | None
    verdict: Literal["gain", "no clear gain", "worse"]
    rows: int
    added: dict[str, float]
    removed: dict[str, float]
    moved: dict[str, tuple[float, float]]
    notes: tuple[str, ...]

    def __repr__(self) -> str:
        spec = choose_score_format([self.before, self.after])
        lines = [
            f"Verdict: {self.verdict}. The second run is {text_summary.VERDICT_MEANINGS[self.verdict]} the first on "
            f"{pluralize(self.rows, 'held-out row')}: {self.after:{spec}} against {self.before:{spec}}.",
            text_summary.describe_gain(self.metric, self.gain, self.gain_interval, self.before),
            *self.notes,
            *self._format_changes(),
        ]
        return escape_unprintable("\n".join(lines))

    __str__ = __repr__

    def _format_changes(self) -> list[str]:
        changes: list[tuple[str, str, float | None, float | None]] = [
            *((name, "added", None, weight) for name, weight in self.added.items()),
            *((name, "removed", weight, None) for name, weight in self.removed.items()),
            *((name, "moved", *weights) for name, weights in self.moved.items()),
        ]
        if not changes:
            return ["The members and their weights are the same."]
        changes.sort(key=lambda change: (change[1] == "moved", -abs((change[3] or 0) - (change[2] or 0))))
        rows: list[tuple[str, ...]] = [
            (name, change, *("" if weight is None else format_weight(weight) for weight in weights))
            for name, change, *weights in changes[:MAX_PRINTED_CHANGES]
        ]
        if omitted_count := len(changes) - len(rows):
            rows.append((f"{omitted_count:,} more", "", "", ""))
        return TextTable(("member", "change", "weight before", "weight after"), "<<>>", rows).format_lines()


def compare_runs(before: ComparedRun, after: ComparedRun, metric_option: Any, registry: Registry) -> Comparison:
    """Raise `InputError` unless both runs have the same rows, labels, sample weights and metric."""
    if before.record.metric != after.record.metric:
        raise InputError(
            f"{before.origin} and {after.origin} have different metrics: {before.record.metric} against "
            f"{after.record.metric}. Repeat one of them with the other's metric."
        )
    # Both runs are scored with the labels and the metric of the one that retains more of them.
    reference = max(after, before, key=lambda run: (run.rows.has_metadata, run.rows.metric is not None))
    other = before if reference is after else after
    _check_format_1_rows(other, reference)
    other = replace(other, rows=align_rows(reference, other))
    before, after = (other, reference) if reference is after else (reference, other)

    labels = reference.rows.labels
    metric = reference.rows.metric
    if metric is None or metric_option is not None:
        metric = reference.restore_metric(metric_option, registry)
    sample_weight = reference.rows.sample_weights * other.rows.is_predicted
    problem = Problem(Pool((), ()), labels, metric, sample_weight)
    for run in (reference, other):
        _check_recorded_score(run, problem, reference)
    groups, group_notes = _merge_groups(labels, other.rows)

    rows, rng = sample_weight > 0, np.random.default_rng(0)
    sampled_problem = replace(problem, labels=replace(labels, groups=groups))
    blocks = sampled_problem.assign_resampling_blocks(MAX_RESAMPLING_BLOCKS, rng)[rows]
    score_before, score_after = (
        make_block_scorer(metric, problem.y_true[rows], run.rows.predictions[rows], sample_weight[rows], blocks)
        for run in (before, after)
    )

    def compute_gain(counts: Array) -> float:
        return problem.sign * (score_after(counts) - score_before(counts))

    unit_counts = np.ones(blocks.max() + 1)
    sample_count = BOOTSTRAP_SAMPLE_COUNT if metric.compiled else FUNCTION_BOOTSTRAP_SAMPLE_COUNT
    interval = compute_gain_interval(compute_gain, len(unit_counts), sample_count, rng)
    fold_count = min(len(run.summary.folds) for run in (before, after))
    interval = interval and apply_nadeau_bengio_correction(interval, fold_count)
    (low, high), tolerance = interval or (0, 0), SCORE_RELATIVE_TOLERANCE * abs(score_before(unit_counts))
    old, new = before.record.weights, after.record.weights
    return Comparison(
        metric=after.record.metric,
        before=score_before(unit_counts),
        after=score_after(unit_counts),
        gain=compute_gain(unit_counts) + 0.0,
        gain_interval=interval,
        verdict="gain" if low > tolerance else "worse" if high < -tolerance else "no clear gain",
        rows=int(rows.sum()),
        added={name: weight for name, weight in new.items() if name not in old},
        removed={name: weight for name, weight in old.items() if name not in new},
        moved={
            name: (old[name], weight)
            for name, weight in new.items()
            if name in old and abs(weight - old[name]) >= MIN_WEIGHT_CHANGE
        },
        notes=(*_describe_differences(before, after), *group_notes),
    )


def _check_format_1_rows(other: ComparedRun, reference: ComparedRun) -> None:
    """Format 1 stored neither groups nor times, so it relies on the other run's, unless it had none."""
    for run in (reference, other):
        split, split_columns = run.summary.split, run.record.layout.ignored
        has_independent_rows = split == "stratified" or (split == "given" and len(split_columns) == 1)
        is_recoverable = run.summary.rows == run.record.rows and (has_independent_rows or reference.rows.has_metadata)
        if not (run.rows.has_metadata or is_recoverable):
            raise InputError(
                f"{run.origin} has format 1, which did not store the sample weights, groups or times that a "
                "comparison needs. Repeat it with `ensembler run DIR --out NEW_DIR`."
            )


def _check_recorded_score(run: ComparedRun, problem: Problem, reference: ComparedRun) -> None:
    """Rescoring detects any difference in the metric: its options, its code, or the groups and columns it reads."""
    sample_weight = run.rows.is_predicted * (1.0 if problem.labels.weights is None else problem.labels.weights)
    rows = sample_weight > 0
    score = compute_score(problem.metric, problem.y_true[rows], run.rows.predictions[rows], sample_weight[rows])
    expected = run.summary.ensemble
    if math.isclose(score, expected, rel_tol=RESCORING_TOLERANCE, abs_tol=RESCORING_TOLERANCE**2):
        return
    cause = (
        "Both runs need the same metric, with the same options, positive class and groups. If they do, pass it as "
        "metric= in Python."
        if reference.rows.has_metadata
        else "Format 1 did not store sample weights: if the run had any, repeat it. Otherwise the metrics differ."
    )
    raise InputError(
        f"{run.origin} recorded a held-out {run.record.metric} of {expected:.6g}, but its predictions score "
        f"{score:.6g} by the metric of this comparison. {cause}"
    )


def _merge_groups(labels: Labels, other: HeldOutRows) -> tuple[Array | None, list[str]]:
    """Return the groups to resample, and a note if the runs' groups differ."""
    first, second = (
        np.arange(len(labels)) if groups is None else find_first_rows(groups)
        for groups in (labels.groups, other.labels.groups)
    )
    if not other.has_metadata or np.array_equal(first, second):
        return labels.groups, []
    note = (
        "The runs have different groups, so rows that share a group in either are resampled together. A run that "
        "splits related rows can have an optimistic score."
    )
    return encode_values(merge_partitions(first, second)), [note]


def _describe_differences(before: ComparedRun, after: ComparedRun) -> list[str]:
    notes = [
        f"{run.origin}: {line}" for run in (before, after) for line in text_summary.format_leak_warning(run.record)
    ]
    splits = [f"{len(run.summary.folds)} folds, {run.summary.split}" for run in (before, after)]
    if splits[0] != splits[1]:
        notes.append(
            f"The runs were cross-validated differently ({splits[0]}, against {splits[1]}), which is part of the gain."
        )
    return notes
