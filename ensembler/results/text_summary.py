"""The sentences that describe a result, shared by the terminal, `repr`, the notebook view and the report."""

import math
from collections.abc import Sequence

from ensembler.evaluation.held_out import HeldOutSummary
from ensembler.results.number_format import (
    choose_score_format,
    format_gain,
    format_gain_with_percent,
    format_percent,
    remove_rounding_error,
)
from ensembler.results.record import RunRecord, StepRecord
from ensembler.results.summary_tables import build_scores_table, describe_uniform_baseline, format_latency
from ensembler.utils.messages import format_list, pluralize

MAX_HEADLINE_NAMES, MAX_TIED_NAMES, MAX_COEFFICIENTS = 5, 4, 15
THRESHOLD_TUNING = "threshold tuning"
_SPACE_NAMES = {"logit": "logits", "rank": "ranks", "log": "log(1 + value)"}
VERDICT_MEANINGS = {"gain": "better than", "worse": "worse than", "no clear gain": "not shown to be better than"}


def format_heading(record: RunRecord) -> str:
    return (
        f"Selected {len(record.members):,} of {pluralize(record.candidates, 'candidate')} to "
        f"{'maximize' if record.higher_is_better else 'minimize'} {record.metric} (search strategy: {record.search})"
    )


def describe_plan(record: RunRecord) -> list[str]:
    lines = [f"The {record.search} strategy chose {record.choice}."] if record.choice else []
    if record.delivered != "ensemble":
        lines.append("The searched ensemble was discarded, so the weights are those of the baseline that replaced it.")
    return lines


def describe_steps(record: RunRecord, steps: Sequence[StepRecord], is_concatenation: bool) -> list[str]:
    """Return the notes for a table of `steps`."""
    if len(steps) < 2:
        return []
    if not is_concatenation:
        return ["Each step adds a candidate at its step weight, and scales the earlier weights so that all sum to 1."]
    lines = ["Each step concatenates one more embedding, and refits the head on all that are selected so far."]
    if any(step.gain is not None and step.gain <= 0 for step in steps):
        loss = "log loss" if record.layout.is_classification else "squared error"
        lines.append(
            f"A step's gain in {record.metric} can be zero or negative, because `auto` and `by: loss` choose the "
            f"steps by {loss}, which is less noisy."
        )
    return lines


def describe_ties(steps: Sequence[StepRecord]) -> list[str]:
    lines = []
    for index, step in enumerate(steps, 1):
        if ties := sorted(step.ties, key=lambda tie: tie.correlation):
            names = format_list([f"{tie.name} {tie.correlation:.3f}" for tie in ties], MAX_TIED_NAMES)
            lines.append(f"Step {index}: {len(ties)} candidates tied. Correlation with the earlier members: {names}.")
    return lines


def _describe_stacking(record: RunRecord) -> list[str]:
    if (stacker := record.finish.stacker) is None:
        was_tried = record.held_out and record.held_out.stacking_gain is not None and record.delivered == "ensemble"
        return ["Stacking did not gain clearly in inner folds, so the final model has no stacker."] if was_tried else []
    if stacker.kind == "correction":
        model = f"a correction to the blend, with an L2 penalty of {stacker.penalty:,g},"
    else:
        model = f"a {stacker.head['use']} head, averaged into the blend with a weight of {stacker.weight:.2g},"
    note = " A member of weight 0 is read only by it." if 0 in record.weights.values() else ""
    return [f"Stacking: {model} reads {pluralize(len(stacker.inputs.names), 'candidate')}.{note}"]


def _describe_linear_model(record: RunRecord) -> list[str]:
    if (linear := record.finish.linear) is None:
        return []
    lines = ["The blend is clipped to valid probabilities."] if linear.clips else []
    if linear.coefficients != record.weights or any(linear.intercept):
        terms = format_list([f"{name} {value:+.3g}" for name, value in linear.coefficients.items()], MAX_COEFFICIENTS)
        intercept = format_list([f"{value:+.3g}" for value in linear.intercept])
        lines.insert(0, f"The weights are relative magnitudes. Coefficients: {terms}. Intercept: {intercept}.")
    return lines


