"""Delimiter detection and quote handling for delimited text.

CleverCSV alone splits single columns such as `big cat`, `0,25` and `[0.2, 0.8]`, and prefers the `|` of a tag list to
the delimiter. It therefore receives only the plausible delimiters, and a sample with enclosed cells masked.
"""

import csv
import io
import re
from itertools import islice

import numpy as np

from ensembler.io.formats.csv_header import is_number

NO_DELIMITER = "\x1f"
_SAMPLE_LINE_COUNT = 40
_SAMPLE_EDGE_LENGTH = 150
"""Characters kept from each end of a long line. Detection time is linear in the sample's length."""
_ENCLOSED_CELL = re.compile(r'"[^"]*"|\[[^\[\]]*\]')
"""A quoted cell or a list of numbers, whose content says nothing about the delimiter."""
_DECIMAL_COMMA_NUMBER = re.compile(r"[+-]?\d+(,\d+([eE][+-]?\d+)?)?")

csv.field_size_limit(2**31 - 1)  # The default of 131,072 characters rejects a document in an unused column.


def _list_delimiters(lines: list[str]) -> list[str]:
    """Return the delimiters that the input format allows for these lines.

    Spaces separate only numbers, and a comma is a decimal mark in a column of numbers under a single name.
    One that occurs in every line, including the header, excludes those that do not.
    """
    data_lines = lines[len(lines) // 2 :]
    delimiters = [";", "\t", "|"]
    if "," in lines[0] or not all(map(_DECIMAL_COMMA_NUMBER.fullmatch, data_lines)):
        delimiters.append(",")
    if all(is_number(cell) for line in data_lines for cell in line.split()[:100]):
        delimiters.append(" ")
    return [delimiter for delimiter in delimiters if all(delimiter in line for line in lines)] or delimiters


def _truncate_line(line: str) -> str:
    if len(line) <= 2 * _SAMPLE_EDGE_LENGTH:
        return line
    return line[:_SAMPLE_EDGE_LENGTH] + line[-_SAMPLE_EDGE_LENGTH:]


def detect_delimiter(data: bytes) -> str:
    """Return the delimiter of UTF-8 `data`, or `NO_DELIMITER` for a single column."""
    stream = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig")
    lines = list(islice((line.strip(" \n") for line in stream if line.strip()), _SAMPLE_LINE_COUNT))
    if not lines:
        return NO_DELIMITER
    lines = [_ENCLOSED_CELL.sub("x", line) for line in lines]
    delimiters = _list_delimiters(lines)
    if len(delimiters) == 1:
        return delimiters[0]
    from clevercsv import Detector  # The import takes longer than reading 30 typical files.

    sample = "\n".join(map(_truncate_line, lines)).replace("\0", "x")  # CleverCSV rejects NUL.
    dialect = Detector().detect(sample, delimiters=delimiters, method="consistency")
    return (dialect and dialect.delimiter) or NO_DELIMITER


def escape_literal_quotes(data: bytes, delimiter: str, newline: str) -> bytes:
    """Return `data` with every cell like `5" disk` quoted. Polars takes any quote to open a quoted cell."""
    if b'"' not in data:
        return data
    codes = np.frombuffer(data, np.uint8)
    opening_indices = np.flatnonzero(codes == ord('"'))[::2]
    preceding_codes = codes[opening_indices[opening_indices > 0] - 1]
    if np.isin(preceding_codes, list(f'{delimiter}\r\n"'.encode())).all():
        return data
    lines = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8", newline="")
    output = io.StringIO()
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    csv.writer(output, delimiter=delimiter, lineterminator=newline).writerows(rows)
    return output.getvalue().encode()
