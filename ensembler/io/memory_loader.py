"""Loads in-memory candidates and labels. Plain arrays are not copied, and need no table library."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from os import PathLike, fspath
from pathlib import Path
from typing import Any

import numpy as np

from ensembler.data.options import FileOptions, LabelOptions, SubmissionOptions, ValueOptions
from ensembler.data.pool import Array, MetricRequirements, Pool
from ensembler.errors import InputError
from ensembler.io.dataset import CandidateInfo, Dataset
from ensembler.io.discovery.earlier_runs import get_held_out_path
from ensembler.io.formats.table import Table, TableOrArray
from ensembler.io.pool_loader import load_pool, rename_candidates, require_valid_dataset, update_layout
from ensembler.io.prediction_reader import PredictionReader
from ensembler.io.predictions import AlignedCandidate, read_aligned_candidates
from ensembler.io.tabular.label_loader import read_label_table
from ensembler.io.tabular.label_table import LabelTable
from ensembler.io.tabular.sample_metadata import COLUMN_FIELD_PREFIX, format_metadata_argument

_WIDE_FRAME_NAME = "the frame"
_MIN_THREADED_VALUES = 200_000
"""Candidates with this many values are checked on two threads. Smaller ones are bound by the GIL."""


def as_path_list(value: Any) -> list[str] | None:
    """Return `value` as a list of files, directories or globs, or None if it holds anything else."""
    items = [value] if isinstance(value, str | PathLike) else value
    if isinstance(items, list | tuple) and items and all(isinstance(item, str | PathLike) for item in items):
        return [fspath(Path(item).expanduser()) for item in items]
    return None


def is_frame(value: object) -> bool:
    libraries = {kind.__module__.partition(".")[0] for kind in type(value).__mro__}
    return not libraries.isdisjoint(("pandas", "polars")) and hasattr(value, "head")


def to_table_or_array(value: Any, origin: str, *, new: bool = False) -> TableOrArray:
    """Convert a frame, a series, a path or an array-like. `new` selects an archive's test arrays."""
    if type(value) is np.ndarray and value.dtype.kind in "biuf":
        return value
    if is_frame(value):
        from ensembler.io.formats.dataframes import as_table

        return as_table(value, origin)
    if isinstance(value, str | PathLike):
        from ensembler.io.formats.file_reader import FileReader

        return FileReader().read_file(Path(value), verbatim=True, new=new)
    try:
        array = np.asarray(value)
    except (ValueError, TypeError) as error:
        raise InputError(f"{origin} is not a rectangular array: {error}") from None
    if isinstance(value, np.ma.MaskedArray) and value.mask.any():
        return np.where(value.mask, np.nan, array)
    if array.dtype == object and array.ndim and all(isinstance(cell, float) for cell in array.flat):
        return array.astype(float)
    # JAX's bfloat16 is a type that NumPy stores but does not count as a number.
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def to_named_candidates(candidates: Any) -> dict[str, Any]:
    """Name the candidates by their dict keys, or by their indices in a list or a stacked array."""
    if isinstance(candidates, Mapping):
        named = {str(key): value for key, value in candidates.items()}
        if len(named) < len(candidates):
            raise InputError("Two keys of `candidates` are equal as strings. Give each candidate a unique name.")
        return named
    if hasattr(candidates, "__array__"):
        candidates = to_table_or_array(candidates, "The pool")
        if isinstance(candidates, Table) or candidates.ndim < 2:
            raise InputError("One array of candidates must have the shape (candidates, rows[, classes]).")
    if not hasattr(candidates, "__iter__"):
        raise InputError(f"Candidates must be a dict, a list or an array, not {type(candidates).__name__}.")
    return {str(index): value for index, value in enumerate(candidates)}


def _convert_metadata(field: str, value: Any) -> TableOrArray:
    data = to_table_or_array(value, format_metadata_argument(field))
    if (
        field == "time"
        and not isinstance(data, Table)
        and data.ndim == 1
        and any(isinstance(cell, str) for cell in data[:1])
    ):
        import polars as pl

        return Table("`times`", ("times",), [pl.Series(data.tolist(), strict=False)])  # Dates do not sort as text.
    return data


def _check_stacked(candidates: Any, row_count: int) -> None:
    shape: Sequence[int] = getattr(candidates, "shape", ())
    if len(shape) > 1 and shape[0] == row_count != shape[1]:
        raise InputError(
            f"The array of candidates has the shape {tuple(shape)}, with the {row_count:,} rows first. Give it as "
            "(candidates, rows[, classes]), or put a single candidate in a list. If it is "
            "(rows, candidates * classes), set wide=True."
        )


def collect_sample_metadata(
    weights: Any, groups: Any, folds: Any, times: Any, columns: Mapping[str, Any] | None = None
) -> dict[str, TableOrArray]:
    fields = {"weight": weights, "group": groups, "fold": folds, "time": times}
    fields |= {COLUMN_FIELD_PREFIX + name: values for name, values in ({} if columns is None else columns).items()}
    return {field: _convert_metadata(field, values) for field, values in fields.items() if values is not None}


def build_unchecked_dataset(
    candidates: Mapping[str, Array], y: Array, options: LabelOptions, requirements: MetricRequirements, **columns: Any
) -> Dataset:
    """Build a dataset from arrays that the caller has validated. Any finite values are accepted."""
    metadata = collect_sample_metadata(*map(columns.get, ("weights", "groups", "folds", "times", "columns")))
    label_table = read_label_table(y, "y", options, None, requirements, metadata=metadata)
    return Dataset(Pool(tuple(candidates), list(candidates.values())), label_table.labels, label_table.layout)


