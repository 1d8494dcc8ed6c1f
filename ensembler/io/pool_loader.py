"""The sequence that loads every pool. A `PoolReader` supplies the steps that depend on the kind of input."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, ClassVar, Generic, TypeVar

from ensembler.data.layout import Layout
from ensembler.data.options import SubmissionOptions
from ensembler.data.pool import Array, Pool
from ensembler.errors import InputError
from ensembler.io.alignment.label_alignment import attach_ids, find_order_conflicts
from ensembler.io.coverage import describe_coverage
from ensembler.io.dataset import CandidateInfo, Dataset, Inspection, LoadedCandidate
from ensembler.io.discovery import candidate_names
from ensembler.io.duplicate_candidates import describe_duplicates, find_duplicate_candidates
from ensembler.io.exclusion import Exclusion
from ensembler.io.input_errors import combine_input_errors
from ensembler.io.row_selection import select_dataset_rows, select_scored_rows
from ensembler.io.tabular.label_table import LabelTable
from ensembler.utils.messages import format_list, pluralize

if TYPE_CHECKING:
    import polars as pl

CandidateT = TypeVar("CandidateT", bound=LoadedCandidate)


@dataclass(frozen=True)
class ValidationResult(Generic[CandidateT]):
    usable: Sequence[CandidateT]
    errors: Sequence[str] = ()
    notes: Sequence[str] = ()
    is_predicted: Array | None = None
    """A mask of the rows that some usable candidate predicts, if not all are."""


class PoolReader(ABC, Generic[CandidateT]):
    """Reads one pool: predictions or embeddings, from files or from memory. The methods are in calling order."""

    has_names: bool = True
    """Whether the pool is sorted by name. Otherwise it keeps the input order."""
    is_from_files: bool = True
    """Whether the candidates are named after their paths."""
    reports_in_input_order: ClassVar[bool] = False
    """Whether errors, notes and the choice of output ids follow the input order instead of the pool's."""

    def __init__(self, submission: SubmissionOptions, exclude: Sequence[str]) -> None:
        self.submission, self.exclusion = submission, Exclusion(exclude)

    @abstractmethod
    def read_labels(self) -> LabelTable:
        """Return the labels, with the options for parsing candidates set in their layout."""

    @abstractmethod
    def read_candidates(self, label_table: LabelTable) -> list[CandidateT]:
        """Return the candidates in input order, named and aligned with the labels."""

    @abstractmethod
    def validate_candidates(
        self, candidates: Sequence[CandidateT], label_table: LabelTable
    ) -> ValidationResult[CandidateT]: ...

    @abstractmethod
    def get_values(self, candidates: Sequence[CandidateT]) -> Sequence[Array]: ...

    @abstractmethod
    def build_pool(self, candidates: Sequence[CandidateT], rows: Array | None) -> Pool:
        """Return the pool of `candidates` on the row indices `rows`, or on all rows."""

    @abstractmethod
    def infer_layout_fields(self, candidates: Sequence[CandidateT], label_table: LabelTable) -> Mapping[str, object]:
        """Return the fields of `Layout` that depend on the usable `candidates`."""

    @abstractmethod
    def read_ids(self, loaded: CandidateT, label_table: LabelTable) -> pl.Series | None:
        """Return the ids of a candidate that was matched by position."""

    @abstractmethod
    def attach_input_files(self, dataset: Dataset) -> Dataset:
        """Set `dataset.inputs`, and add the notes on files."""

    def attach_test_rows(self, inspection: Inspection, dataset: Dataset) -> Inspection:
        """Set `test` in the inspection's `dataset`, if there are test inputs."""
        return inspection


def load_pool(reader: PoolReader[CandidateT]) -> Inspection:
    """Return the usable candidates and the errors of the others. Raise `InputError` if nothing can be inspected."""
    label_table = reader.read_labels()
    input_order = reader.read_candidates(label_table)
    files = {loaded.candidate.name: loaded.candidate.files for loaded in input_order}
    candidates = reader.exclusion.filter_candidates(input_order)
    candidates = candidates if reader.reports_in_input_order else _sort_candidates(candidates, reader)
    infos = tuple(loaded.candidate for loaded in candidates)
    label_table = update_layout(
        label_table,
        candidates=tuple(loaded.candidate.name for loaded in input_order),
        folders=candidate_names.find_exclusive_directories(files) if reader.is_from_files else {},
        submission_scale=reader.submission.scale,
    )
    validation = reader.validate_candidates(candidates, label_table)
    conflicts = find_order_conflicts([loaded.candidate for loaded in validation.usable], label_table)
    errors = (*conflicts, *validation.errors)
    if not validation.usable:
        return Inspection(infos, errors, None)
    dataset = None
    try:
        dataset = reader.attach_input_files(_build_dataset(reader, validation, label_table))
        return reader.attach_test_rows(Inspection(infos, errors, dataset), dataset)
    except InputError as error:
        return Inspection(infos, (*errors, str(error)), dataset)


def _sort_candidates(candidates: Sequence[CandidateT], reader: PoolReader[CandidateT]) -> list[CandidateT]:
    return sorted(candidates, key=lambda loaded: loaded.candidate.name) if reader.has_names else list(candidates)


