"""Loads a pool of prediction files: selects them, reads the labels, parses the candidates and pairs the test files."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from ensembler.data.options import FileOptions, LabelOptions, SubmissionOptions, as_tuple, format_option
from ensembler.data.pool import MetricRequirements
from ensembler.errors import InputError
from ensembler.io.dataset import CandidateInfo, Dataset, InferenceInputs, Inspection
from ensembler.io.discovery.candidate_names import derive_candidate_names
from ensembler.io.discovery.earlier_runs import get_held_out_path
from ensembler.io.discovery.file_roles import is_named_as_predictions
from ensembler.io.discovery.file_selection import FileSelection, select_prediction_files
from ensembler.io.discovery.fold_files import FileGroup, find_file_groups, format_group_origin, open_file_group
from ensembler.io.discovery.paths import MAX_LISTED_FILES
from ensembler.io.formats import name_keywords
from ensembler.io.formats.file_reader import FileReader
from ensembler.io.formats.table import Table, TableOrArray
from ensembler.io.inference_files import InferenceFileReader
from ensembler.io.parse_cache import parse_candidates
from ensembler.io.pool_loader import load_pool, rename_after_paths
from ensembler.io.prediction_reader import PredictionReader
from ensembler.io.predictions import AlignedCandidate
from ensembler.io.tabular.label_table import LabelTable
from ensembler.io.tabular.submission_template import read_submission_template
from ensembler.io.unrelated_files import select_related_candidates
from ensembler.io.validation.inference_predictions import validate_test_predictions
from ensembler.utils.messages import format_list, pluralize

_MAX_FILES_SEARCHED_FOR_LABELS = 50


def _open_first_candidate(
    groups: Sequence[FileGroup], options: LabelOptions, needs_labels: bool, reader: FileReader
) -> tuple[TableOrArray | None, str]:
    """Return the first readable candidate and its origin. With `needs_labels`, prefer one that has label columns."""
    first: TableOrArray | None = None
    origin, first_error = format_group_origin(groups[0]), None
    target_names = as_tuple(options.target)
    for group in groups[:_MAX_FILES_SEARCHED_FOR_LABELS]:
        try:
            is_previewed = len(group) == 1 and not needs_labels
            data = (
                reader.preview_file(get_held_out_path(group[0]))
                if is_previewed
                else open_file_group(group, reader, verbatim=needs_labels)
            )
        except InputError as error:
            first_error = first_error or error
            continue
        if not needs_labels or (isinstance(data, Table) and _has_labels(data, target_names)):
            return data, format_group_origin(group)
        if first is None:
            first, origin = data, format_group_origin(group)
    if first is None and first_error and needs_labels:
        raise first_error
    return first, origin


def _has_labels(table: Table, target_names: Sequence[str]) -> bool:
    return (
        all(table.find_column(name) is not None for name in target_names)
        if target_names
        else any(map(name_keywords.is_label, table.names))
    )


def _read_test_rows(
    test_reader: InferenceFileReader, dataset: Dataset, confirm_alignment: bool, members: Sequence[str]
) -> InferenceInputs:
    inputs = test_reader.read_members(members)
    origins = [str(test_reader.get_files(name)[0]) for name in members]
    validate_test_predictions(dataset, members, inputs.values, origins, confirm_alignment)
    return inputs


def _describe_excluded_files(excluded_files: dict[str, list[Path]], selection: FileSelection) -> Iterator[str]:
    all_paths = [*selection.candidates, *(path for paths in excluded_files.values() for path in paths)]
    root = os.path.commonpath([path.parent for path in all_paths])
    for reason, paths in excluded_files.items():
        if paths:
            yield f"Left out ({reason}): {format_list([path.relative_to(root) for path in paths], MAX_LISTED_FILES)}."


class _FilePoolReader(PredictionReader):
    def __init__(
        self,
        file_options: FileOptions,
        label_options: LabelOptions,
        submission: SubmissionOptions,
        requirements: MetricRequirements | None,
        y: TableOrArray | None,
        metadata: Mapping[str, TableOrArray],
    ) -> None:
        super().__init__(label_options, file_options, submission, requirements, metadata)
        self._y, self._file_reader = y, FileReader()
        self._selection = select_prediction_files(
            as_tuple(file_options.files), as_tuple(file_options.test), label_options.path, submission.sample
        )
        self._groups = find_file_groups(self._selection.candidates, label_options, self._file_reader)
        self._used_paths: set[Path] = set()
        self._fitted_ensembles: list[CandidateInfo] = []

    def read_labels(self) -> LabelTable:
        options, selection = self._label_options, self._selection
        names = derive_candidate_names([(group, "") for group in self._groups])
        matches = self.exclusion.find_matches(list(map(CandidateInfo, names, self._groups)))
        excluded = {self._groups[index] for indices in matches.values() for index in indices}
        groups = sorted(
            self._groups,
            key=lambda group: (
                group in excluded,
                group[0] in selection.uncertain_files,
                group[0] in selection.auxiliary_files,
                not is_named_as_predictions(group[0]),
            ),
        )
        needs_labels = self._y is None and not options.path
        if (
            self._y is None
            and options.path
            and (path := Path(options.path)) in selection.candidates
            and is_named_as_predictions(path)
        ):
            groups, needs_labels = [(path,)], True  # It is read as if no labels file were given.
        first, origin = _open_first_candidate(groups, options, needs_labels, self._file_reader)
        label_data = first
        if self._y is not None:
            label_data, origin = self._y, "y"
        elif options.path and not needs_labels:
            origin = options.path
            row_count = len(first) if isinstance(first, Table) or (first is not None and first.ndim) else None
            label_data = self._file_reader.read_file(Path(origin), verbatim=True, rows=row_count)
        assert label_data is not None
        return self._read_label_table(label_data, origin, first)

    def read_candidates(self, label_table: LabelTable) -> list[AlignedCandidate]:
        parsed = parse_candidates(self._groups, label_table, self._conversions, self._file_reader)
        related, self._fitted_ensembles = select_related_candidates(parsed, self._selection, label_table)
        candidates = rename_after_paths(related)
        self._used_paths = {path for aligned in candidates for path in aligned.candidate.files}
        index_by_path = {path: index for index, path in enumerate(self._selection.candidates)}
        return sorted(
            candidates, key=lambda aligned: (index_by_path[aligned.candidate.files[0]], aligned.candidate.name)
        )

    def _open_candidate(self, candidate: CandidateInfo, label_table: LabelTable) -> TableOrArray:
        return open_file_group(candidate.files, self._file_reader, verbatim=True, label_table=label_table)

    def attach_input_files(self, dataset: Dataset) -> Dataset:
        selection, labels_path = self._selection, self._label_options.path
        ensemble_paths = [path for info in self._fitted_ensembles for path in info.files]
        ensembles = [info.files[0] / info.part for info in self._fitted_ensembles]
        listed_paths = {*self._used_paths, *ensemble_paths}
        excluded_files = {
            **selection.excluded_files,
            "an AutoML tool's ensemble, fitted to these labels": ensembles,
            "no predictions for these rows": [
                path for path in selection.candidates if path not in listed_paths and str(path) != labels_path
            ],
        }
        option_paths = [Path(path) for path in (labels_path, self.submission.sample) if path]
        return replace(
            dataset,
            notes=(*dataset.notes, *_describe_excluded_files(excluded_files, selection)),
            inputs=tuple(dict.fromkeys([*selection.candidates, *selection.test_files, *option_paths])),
        )

    def attach_test_rows(self, inspection: Inspection, dataset: Dataset) -> Inspection:
        template_path, file_reader = self.submission.sample, self._file_reader
        template = read_submission_template(Path(template_path), dataset.layout, file_reader) if template_path else None
        paths = [path for path in self._selection.test_files if path not in self._used_paths or path.suffix == ".npz"]
        if not paths:
            if template_path:
                raise InputError(
                    f"{template_path} is a sample submission, but there are no test predictions to fill it with. "
                    f"Give them with {format_option('test')}."
                )
            return inspection
        test_reader = InferenceFileReader(paths, dataset.layout, template, file_reader)
        unpaired = [name for name in dataset.pool.names if not test_reader.get_files(name)]
        if len(unpaired) == len(dataset.pool):
            test_reader.read_members(unpaired[:1])  # Raises the error that explains the pairing.
        note = f"Test predictions are paired by name with {pluralize(len(dataset.pool) - len(unpaired), 'candidate')}"
        note += f"; there are none for {format_list(unpaired)}." if unpaired else "."
        read_test = partial(_read_test_rows, test_reader, dataset, self._value_options.confirm_alignment)
        return replace(
            inspection,
            candidates=tuple(
                replace(info, test_files=test_reader.get_files(info.name)) for info in inspection.candidates
            ),
            dataset=replace(dataset, test=read_test, notes=(*dataset.notes, note)),
        )


def inspect_files(
    file_options: FileOptions,
    options: LabelOptions,
    submission: SubmissionOptions,
    requirements: MetricRequirements | None,
    y: TableOrArray | None = None,
    metadata: Mapping[str, TableOrArray] | None = None,
) -> Inspection:
    """Load the prediction files, and return all errors instead of raising the first.

    `y` and `metadata` (weights, groups, folds and times) replace the columns of a labels file.
    """
    if options.path:
        options = options.model_copy(update={"path": os.path.normpath(options.path)})
    try:
        return load_pool(_FilePoolReader(file_options, options, submission, requirements, y, metadata or {}))
    except InputError as error:
        return Inspection((), (str(error),), None)
