"""Loads a pool of embeddings and its labels."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ensembler.cache.lazy_arrays import ArrayLoader, LazyArrays
from ensembler.cache.scratch_arrays import ScratchArrayStore
from ensembler.data.options import LabelOptions, SubmissionOptions, as_tuple
from ensembler.data.pool import Array, Labels, MetricRequirements, Pool
from ensembler.data.relations import select_rows
from ensembler.errors import InputError
from ensembler.io import duplicate_candidates
from ensembler.io.alignment.label_alignment import align_to_labels, find_order_conflicts
from ensembler.io.alignment.label_copies import check_label_columns
from ensembler.io.dataset import CandidateInfo, Dataset, InferenceInputs, Inspection, LoadedCandidate
from ensembler.io.embeddings import inference_loader, label_loader
from ensembler.io.embeddings.centering import find_feature_offsets
from ensembler.io.embeddings.label_leaks import find_label_copies
from ensembler.io.embeddings.matrices import FeatureMatrix, is_metadata_name, require_single_matrix
from ensembler.io.embeddings.reader import EmbeddingReader, as_optional_path, find_id_files
from ensembler.io.formats.table import TableOrArray
from ensembler.io.inference_loader import load_optional_template
from ensembler.io.input_errors import collect_input_errors, combine_input_errors
from ensembler.io.memory_loader import as_path_list, collect_sample_metadata, is_frame, to_named_candidates
from ensembler.io.pool_loader import (
    PoolReader,
    ValidationResult,
    load_pool,
    rename_after_paths,
    require_valid_dataset,
    update_layout,
)
from ensembler.io.predictions import format_rows_by_id
from ensembler.io.tabular.label_table import LabelTable
from ensembler.utils.messages import format_list

if TYPE_CHECKING:
    import polars as pl

_ASSOCIATION_ROW_COUNT = 4096
_ASSOCIATION_CLASS_COUNT = 100


@dataclass(frozen=True)
class _LoadedEmbedding(LoadedCandidate):
    """A validated candidate, without its values in memory."""

    load_values: ArrayLoader
    width: int
    feature_names: tuple[str, ...]
    unused_columns: tuple[str, ...]
    offsets: dict[int, float]
    ids: pl.Series | None
    """Its ids, where the labels have none."""


def _to_named_embeddings(candidates: Any) -> dict[str, Any]:
    if is_frame(candidates):
        return {"0": candidates}
    if len(shape := getattr(candidates, "shape", (0, 0, 0))) != 3:
        raise InputError(
            f"One array of embeddings must be (candidates, rows, width), but its shape is {tuple(shape)}. "
            "Put a single candidate in a list."
        )
    if not (inputs := to_named_candidates(candidates)):
        raise InputError("There are no candidates to concatenate.")
    return inputs


def _score_association(values: Array, labels: Labels, order: Array | None) -> float:
    """By how many standard errors the features, taken in `order`, correlate with the labels more than by chance."""
    rows = np.arange(len(labels))[:: len(labels) // _ASSOCIATION_ROW_COUNT | 1]
    targets = labels.y[rows].reshape(len(rows), -1)
    if labels.task == "multiclass":
        targets = targets == np.argsort(-np.bincount(labels.y))[None, :_ASSOCIATION_CLASS_COUNT]
    features, targets = (
        (block - block.mean(axis=0)) / np.maximum(block.std(axis=0), 1e-12)
        for block in (values[rows if order is None else order[rows]].astype(np.float64), targets.astype(np.float64))
    )
    chi_squares = (features.T @ targets) ** 2 / len(rows)
    return float((chi_squares.sum() - chi_squares.size) / np.sqrt(2 * chi_squares.size))


def _drop_label_columns(matrix: FeatureMatrix, order: Array | None, label_table: LabelTable) -> FeatureMatrix:
    """The matrix without its copies of the labels. One that is not named like a label is rejected."""
    table = matrix.row_source.table
    excluded = {
        *matrix.row_source.key,
        *(table.require_column(name, "pred") for name in label_table.layout.pred if table),
    }
    label_columns = check_label_columns(
        table, excluded, order, label_table, None, partial(format_rows_by_id, matrix.row_source)
    )
    rows = np.arange(len(matrix.values)) if order is None else np.argsort(order)
    values, labels = matrix.values, select_rows(label_table.labels, rows)
    if label_table.is_labeled is not None:
        values, labels = values[label_table.is_labeled[rows]], select_rows(labels, label_table.is_labeled[rows])
    for index in find_label_copies(values, labels):
        name = matrix.feature_names[index] if matrix.feature_names else ""
        if not is_metadata_name(name) or name in label_table.layout.pred:
            raise InputError(
                f"{matrix.origin}: column {name or index!r} is a copy of the labels, which is a leak. Remove it."
            )
        label_columns += (name,)
    return matrix.select_features([name for name in matrix.feature_names if name not in label_columns])


def _align_embedding(
    matrix: FeatureMatrix, candidate: CandidateInfo, label_table: LabelTable, store: ScratchArrayStore
) -> _LoadedEmbedding:
    source = matrix.row_source
    is_finite = not source.table or np.isfinite(matrix.values).all()
    alignment = align_to_labels(
        source, label_table, partial(_score_association, matrix.values, label_table.labels) if is_finite else None
    )
    matrix = _drop_label_columns(matrix, alignment.order, label_table)
    offsets = find_feature_offsets(matrix.values)
    values = matrix.to_float32(offsets)
    values = values if alignment.order is None else values[alignment.order]
    candidate = replace(candidate, fingerprint=duplicate_candidates.compute_fingerprint(values))
    ids = source.read_ids(source.output_key) if alignment.matched_by == "position" and source.output_key else None
    load_values = store.store_array(values, matrix.file)
    return _LoadedEmbedding(
        replace(candidate, **alignment.candidate_fields),
        load_values,
        values.shape[1],
        matrix.feature_names,
        matrix.unused_columns,
        offsets,
        ids,
    )


class _EmbeddingPoolReader(PoolReader[_LoadedEmbedding]):
    reports_in_input_order = True

    def __init__(
        self,
        candidates: Any,
        y: Any,
        options: LabelOptions,
        requirements: MetricRequirements,
        metadata: dict[str, TableOrArray],
        test: Any,
        pred: tuple[str, ...],
        submission: SubmissionOptions,
        exclude: Sequence[str],
    ) -> None:
        super().__init__(submission, exclude)
        self._candidates, self._y, self._options, self._requirements = candidates, y, options, requirements
        self._metadata, self._pred = metadata, pred
        option_values = (options.path if y is None else y, submission.sample)
        self._option_paths = [path for value in option_values if (path := as_optional_path(value))]
        self._locations, test_locations = as_path_list(candidates), as_path_list(test)
        self._test_arrays = None if test_locations or (isinstance(test, list | tuple) and not test) else test
        paths, self._test_paths, self._file_notes = _select_files(self._locations, test_locations, self._option_paths)
        self._inputs = {str(path): path for path in paths} if self._locations else _to_named_embeddings(candidates)
        self._embeddings: list[_LoadedEmbedding] = []
        self.is_from_files = bool(self._locations)
        self.has_names = self.is_from_files or isinstance(candidates, Mapping)

    def read_labels(self) -> LabelTable:
        first = min(self._inputs)
        origin = first if self.is_from_files else f"candidate {first!r}"
        embed_labels = getattr(getattr(self._candidates, "rows", None), "labels", None)
        y = self._candidates.labels if embed_labels and self._y is None and not self._options.path else self._y
        label_table = label_loader.load_embedding_labels(
            y, self._inputs[first], origin, self._options, self._requirements, self._metadata, embed_labels
        )
        return update_layout(label_table, pred=self._pred)

    def read_candidates(self, label_table: LabelTable) -> list[_LoadedEmbedding]:
        reader, store = EmbeddingReader(label_table.layout, label_table.row_source), ScratchArrayStore()
        embeddings: list[_LoadedEmbedding] = []
        errors: list[str] = []

        def read_input(name: str) -> None:
            """A function, so that one input's matrices are released before the next is read."""
            origin = f"candidate {name!r}"
            matrices = reader.read_matrices(self._inputs[name], origin)
            for matrix in matrices if self.is_from_files else [require_single_matrix(matrices, origin)]:
                files = (matrix.file,) if matrix.file else ()
                candidate = CandidateInfo(name, files, part=matrix.part if len(matrices) > 1 else "")
                with collect_input_errors(errors):
                    embeddings.append(_align_embedding(matrix, candidate, label_table, store))

        for name in self._inputs:
            with collect_input_errors(errors):
                read_input(name)
        if errors:
            infos = [embedding.candidate for embedding in embeddings]
            raise combine_input_errors([*errors, *find_order_conflicts(infos, label_table)])
        self._embeddings = rename_after_paths(embeddings) if self.is_from_files else embeddings
        return self._embeddings

    def validate_candidates(
        self, candidates: Sequence[_LoadedEmbedding], label_table: LabelTable
    ) -> ValidationResult[_LoadedEmbedding]:
        """All are usable, since `read_candidates` raises for an invalid one."""
        notes = []
        if (groups := label_table.labels.groups) is not None:
            notes.append(f"The rows are in {groups.max() + 1:,} groups.")
        if unused := dict.fromkeys(name for embedding in candidates for name in embedding.unused_columns if name):
            notes.append(f"Columns that are not features: {format_list(list(unused), 8)}.")
        return ValidationResult(candidates, notes=notes)

    def get_values(self, candidates: Sequence[_LoadedEmbedding]) -> LazyArrays:
        return LazyArrays([embedding.load_values for embedding in candidates])

    def build_pool(self, candidates: Sequence[_LoadedEmbedding], rows: Array | None) -> Pool:
        names = tuple(embedding.candidate.name for embedding in candidates)
        if rows is None:
            return Pool(names, self.get_values(candidates))
        store = ScratchArrayStore()
        return Pool(
            names, LazyArrays([store.store_array(values[rows], None) for values in self.get_values(candidates)])
        )

    def infer_layout_fields(
        self, candidates: Sequence[_LoadedEmbedding], label_table: LabelTable
    ) -> Mapping[str, object]:
        return {
            "features": {loaded.candidate.name: loaded.feature_names for loaded in candidates if loaded.feature_names},
            "feature_offsets": {loaded.candidate.name: loaded.offsets for loaded in candidates if loaded.offsets},
            "two_columns": label_table.labels.task == "binary",
        }

    def read_ids(self, loaded: _LoadedEmbedding, label_table: LabelTable) -> pl.Series | None:
        return loaded.ids

    def attach_input_files(self, dataset: Dataset) -> Dataset:
        notes, test_paths = list(dataset.notes), self._test_paths
        if test_paths:
            test_names = format_list([path.name for path in test_paths], 3)
            notes.append(f"Test embeddings: {test_names}, in {test_paths[0].parent}.")
        notes += self._file_notes
        files = [*(path for embedding in self._embeddings for path in embedding.candidate.files), *test_paths]
        inputs = dict.fromkeys([*self._option_paths, *files, *find_id_files(files)])
        return replace(dataset, notes=tuple(notes), inputs=tuple(inputs))

    def attach_test_rows(self, inspection: Inspection, dataset: Dataset) -> Inspection:
        layout, paths, arrays, template_path = (
            dataset.layout,
            self._test_paths,
            self._test_arrays,
            self.submission.sample,
        )
        template = load_optional_template(template_path, layout)
        if arrays is None and not paths:
            if template:
                raise InputError(f"{template_path} is a sample submission, but no test embeddings were given.")
            return inspection
        pool_widths = {embedding.candidate.name: embedding.width for embedding in self._embeddings}

        def read_test(members: Sequence[str]) -> InferenceInputs:
            widths = {name: pool_widths[name] for name in members}
            if arrays is None:
                return inference_loader.load_test_embedding_files(paths, layout, widths, template)
            return inference_loader.load_inference_embeddings(arrays, layout, widths, template_path)

        return replace(inspection, dataset=replace(dataset, test=read_test))


