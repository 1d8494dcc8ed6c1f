"""Renders the report and the notebook view. Every value is escaped by the template, so names and labels stay text."""

from collections.abc import Iterator
from functools import cache
from typing import Any

import jinja2
import numpy as np
from markupsafe import Markup

from ensembler.data.pool import CONTINUOUS_TASKS, Labels
from ensembler.results import candidate_table, summary_tables, text_summary
from ensembler.results.number_format import format_gain_with_percent
from ensembler.results.record import RunRecord
from ensembler.results.report import heatmaps
from ensembler.results.report.charts import COLORS, GRAY, Chart, ChartSeries, render_chart
from ensembler.results.report.error_analysis import ErrorAnalysis
from ensembler.results.report.member_analysis import MAX_ANALYZED_MEMBERS
from ensembler.results.report.projection import EmbeddingProjection, project_embeddings
from ensembler.results.report.report_data import ReportData
from ensembler.results.text_table import TextTable
from ensembler.utils.messages import escape_unprintable, pluralize

_MAX_TEXT_LENGTH, _MAX_RESIDUALS, _MAX_CANDIDATES = 600, 400, 40
_ABLATION_TIME_FRACTION, _MIN_ABLATION_SECONDS = 0.05, 0.2
"""The ablation's time limit. For embeddings it refits the head once per member."""


def _sanitize_text(value: Any) -> Any:
    if isinstance(value, Markup) or not isinstance(value, str):
        return value
    return escape_unprintable(value[:_MAX_TEXT_LENGTH]) + "…" * (len(value) > _MAX_TEXT_LENGTH)


@cache
def _get_jinja_environment() -> jinja2.Environment:
    loader = jinja2.PackageLoader(__package__, ".")
    templates = jinja2.Environment(
        loader=loader, autoescape=True, finalize=_sanitize_text, undefined=jinja2.StrictUndefined
    )
    templates.globals |= {"summary": text_summary, "tables": summary_tables, "pluralize": pluralize}
    return templates


def render_notebook_summary(record: RunRecord) -> str:
    return _get_jinja_environment().get_template("notebook.html").render(record=record)


def render_report(record: RunRecord, report_data: ReportData | None) -> bytes:
    """Without `report_data`, as after unpickling, the report shows only the record."""
    context: dict[str, Any] = {
        "record": record,
        "curves": list(_render_size_curves(record)),
        "ablation": _build_ablation_table(record, report_data),
    }
    if report_data:
        members = report_data.member_analysis
        correlations, probe = members.compute_correlations(), members.fit.problem.probe
        shades = heatmaps.normalize_shades(np.where(np.eye(len(correlations)), np.nan, correlations))
        projection = probe and project_embeddings(probe, members.names, report_data.use_umap)
        candidates = (record, report_data.get_candidates(), _MAX_CANDIDATES)
        context |= {
            "candidates": candidate_table.build_candidates_table(*candidates),
            "candidate_notes": candidate_table.describe_candidates(*candidates),
            "correlations": heatmaps.build_square_heatmap(
                "", members.names, correlations, np.nan_to_num(shades), "{:.2f}".format
            ),
            "size_heatmaps": list(heatmaps.build_size_heatmaps(report_data.view_scores, record.sign, record.weights)),
            "projection": projection and _render_projection(projection, report_data.error_analysis.labels),
            **_build_error_section(report_data.error_analysis),
        }
    return _get_jinja_environment().get_template("report.html").render(context, report_data=report_data).encode()


