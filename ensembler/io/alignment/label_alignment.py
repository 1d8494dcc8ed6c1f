"""Alignment of a candidate's rows (predictions or embeddings) to the labels."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from ensembler.data.options import format_option, to_scalar_or_tuple
from ensembler.data.pool import Array
from ensembler.errors import InputError
from ensembler.io.alignment.id_index import check_unique_ids, hash_id_sequence, normalize_ids, parse_row_numbers
from ensembler.io.alignment.row_matching import check_same_order, find_row_number_order, is_row_counter, join_rows
from ensembler.io.alignment.row_source import RowSource
from ensembler.io.dataset import CandidateInfo, ColumnDigest, Dataset, RowMatchMethod
from ensembler.io.input_errors import NotAPredictionFileError
from ensembler.io.tabular.label_table import LabelTable
from ensembler.utils.messages import pluralize

if TYPE_CHECKING:
    import polars as pl

AgreementScore: TypeAlias = Callable[[Array | None], float]
"""Maps an order of a candidate's rows to its association with the labels, in standard errors."""

_ROW_COUNT_RELATIVE_TOLERANCE = 0.05
_ROW_COUNT_ABSOLUTE_TOLERANCE = 2
"""A file whose row count differs from the labels' by more than both together is unrelated, rather than invalid."""
MIN_AGREEMENT_LEAD = 3.0
"""In standard errors: how much better one order of the rows must fit the labels to be preferred."""


@dataclass(frozen=True)
class Alignment:
    order: Array | None
    """For each label, the index of its row in the candidate; None if they are in the same order.

    A row that the candidate lacks has the index -1.
    """
    matched_by: RowMatchMethod
    id_columns: tuple[str, ...] = ()
    """The candidate's names for the columns that identify a row."""
    column_digests: tuple[ColumnDigest, ...] = ()
    """For rows matched by position: the attributes that other candidates can be compared with."""

    @property
    def candidate_fields(self) -> dict[str, Any]:
        """The fields of `CandidateInfo` that describe this alignment."""
        return {"matched_by": self.matched_by, "id_columns": self.id_columns, "column_digests": self.column_digests}


def align_to_labels(
    source: RowSource, label_table: LabelTable, score_agreement: AgreementScore | None, allow_absent: bool = False
) -> Alignment:
    """Matches rows by key, or else by a pandas index, or else by position.

    `score_agreement` decides whether an index is stale. It is None if the candidate's values are invalid.
    With `allow_absent`, a candidate with a key or an index may lack rows.
    """
    if source.table is None and source.row_count == len(label_table.labels):
        return Alignment(None, "position")
    is_short = allow_absent and source.row_count < len(label_table.labels)
    if join := join_rows(source, label_table.row_source, allow_absent):
        is_counter = is_short and len(source.key) == 1 and is_row_counter(source)
        if is_counter and score_agreement and join.order is not None:
            _check_renumbered_rows(source, label_table, join.order, score_agreement)
        return Alignment(join.order, "index" if is_counter else "id", source.get_column_names(join.source_key))
    if is_short and (order := _find_index_subset(source, label_table)) is not None:
        return Alignment(order, "index")
    index_order = _find_index_order(source, label_table)
    if source.row_count != len(label_table.labels):
        tolerance = _ROW_COUNT_RELATIVE_TOLERANCE * len(label_table.labels) + _ROW_COUNT_ABSOLUTE_TOLERANCE
        is_unrelated = abs(source.row_count - len(label_table.labels)) > tolerance
        raise (NotAPredictionFileError if is_unrelated else InputError)(
            f"{source.origin} has {pluralize(source.row_count, 'row')}, but {label_table.origin} has "
            f"{len(label_table.labels):,}, and they have no ids in common to match them by."
        )
    # The index is stale if the labels were shuffled the same way, so agreement with the labels decides.
    min_lead = -MIN_AGREEMENT_LEAD if label_table.table else MIN_AGREEMENT_LEAD
    if index_order is not None and score_agreement and _compute_lead(index_order, score_agreement) > min_lead:
        check_same_order(source, label_table.row_source, index_order)
        return Alignment(index_order, "index")
    check_same_order(source, label_table.row_source)
    if source.ids is not None:
        check_unique_ids(source.ids, source.origin)
    if score_agreement and source.output_key:
        _check_row_numbers(source, label_table, score_agreement)
    return Alignment(
        None, "position", source.get_column_names(source.output_key), tuple(_hash_columns(source, label_table))
    )


def _compute_lead(order: Array, score_agreement: AgreementScore) -> float:
    return score_agreement(order) - score_agreement(None)


def _check_renumbered_rows(
    source: RowSource, label_table: LabelTable, order: Array, score_agreement: AgreementScore
) -> None:
    """Ids that were counted after the first rows were dropped match the wrong rows of the labels."""
    last_rows_order = np.maximum(np.arange(len(order)) - (len(order) - source.row_count), -1)
    if score_agreement(last_rows_order) > score_agreement(order) + MIN_AGREEMENT_LEAD:
        raise InputError(
            f"{source.origin} fits the last {pluralize(source.row_count, 'row')} of {label_table.origin} far better "
            "than the rows with its ids, so those are probably row numbers of its own. Save it with the labels' ids."
        )


