import gzip
import tracemalloc
from pathlib import Path

import polars as pl
import pytest

from ensembler.errors import InputError
from ensembler.io.formats import limits
from ensembler.io.formats.compression import read_text_bytes
from ensembler.io.formats.file_reader import FileReader


@pytest.mark.parametrize("member_count", [1, 64])
def test_gzip_past_limit_is_rejected_without_buffering(save, monkeypatch, member_count):
    monkeypatch.setattr(limits, "MAX_TABLE_BYTES", 15 * 2**20)
    path = Path(save("a.csv.gz", gzip.compress(b"0.5\n" * (2**22 // member_count), 1) * member_count))
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match="bytes when unpacked"):
            FileReader().read_file(path)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < 4 * 2**20


def test_gzip_with_several_members_is_read_completely(save):
    path = Path(save("a.csv.gz", gzip.compress(b"pred\n0.25\n") + gzip.compress(b"0.5\n")))
    assert read_text_bytes(path) == b"pred\n0.25\n0.5\n"


def test_text_past_column_limit_is_rejected(save):
    path = Path(save("a.csv", (",".join(["0.5"] * (limits.MAX_COLUMNS + 1)) + "\n") * 3))
    with pytest.raises(InputError, match="more than 50,000 columns"):
        FileReader().read_file(path)


@pytest.mark.parametrize(("name", "method"), [("a.parquet", "write_parquet"), ("a.feather", "write_ipc")])
def test_columnar_file_past_cell_limit_is_rejected(tmp_path, monkeypatch, name, method):
    monkeypatch.setattr(limits, "MAX_TABLE_BYTES", 400)
    getattr(pl.DataFrame({"a": range(51), "b": range(51)}), method)(tmp_path / name)
    with pytest.raises(InputError, match="more than 100 cells"):
        FileReader().read_file(tmp_path / name)
