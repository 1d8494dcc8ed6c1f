"""The table of every candidate, for the terminal, the report and `candidates.csv`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import IO

import numpy as np

from ensembler.data.pool import Array
from ensembler.evaluation.constant_baseline import score_synthetic
from ensembler.evaluation.cross_validation import CrossValidationResult
from ensembler.io.output_directory import CANDIDATES_FILE
from ensembler.io.writers import escape_formula
from ensembler.results.candidate_effects import CandidateEffects
from ensembler.results.number_format import choose_score_format, format_gain, remove_rounding_error
from ensembler.results.record import RunRecord
from ensembler.results.summary_tables import format_latency, format_weight
from ensembler.results.text_table import TextTable
from ensembler.search.fitter import FittedEnsemble
from ensembler.search.problem import Problem

MAX_COPIED_VALUES = 2**23
"""A result keeps a copy of a pool of at most this many values, so that the table is computed only on request."""


@dataclass(frozen=True)
class CandidateSummary:
    """One candidate of a run. A value is None if it does not apply or was not measured.

    Attributes:
        score: The candidate's own score on all rows, without calibration or threshold tuning.
        correlation: The Pearson correlation of its predictions with the ensemble's.
        weight: Its weight in the final model, or 0.
        fold_count: The number of outer folds whose model has it as a member.
        gain_if_added: For a candidate that is not a member, the held-out gain from adding it to each fold's model.
        gain_if_removed: For a member, the held-out gain from removing it from each. It is negative for a useful one.
    """

    name: str
    score: float | None
    correlation: float | None
    weight: float
    fold_count: int | None
    gain_if_added: float | None
    gain_if_removed: float | None


def prepare_candidate_summaries(
    record: RunRecord, fit: FittedEnsemble, oof: Array, cv_result: CrossValidationResult | None, is_saved: bool
) -> Callable[[], tuple[CandidateSummary, ...]]:
    """Return a function that gives every candidate's summary, best first, and has no reference to the pool.

    A pool too large to copy is analyzed now if the run `is_saved`, and otherwise gets no correlations or gains.
    """
    problem, pool = fit.problem, fit.problem.pool
    if is_small := pool.value_count <= MAX_COPIED_VALUES:
        pool = replace(pool, values=[np.array(values) for values in pool.values])  # The caller may modify its arrays.
    retained_problem = Problem(pool, problem.labels, problem.metric, problem.w, problem.seed)
    effects = CandidateEffects(retained_problem, oof, is_ranked=record.space == "rank")
    if cv_result and not problem.probe:
        predictors = [fold_fit.predictor for fold_fit in cv_result.fits]
        effects = replace(
            effects, splits=cv_result.folds, held_out_predictions=cv_result.predictions, fold_predictors=predictors
        )
    if is_small:
        return cache(partial(_summarize_candidates, record, effects.problem, None, effects))
    estimates = problem.candidate_estimates.scores
    summaries = _summarize_candidates(record, effects.problem, estimates, effects if is_saved else None)
    return lambda: summaries


def _summarize_candidates(
    record: RunRecord, problem: Problem, estimates: Array | None, effects: CandidateEffects | None
) -> tuple[CandidateSummary, ...]:
    names, weights, folds = problem.pool.names, record.weights, record.held_out.folds if record.held_out else ()
    correlations = effects.compute_correlations() if effects else np.full(len(names), np.nan)
    added = effects.compute_addition_gains([name for name in names if name not in weights]) if effects else {}
    removed = effects.compute_removal_gains(list(weights)) if effects else {}
    scores = np.array([_score_candidate(problem, index, estimates) for index in range(len(names))])
    return tuple(
        CandidateSummary(
            name := names[index],
            _to_optional_float(scores[index]),
            _to_optional_float(correlations[index]),
            weights.get(name, 0.0),
            sum(name in fold.members for fold in folds) if folds else None,
            _to_optional_float(added.get(name)),
            _to_optional_float(removed.get(name)),
        )
        for index in np.argsort(-record.sign * scores, kind="stable")
    )


def _score_candidate(problem: Problem, index: int, estimates: Array | None) -> float:
    """A partial candidate is scored on the rows that it predicts. The search's `estimates` save a pass."""
    mask = problem.pool.coverage[index] if problem.pool.coverage else None
    if mask is None and estimates is not None:
        return estimates[index]
    sample_weight = problem.w if mask is None else problem.w * mask
    return score_synthetic(problem.metric, problem.y_true, problem.pool.values[index], sample_weight)


def _to_optional_float(value: float | None) -> float | None:
    return float(value) if value is not None and math.isfinite(value) else None


def write_candidates_csv(candidates: Sequence[CandidateSummary], file: IO[bytes]) -> None:
    import polars as pl

    rows = [vars(candidate) | {"name": escape_formula(candidate.name)} for candidate in candidates]
    pl.DataFrame(rows, infer_schema_length=None).write_csv(file)


def build_candidates_table(record: RunRecord, candidates: Sequence[CandidateSummary], max_count: int) -> TextTable:
    """Show `max_count` candidates: the best, then members and candidates worth adding, in order of score."""
    members = record.weights
    by_weight = sorted((row for row in candidates if row.name in members), key=lambda row: -abs(row.weight))
    by_gain = sorted(
        (row for row in candidates if (row.gain_if_added or 0) > 0), key=lambda row: -(row.gain_if_added or 0)
    )
    priority = dict.fromkeys([candidates[0], *by_gain[: max_count // 4], *by_weight, *by_gain, *candidates])
    selected = set(list(priority)[:max_count])
    shown = [row for row in candidates if row in selected]
    spec = choose_score_format(row.score for row in shown if row.score is not None)
    fold_count = len(record.held_out.folds) if record.held_out else 0

    def format_column(field: str, format_value: Callable[[float], str]) -> list[str]:
        return ["" if (value := getattr(row, field)) is None else format_value(value) for row in shown]

    def format_change(gain: float) -> str:
        return format_gain(remove_rounding_error(gain, record.search_score))

    columns = {
        f"own {record.metric}": format_column("score", lambda score: format(score, spec)),
        "ms per row": [format_latency(record.latencies[row.name]) if record.latencies else "" for row in shown],
        "correlation": format_column("correlation", "{:z.3f}".format),
        "weight": format_column("weight", format_weight),
        "folds": format_column("fold_count", lambda count: f"{count} of {fold_count}"),
        "gain if added": format_column("gain_if_added", format_change),
        "gain if removed": format_column("gain_if_removed", format_change),
    }
    table = TextTable(("candidate",), "<", [(row.name,) for row in shown])
    return table.append_columns({header: cells for header, cells in columns.items() if any(cells)})


def describe_candidates(record: RunRecord, candidates: Sequence[CandidateSummary], max_count: int) -> list[str]:
    """Return the notes for `build_candidates_table`."""
    lines = []
    if len(candidates) > max_count:
        lines.append(f"These are {max_count} of {len(candidates):,} candidates; {CANDIDATES_FILE} has them all.")
    if any(row.gain_if_added is not None or row.gain_if_removed is not None for row in candidates):
        lines.append(
            "Gains are held-out, and can be chance. To test a change, run with it and use `ensembler compare`."
        )
    elif record.held_out and not any(row.correlation for row in candidates):
        lines.append("The correlations and gains of a large pool are measured only in a run that is given `out`.")
    return lines
