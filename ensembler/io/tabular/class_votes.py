"""Candidates that hold predicted classes. Each becomes a vote: 1 for that class and 0 for the others."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice

import numpy as np

from ensembler.data.layout import Layout
from ensembler.data.pool import Array
from ensembler.errors import InputError
from ensembler.io.formats import name_keywords
from ensembler.io.formats.table import MISSING_TOKENS, Table
from ensembler.io.tabular.label_encoding import find_class_index, parse_number
from ensembler.utils.messages import format_list

VOTE_RULE = "predicted_class"
_SAMPLE_SIZE = 200


def has_class_values(cells: Iterable[object], layout: Layout) -> bool:
    """Whether the leading `cells` are classes, and could not be read as probabilities of the positive class."""
    counts = Counter(str(cell).strip() for cell in islice(cells, _SAMPLE_SIZE))
    names = [name for name in counts if name in layout.classes or name.lower() not in MISSING_TOKENS]
    if layout.task == "binary" and all(not name.isalpha() and parse_number(name) in (0, 1) for name in names):
        return False
    unknown = [name for name in names if find_class_index(name, layout.classes) is None]
    # A few unknown names are misspelled classes, which `encode_votes` reports.
    is_mostly_known = 2 * sum(map(counts.__getitem__, unknown)) < sum(map(counts.__getitem__, names))
    return is_mostly_known and all(parse_number(name) is None for name in unknown)


def find_vote_columns(table: Table, columns: Sequence[int], layout: Layout) -> list[int]:
    """Return the `columns` of predicted classes: those named so, or else the only column, or with `wide` all."""
    if layout.task not in ("binary", "multiclass"):
        return []
    matches = [
        index
        for index in columns
        if not table.is_nested(index) and has_class_values(table.columns[index].head(_SAMPLE_SIZE).to_list(), layout)
    ]
    if layout.wide or len(columns) == 1:
        return matches
    return [index for index in matches if name_keywords.has_word(table.names[index], name_keywords.PREDICTION)]


def encode_votes(cells: Array, origin: str, layout: Layout) -> Array:
    """Return indicators in the pool's shape. A missing cell gives a row of NaN."""
    names, codes = np.unique(cells.astype(str), return_inverse=True)
    votes = np.zeros((len(names), len(layout.classes)), np.float32)
    for row, name in enumerate(names.tolist()):
        is_missing = name == "None" and name not in layout.classes
        if not is_missing and (index := find_class_index(name.strip(), layout.classes)) is not None:
            votes[row, index] = 1
        elif name.strip().lower() in MISSING_TOKENS:
            votes[row] = np.nan
        else:
            raise InputError(
                f"{origin} predicts {name!r}, which is not among the classes {format_list(layout.classes, 20)}."
            )
    return (votes[:, 1] if layout.task == "binary" else votes)[codes]
