"""Aligns the held-out rows of two runs, or names the reason why they are not the same rows."""

from dataclasses import replace

import numpy as np

from ensembler.data.options import as_tuple
from ensembler.data.pool import Array, Labels
from ensembler.data.relations import select_rows
from ensembler.errors import InputError
from ensembler.results.compared_run import ComparedRun
from ensembler.results.held_out_rows import HeldOutRows

LABEL_TOLERANCE = 1e-6
"""Relative to the largest label or sample weight, so that a float32 copy is equal."""


def align_rows(reference_run: ComparedRun, other_run: ComparedRun) -> HeldOutRows:
    """Return the rows of `other_run` in the row order and class order of `reference_run`."""
    reference, other, runs = reference_run.rows, other_run.rows, f"{reference_run.origin} and {other_run.origin}"
    first, second = reference.labels, other.labels
    if (first.task, len(first.classes)) != (second.task, len(second.classes)):
        raise InputError(f"{runs} have different labels: {_describe_task(first)} against {_describe_task(second)}.")
    if len(first) != len(second):
        raise InputError(f"{runs} are on different rows: {len(first):,} against {len(second):,}.")
    other = _reorder_classes(other, first.classes)
    has_ids = reference.ids is not None and other.ids is not None
    order = _match_ids(reference_run, other_run) if has_ids else _match_distinct_labels(first.y, other.labels.y)
    if order is not None:
        other = replace(other, labels=select_rows(other.labels, order), ids=None, predictions=other.predictions[order])
    if count := _count_different_rows(first.y, other.labels.y):
        hint = "" if has_ids else " Rows without ids are paired by position. If their order differs, give both ids."
        raise InputError(f"{runs} have different labels in {count:,} of {len(first):,} rows.{hint}")
    if reference.has_metadata and other.has_metadata:
        if count := _count_different_rows(_normalize_weights(first), _normalize_weights(other.labels)):
            raise InputError(f"{runs} have different sample weights in {count:,} rows. Use one --weight for both.")
        if not np.array_equal(first.times, other.labels.times):  # type: ignore[arg-type]
            raise InputError(f"{runs} were cross-validated on different times. Use one --time for both.")
    return other


def _describe_task(labels: Labels) -> str:
    return f"a {labels.task} task" + (f" with {len(labels.classes)} classes or targets" if labels.classes else "")


def _reorder_classes(rows: HeldOutRows, classes: tuple[str, ...]) -> HeldOutRows:
    """Classes with other names, such as `True` for `1`, are matched by position."""
    labels, predictions = rows.labels, rows.predictions
    if labels.classes == classes or set(labels.classes) != set(classes):
        return rows
    columns = np.array([labels.classes.index(name) for name in classes])
    y = np.argsort(columns)[labels.y] if labels.y.ndim == 1 else labels.y[:, columns]
    predictions = 1 - predictions if predictions.ndim == 1 else predictions[:, columns]
    return replace(rows, labels=replace(labels, y=y, classes=classes), predictions=predictions)


def _match_ids(reference: ComparedRun, other: ComparedRun) -> Array | None:
    import polars as pl

    from ensembler.io.alignment.id_index import IdIndex, split_ids

    assert reference.rows.ids is not None and other.rows.ids is not None
    key, other_key = (as_tuple(run.record.layout.id or "id") for run in (reference, other))
    if len(key) != len(other_key):
        raise InputError(f"{reference.origin} and {other.origin} have different id columns: {key} against {other_key}.")
    ids = other.rows.ids
    if key != other_key and set(key) == set(other_key):
        ids = pl.DataFrame([split_ids(ids)[other_key.index(name)] for name in key]).to_struct()
    try:
        return IdIndex(reference.rows.ids, reference.origin).find_order(ids, other.origin)
    except InputError as error:
        raise InputError(f"The runs are on different rows. {error}") from None


def _match_distinct_labels(y: Array, other_y: Array) -> Array | None:
    """Without ids, the labels identify the rows if they are all distinct, as continuous targets usually are."""
    if not _count_different_rows(y, other_y):
        return None
    distinct, ranks = np.unique(y, axis=0, return_inverse=True)
    if len(distinct) < len(y):
        return None
    order = np.lexsort(other_y.reshape(len(y), -1).T[::-1])[ranks.ravel()]
    return None if _count_different_rows(y, other_y[order]) else order


def _normalize_weights(labels: Labels) -> Array:
    return np.ones(len(labels)) if labels.weights is None else labels.weights / labels.weights.mean()


def _count_different_rows(first: Array, second: Array) -> int:
    is_different = np.abs(first - second) > LABEL_TOLERANCE * np.abs(first).max(axis=0, keepdims=True)
    return int(is_different.reshape(len(first), -1).any(axis=1).sum())
