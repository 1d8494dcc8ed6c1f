"""Converts an ensemble's predictions to output arrays and tables.

`y_pred` is float64 and shaped as in `Pool`. Polars is imported only when a table is built.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from ensembler.data.grades import find_nearest_grade
from ensembler.data.layout import Layout
from ensembler.data.options import as_tuple
from ensembler.data.pool import Array, Labels, Task
from ensembler.io.alignment.id_index import split_ids
from ensembler.io.dataset import Dataset, InferenceInputs
from ensembler.io.tabular.label_encoding import parse_number
from ensembler.io.tabular.label_tags import join_tags

if TYPE_CHECKING:
    import polars as pl

OutputColumn: TypeAlias = "tuple[str, Array | pl.Series]"


def escape_formula(name: str) -> str:
    """Prefix `name` with a quote if a spreadsheet would evaluate it as a formula."""
    return f"'{name}" if name.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r")) else name


def to_class_probabilities(y_pred: Array) -> Array:
    return np.stack([1 - y_pred, y_pred], axis=1) if y_pred.ndim == 1 else y_pred


def to_pool_shape(outputs: Array, task: Task) -> Array:
    """Convert a model's `(rows, outputs)` to the pool's shape, which is `(rows,)` for a single output."""
    return outputs[:, 0] if task in ("binary", "regression") else outputs


def to_input_shape(y_pred: Array, layout: Layout) -> Array:
    """Binary predictions get the one or two columns that the candidates had."""
    if layout.task != "binary" or not layout.two_columns:
        return y_pred
    return to_class_probabilities(y_pred)[:, [layout.classes.index(name) for name in layout.order]]


def _to_class_indices(y_pred: Array, layout: Layout) -> Array:
    return y_pred.argmax(axis=1) if layout.task == "multiclass" else (y_pred > 0.5).astype(np.int64)


def decode_predictions(y_pred: Array, layout: Layout) -> Array:
    """Return the predicted labels in their original type. For regression, the values, rounded if ordinal."""
    if layout.grade_values:
        grades = np.array(layout.grade_values)
        return grades[find_nearest_grade(y_pred, grades)].astype(np.int64)
    if not layout.is_classification:
        return np.clip(np.rint(y_pred), *layout.grades).astype(np.int64) if layout.grades else y_pred
    if layout.task == "multilabel":
        return _to_class_indices(y_pred, layout).astype(layout.label_type)
    if layout.label_type in ("str", "int"):
        return np.array([int(name) if layout.label_type == "int" else name for name in layout.classes])[
            _to_class_indices(y_pred, layout)
        ]
    return np.array([parse_number(name) for name in layout.classes], layout.label_type)[
        _to_class_indices(y_pred, layout)
    ]


def _build_frame(columns: Iterable[OutputColumn]) -> pl.DataFrame:
    import polars as pl

    columns_by_name: dict[str, Array | pl.Series] = {}
    for name, values in columns:
        while name in columns_by_name:
            name += "_"
        columns_by_name[name] = values
    return pl.DataFrame(columns_by_name)


def _make_id_columns(ids: pl.Series | None, names: str | tuple[str, ...] | None) -> list[OutputColumn]:
    return [] if ids is None else list(zip(map(escape_formula, as_tuple(names or "id")), split_ids(ids), strict=True))


def _make_target_columns(values: Array, layout: Layout, default: str) -> list[OutputColumn]:
    """Name `values` after the target, and convert class indices to class names."""
    if values.ndim == 2:
        return [(escape_formula(name), column) for name, column in zip(layout.classes, values.T, strict=True)]
    name = escape_formula(layout.target[0]) if len(layout.target) == 1 else default
    return [(name, np.array(layout.classes)[values] if layout.is_classification else values)]


def _make_label_columns(labels: Labels, layout: Layout) -> list[OutputColumn]:
    """The labels in the form in which they were read."""
    name = escape_formula(layout.target[0]) if len(layout.target) == 1 else "label"
    if labels.quantiles:
        return [(name, labels.y[:, 0])]
    if labels.probabilities is not None:
        if labels.task == "binary" and len(layout.target) < 2:
            return [(name, labels.probabilities if layout.order == layout.classes else 1 - labels.probabilities)]
        return _make_target_columns(to_class_probabilities(labels.probabilities), layout, name)
    if layout.tag_separator:
        return [(name, join_tags(labels.y, layout.tag_separator, layout.classes))]
    y = labels.y if labels.label_mask is None else np.where(labels.label_mask, labels.y, np.nan)
    return _make_target_columns(y, layout, "label")


def _make_prefixed_columns(y_pred: Array, layout: Layout, prefix: str) -> list[OutputColumn]:
    return [
        (f"{prefix}_{name}", column)
        for name, column in zip(layout.classes, to_class_probabilities(y_pred).T, strict=True)
    ]


def _scale_predictions(y_pred: Array, layout: Layout) -> Array:
    values = decode_predictions(y_pred, layout) if layout.grades else y_pred
    return values if layout.submission_scale == 1 else values * layout.submission_scale


def _make_candidate_columns(y_pred: Array, layout: Layout) -> list[OutputColumn]:
    if y_pred.ndim == 2:
        return _make_prefixed_columns(y_pred, layout, "pred")
    return [("pred" if layout.order == layout.classes else f"prob_{layout.classes[1]}", y_pred)]


def build_oof_table(dataset: Dataset, y_pred: Array, with_folds: bool = False) -> pl.DataFrame:
    """Ids, labels and predictions at full precision, which can be read again as a candidate."""
    layout = dataset.layout
    label_columns = _make_label_columns(dataset.labels, layout)
    if with_folds and (labels := dataset.labels).folds is not None:
        metadata = {"fold": labels.folds + 1, "group": labels.groups, "weight": labels.weights}
        label_columns += [(name, values) for name, values in metadata.items() if values is not None]
    has_integer_ids = (
        not layout.id and dataset.ids is not None and dataset.ids.cast(int, strict=False).null_count() == 0
    )
    return _build_frame(
        [
            *_make_id_columns(dataset.ids, "index" if has_integer_ids else layout.id),
            *label_columns,
            *_make_candidate_columns(y_pred, layout),
        ]
    )


def build_candidate_table(inputs: InferenceInputs, layout: Layout) -> pl.DataFrame:
    """One candidate's test predictions, under the names that `build_oof_table` gives."""
    return _build_frame(
        [*_make_id_columns(inputs.ids, inputs.id_name), *_make_candidate_columns(inputs.values[0], layout)]
    )


