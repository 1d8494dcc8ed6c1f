import gzip
from pathlib import Path

import pytest

from ensembler.errors import InputError
from ensembler.io.formats import limits
from ensembler.io.formats.file_reader import FileReader

COMMA_TEXT = "id,pred\na,0.25\nb,0.5\nc,0.125\nd,1\n"
SEMICOLON_TEXT = COMMA_TEXT.replace(",", ";")


@pytest.fixture
def read_table(save):
    return lambda content, name="a.csv", **options: FileReader().read_file(Path(save(name, content)), **options)


@pytest.mark.parametrize(
    "text",
    [
        COMMA_TEXT,
        SEMICOLON_TEXT,
        COMMA_TEXT.replace(",", "\t"),
        COMMA_TEXT.replace(",", "|"),
        SEMICOLON_TEXT.replace(".", ","),
        'id,pred\na,"0,25"\nb,"0,5"\nc,"0,125"\nd,1\n',
        "\ufeff" + COMMA_TEXT,
        COMMA_TEXT.replace("\n", "\r\n"),
        COMMA_TEXT.replace("\n", "\r"),
        "\n\n" + COMMA_TEXT.replace("\n", "\n\n"),
        COMMA_TEXT + ",\n,\n",
        COMMA_TEXT.strip(),
        "My model\n\n" + COMMA_TEXT,
        "My model,\n,\n" + COMMA_TEXT,
        "My model, second try\n" + COMMA_TEXT,
        "Run 2, fold 3\n" + SEMICOLON_TEXT,
        "sep=;\r\n" + SEMICOLON_TEXT,
        COMMA_TEXT.replace(",", " , "),
        COMMA_TEXT.replace("\n", ",\n"),
        COMMA_TEXT.replace("c,", "id,pred\nc,"),
        '"id","pred"\n"a","0.25"\n"b","0.5"\n"c","1.25e-1"\n"d","1"\n',
    ],
)
def test_reader_accepts_dialect_variants(read_table, text):
    table = read_table(text)
    assert table.names == ("id", "pred")
    assert table.read_text(0).str.strip_chars().to_list() == ["a", "b", "c", "d"]
    assert table.read_numbers(1).tolist() == [0.25, 0.5, 0.125, 1]


def test_reader_accepts_gzip_at_path_with_special_characters(read_table, save):
    save("it's 1/a.csv.gz", gzip.compress(b"x|y|z\n1|2|3\n"))
    assert read_table(gzip.compress(SEMICOLON_TEXT.encode()), "it's [1]/a.csv.gz").read_numbers(1)[0] == 0.25


@pytest.mark.parametrize(
    ("text", "names", "first_row"),
    [
        ("6,15,16\n0.2,0.3,0.5\n0.1,0.1,0.8\n", ("6", "15", "16"), [0.2, 0.3, 0.5]),
        ("0,1\n0.2,0.8\n0.1,0.9\n", ("0", "1"), [0.2, 0.8]),
        (",0\n0,0.2\n1,0.1\n", ("", "0"), [0, 0.2]),
        ("0\n0.2\n0.1\n", ("0",), [0.2]),
        ("pred\n0,25\n0,5\n", ("pred",), [0.25]),
        ("0.2,0.8\n0.1,0.9\n", None, [0.2, 0.8]),
        ("0.0,1.0\n0.1,0.9\n0.3,0.7\n", None, [0, 1]),
        ("0,0,1\n0.1,0.2,0.7\n0.3,0.3,0.4\n", None, [0, 0, 1]),
        ("0,2;0,8\n0,1;0,9\n0,3;0,7\n", None, [0.2, 0.8]),
        ("2.0e-01 8.0e-01\n1.0e-01 9.0e-01\n", None, [0.2, 0.8]),
    ],
)
def test_header_numeric_only_if_valid_class_names(read_table, text, names, first_row):
    table = read_table(text)
    assert (table.names if table.has_header else None) == names
    assert [table.read_numbers(index)[0] for index in range(len(first_row))] == first_row


def test_header_ambiguity_resolved_by_row_count(read_table):
    assert read_table("0\n0.2\n0.1\n", rows=3).read_numbers(0).tolist() == [0, 0.2, 0.1]
    assert read_table("0\n1\n0\n1\n", rows=3).read_numbers(0).tolist() == [1, 0, 1]


