"""Detection of the header row and the first data row of a text table."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from ensembler.io.formats import name_keywords
from ensembler.io.formats.table import MISSING_TOKENS

_NUMBER_PATTERN = re.compile(r"(?i)[+\-\N{MINUS SIGN}]?((\d+([.,\s]\d{3})*[.,]?\d*|[.,]\d+)(e[+-]?\d+)?|inf|nan)")
_COLUMN_WORDS = name_keywords.ID | name_keywords.LABEL | name_keywords.PREDICTION
_INTEGER_PATTERN = re.compile(r"[+-]?\d+([.,]0*)?")
_MAX_TEXT_HEADER_ROWS = 10
MAX_HEADER_ROWS = 20
"""Leading rows that are searched for a header with a known column name."""

CsvRow = Sequence[str]


@dataclass(frozen=True)
class HeaderInfo:
    """Row indices do not count blank rows."""

    header_row: int | None
    data_row: int
    width: int
    float_columns: tuple[int, ...]
    """The columns that hold numbers with a fractional part."""
    is_ambiguous: bool = False
    """Whether the first row could be either a header or data."""


def is_number(cell: str) -> bool:
    return _NUMBER_PATTERN.fullmatch(cell) is not None


def get_filled_width(row: CsvRow) -> int:
    return max((index + 1 for index, cell in enumerate(row) if cell), default=0)


def _can_be_header(row: CsvRow, columns: Sequence[int]) -> bool:
    """Return whether the numbers could be column names: distinct integers, or the single 0 that pandas writes."""
    cells = [row[index] for index in columns]
    if len(cells) == 1:
        return cells == ["0"]
    are_integers = all(_INTEGER_PATTERN.fullmatch(cell) for cell in cells)
    return are_integers and len(set(cells)) == len(cells) > 1


def _detect_text_header(rows: Sequence[CsvRow], width: int, filled_width: int) -> HeaderInfo:
    """Without numeric columns, the header is the first full row, unless its last cell repeats like a label."""
    full_rows = [index for index, row in enumerate(rows) if get_filled_width(row) >= filled_width]
    keyword_rows = (
        index
        for index in full_rows[:_MAX_TEXT_HEADER_ROWS]
        if any(name_keywords.has_only_words(cell, name_keywords.ID | name_keywords.LABEL) for cell in rows[index])
    )
    header_row = next(keyword_rows, full_rows[0])
    last_cell = rows[header_row][filled_width - 1]
    if rows[header_row] not in rows[header_row + 1 :] or filled_width == 1:
        is_repeated = any(row[filled_width - 1 : filled_width] == [last_cell] for row in rows[header_row + 1 :])
        if is_repeated:
            return HeaderInfo(None, header_row, width, (), is_ambiguous=True)
    return HeaderInfo(
        header_row,
        header_row + 1,
        width,
        (),
        is_ambiguous=not name_keywords.has_only_words(last_cell, name_keywords.ID | name_keywords.LABEL),
    )


def _find_header_row(
    rows: Sequence[CsvRow], first_numeric_row: int, numeric_columns: Sequence[int], width: int
) -> int | None:
    """Return the index of the row that has text in `numeric_columns`.

    A title can contain a number and data can start with missing values, so a known column name takes precedence.
    """
    text_rows = [
        index
        for index, row in enumerate(rows[: max(first_numeric_row, min(len(rows) // 2 + 1, MAX_HEADER_ROWS))])
        if len(row) >= width
        and all(row[column].lower() not in MISSING_TOKENS and not is_number(row[column]) for column in numeric_columns)
    ]
    if keyword_rows := [
        index for index in text_rows if any(name_keywords.has_only_words(cell, _COLUMN_WORDS) for cell in rows[index])
    ]:
        return rows.index(rows[keyword_rows[-1]])
    for index in reversed(range(first_numeric_row)):
        row = rows[index]
        is_missing_data = len(row) >= width and all(row[column].lower() in MISSING_TOKENS for column in numeric_columns)
        if not is_missing_data and (width == 1 or get_filled_width(row) > 1):
            return index
    return None


def detect_header(rows: Sequence[CsvRow]) -> HeaderInfo:
    """Locate the header among a table's leading `rows`, whose cells are stripped.

    The data start at the first row that has numbers in the numeric columns. The preceding row is the header, and
    any earlier row is a title.
    """
    data_rows = rows[len(rows) // 2 :]
    width = Counter(map(len, data_rows)).most_common(1)[0][0]
    data_rows = [row for row in data_rows if len(row) == width]
    column_cells = [
        [row[index] for row in data_rows if row[index].lower() not in MISSING_TOKENS] for index in range(width)
    ]
    numeric_columns = [
        index for index, cells in enumerate(column_cells) if cells and 2 * sum(map(is_number, cells)) > len(cells)
    ]
    if not numeric_columns:
        return _detect_text_header(rows, width, max(map(get_filled_width, data_rows)))
    float_columns = tuple(
        index for index in numeric_columns if not all(_INTEGER_PATTERN.fullmatch(cell) for cell in column_cells[index])
    )

    def is_data_row(row: CsvRow) -> bool:
        cells = [row[index] for index in numeric_columns if index < len(row)]
        return len(row) >= width and any(map(is_number, cells))

    first_numeric_row = next(index for index, row in enumerate(rows) if is_data_row(row))
    first_row = rows[first_numeric_row]
    number_columns = [index for index in float_columns or numeric_columns if is_number(first_row[index])]
    header_row = _find_header_row(rows, first_numeric_row, numeric_columns, width)
    if header_row is not None and not (
        len(rows[header_row]) < width and float_columns and _can_be_header(first_row, number_columns)
    ):
        return HeaderInfo(header_row, header_row + 1, width, float_columns)
    has_text = any(
        not is_number(first_row[index]) and first_row[index].lower() not in MISSING_TOKENS for index in numeric_columns
    )
    if has_text or (
        width > 1
        and (not first_row[0] or any(name_keywords.has_only_words(cell, name_keywords.ID) for cell in first_row))
    ):
        return HeaderInfo(first_numeric_row, first_numeric_row + 1, width, float_columns)
    if not _can_be_header(first_row, number_columns):
        return HeaderInfo(None, first_numeric_row, width, float_columns)
    # Two probabilities may be 0 and 1, but a program that writes "0.25" usually writes them as "0.0" and "1.0".
    if float_columns and (len(number_columns) > 2 or all(first_row[index].isdigit() for index in number_columns)):
        return HeaderInfo(first_numeric_row, first_numeric_row + 1, width, float_columns, is_ambiguous=True)
    return HeaderInfo(None, first_numeric_row, width, float_columns, is_ambiguous=True)