def _select_files(
    locations: list[str] | None, test_locations: list[str] | None, excluded_paths: list[Path]
) -> tuple[list[Path], list[Path], list[str]]:
    """Return the candidate files, the test files and the notes on skipped files."""
    if not (locations or test_locations):
        return [], [], []
    from ensembler.io.embeddings import file_selection  # Late, since plain arrays need no table library.

    if locations:
        return file_selection.select_embedding_files(locations, test_locations or (), excluded_paths)
    return [], file_selection.select_inference_embeddings(test_locations or (), excluded_paths), []


def load_embedding_pool(
    candidates: Any,
    y: Any,
    options: LabelOptions,
    requirements: MetricRequirements,
    *,
    weights: Any = None,
    groups: Any = None,
    folds: Any = None,
    times: Any = None,
    columns: Mapping[str, Any] | None = None,
    test: Any = None,
    pred: str | tuple[str, ...] | None = None,
    exclude: str | tuple[str, ...] | None = None,
    submission: SubmissionOptions | None = None,
) -> Dataset:
    """Candidates are a dict, a list, one stacked array `(candidates, rows, width)`, or paths. So is `test`.

    Without `y`, the labels come from `options.path`, from the directory that `embed` wrote, or from the first table.
    """
    metadata = collect_sample_metadata(weights, groups, folds, times, columns)
    reader = _EmbeddingPoolReader(
        candidates,
        y,
        options,
        requirements,
        metadata,
        test,
        as_tuple(pred),
        submission or SubmissionOptions(),
        as_tuple(exclude),
    )
    return require_valid_dataset(load_pool(reader))