def test_dialect_cache_distinguishes_headers_under_same_title(save, tmp_path):
    reader = FileReader()
    save("a.csv", "Title\ncat,dog\n0.9,0.1\n0.8,0.2\n")
    save("b.csv", "Title\ndog,cat\n0.9,0.1\n0.8,0.2\n")
    assert [reader.read_file(tmp_path / name).names for name in ("a.csv", "b.csv")] == [
        ("cat", "dog"),
        ("dog", "cat"),
    ]


@pytest.mark.parametrize(
    ("content", "expected_message"),
    [
        ("", "is empty"),
        ("\n\n", "is empty"),
        ("id,pred\n", "no rows"),
        ("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
        (COMMA_TEXT.replace("0.25", "#DIV/0!"), "'#DIV/0!' in row 1"),
        (b"\x00\x01\x81\x8d" * 50, "not text in UTF-8"),
        ("id,pred\na,0,25\nb,0,5\nc,0,1\n", "decimal commas"),
        (COMMA_TEXT + "e,0.5\nf,0.5,7\ng,0.5\nh,0.5\n", "more cells than its header"),
        (COMMA_TEXT + "e,12%\n", "'12%' in row 5"),
        ('id,pred\na,"1,250"\nb,"12,500"\nc,980\n', "decimals or thousands"),
    ],
)
def test_reader_error_names_file_and_cause(read_table, content, expected_message):
    with pytest.raises(InputError, match=f"a.csv.*{expected_message}"):
        read_table(content).read_numbers(1)


def test_reader_rejects_gzip_above_limit(read_table, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TABLE_BYTES", 1000)
    with pytest.raises(InputError, match="more than 1,000 bytes when unpacked"):
        read_table(gzip.compress(b"0.5\n" * 10_000), "a.csv.gz")


def test_reader_accepts_mixed_line_endings(read_table):
    assert read_table(COMMA_TEXT.replace("\n", "\r\n", 2)).read_numbers(1).tolist() == [0.25, 0.5, 0.125, 1]


@pytest.mark.parametrize("separator", [";", "\t", "|"])
@pytest.mark.parametrize("header", ["", "cat;dog\n"])
def test_reader_accepts_decimal_commas_in_every_column(read_table, separator, header):
    table = read_table((header + "0,2;0,8\n0,1;0,9\n0,3;0,7\n").replace(";", separator))
    assert [table.read_numbers(index).tolist() for index in range(2)] == [[0.2, 0.1, 0.3], [0.8, 0.9, 0.7]]


@pytest.mark.parametrize(
    "text",
    [
        'id,pred\na,"1,250.5"\nb,"2,000,000"\nc,-12.125\n',
        "id;pred\na;1.250,5\nb;2.000.000\nc;-12,125\n",
        "id;pred\na;1\N{NO-BREAK SPACE}250,5\nb;2 000 000\nc;\N{MINUS SIGN}12,125\n",
    ],
)
def test_read_numbers_strips_unambiguous_thousands_separators(read_table, text):
    assert read_table(text).read_numbers(1).tolist() == [1250.5, 2e6, -12.125]


def test_read_numbers_semicolon_implies_decimal_comma(read_table):
    assert read_table("id;pred\na;1,250\nb;12,500\n").read_numbers(1).tolist() == [1.25, 12.5]


@pytest.mark.parametrize("header", ["id,pred", "image,lgb"])
@pytest.mark.parametrize("cell", ["", "NA", "-"])
def test_header_detected_above_missing_values(read_table, header, cell):
    table = read_table(f"{header}\nx,{cell}\nz,{cell}\n" + COMMA_TEXT.partition("\n")[2])
    assert table.names == tuple(header.split(","))
    assert table.read_text(0).to_list() == list("xzabcd")


def test_header_detected_below_numeric_preamble(read_table):
    table = read_table("Rows,4\nScore,0.81\n" + COMMA_TEXT)
    assert (table.names, len(table)) == (("id", "pred"), 4)


def test_reader_accepts_r_row_names(read_table):
    table = read_table('"id","pred"\n"1","a",0.25\n"2","b",0.5\n"3","c",0.75\n')
    assert table.read_numbers(table.find_column("pred")).tolist() == [0.25, 0.5, 0.75]


@pytest.mark.parametrize("cells", [('"[0.2, 0.8]"', '"[1e-1, 0.9]"'), ("[0.2 0.8]", "[0.1  0.9 ]")])
def test_reader_parses_list_cells(read_table, cells):
    assert read_table("id,probs\na,{}\nb,{}\n".format(*cells)).read_numbers(1).tolist() == [[0.2, 0.8], [0.1, 0.9]]
