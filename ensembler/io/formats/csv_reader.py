"""Reads delimited text as a `Table`. CleverCSV detects the delimiter and Polars parses."""

import codecs
import csv
import io
import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

import polars as pl

from ensembler.errors import InputError
from ensembler.io.formats import csv_free_text, limits, name_keywords
from ensembler.io.formats.compression import read_text_bytes
from ensembler.io.formats.csv_dialect import detect_delimiter, escape_literal_quotes
from ensembler.io.formats.csv_header import HeaderInfo, detect_header, is_number
from ensembler.io.formats.table import Table

_PREVIEW_ROW_COUNT = 60
_TOTAL_LABELS = ("total", "totals", "grand total", "sum")
_TOTAL_RELATIVE_TOLERANCE = 1e-3


@dataclass(frozen=True)
class _CsvDialect:
    """Parser settings shared by the files that start with `preamble`."""

    separator: str
    newline: str
    preamble: bytes
    """The bytes before the first data row."""
    names: tuple[str, ...] | None
    width: int
    float_columns: tuple[int, ...]
    alternative: "_CsvDialect | None" = None
    """The opposite interpretation of a first row that could be either a header or data."""
    keeps_blank_rows: bool = False
    """Whether a blank row before the last other row is a row of missing values."""


def _read_preview_rows(path: Path, data: bytes, separator: str) -> tuple[list[list[str]], list[int]]:
    """Return the leading non-blank rows, and their byte offsets followed by the end offset."""
    bytes_read = [0]

    def count_line_bytes(line: str) -> str:
        bytes_read[0] += len(line.encode())
        return line.removeprefix("\ufeff")

    lines = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8", newline="")
    rows, offsets, row_offset = [], [], 0
    for row in csv.reader(map(count_line_bytes, lines), delimiter=separator, skipinitialspace=True):
        limits.check_limit(limits.MAX_COLUMNS, len(row), "columns", path)
        if any(cells := [cell.strip() for cell in row]):
            rows.append(cells)
            offsets.append(row_offset)
        row_offset = bytes_read[0]
        if len(rows) == _PREVIEW_ROW_COUNT:
            break
    return rows, [*offsets, row_offset]


def _drop_blank_rows(frame: pl.DataFrame, names: tuple[str, ...] | None) -> pl.DataFrame:
    """Drop blank rows, and the repeated headers of concatenated files."""
    cells = [
        pl.nth(column_index).cast(pl.String).str.strip_chars().fill_null("") for column_index in range(frame.width)
    ]
    if not frame.select(cells[0].is_in(["", *(names or ())[:1]]).any()).item():
        return frame
    is_dropped = pl.all_horizontal(cell == "" for cell in cells)
    if names and not all(is_number(name) or not name for name in names):
        is_dropped |= pl.all_horizontal(cell == name for cell, name in zip(cells, names, strict=False))
    return frame.filter(~is_dropped)