def _render_size_curves(record: RunRecord) -> Iterator[Chart]:
    if len(points := record.curve) < 2:
        return
    axes = {"members": "number of members"}
    if record.latencies:
        axes["cost"] = "latency (ms per row)"
    elif any(point.cost != point.members for point in points):
        axes["cost"] = "total cost of members"
    held_out_points = [point for point in points if point.held_out is not None]
    for field, title in axes.items():
        x = [getattr(point, field) for point in points]
        series = [ChartSeries("in-sample", x, [point.score for point in points], COLORS[1])]
        if held_out_points:
            held_out_x = [getattr(point, field) for point in held_out_points]
            series.append(ChartSeries("held-out", held_out_x, [point.held_out for point in held_out_points], COLORS[0]))
        if record.held_out:
            baseline = [record.held_out.best_single] * 2
            series.append(ChartSeries("best single (held-out)", (x[0], x[-1]), baseline, GRAY, "guide"))
        ticks = {"x_labels": list(range(1, x[-1] + 1, x[-1] // 10 + 1))} if field == "members" else {}
        yield render_chart(f"Score by {title}", (title, "score"), series, **ticks)


def _build_ablation_table(record: RunRecord, report_data: ReportData | None) -> TextTable:
    weights, score = record.predictor.weights, record.search_score
    names = report_data.member_analysis.names if report_data else list(weights)[:MAX_ANALYZED_MEMBERS]
    seconds = max(_MIN_ABLATION_SECONDS, _ABLATION_TIME_FRACTION * record.seconds)
    losses = report_data.member_analysis.compute_ablation_losses(score, seconds) if report_data else {}
    columns = {
        "weight": [summary_tables.format_weight(weights[name]) for name in names],
        "gain from including it": [
            format_gain_with_percent(losses[name], score) if name in losses else "not measured" for name in names
        ],
    }
    if folds := record.held_out and record.held_out.folds:
        counts = [sum(name in fold.members for fold in folds) for name in names]
        columns["selected in"] = [f"{count} of {len(folds)} folds" for count in counts]
    table = TextTable(("member",), "<", [(f"{index}. {name}",) for index, name in enumerate(names, 1)])
    return table.append_columns(columns)


def _render_projection(projection: EmbeddingProjection, labels: Labels) -> tuple[Chart, str]:
    y_true, neighbors = labels.y[projection.rows], projection.nearest_neighbors
    target = y_true.reshape(len(y_true), -1)[:, 0]
    if labels.task in CONTINUOUS_TASKS:
        with np.errstate(all="ignore"):
            correlation = np.corrcoef(target, target[neighbors])[0, 1]
        agreement = f"a row's target has a correlation of {correlation:.2f} with that of its nearest neighbor"
        groups = np.searchsorted(np.quantile(target, [0.25, 0.5, 0.75]), target)
        names = ["lowest quartile of the target", "second", "third", "highest"]
    else:
        match_rate = (y_true == y_true[neighbors]).reshape(len(y_true), -1).all(axis=1).mean()
        chance_rate = np.square(np.unique(y_true, axis=0, return_counts=True)[1] / len(y_true)).sum()
        agreement = f"{match_rate:.1%} have the same label as their nearest neighbor (by chance: {chance_rate:.1%})"
        groups, names = target, list(labels.classes)
        names = [f"not {names[0]}", names[0]] if labels.task == "multilabel" else names
    x, y = projection.coordinates.T
    largest = np.sort(np.argsort(-np.bincount(groups), kind="stable")[: len(COLORS)])
    series = [
        ChartSeries(names[group], x[groups == group], y[groups == group], color, "dots")
        for group, color in zip(largest, COLORS, strict=False)
    ]
    if (is_other := ~np.isin(groups, largest)).any():
        series.append(ChartSeries("other classes", x[is_other], y[is_other], GRAY, "dots"))
    method, options = projection.method, {"show_x_labels": False, "show_y_labels": False}
    chart = render_chart(f"{method} of the concatenated embeddings", (f"{method} 1", f"{method} 2"), series, **options)
    group_note = "" if labels.groups is None else " Neighbors in a row's own group are excluded."
    return chart, f"In a sample of {pluralize(len(y_true), 'row')}, {agreement}.{group_note}"


def _build_error_section(error_analysis: ErrorAnalysis) -> dict[str, Any]:
    chart, confusion = None, None
    if error_analysis.labels.task in CONTINUOUS_TASKS:
        y_pred, residuals = error_analysis.sample_residuals(_MAX_RESIDUALS)
        series = [
            ChartSeries("", y_pred, residuals, COLORS[0], "dots"),
            ChartSeries("", (y_pred.min(), y_pred.max()), (0, 0), GRAY, "guide"),
        ]
        chart = render_chart(
            f"Residuals of {pluralize(len(y_pred), 'value')}", ("predicted", "true minus predicted"), series
        )
    elif error_analysis.has_probabilities:
        series = [
            ChartSeries("perfect calibration", (0, 1), (0, 1), GRAY, "guide"),
            ChartSeries("final model", *error_analysis.compute_calibration_curve(), COLORS[0]),
        ]
        chart = render_chart(
            "Calibration curve (quantile bins)", ("predicted probability", "observed frequency"), series
        )
    if (counts := error_analysis.compute_confusion_matrix()) is not None:
        row_fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
        confusion = heatmaps.build_square_heatmap(
            "true \\ predicted", error_analysis.labels.classes, counts, row_fractions, "{:,}".format
        )
    return {
        "error_chart": chart,
        "confusion": confusion,
        "top_confusions": error_analysis.build_top_confusions_table(),
        "worst_rows": error_analysis.build_worst_rows_table(),
    }