def _build_dataset(
    reader: PoolReader[CandidateT], validation: ValidationResult[CandidateT], label_table: LabelTable
) -> Dataset:
    """Deduplicate the usable candidates, and add the layout, the notes and the ids."""
    candidates = _sort_candidates(validation.usable, reader)
    by_name = {loaded.candidate.name: loaded for loaded in candidates}
    duplicates = find_duplicate_candidates(
        {name: loaded.candidate.fingerprint for name, loaded in by_name.items()},
        lambda name: reader.get_values([by_name[name]])[0],
    )
    rows, row_notes = select_scored_rows(label_table, validation.is_predicted)
    pool = reader.build_pool([loaded for name, loaded in by_name.items() if name not in duplicates], rows)
    layout = label_table.layout.model_copy(update=reader.infer_layout_fields(candidates, label_table))
    if pool.coverage and not layout.partial:
        partial = tuple(name for name, mask in zip(pool.names, pool.coverage, strict=True) if mask is not None)
        layout = layout.model_copy(update={"partial": partial})
    infos = [loaded.candidate for loaded in validation.usable]
    notes = (
        *_describe_inputs(infos, label_table, layout),
        *row_notes,
        *describe_coverage(pool),
        *validation.notes,
        *reader.exclusion.describe_excluded(),
        *describe_duplicates(duplicates),
    )
    dataset = Dataset(pool, label_table.labels, layout, notes=notes)
    dataset = attach_ids(dataset, label_table, infos, lambda info: reader.read_ids(by_name[info.name], label_table))
    return dataset if rows is None else select_dataset_rows(dataset, rows)


def require_valid_dataset(inspection: Inspection) -> Dataset:
    """Return the dataset, or raise one `InputError` that lists every error."""
    if inspection.errors or inspection.dataset is None:
        raise combine_input_errors(inspection.errors)
    return inspection.dataset


def update_layout(label_table: LabelTable, **fields: object) -> LabelTable:
    return replace(label_table, layout=label_table.layout.model_copy(update=fields))


def rename_candidates(candidates: Sequence[CandidateT], names: Sequence[str]) -> list[CandidateT]:
    return [
        replace(loaded, candidate=replace(loaded.candidate, name=name))
        for loaded, name in zip(candidates, names, strict=True)
    ]


def rename_after_paths(candidates: Sequence[CandidateT]) -> list[CandidateT]:
    locations = [(loaded.candidate.files, loaded.candidate.part) for loaded in candidates]
    return rename_candidates(candidates, candidate_names.derive_candidate_names(locations))


def _format_common_columns(column_sets: Sequence[tuple[str, ...]]) -> str:
    ranked = Counter(column_sets).most_common()
    if len(ranked) > 1 and all(len(names) == 1 for names in column_sets):
        return format_list([names[0] for names, _ in ranked], 8)
    shown = [
        f"{format_list(names, 4) or 'unnamed'}" + (f" (in {count:,})" if len(ranked) > 1 else "")
        for names, count in ranked[:3]
    ]
    return "; ".join(shown) + (f"; {len(ranked) - 3:,} other forms" if len(ranked) > 3 else "")


def describe_labels(label_table: LabelTable) -> Iterator[str]:
    layout = label_table.layout
    column = f", column {format_list(layout.target)}" if layout.target else ""
    summary = f"{layout.task}, {pluralize(len(label_table.labels), 'row')}"
    if layout.task == "binary":
        summary += f"; the positive class is {layout.classes[1]!r}, against {layout.classes[0]!r}"
    elif label_table.labels.quantiles:
        summary = f"quantiles {format_list(layout.quantiles, 30)}; {pluralize(len(label_table.labels), 'row')}"
    elif layout.task == "multiclass":
        summary += f"; classes {format_list(layout.classes, 15)}"
    yield f"Labels: {label_table.origin}{column} ({summary})."
    yield from label_table.notes


def _describe_inputs(candidates: Sequence[CandidateInfo], label_table: LabelTable, layout: Layout) -> Iterator[str]:
    yield from describe_labels(replace(label_table, layout=layout))
    if any(candidate.prediction_columns for candidate in candidates):
        column_sets = [candidate.prediction_columns for candidate in candidates]
        yield f"Prediction columns: {_format_common_columns(column_sets)}."
    matched = Counter(candidate.matched_by for candidate in candidates)
    if matched["id"]:
        ids = sorted({candidate.id_column or "" for candidate in candidates if candidate.matched_by == "id"})
        yield f"Rows of {pluralize(matched['id'], 'candidate')} are matched by id ({format_list(ids)})."
    if matched["index"]:
        yield f"Rows of {pluralize(matched['index'], 'candidate')} are matched by their index."
    if matched["position"]:
        yield f"No ids to match for {pluralize(matched['position'], 'candidate')}: the labels' row order is used."
    if layout.logits:
        yield f"Converted from logits: {format_list(layout.logits)}."
    if layout.log1p:
        yield f"Converted from log(1 + y): {format_list(layout.log1p)}."
    if layout.votes:
        yield f"Predicted classes, blended as votes: {format_list(layout.votes)}."
    if layout.model_columns:
        yield f"Each value of {format_list(layout.model_columns)} is a candidate."
    if repeated := [f"{info.name} ({info.repeat_count})" for info in candidates if info.repeat_count > 1]:
        yield f"Repeats of cross-validation are averaged: {format_list(repeated)}."
    if unused := list(dict.fromkeys(name for info in candidates for name in info.unused_columns)):
        yield f"Left out (columns that are not predictions): {format_list(unused, 20)}."
