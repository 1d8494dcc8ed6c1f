"""Leaves out the rows that have no label or no prediction."""

from dataclasses import replace
from typing import Any

import numpy as np

from ensembler.data.pool import Array
from ensembler.data.relations import encode_values, select_rows
from ensembler.errors import InputError
from ensembler.io.dataset import Dataset
from ensembler.io.tabular.label_encoding import format_rows
from ensembler.io.tabular.label_table import LabelTable
from ensembler.utils.messages import pluralize


def select_scored_rows(label_table: LabelTable, is_predicted: Array | None) -> tuple[Array | None, list[str]]:
    """Return the indices of the rows to keep, or None for all, and the notes that count the others."""
    is_kept, notes = np.ones(len(label_table.labels), bool), []
    for mask, reason in ((label_table.is_labeled, "a missing label"), (is_predicted, "no candidate predicts them")):
        if mask is not None and (is_left_out := is_kept & ~mask).any():
            notes.append(f"Left out ({reason}): {format_rows(is_left_out)}.")
            is_kept &= mask
    if label_table.has_metadata is not None and (is_undescribed := is_kept & ~label_table.has_metadata).any():
        raise InputError(
            f"The weights, groups, folds or times come from the first candidate, which lacks "
            f"{format_rows(is_undescribed)} that others predict. Add those columns to {label_table.origin}."
        )
    if not notes:
        return None, []
    rows, labels = np.flatnonzero(is_kept), label_table.labels
    if labels.weights is not None and not labels.weights[rows].any():
        raise InputError("The sample weight is zero in every row that has a label and a prediction.")
    if labels.task in ("binary", "multiclass") and labels.probabilities is None and not np.ptp(labels.y[rows]):
        raise InputError(
            f"{label_table.origin} has a single class in the {pluralize(len(rows), 'row')} with predictions."
        )
    return rows, [*notes, f"The ensemble is fitted and scored on the other {pluralize(len(rows), 'row')}."]


def select_dataset_rows(dataset: Dataset, rows: Array) -> Dataset:
    """Keep the labels and ids of `rows`. Rows without ids are identified by their indices in the labels."""
    import polars as pl

    labels = select_rows(dataset.labels, rows)
    codes: dict[str, Any] = {
        name: encode_values(values).astype(np.int32)
        for name in ("groups", "folds", "times")
        if (values := getattr(labels, name)) is not None
    }
    labels = replace(labels, **codes)
    return replace(
        dataset, labels=labels, ids=pl.Series(rows).cast(str) if dataset.ids is None else dataset.ids.gather(rows)
    )
