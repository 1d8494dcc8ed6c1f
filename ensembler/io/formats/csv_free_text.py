"""The header and the quotes of a table that has named columns, and whose cells may hold any text.

The cells of free text say nothing about the dialect, so only the row lengths and known column names are used.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Collection, Sequence

from ensembler.io.formats.csv_dialect import NO_DELIMITER
from ensembler.io.formats.csv_header import MAX_HEADER_ROWS, CsvRow, get_filled_width
from ensembler.io.formats.name_keywords import normalize_name

DELIMITERS = (NO_DELIMITER, ",", ";", "\t", "|")
_MIN_FULL_ROW_FRACTION = 0.5


def _find_row_with_name(rows: Sequence[CsvRow], names: Collection[str]) -> int | None:
    normalized = set(map(normalize_name, names))
    matches = (index for index, row in enumerate(rows[:MAX_HEADER_ROWS]) if normalized & {*map(normalize_name, row)})
    return next(matches, None)


def find_named_header(rows: Sequence[CsvRow], expected_names: Collection[str]) -> int:
    """Return the index of the first row with one of `expected_names`, or else of the first that is not a title."""
    if (index := _find_row_with_name(rows, expected_names)) is not None:
        return index
    width = Counter(map(len, reversed(rows))).most_common(1)[0][0]
    filled_width = max(get_filled_width(row) for row in rows if len(row) == width)
    return next(index for index, row in enumerate(rows) if get_filled_width(row) >= filled_width)


def score_delimiter(rows: Sequence[CsvRow], expected_names: Collection[str]) -> tuple[bool, bool, float, int]:
    """Return a sort key for the delimiter that split a table's leading lines into `rows`. Higher is better."""
    if not rows:
        return False, False, 0, 0
    header_index = find_named_header(rows, expected_names)
    width = len(rows[header_index])
    full_fraction = sum(len(row) == width for row in rows) / len(rows)
    is_plausible = width > 1 and full_fraction >= _MIN_FULL_ROW_FRACTION
    has_name = _find_row_with_name(rows, expected_names) is not None
    return has_name, width > 1 and (has_name or is_plausible), full_fraction, width


def find_row_end(data: bytes, start: int, newline: str) -> int:
    """Return the offset after the row that begins at `start`, in `data` with standard quoting."""
    match = re.compile(f'(?:"[^"]*"|[^"{newline}])*+{newline}?'.encode()).match(data, start)
    assert match  # The pattern also matches an empty row.
    return match.end()


def _has_standard_quotes(data: bytes, delimiter: str) -> bool:
    """Whether each quote is part of a quoted cell, as in RFC 4180."""
    boundary = re.escape(delimiter) + r"\r\n"
    quoted_cell = rf'(?<![^{boundary}])"(?:[^"]++|"")*+"(?![^{boundary}])'
    return re.fullmatch(rf'(?:[^"]++|{quoted_cell})*+'.encode(), data) is not None


def normalize_quotes(data: bytes, delimiter: str) -> bytes:
    """Return `data` with standard quoting. Raise `csv.Error` if a quoted cell is not closed properly.

    Tab-separated text is often written without any quoting, so there such a quote is an ordinary character.
    """
    if _has_standard_quotes(data, delimiter):
        return data
    lines, output = io.StringIO(data.decode(), newline=""), io.StringIO()
    if delimiter == "\t":
        rows = csv.reader(lines, delimiter=delimiter, quoting=csv.QUOTE_NONE)
    else:
        rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=f'{delimiter} "'.encode() in data, strict=True)
    try:
        csv.writer(output, delimiter=delimiter).writerows(rows)
    except csv.Error as error:
        raise csv.Error(f"a quote before line {rows.line_num + 1:,} is not closed or doubled ({error})") from None
    return output.getvalue().encode()