def _list_post_processing_methods(record: RunRecord) -> list[str]:
    """For a metric of probabilities, `finish.offsets` are biases of the calibration, and not thresholds."""
    finish, offset_method = (
        record.finish,
        "class biases" if record.layout.reads == "probabilities" else THRESHOLD_TUNING,
    )
    methods = [("temperature scaling", finish.temperature != 1), (offset_method, any(finish.offsets))]
    return [name for name, is_used in (*methods, (THRESHOLD_TUNING, finish.cuts)) if is_used]


def describe_post_processing(record: RunRecord) -> list[str]:
    finish, methods = record.finish, _list_post_processing_methods(record)
    lines = [] if record.space == "plain" else [f"The weights apply to the members' {_SPACE_NAMES[record.space]}."]
    lines += [*_describe_linear_model(record), *_describe_stacking(record)]
    if THRESHOLD_TUNING in methods and len(finish.offsets) == 1:
        threshold = 1 / (1 + math.exp(finish.offsets[0]))
        lines.append(f"Threshold tuning: the threshold is {threshold:.3g}. Predictions are shifted to put it at 0.5.")
    elif THRESHOLD_TUNING in methods:
        lines.append("Threshold tuning: predictions are shifted, so that argmax, 0.5 or rounding applies the result.")
    elif methods:
        lines.append(f"Calibration: {' and '.join(methods)}, with a temperature of {finish.temperature:.3g}.")
    if record.steps and (methods or finish.stacker):
        lines.append("The steps' scores are computed before this post-processing.")
    return lines


def describe_scores(record: RunRecord) -> list[str]:
    """Return the notes for the table of scores."""
    lines = ["In-sample: scored on the rows that the search used, so it tends to be optimistic."]
    if held_out := record.held_out:
        lines.append(
            f"Held-out: nested cross-validation ({len(held_out.folds)} folds, {held_out.split}). "
            "Each fold is scored by a search that never saw it."
        )
    if record.best_candidate is not None:
        lines.append(f"On all rows, the best single candidate is {record.best_candidate!r}.")
    return lines


def get_suspects(record: RunRecord) -> tuple[str, ...]:
    """Return the candidates suspected of label leakage. Format 1 stores at most one, in `held_out`."""
    held_out = record.held_out
    return record.suspects or ((held_out.suspect,) if held_out and held_out.suspect else ())


def format_leak_warning(record: RunRecord) -> list[str]:
    """Return a line that names every suspect, or no line."""
    if not (suspects := get_suspects(record)):
        return []
    verb, condition = ("is", "it was") if len(suspects) == 1 else ("are", "they were")
    return [
        f"Possible leak: {', '.join(map(repr, suspects))} {verb} far ahead of every other candidate. If {condition} "
        "trained on these rows, none of these scores will hold on new data."
    ]


def describe_gain(metric: str, gain: float, gain_interval: tuple[float, float] | None, reference: float) -> str:
    """Percentages are relative to the score `reference`."""
    interval = "with no confidence interval, because the rows cannot be resampled"
    if gain_interval:
        low, high = (remove_rounding_error(bound, reference) for bound in gain_interval)
        interval = f"95% confidence interval {format_gain(low)} to {format_gain(high)}"
        if reference:
            interval += f" ({format_percent(low, reference)} to {format_percent(high, reference)})"
    return f"Held-out gain in {metric}: {format_gain_with_percent(gain, reference)}, {interval}."


def _describe_stacking_gain(held_out: HeldOutSummary) -> list[str]:
    if not remove_rounding_error(stacking_gain := held_out.stacking_gain or 0, held_out.best_single):
        return []
    combining, stacking = (
        format_gain_with_percent(gain, held_out.best_single) for gain in (held_out.gain - stacking_gain, stacking_gain)
    )
    return [f"Of that gain, combining the candidates gives {combining}, and stacking {stacking}."]