class CsvReader:
    """Reads text tables, detecting the dialect once for all files with the same header."""

    def __init__(self) -> None:
        self._dialects: dict[bytes, _CsvDialect] = {}
        self._size_errors: dict[Path, str] = {}

    def _read_bytes(self, path: Path) -> bytes:
        """Size errors are cached: a run opens a file several times, and measuring a large gzip file takes seconds."""
        if path in self._size_errors:
            raise InputError(self._size_errors[path])
        try:
            data = read_text_bytes(path)
        except InputError as error:
            self._size_errors[path] = str(error)
            raise
        if data.startswith(b"version https://git-lfs"):
            raise InputError(f"{path} is a Git LFS pointer. Fetch the file itself with `git lfs pull`.")
        return data

    def read_table(self, path: Path, *, verbatim: bool, rows: int | None) -> Table:
        """`verbatim` keeps every cell as text. `rows`, the expected row count, resolves an ambiguous header."""
        data = self._read_bytes(path)
        first_line = data[: data.find(b"\n") + 1]
        dialect = self._dialects.get(first_line)
        if dialect is None or not data.startswith(dialect.preamble):
            dialect = self._detect_dialect(path, data)
            if dialect.names and first_line:
                self._dialects[first_line] = dialect
        table = self._parse_table(path, data, dialect, verbatim)
        if dialect.alternative and rows is not None and rows == len(table) + (1 if dialect.names else -1):
            return self._parse_table(path, data, dialect.alternative, verbatim)
        return table

    def read_named_columns(self, path: Path, expected_names: Collection[str]) -> Table:
        """Read a table that has a header, with every cell as unchanged text.

        `expected_names` marks rows to predict. It identifies their header, and a row of empty cells is kept.
        """
        data = self._read_bytes(path).removeprefix(codecs.BOM_UTF8)

        def score_separator(separator: str) -> tuple[bool, bool, float, int]:
            return csv_free_text.score_delimiter(_read_preview_rows(path, data, separator)[0], expected_names)

        data = csv_free_text.normalize_quotes(data, separator := max(csv_free_text.DELIMITERS, key=score_separator))
        rows, offsets = _read_preview_rows(path, data, separator)
        if not rows:
            raise InputError(f"{path} is empty.")
        index = csv_free_text.find_named_header(rows, expected_names)
        if all(map(is_number, names := tuple(rows[index]))):
            raise InputError(f"{path} has no header. Add a first row with the names of the columns.")
        newline = "\n" if b"\n" in data[: offsets[index + 1]] or b"\r" not in data else "\r"
        preamble = data[: csv_free_text.find_row_end(data, offsets[index], newline)]
        has_empty_cells = len(names) == 1 or (newline + separator * (len(names) - 1)).encode() in data
        dialect = _CsvDialect(
            separator, newline, preamble, names, len(names), (), None, bool(expected_names) and has_empty_cells
        )
        return self._parse_table(path, data, dialect, verbatim=True)

    def _detect_dialect(self, path: Path, data: bytes) -> _CsvDialect:
        separator = detect_delimiter(data)
        rows, offsets = _read_preview_rows(path, data, separator)
        if not rows:
            raise InputError(f"{path} is empty.")
        newline = "\n" if b"\n" in data[: offsets[-1]] or b"\r" not in data else "\r"

        def build_dialect(header: HeaderInfo) -> _CsvDialect:
            names = None if header.header_row is None else tuple(rows[header.header_row])
            if names and header.float_columns and len(names) == header.width - 1:
                names = ("", *names)  # R gives no name to the column of row names.
            preamble = data[: offsets[header.data_row]]
            width = max(header.width, len(names or ()))
            id_columns = {
                column_index for column_index, name in enumerate(names or ()) if name_keywords.is_id(name)
            }  # `8.1` is not `8.10`.
            float_columns = tuple(
                column_index for column_index in header.float_columns if column_index not in id_columns
            )
            return _CsvDialect(separator, newline, preamble, names, width, float_columns)

        header = detect_header(rows)
        if not header.is_ambiguous:
            return build_dialect(header)
        if header.header_row is None:
            alternative = replace(header, header_row=header.data_row, data_row=header.data_row + 1)
        else:
            alternative = replace(header, header_row=None, data_row=header.header_row)
        return replace(build_dialect(header), alternative=build_dialect(alternative))

    def _parse_table(self, path: Path, data: bytes, dialect: _CsvDialect, verbatim: bool) -> Table:
        # Polars takes the column count from the first line, and the first data row may be shorter than the others.
        column_names = [f"column_{index}" for index in range(dialect.width)]
        header_line = (dialect.separator.join(column_names) + dialect.newline).encode()
        data_offset = len(dialect.preamble) or (len(codecs.BOM_UTF8) if data.startswith(codecs.BOM_UTF8) else 0)
        content = escape_literal_quotes(
            header_line + memoryview(data)[data_offset:], dialect.separator, dialect.newline
        )

        def parse_content(float_columns: tuple[int, ...]) -> pl.DataFrame:
            schema = dict.fromkeys(column_names, pl.String) | {
                column_names[index]: pl.Float64 for index in float_columns
            }
            return pl.read_csv(content, separator=dialect.separator, eol_char=dialect.newline, schema=schema)

        if len(data) == len(dialect.preamble):
            raise InputError(f"{path} has a header and no rows.")
        frame = None
        if dialect.float_columns and not verbatim:
            try:
                frame = parse_content(dialect.float_columns)
            except pl.exceptions.ComputeError:
                frame = None  # Other number formats are read as text and converted later.
        if frame is None or frame.to_series(dialect.float_columns[-1]).has_nulls():
            frame = parse_content(())
            # In a single column, pandas writes a missing value as "", which is not a blank row.
            if dialect.keeps_blank_rows:
                is_filled = frame.select(pl.any_horizontal(pl.all().is_not_null())).to_series()
                frame = frame.head(len(is_filled) - (is_filled.reverse().arg_max() or 0))
            elif dialect.width > 1 or b'""' not in data:
                frame = _drop_blank_rows(frame, dialect.names)
        if frame.is_empty():
            raise InputError(f"{path} has a header and no rows.")
        table = _build_csv_table(path, frame, dialect)
        _check_total_row(table)
        return table


def _check_total_row(table: Table) -> None:
    """Raise `InputError` if the last row is labeled as a total and holds the sum of a column."""
    if not table.columns or len(table) < 3:
        return
    last_cells = (column[-1] for column in table.columns if column.dtype == pl.String)
    if not any(cell and cell.strip(" :").lower() in _TOTAL_LABELS for cell in last_cells):
        return
    for index, name in enumerate(table.names):
        if table.is_nested(index):
            continue
        values = table.read_text(index).str.strip_chars().str.replace(",", ".", literal=True).cast(float, strict=False)
        if values[-1] and math.isclose(values[-1], values[:-1].sum(), rel_tol=_TOTAL_RELATIVE_TOLERANCE):
            raise InputError(f"{table.origin}: row {len(table):,} is the total of column {name!r}. Remove that row.")


def _parse_list_cells(column: pl.Series, name: str) -> pl.Series:
    """Convert predictions or embeddings with cells like `[0.2, 0.8]` to a list column."""
    if (
        column.dtype != pl.String
        or not name_keywords.has_word(name, name_keywords.PREDICTION | name_keywords.EMBEDDING)
        or not (column[0] or "").startswith("[")
    ):
        return column
    return column.str.extract_all(r"[^\[\],\s]+").cast(pl.List(pl.Float64), strict=False)


def _build_csv_table(path: Path, frame: pl.DataFrame, dialect: _CsvDialect) -> Table:
    header = dialect.names
    names: list[str] = []
    columns = []
    for column_index, column in enumerate(frame.iter_columns()):
        name = header[column_index] if header and column_index < len(header) else ""
        if not name and column.null_count() == len(column):
            continue
        if header and column_index >= len(header):
            raise InputError(
                f"{path} has {len(header)} names in its header but {frame.width} cells in its rows. "
                "If its numbers have decimal commas, save it with another separator."
            )
        names.append(name if header else str(len(names) + 1))
        columns.append(_parse_list_cells(column, name))
    return Table(
        str(path), tuple(names), columns, has_header=header is not None, has_decimal_comma=dialect.separator == ";"
    )
