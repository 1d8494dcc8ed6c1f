"""Extracts the feature matrices of one array, frame or file, and validates their values."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ensembler.data.layout import Layout
from ensembler.data.options import as_tuple
from ensembler.data.pool import Array
from ensembler.errors import InputError
from ensembler.io.alignment.id_columns import KeyColumns, find_key
from ensembler.io.alignment.row_source import RowSource
from ensembler.io.embeddings.centering import center_features
from ensembler.io.formats import name_keywords
from ensembler.io.formats.table import Table, TableOrArray
from ensembler.io.tabular.label_encoding import format_rows
from ensembler.io.tabular.split_columns import is_split_column_name
from ensembler.utils.messages import format_list

ROW_METADATA_WORDS = (
    name_keywords.LABEL
    | name_keywords.ID
    | name_keywords.FOLD
    | name_keywords.WEIGHT
    | {"group", "groups", "time", "times"}
)
"""Words for a column or a file that describes the rows, and so holds no features."""
_ID_WORDS = name_keywords.ID - {"key"}
_MAX_MAGNITUDE = 1e18
"""The square of anything larger would not fit in float32."""


@dataclass(frozen=True)
class FeatureMatrix:
    """One candidate's unconverted features."""

    origin: str
    values: Array
    row_source: RowSource
    part: str = ""
    """Its name in a table or an archive."""
    unused_columns: tuple[str, ...] = ()
    """The columns that are neither its id nor features."""
    feature_names: tuple[str, ...] = ()
    """Its columns' names, if each feature has one."""
    file: Path | None = None

    def __post_init__(self) -> None:
        if self.values.ndim != 2 or not self.values.size:
            raise InputError(f"{self.origin} has the shape {self.values.shape}, but embeddings are (rows, width).")
        if self.values.dtype.kind not in "biuf":
            raise InputError(f"{self.origin} must hold real numbers, but its type is {self.values.dtype}.")

    def select_features(self, names: Sequence[str]) -> FeatureMatrix:
        """The matrix with only these columns, in this order. The others become `unused_columns`."""
        if tuple(names) == self.feature_names:
            return self
        if not names:
            raise InputError(f"{self.origin} has no column of features besides {format_list(self.feature_names)}.")
        indices = {name: index for index, name in enumerate(self.feature_names)}
        values = self.values[:, [indices.pop(name) for name in names]]
        return replace(self, values=values, feature_names=tuple(names), unused_columns=(*self.unused_columns, *indices))

    def match_features(self, names: tuple[str, ...], width: int) -> FeatureMatrix:
        """The matrix with the columns that its member had in training: `width` of them, with `names` if any."""
        required = [name for name in self.feature_names if not is_metadata_name(name)]
        if not (names and self.feature_names):
            return self.select_features(required) if required and self.values.shape[1] != width else self
        if mismatched := sorted((set(names) - set(self.feature_names)) | (set(required) - set(names))):
            raise InputError(
                f"{self.origin} has other features than in training: only one has {format_list(mismatched)}."
            )
        return self.select_features(names)

    def to_float32(self, offsets: Mapping[int, float]) -> Array:
        """Return the values minus `offsets`, as finite, C-ordered float32. They are copied only if necessary."""
        with np.errstate(all="ignore"):
            values = np.ascontiguousarray(center_features(self.values, offsets), np.float32)
            # A small sum of squares proves every term small, in one pass that allocates nothing.
            if (
                not np.vdot(values, values) < _MAX_MAGNITUDE**2
                and (is_invalid := ~(abs(values) < _MAX_MAGNITUDE)).any()
            ):
                cause = "values too large for float32" if np.isfinite(self.values).all() else "NaN or infinity"
                raise InputError(f"{self.origin} has {cause} in {format_rows(is_invalid)}.")
        return values


def is_metadata_name(name: str) -> bool:
    """Whether a column with this name may describe the rows. Its values decide whether it does."""
    is_label_output = name_keywords.has_word(name, name_keywords.LABEL) and name_keywords.has_only_words(
        name, name_keywords.LABEL | name_keywords.ROLE
    )
    return (
        name_keywords.is_id(name)
        or name_keywords.is_label(name)
        or name_keywords.has_only_words(name, ROW_METADATA_WORDS)
        or is_label_output
    )


