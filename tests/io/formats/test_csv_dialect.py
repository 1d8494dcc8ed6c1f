import pytest

from ensembler.errors import InputError
from ensembler.io.formats.file_reader import FileReader


@pytest.fixture
def read_table(tmp_path):
    def read_table(text):
        path = tmp_path / "a.csv"
        path.write_bytes(text.encode())
        return FileReader().read_file(path)

    return read_table


@pytest.mark.parametrize("delimiter", [",", ";", "\t"])
@pytest.mark.parametrize(
    "notes",
    [('5" disk', "x", "y"), ('5" disk', '3" disk', "y"), ("x", 'size 5"', 'a "b" c'), ("word " * 60_000, "x", "y")],
    ids=["one_quote", "quotes_in_two_rows", "trailing_quote", "long_cell"],
)
def test_reader_preserves_unquoted_text_cells(read_table, delimiter, notes):
    rows = [("id", "note", "pred"), *zip("abc", notes, ("0.25", "0.5", "0.75"), strict=True)]
    table = read_table("".join(delimiter.join(row) + "\n" for row in rows))
    assert (table.read_text(1).to_list(), table.read_numbers(2).tolist()) == (list(notes), [0.25, 0.5, 0.75])


def test_reader_accepts_literal_quote_beside_multiline_cell(read_table):
    table = read_table('id,note,pred\na,5" disk,0.25\nb,"x, ""y""\nz",0.5\nc,,0.75\n')
    assert table.read_text(1).to_list() == ['5" disk', 'x, "y"\nz', None]


def test_reader_rejects_unterminated_quoted_cell(read_table):
    with pytest.raises(InputError, match="a.csv"):
        read_table("id,pred,note\n" + 'a,0.5,5" disk\n' * 100 + 'b,0.5,"open\nc,0.5,x\n')


@pytest.mark.parametrize(
    ("text", "expected_names"),
    [
        ("label\n" + "big cat\nsmall dog\n" * 30, ("label",)),
        ("pred\n" + "0,25\n0,5\n" * 30, ("pred",)),
        ("id,tags\n" + "1,a|b\n2,c|d\n" * 30, ("id", "tags")),
        ("id,tags\n" + "1,a|b|c|d|e|f|g\n2,c|d|e|f|g|h|i\n" * 30, ("id", "tags")),
        ("id,tags\n" + "1,a;b;c\n2,c;d\n3,e\n" * 30, ("id", "tags")),
        ("id;probs\n" + f'a;"{[0.125] * 200}"\n' * 9, ("id", "probs")),
        ("id,pred,note\na,0.5\nb,0.25,x\nc,0.75,y\nd,0.5,z\ne,0.5\n", ("id", "pred", "note")),
        ("probs\n" + "[0.2, 0.8]\n" * 9, ("probs",)),
        ("Title\nid;probs\n" + f'a;"{[0.125] * 200}"\n' * 9, ("id", "probs")),
    ],
    ids=[
        "spaces",
        "decimal_comma",
        "two_tags",
        "seven_tags",
        "ragged_tags",
        "long_lists",
        "short_rows",
        "single_list_column",
        "long_lists_under_title",
    ],
)
def test_reader_ignores_delimiters_within_cells(read_table, text, expected_names):
    assert read_table(text).names == expected_names


@pytest.mark.parametrize(("delimiter", "cell"), [(",", "0.1234"), (";", "0,1234"), ("\t", "0,1234"), (" ", "0.1234")])
def test_reader_detects_delimiter_of_long_lines(read_table, delimiter, cell):
    assert len(read_table((delimiter.join([cell] * 300) + "\n") * 5).names) == 300


def test_reader_accepts_nul_in_text_cell(read_table):
    assert read_table("id,note,pred\na,x\0y,0.25\nb,z,0.5\n").read_numbers(2).tolist() == [0.25, 0.5]


@pytest.mark.parametrize("text", ["id,pred\na,0.25\nb,0.5\nTotal,0.75\n", "id;pred\n1;0,25\n2;0,5\nSUM:;0,75\n"])
def test_reader_rejects_total_row(read_table, text):
    with pytest.raises(InputError, match="row 3 is the total of column 'pred'"):
        read_table(text)


def test_reader_accepts_id_named_total(read_table):
    assert len(read_table("id,pred\na,0.25\nb,0.5\ntotal,0.125\n")) == 3