class _MemoryPoolReader(PredictionReader):
    is_from_files = False

    def __init__(
        self,
        candidates: Any,
        y: Any,
        label_options: LabelOptions,
        value_options: ValueOptions,
        submission: SubmissionOptions,
        requirements: MetricRequirements,
        metadata: Mapping[str, TableOrArray],
    ) -> None:
        super().__init__(label_options, value_options, submission, requirements, metadata)
        self._is_wide = is_frame(candidates) or value_options.wide
        self._candidates, self._y = candidates, y
        self._inputs = {_WIDE_FRAME_NAME: candidates} if self._is_wide else to_named_candidates(candidates)
        if not self._inputs:
            raise InputError("There are no candidates to blend.")
        self.has_names = is_frame(candidates) or isinstance(candidates, Mapping)

    def _format_origin(self, name: str) -> str:
        return name if self._is_wide else f"candidate {name!r}"

    def _open_input(self, name: str) -> TableOrArray:
        value = self._inputs[name]
        value = get_held_out_path(Path(value)) if isinstance(value, str | PathLike) else value
        return to_table_or_array(value, self._format_origin(name))

    def _open_candidate(self, candidate: CandidateInfo, label_table: LabelTable) -> TableOrArray:
        return self._open_input(
            _WIDE_FRAME_NAME if self._is_wide else candidate.name.removesuffix(f"/{candidate.part}")
        )

    def read_labels(self) -> LabelTable:
        options, first_name = self._label_options, min(self._inputs)
        first = None
        with suppress(InputError):  # It is reported with the other candidates' errors.
            first = self._open_input(first_name)
        label_data, origin = first, self._format_origin(first_name)
        if self._y is not None or options.path:
            source = options.path if self._y is None else self._y
            origin = str(source) if isinstance(source, str | PathLike) else "y"
            label_data = to_table_or_array(source, origin)
        if label_data is None:
            raise InputError(f"No labels were given, and {origin} cannot be read.")
        label_table = self._read_label_table(label_data, origin, first)
        if not self._is_wide or self._value_options.wide:
            return label_table
        stacked = self._find_stacked_rows(first, None if label_data is first else label_table.row_source)
        return update_layout(label_table, wide=not (stacked and stacked.model_columns))

    def _read_batch(self, names: Sequence[str], label_table: LabelTable) -> list[AlignedCandidate]:
        candidates = []
        for name in names:
            open_data, origin = partial(self._open_input, name), self._format_origin(name)
            candidates += read_aligned_candidates(
                open_data, origin, label_table, CandidateInfo(name), self._conversions
            )
        return candidates

    def read_candidates(self, label_table: LabelTable) -> list[AlignedCandidate]:
        labels, names = label_table.labels, list(self._inputs)
        if self._is_wide:
            candidates = self._read_batch(names, label_table)
            infos = [aligned.candidate for aligned in candidates]
            return rename_candidates(
                candidates, [info.part or "_".join(info.prediction_columns) or "0" for info in infos]
            )
        _check_stacked(self._candidates, len(labels))
        candidates = self._read_inputs(names, label_table)
        infos = [aligned.candidate for aligned in candidates]
        if not any(info.part for info in infos):
            return candidates
        return rename_candidates(candidates, [f"{info.name}/{info.part}" if info.part else info.name for info in infos])

    def _read_inputs(self, names: Sequence[str], label_table: LabelTable) -> list[AlignedCandidate]:
        labels = label_table.labels
        if labels.y.size * (len(labels.classes) if labels.task == "multiclass" else 1) < _MIN_THREADED_VALUES:
            return self._read_batch(names, label_table)
        with ThreadPoolExecutor(1) as executor:
            second_half = executor.submit(self._read_batch, names[len(names) // 2 :], label_table)
            return self._read_batch(names[: len(names) // 2], label_table) + second_half.result()

    def attach_input_files(self, dataset: Dataset) -> Dataset:
        inputs = (self._label_options.path, self._y, *self._inputs.values())
        return replace(dataset, inputs=tuple(Path(value) for value in inputs if isinstance(value, str | PathLike)))


def load_prediction_pool(
    candidates: Any,
    y: Any,
    options: LabelOptions,
    requirements: MetricRequirements,
    *,
    classes: Sequence[Any] | None = None,
    weights: Any = None,
    groups: Any = None,
    folds: Any = None,
    times: Any = None,
    columns: Mapping[str, Any] | None = None,
    submission: SubmissionOptions | None = None,
    **value_fields: Any,
) -> Dataset:
    """Candidates are a dict, a list, a stacked array, one wide or long frame, or paths.

    Without `y`, the labels come from `options.path` or from the candidates themselves. `classes` gives the
    order of columns that have no names. `value_fields` are the other fields of `ValueOptions`.
    """
    class_order = None if classes is None else tuple(str(name) for name in np.asarray(classes).tolist())
    metadata = collect_sample_metadata(weights, groups, folds, times, columns)
    value_options, submission = ValueOptions(classes=class_order, **value_fields), submission or SubmissionOptions()
    if paths := as_path_list(candidates):
        from ensembler.io import file_loader

        if isinstance(y, str | PathLike):
            options, y = options.model_copy(update={"path": fspath(Path(y).expanduser().absolute())}), None
        file_options = FileOptions.model_validate({**dict(value_options), "files": paths})
        labels = None if y is None else to_table_or_array(y, "y")
        return require_valid_dataset(
            file_loader.inspect_files(file_options, options, submission, requirements, labels, metadata)
        )
    if value_options.test or submission.sample:
        raise InputError("`test` and `sample_submission` require paths. For arrays, use `result.predict`.")
    if value_options.wide and not hasattr(candidates, "shape"):
        raise InputError("`wide` requires paths, one frame or one array.")
    reader = _MemoryPoolReader(candidates, y, options, value_options, submission, requirements, metadata)
    return require_valid_dataset(load_pool(reader))