def _is_feature(table: Table, index: int) -> bool:
    """Numbers are features, except row numbers and integer codes named like an id, a fold or a group."""
    name, kind = table.names[index], table.infer_kind(index)
    if table.is_nested(index):  # A matrix named `y_train` holds the labels, perhaps smoothed.
        return kind != "text" and not is_metadata_name(name)
    if kind != "whole":
        return kind == "fraction"
    is_row_number = name_keywords.is_index(name) and table.columns[index].n_unique() == len(table)
    return not (
        is_row_number
        or (name_keywords.is_id(name) and name_keywords.has_word(name, _ID_WORDS))
        or is_split_column_name(name)
    )


def _find_embedding_key(
    table: Table, layout: Layout, reference: RowSource | None, excluded_indices: set[int], is_inference: bool
) -> KeyColumns:
    float_indices = {
        index
        for index, column in enumerate(table.columns)
        if column.dtype.is_float()
        and (not name_keywords.is_id(table.names[index]) or table.infer_kind(index) == "fraction")
    }
    known_keys = [as_tuple(layout.id), reference.get_column_names(reference.key) if reference and is_inference else ()]
    key = find_key(
        table, known_keys, reference.id_index if reference else None, excluded_indices | float_indices, new=is_inference
    )
    return (
        key
        or tuple(
            index
            for index, name in enumerate(table.names)
            if name_keywords.is_index(name) and table.infer_kind(index) == "text"
        )[:1]
    )


def _read_list_column(table: Table, index: int) -> Array:
    """Lists of one length are read without making a Python object of each number."""
    column = table.columns[index]
    if not hasattr(column.dtype, "size") and (lengths := column.list.len()).n_unique() == 1 and lengths[0]:
        return column.list.to_array(lengths[0]).to_numpy()
    return table.read_numbers(index)


def _stack_feature_columns(table: Table, features: list[int]) -> Array:
    if not features:
        raise InputError(f"{table.origin} has no column of features among {table.format_columns()}.")
    if len({table.names[index] for index in features}) < len(features):
        raise InputError(f"{table.origin} has two columns with one name, so the order of its features is unknown.")
    return np.stack([table.read_numbers(index) for index in features], axis=1)


def extract_matrices(
    data: TableOrArray, origin: str, layout: Layout, reference: RowSource | None, is_inference: bool
) -> Iterator[FeatureMatrix]:
    """Each column of lists is a candidate. A table without any is one candidate, with a column per feature."""
    if not isinstance(data, Table):
        yield FeatureMatrix(origin, data, RowSource(origin, len(data) if data.ndim else 0))
        return
    targets = {index for name in layout.target if (index := data.find_column(name)) is not None}
    ignored = {index for name in layout.ignored if (index := data.find_column(name)) is not None}
    key = _find_embedding_key(data, layout, reference, targets | ignored, is_inference)
    # A column of the key is a feature only if it was one in training, where the key was inferred.
    training_features = {name for names in layout.features.values() for name in names}
    remaining = [
        index
        for index, name in enumerate(data.names)
        if index not in data.index_columns and (index not in key or name in training_features)
    ]
    excluded = ignored | (targets if layout.own_labels else set())
    features = [
        index
        for index in remaining
        if data.names[index] in training_features or (index not in excluded and _is_feature(data, index))
    ]
    features = [data.require_column(name, "pred") for name in layout.pred] or features
    nested = [index for index in features if data.is_nested(index)]
    unused = tuple(data.names[index] for index in sorted(set(remaining) - set(nested or features)))
    # Two models' numbered features share names, so those do not describe a row.
    numbered = (index for index in features if data.names[index][-1:].isdigit() or data.infer_kind(index) == "fraction")
    value_columns = frozenset({*targets, *numbered})
    row_source = RowSource(origin, len(data), data, key, value_columns, frozenset(features))
    if not nested:
        names = tuple(data.names[index] for index in features if data.has_header)
        yield FeatureMatrix(origin, _stack_feature_columns(data, features), row_source, "", unused, names)
    for index in nested:
        name = data.names[index]
        yield FeatureMatrix(
            f"{origin}: {name!r}" if len(nested) > 1 else origin,
            _read_list_column(data, index),
            row_source,
            name,
            unused,
        )


def require_single_matrix(matrices: list[FeatureMatrix], origin: str) -> FeatureMatrix:
    if len(matrices) > 1:
        raise InputError(f"{origin} holds {len(matrices)} sets of embeddings. Give each under its own name.")
    return matrices[0]
