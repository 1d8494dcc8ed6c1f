"""Multilabel targets in one column of text, such as `red|blue` or `3 17`."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from ensembler.data.pool import Array
from ensembler.io.formats import limits
from ensembler.io.formats.table import Table, TableOrArray
from ensembler.io.tabular.class_column_rules import find_class_groups

_SEPARATORS = ("|", ";", ",", " ")
_MIN_MATCHED_FRACTION = 0.6
"""If a candidate has columns for this fraction of the tags, the others are reported as missing columns."""


def _split_tags(cell: str, separator: str) -> list[str]:
    return [tag for part in cell.split(separator) if (tag := part.strip())]


def _has_columns_for(candidate: TableOrArray | None, names: tuple[str, ...], min_fraction: float = 1.0) -> bool:
    if not isinstance(candidate, Table):
        return candidate is not None and (
            candidate.shape[1:] == (len(names),) or candidate.shape[::2] == (len(names), 2)
        )
    columns = range(len(candidate.names))
    if not candidate.has_header:
        return sum(candidate.infer_kind(index) == "fraction" for index in columns) == len(names)
    return any(
        len(group.matched_columns) >= min_fraction * len(names)
        for group in find_class_groups(candidate, columns, names)
    )


def find_tags(
    cells: Sequence[str], first_candidate: TableOrArray | None, is_multilabel: bool
) -> tuple[str, tuple[str, ...]] | None:
    """Return the separator and the sorted tags in the distinct `cells`, or None if each cell is one class.

    Unless `is_multilabel`, `first_candidate` must have a column for each tag, and not for each cell.
    """
    for separator in (separator for separator in _SEPARATORS if any(separator in cell for cell in cells)):
        counts = Counter(tag for cell in cells for tag in _split_tags(cell, separator))
        if not 1 < len(counts) <= limits.MAX_CLASSES:
            continue
        tags = tuple(sorted(counts, key=int if all(map(str.isdecimal, counts)) else str))
        if is_multilabel or (
            max(counts.values()) > 1
            and _has_columns_for(first_candidate, tags, 1.0 if separator == " " else _MIN_MATCHED_FRACTION)
            and not _has_columns_for(first_candidate, tuple(filter(None, cells)))
        ):
            return separator, tags
    return None


def encode_tags(cells: Array, separator: str, tags: Sequence[str]) -> Array:
    """Return the indicators `(rows, tags)` of the text `cells`."""
    distinct, codes = np.unique(cells, return_inverse=True)
    indicators = np.array([np.isin(tags, _split_tags(cell, separator)) for cell in distinct.tolist()], np.int32)
    return indicators[codes]


def join_tags(indicators: Array, separator: str, tags: Sequence[str]) -> Array:
    """The inverse of `encode_tags`."""
    names = np.array(tags)
    return np.array([separator.join(names[row]) for row in indicators.astype(bool)])
