"""Error analysis: the confusion matrix, the calibration curve, and the rows with the largest errors."""

from __future__ import annotations

from base64 import b64encode
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from markupsafe import Markup

from ensembler.data.pool import CONTINUOUS_TASKS, Array, Labels
from ensembler.io.alignment.id_index import format_id
from ensembler.results.text_table import TextTable

if TYPE_CHECKING:
    import polars as pl

MAX_ERROR_ROWS, MAX_CONFUSION_CLASSES, CALIBRATION_BIN_COUNT = 15, 20, 10
_MAX_CALIBRATION_VALUES = 2_000_000


def format_value(value: float) -> str:
    """Large values, such as times, keep their last digits."""
    return f"{value:,.0f}" if 1e6 <= abs(value) < 1e15 else f"{value:,.6g}"


def _format_image(jpeg: bytes) -> Markup:
    return Markup('<img alt="thumbnail" src="data:image/jpeg;base64,{}">').format(b64encode(jpeg).decode())


@dataclass(frozen=True)
class ErrorAnalysis:
    """`y_pred` covers all the rows, with NaN for a row without a prediction."""

    labels: Labels
    ids: pl.Series | None
    y_pred: Array
    is_held_out: bool
    render_thumbnail: Callable[[int], bytes | None] | None = None

    @cached_property
    def rows(self) -> Array:
        is_predicted = ~np.isnan(self.y_pred.reshape(len(self.y_pred), -1)[:, 0])
        return np.flatnonzero(is_predicted if self.labels.weights is None else is_predicted & (self.labels.weights > 0))

    @cached_property
    def has_probabilities(self) -> bool:
        return (
            self.labels.task not in CONTINUOUS_TASKS
            and np.nanmin(self.y_pred) >= 0
            and np.nanmax(self.y_pred) <= 1 + 1e-6
        )

    def _predict_classes(self, rows: Array) -> Array:
        return (
            self.y_pred[rows].argmax(axis=1)
            if self.labels.task == "multiclass"
            else (self.y_pred[rows] > 0.5).astype(int)
        )

    def compute_confusion_matrix(self) -> Array | None:
        """Counts by true class and predicted class, if they are few enough to show."""
        class_count, rows = len(self.labels.classes), self.rows
        if (
            self.labels.task not in ("binary", "multiclass")
            or class_count > MAX_CONFUSION_CLASSES
            or not self.has_probabilities
        ):
            return None
        return np.bincount(
            self.labels.y[rows] * class_count + self._predict_classes(rows), minlength=class_count**2
        ).reshape(class_count, -1)

    def build_top_confusions_table(self) -> TextTable | None:
        """Replaces the confusion matrix if there are many classes, or the task is multilabel."""
        names, rows = self.labels.classes, self.rows
        if not self.has_probabilities or self.compute_confusion_matrix() is not None:
            return None
        y_true, y_class = self.labels.y[rows], self._predict_classes(rows)
        if self.labels.task == "multilabel":
            counts = np.array(
                [(y_true & y_class).sum(axis=0), (y_true > y_class).sum(axis=0), (y_true < y_class).sum(axis=0)]
            ).T
            worst = np.argsort(-counts[:, 1:].sum(axis=1), kind="stable")[:MAX_ERROR_ROWS]
            table_rows = [(names[index], *(f"{value:,}" for value in counts[index])) for index in worst]
            return TextTable(("label", "true positives", "false negatives", "false positives"), "<>>>", table_rows)
        pairs, counts = np.unique(
            (y_true.astype(np.int64) * len(names) + y_class)[y_true != y_class], return_counts=True
        )
        worst = np.argsort(-counts, kind="stable")[:MAX_ERROR_ROWS]
        table_rows = [
            (*(names[value] for value in divmod(pairs[index], len(names))), f"{counts[index]:,}") for index in worst
        ]
        return TextTable(("true class", "predicted class", "rows"), "<<>", table_rows)

    def compute_calibration_curve(self) -> tuple[Array, Array]:
        """Return the mean predicted probability and the observed frequency in each quantile bin."""
        rows = self.rows[:: self.y_pred.size // _MAX_CALIBRATION_VALUES + 1]
        y_true, y_pred = self.labels.y[rows], self.y_pred[rows]
        sample_weight = np.ones(len(rows)) if self.labels.weights is None else self.labels.weights[rows]
        if self.labels.task == "multiclass":
            y_true, y_pred = y_true == y_pred.argmax(axis=1), y_pred.max(axis=1)
        y_true, y_pred, sample_weight = (
            y_true.ravel(),
            y_pred.ravel(),
            np.repeat(sample_weight, y_pred.size // len(sample_weight)),
        )
        bins = np.searchsorted(np.quantile(y_pred, np.arange(1, CALIBRATION_BIN_COUNT) / CALIBRATION_BIN_COUNT), y_pred)
        bin_weights = np.bincount(bins, sample_weight)
        is_nonempty = bin_weights > 0
        return np.bincount(bins, sample_weight * y_pred)[is_nonempty] / bin_weights[is_nonempty], np.bincount(
            bins, sample_weight * y_true
        )[is_nonempty] / bin_weights[is_nonempty]

    def sample_residuals(self, max_count: int) -> tuple[Array, Array]:
        """Return a sample of the predictions, and their residuals."""
        rows = np.random.default_rng(0).permutation(self.rows)[
            : max(1, max_count * len(self.y_pred) // self.y_pred.size)
        ]
        return self.y_pred[rows].ravel(), (self.labels.y[rows] - self.y_pred[rows]).ravel()

    def _compute_errors(self, y_true: Array, y_pred: Array) -> Array:
        """Larger is worse. For scores that are not probabilities, the error is the negative margin."""
        if self.labels.task == "multiclass":
            return (1 if self.has_probabilities else y_pred.max(axis=1)) - y_pred[np.arange(len(y_true)), y_true]
        if self.labels.task in CONTINUOUS_TASKS or self.has_probabilities:
            return np.abs(y_pred - y_true)
        return (1 - 2 * y_true) * (y_pred - np.median(y_pred, axis=0))

    def build_worst_rows_table(self) -> TextTable:
        rows, names, task = self.rows, self.labels.classes, self.labels.task
        y_true, y_pred = self.labels.y[rows], self.y_pred[rows]
        errors, value_name = (
            self._compute_errors(y_true, y_pred).reshape(len(y_true), -1),
            "probability" if self.has_probabilities else "score",
        )
        row_errors = errors.max(axis=1)
        top_rows = np.flatnonzero(
            row_errors >= np.partition(row_errors, -min(MAX_ERROR_ROWS, len(y_true)))[-min(MAX_ERROR_ROWS, len(y_true))]
        )
        table_rows: list[tuple[str, ...]] = []
        worst_indices = top_rows[np.argsort(-row_errors[top_rows], kind="stable")[:MAX_ERROR_ROWS]]
        for index in worst_indices:
            name = f"{rows[index] + 1:,}" if self.ids is None else format_id(self.ids[int(rows[index])])
            if task == "multiclass":
                table_rows.append(
                    (
                        name,
                        names[y_true[index]],
                        names[y_pred[index].argmax()],
                        f"{y_pred[index].max():.3g}",
                        f"{y_pred[index, y_true[index]]:.3g}",
                    )
                )
            elif y_true.ndim == 2:
                column = errors[index].argmax()
                table_rows.append(
                    (name, names[column], format_value(y_true[index, column]), format_value(y_pred[index, column]))
                )
            else:
                table_rows.append(
                    (name, names[y_true[index]] if names else format_value(y_true[index]), format_value(y_pred[index]))
                )
        id_header = "row number" if self.ids is None else "id"
        if task == "multiclass":
            table = TextTable(
                (id_header, "true class", "predicted class", f"its {value_name}", f"{value_name} of true class"),
                "<<<>>",
                table_rows,
            )
        elif y_true.ndim == 2:
            table = TextTable((id_header, "column", "true value", "predicted"), "<<>>", table_rows)
        else:
            value_header = f"{value_name} of {names[1]}" if names else "predicted"
            table = TextTable((id_header, "true value", value_header), "<<>", table_rows)
        if self.render_thumbnail is None:
            return table
        thumbnails = map(self.render_thumbnail, rows[worst_indices].tolist())
        return table.append_columns({"image": [_format_image(jpeg) if jpeg else "" for jpeg in thumbnails]})
