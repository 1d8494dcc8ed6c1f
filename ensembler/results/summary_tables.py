"""The tables of a result's scores, steps and members, shared by the terminal and the report."""

from collections.abc import Sequence

from ensembler.results.number_format import (
    choose_score_format,
    format_gain_with_percent,
    format_percent_column,
    remove_rounding_error,
)
from ensembler.results.record import RunRecord, StepRecord
from ensembler.results.text_table import TextTable
from ensembler.results.view_names import parse_view_from_name


def format_weight(weight: float) -> str:
    return "0" if not weight else "<0.001" if 0 < weight < 0.0005 else f"{weight:.3f}"


def describe_uniform_baseline(record: RunRecord) -> str:
    return f"{'concatenation' if record.embeddings else 'simple average'} of all candidates"


def build_scores_table(record: RunRecord) -> TextTable:
    """One row for the ensemble and one for each baseline. Only the final model has an in-sample score."""
    title = f"{record.metric} ({'higher' if record.higher_is_better else 'lower'} is better)"
    if (held_out := record.held_out) is None:
        in_sample = format(record.search_score, choose_score_format([record.search_score]))
        return TextTable((title, "in-sample"), "<>", [("ensemble", in_sample)])
    ensemble_score = held_out.ensemble if held_out.discarded_ensemble is None else held_out.discarded_ensemble
    models = {
        "ensemble": ("ensemble" if record.delivered == "ensemble" else "ensemble (discarded)", ensemble_score),
        "best_single": ("best single candidate", held_out.best_single),
        "mean_of_all": (describe_uniform_baseline(record), held_out.mean_of_all),
    }
    if held_out.constant is not None:
        models["constant"] = ("constant prediction", held_out.constant)
    scores = [score for _, score in models.values() if score is not None]
    spec = choose_score_format(scores, [score - ensemble_score for score in scores])
    rows: list[tuple[str, ...]] = [
        (
            name + " (final model)" * (key == record.delivered != "ensemble"),
            format(record.search_score, spec) if key == record.delivered else "",
            "too large to fit" if score is None else format(score, spec),
            format_gain_with_percent(record.sign * (score - held_out.best_single), held_out.best_single)
            if score is not None and key in ("ensemble", "mean_of_all")
            else "",
        )
        for key, (name, score) in models.items()
    ]
    return TextTable((title, "in-sample", "held-out", "gain over best single"), "<>>>", rows)


def format_latency(milliseconds: float) -> str:
    return f"{milliseconds:,.0f}" if milliseconds >= 10 else f"{milliseconds:.2g}"


def build_latency_table(record: RunRecord) -> TextTable:
    """The score against the measured time for one row, at each point of the size curve."""
    titles = {"best_single": "best single", "truncated": "first members", "delivered": "final", "unpruned": "unpruned"}
    points = record.curve
    scores = [point.held_out if record.held_out else point.score for point in points]
    spec = choose_score_format([score for score in scores if score is not None])
    columns = {
        "members": [str(point.members) for point in points],
        "ms per row": [format_latency(point.cost) for point in points],
        f"{'held-out' if record.held_out else 'in-sample'} {record.metric}": [
            "" if score is None else format(score, spec) for score in scores
        ],
    }
    return TextTable(("model",), "<", [(titles[point.model],) for point in points]).append_columns(columns)


def _build_name_table(title: str, names: Sequence[str], are_views: bool) -> TextTable:
    """Numbered names. If `are_views`, each name is split into its model, size and transforms."""
    if not are_views:
        return TextTable((title, "candidate"), "><", [(str(index), name) for index, name in enumerate(names, 1)])
    views = [view for name in names if (view := parse_view_from_name(name))]
    header = (title, "model", "height", "width", "mirror", "view")
    rows = [
        (str(index), model, str(height), str(width), "yes" if mirror else "no", other_transforms)
        for index, (model, height, width, mirror, other_transforms) in enumerate(views, 1)
    ]
    column_count = len(header) - (not any(view.other_transforms for view in views))
    return TextTable(header[:column_count], "><>><<"[:column_count], [row[:column_count] for row in rows])


def build_steps_table(steps: Sequence[StepRecord], metric: str, is_concatenation: bool = False) -> TextTable:
    """A concatenation has no weight columns, since its members count equally."""
    gains = [remove_rounding_error(step.gain or 0, step.score) for step in steps[1:]]
    spec = choose_score_format([step.score for step in steps], gains)
    columns = {
        "step weight": [format_weight(step.weight) for step in steps],
        f"in-sample {metric}": [format(step.score, spec) for step in steps],
        "gain": ["", *(format(gain, "+" + spec) for gain in gains)],
        "gain %": ["", *format_percent_column(gains, [step.score for step in steps[:-1]])],
        "final weight": ["" if step.final_weight is None else format_weight(step.final_weight) for step in steps],
        "seconds": [f"{step.seconds:.2f}" for step in steps],
    }
    if is_concatenation:
        del columns["step weight"], columns["final weight"]
    names = [step.name for step in steps]
    return _build_name_table("step", names, all(step.model for step in steps)).append_columns(columns)


def build_members_table(record: RunRecord, max_count: int) -> TextTable:
    members, omitted = record.members[:max_count], record.members[max_count:]
    names = [member.name for member in members]
    table = _build_name_table("member", names, set(names) <= set(record.views))
    table = table.append_columns({"weight": [format_weight(member.weight) for member in members]})
    if omitted:
        blanks, total_weight = [""] * (len(table.header) - 3), sum(member.weight for member in omitted)
        table.rows.append(("", f"{len(omitted):,} more", *blanks, format_weight(total_weight)))
    return table


def build_selection_table(record: RunRecord, max_members: int) -> TextTable:
    """The steps if the ensemble comes from a single search, and otherwise its members."""
    if record.steps:
        return build_steps_table(record.steps, record.metric, record.tree.joined)
    return build_members_table(record, max_members)