def _describe_post_processing_gain(record: RunRecord, held_out: HeldOutSummary) -> list[str]:
    methods = _list_post_processing_methods(record)
    method = " and ".join(methods) or ("calibration" if record.layout.reads == "probabilities" else THRESHOLD_TUNING)
    if gain := held_out.post_processing_gain:
        raw_score = held_out.best_single - record.sign * gain
        return [
            f"The baselines get {method} too. It gives the best single candidate a separate gain of "
            f"{format_gain_with_percent(gain, raw_score)}."
        ]
    if gain is None and methods:  # Format 1 scored raw baselines.
        return [f"That includes the gain from {method}, which the baselines did not get."]
    return []


def format_comparisons(record: RunRecord) -> list[str]:
    """Return the verdict, and how the final model compares with each baseline."""
    if (held_out := record.held_out) is None:
        cause = "interrupted" if record.interrupted else "skipped"
        return [f"The nested cross-validation check was {cause}, so there is no held-out score and no verdict."]
    lines = [
        f"Verdict: {held_out.verdict}. The ensemble is {VERDICT_MEANINGS[held_out.verdict]} the best single "
        "candidate on held-out rows.",
        describe_gain(record.metric, held_out.gain, held_out.gain_interval, held_out.best_single),
        *_describe_stacking_gain(held_out),
        *_describe_post_processing_gain(record, held_out),
    ]
    if held_out.beats_constant is False:
        lines.append("The final model does not clearly beat a constant prediction, which a verdict of gain requires.")
    uniform_baseline = describe_uniform_baseline(record)
    if record.delivered != "ensemble":
        baseline = uniform_baseline if record.delivered == "mean_of_all" else "best single candidate"
        lines.append(f"The {baseline} is delivered instead of the ensemble, as the final model.")
    elif held_out.mean_of_all is not None and record.sign * (held_out.mean_of_all - held_out.ensemble) > 0:
        cost = f", but it needs all {record.candidates:,}" if len(record.members) < record.candidates else ""
        lines.append(f"The {uniform_baseline} has a better held-out score than the ensemble{cost}.")
    return lines


def describe_test_score(record: RunRecord) -> list[str]:
    if (test := record.test) is None:
        return []
    rows = pluralize(test.rows, "test row")
    if test.score is None:
        return [f"There is no test score, because {record.metric} is undefined on the {rows}."]
    error = "" if test.standard_error is None else f" (standard error {test.standard_error:.2g})"
    return [f"Test {record.metric}: {test.score:{choose_score_format([test.score])}}{error}, on {rows}."]


def describe_latency(record: RunRecord) -> list[str]:
    if not record.latencies:
        return []
    latency = format_latency(sum(record.latencies[name] for name in record.weights))
    return [f"The final model's members take {latency} ms per row, as measured on the machine that embedded the rows."]


def format_verdict(record: RunRecord) -> list[str]:
    return [
        *format_leak_warning(record),
        *format_comparisons(record),
        *describe_test_score(record),
        *describe_latency(record),
    ]


def format_headline(record: RunRecord) -> str:
    if suspects := get_suspects(record):
        names = format_list(suspects, MAX_HEADLINE_NAMES)
        return f"{pluralize(len(suspects), 'candidate')} may have seen the labels: {names}"
    if record.held_out is None:
        return "This ensemble was not evaluated on held-out rows"
    if record.held_out.beats_constant is False:
        return "The final model does not clearly beat a constant prediction"
    if len(record.members) == 1 and record.held_out.verdict == "no clear gain":
        return "No ensemble is shown to be better than the best single candidate"
    return f"The ensemble is {VERDICT_MEANINGS[record.held_out.verdict]} the best single candidate"


def describe_runtime(record: RunRecord) -> str:
    device = record.device.upper() + (f" ({record.device_name})" if record.device != "cpu" else "")
    work = "Search and nested cross-validation" if record.held_out else "Search"
    return f"{work} on {pluralize(record.rows, 'row')} took {record.seconds:.1f} s on the {device}."


def format_summary(record: RunRecord) -> str:
    """Return the `repr` of a result."""
    scores = build_scores_table(record).format_lines()
    lines = [f"{format_heading(record)}.", *scores, *describe_scores(record), *format_comparisons(record)]
    return "\n".join([*format_leak_warning(record), *lines, *describe_test_score(record), *describe_latency(record)])