def build_predictions_table(inputs: InferenceInputs, y_pred: Array, layout: Layout) -> pl.DataFrame:
    """Ids, then labels and probabilities, or else the scaled values."""
    ids = _make_id_columns(inputs.ids, inputs.id_name)
    if not layout.is_classification:
        values = _make_target_columns(_scale_predictions(y_pred, layout), layout, "prediction")
        return _build_frame([*ids, *values, *([("unrounded", y_pred)] if layout.grades else [])])
    probabilities = _make_prefixed_columns(y_pred, layout, "prob")
    if layout.task == "binary" and not layout.two_columns:
        probabilities = probabilities[1:]
    return _build_frame(
        [*ids, *_make_target_columns(_to_class_indices(y_pred, layout), layout, "label"), *probabilities]
    )


def build_submission_table(inputs: InferenceInputs, y_pred: Array, layout: Layout) -> pl.DataFrame:
    """Fill the template's columns and rows. Without a template: ids, then what the metric scores."""
    template, scale = inputs.template, layout.submission_scale
    content = template.content if template else "either"
    if content == "labels" and layout.ranked > 1:
        top_classes = np.array(layout.classes)[np.argsort(-y_pred, axis=1, kind="stable")[:, : layout.ranked]]
        columns: list[OutputColumn] = [("label", np.array(list(map(" ".join, top_classes))))]
    elif layout.tag_separator and (len(template.output_columns) == 1 if template else layout.reads == "decisions"):
        columns = _make_label_columns(Labels("multilabel", _to_class_indices(y_pred, layout)), layout)
    elif layout.is_classification and (content == "labels" or (content == "either" and layout.reads == "decisions")):
        output_layout = (
            layout.model_copy(update={"classes": template.class_names}) if template and template.class_names else layout
        )
        columns = _make_target_columns(_to_class_indices(y_pred, layout), output_layout, "label")
    elif layout.task == "multiclass" or (template and len(template.output_columns) > 1):
        columns = [
            (escape_formula(name), column)
            for name, column in zip(layout.classes, to_class_probabilities(y_pred).T * scale, strict=True)
        ]
    elif layout.task == "binary":
        columns = [(escape_formula(layout.target[0]) if len(layout.target) == 1 else "prediction", y_pred * scale)]
    else:
        columns = _make_target_columns(_scale_predictions(y_pred, layout), layout, "prediction")
    if template is None:
        return _build_frame([*_make_id_columns(inputs.ids, inputs.id_name), *columns])
    filled = {index: values for index, (_, values) in zip(template.output_columns, columns, strict=True)}
    return _build_frame(
        (name, filled.get(index, template.table.columns[index])) for index, name in enumerate(template.table.names)
    )