def _find_index_subset(source: RowSource, label_table: LabelTable) -> Array | None:
    """The order that a pandas index gives to some of the labels' rows. An unnamed column may be R's, counted from 1."""
    if source.table is None or not source.has_informative_index:
        return None
    index = source.read_ids(source.frame_index_key)
    if id_index := label_table.frame_index:
        return id_index.find_order(index, source.origin, allow_absent=True)
    numbers, is_named = parse_row_numbers(index), source.table.names[source.frame_index_key[0]] == "index"
    if numbers is None or not (is_named or source.table.index is not None) or label_table.id_index:
        return None
    if numbers.min() < 0 or numbers.max() >= len(label_table.labels):
        return None
    order = np.full(len(label_table.labels), -1)
    order[numbers] = np.arange(len(numbers))
    return order


def _find_index_order(source: RowSource, label_table: LabelTable) -> Array | None:
    """The order that a pandas index gives, if it refers to the labels' rows and differs from theirs."""
    if not source.frame_index_key:
        return None
    index = source.read_ids(source.frame_index_key)
    if label_table.frame_index and source.has_informative_index:
        return label_table.frame_index.find_order(index, source.origin)
    id_index = (
        label_table.id_index
        if source.has_informative_index and len(label_table.row_source.key) == 1
        else label_table.frame_index
    )
    try:
        if id_index:
            return id_index.find_order(index, source.origin)
    except InputError:
        pass
    return find_row_number_order(index) if source.row_count == len(label_table.labels) else None


def _check_row_numbers(source: RowSource, label_table: LabelTable, score_agreement: AgreementScore) -> None:
    order = find_row_number_order(source.read_ids(source.output_key))
    if order is not None and _compute_lead(order, score_agreement) > MIN_AGREEMENT_LEAD:
        (name,) = source.get_column_names(source.output_key)
        raise InputError(
            f"{source.origin} fits the labels only when it is sorted by its row numbers in {name!r}, which "
            f"{label_table.origin} lacks. Sort it, or add that column to the labels and name it with "
            f"{format_option('id')}."
        )


def _hash_columns(source: RowSource, label_table: LabelTable) -> Iterator[ColumnDigest]:
    def compute_digest(name: str, column: pl.Series) -> ColumnDigest:
        hashes = np.sort(normalize_ids(column).hash().to_numpy())
        return ColumnDigest(name, 0 if name == "" else zlib.crc32(hashes.tobytes()), hash_id_sequence(column))

    if len(source.key) == 1:
        yield compute_digest("", source.read_ids(source.key))
    elif source.has_informative_index and not label_table.frame_index:
        index = source.read_ids(source.frame_index_key)
        if not normalize_ids(index).cast(int).is_sorted():
            yield compute_digest("", index)
    for name, column_index in source.attributes.items():
        if name not in label_table.row_source.attributes and source.key != (column_index,):
            yield compute_digest(name, source.read_ids((column_index,)))


def find_order_conflicts(candidates: Sequence[CandidateInfo], label_table: LabelTable) -> Iterator[str]:
    """Yield an error message if two candidates that were matched by position differ in row order."""
    first_seen: dict[tuple[str, int], tuple[int, CandidateInfo]] = {}
    for candidate in candidates:
        for digest in candidate.column_digests:
            sequence, other = first_seen.setdefault(
                (digest.name, digest.content_hash), (digest.sequence_hash, candidate)
            )
            if sequence != digest.sequence_hash:
                conflict = f"the values of {digest.name!r}" if digest.name else "other ids, or have them"
                yield (
                    f"{candidate.origin} and {other.origin} have {conflict} in another order, and "
                    f"{label_table.origin} has no ids to align them by. Add id columns to the labels."
                )
                return


def attach_ids(
    dataset: Dataset,
    label_table: LabelTable,
    candidates: Sequence[CandidateInfo],
    read_ids: Callable[[CandidateInfo], pl.Series | None],
) -> Dataset:
    """Set the row ids of the outputs: those of the labels, or else of the first candidate that has ids."""
    if label_table.id_index:
        return replace(dataset, ids=label_table.id_index.ids)
    if identified := next((candidate for candidate in candidates if candidate.id_columns), None):
        layout = dataset.layout.model_copy(update={"id": to_scalar_or_tuple(identified.id_columns)})
        if identified.matched_by == "position":
            return replace(dataset, layout=layout, ids=read_ids(identified))
        key = label_table.row_source.find_attributes(identified.id_columns)
        return replace(dataset, layout=layout, ids=label_table.row_source.read_ids(key))
    return replace(dataset, ids=label_table.frame_index.ids if label_table.frame_index else None)
