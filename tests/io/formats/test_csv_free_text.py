import csv
from pathlib import Path

import pytest
from hypothesis import given, settings, strategies as st

from ensembler.errors import InputError
from ensembler.io.formats.file_reader import FileReader

FRAGMENTS = ["a", "no", " ", ",", ";", "\t", "|", '"', "\n", "\r\n", "NA", "007", "=1+1", "1,5", "[", "#", "\\", "é"]
TEXTS = st.lists(st.sampled_from(FRAGMENTS), max_size=6).map("".join)


def read_rows(expected_names=()):
    table = FileReader().read_named_columns(Path("table.csv"), expected_names)
    return [list(table.names), *map(list, zip(*(column.fill_null("") for column in table.columns), strict=True))]


def write_rows(rows, encoding="utf-8", **dialect):
    with Path("table.csv").open("w", newline="", encoding=encoding) as file:
        csv.writer(file, **dialect).writerows(rows)


@settings(max_examples=150)
@given(
    st.lists(TEXTS, min_size=1, max_size=8),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from([1, -1]),
)
def test_read_named_columns_returns_what_csv_writer_wrote(texts, delimiter, quoting, encoding, step):
    rows = [row[::step] for row in [["body", "queue"], *([text, "cards"] for text in texts)]]
    write_rows(rows, encoding, delimiter=delimiter, quoting=quoting)
    assert read_rows() == rows


@settings(max_examples=100)
@given(st.lists(TEXTS, min_size=1, max_size=8), st.sampled_from(",;\t"))
def test_read_named_columns_keeps_every_row_of_one_column(texts, delimiter):
    rows = [["body"], *([text] for text in texts)]
    write_rows(rows, delimiter=delimiter)
    assert read_rows(["body"]) == rows


def test_read_named_columns_keeps_empty_rows_to_predict():
    write_rows(rows := [["title", "body"], ["", ""], ["a", "b"], ["", ""], ["c", ""]])
    assert read_rows(["body"]) == rows


def test_read_named_columns_skips_a_title():
    Path("table.csv").write_text("Tickets; all of 2024\n\nbody,queue\nmy card,cards\nrefund,refunds\n")
    assert read_rows() == [["body", "queue"], ["my card", "cards"], ["refund", "refunds"]]


def test_read_named_columns_keeps_the_quotes_of_unquoted_tab_separated_text():
    rows = [["body", "queue"], ['"Great, but late', "a"], ['a 5" disk', "b"], ['"Fine" he said', "c"]]
    Path("table.csv").write_text("\n".join(map("\t".join, rows)))
    assert read_rows() == rows


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('body,queue\n"not closed,a\nnext,b\n', "a quote .* is not closed"),
        ("body,queue\nfirst,a\nnot, quoted,b\nlast,c\n", "more cells than its header"),
        ("1,2\n3,4\n", "has no header"),
        ("body,queue\n", "a header and no rows"),
    ],
)
def test_read_named_columns_rejects_malformed_files(content, message):
    Path("table.csv").write_text(content)
    with pytest.raises(InputError, match=message):
        read_rows()
