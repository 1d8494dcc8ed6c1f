import os
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from ensembler.errors import InputError
from ensembler.io.formats import limits
from ensembler.io.formats.file_reader import FileReader


def test_reader_formats_give_equal_values(save, read, three):
    columns = {"id": three.ids, **{f"c{index}": three.a[:, index] for index in range(3)}}
    shuffled = pd.DataFrame(columns).iloc[three.shuffle]
    files = [
        save("a.csv", shuffled),
        save("b.tsv", shuffled, sep="\t"),
        save("c.csv.gz", shuffled),
        save("d.parquet", shuffled),
        save("e.npy", three.a),
        save("f.npz", {"arr_0": three.a}),
        save("g.npz", {"ids": three.ids[::-1], "y": three.y[::-1], "oof": three.a[::-1], "test": three.b}),
        save("h.parquet", {"id": three.ids, "probs": list(three.a)}),
        save("i.csv", three.a, header=False),
    ]
    for file in files:
        assert_array_equal(read(file).pool.values[0], three.a, file)


@pytest.mark.parametrize(
    ("saved_dtype", "expected_dtype"), [("float16", "float32"), ("float32", "float32"), ("float64", "float64")]
)
def test_reader_preserves_precision_of_at_least_float32(save, read, three, saved_dtype, expected_dtype):
    values = read(save("a.npy", three.a.astype(saved_dtype)), metric="log_loss").pool.values[0]
    assert values.dtype == expected_dtype
    assert_allclose(values, three.a, atol=1e-3)


def test_reader_single_text_column_keeps_precision(save, read, binary):
    y_pred = 1 - (1 - binary.a) * 1e-10
    assert_array_equal(read(save("a.csv", {"pred": y_pred})).pool.values[0], y_pred)


class Payload:
    def __reduce__(self):
        return os.mkdir, ("ran",)


@pytest.mark.parametrize("name", ["a.npy", "a.npz"])
def test_reader_rejects_pickle_without_executing(save, read, binary, name):
    objects = np.array([Payload()], object)
    with pytest.raises(InputError, match=f"{name} holds pickled objects"):
        read(save(name, objects if name == "a.npy" else {"oof": objects}))
    assert not Path("ran").exists()


@pytest.mark.parametrize("name", ["a.npy", "a.npz", "a.parquet", "a.csv.gz", "a.csv"])
@pytest.mark.parametrize("kept_fraction", [0, 0.02, 0.6])
def test_reader_rejects_truncated_file(save, read, binary, name, kept_fraction):
    path = Path(save(name, binary.a if name == "a.npy" else {"id": binary.ids, "pred": binary.a}))
    path.write_bytes(path.read_bytes()[: int(kept_fraction * path.stat().st_size)])
    with pytest.raises(InputError, match=name):
        read(name)


def test_reader_rejects_unsupported_format(save, read, binary):
    with pytest.raises(InputError, match="a.pkl has the unsupported format .pkl"):
        read(save("a.pkl", b"x"))


def test_npz_with_class_names_and_test_rows(save, read, three):
    classes = np.array(["ant", "bee", "cow"])
    save("train.csv", {"target": classes[three.y]})
    test_values = np.tile(three.b, (2, 1))
    file = save("a.npz", {"oof": three.a[:, ::-1], "preds": test_values[:, ::-1], "classes": classes[::-1]})
    dataset = read(file, test=file)
    assert_array_equal(dataset.pool.values[0], three.a)
    assert_array_equal(dataset.test(["a"]).values[0], test_values)


@pytest.mark.parametrize(
    ("name", "limit", "unit"),
    [
        ("a.csv", "MAX_TABLE_BYTES", "bytes"),
        ("a.npz", "MAX_TABLE_BYTES", "bytes when unpacked"),
        ("a.parquet", "MAX_TABLE_BYTES", "cells"),
        ("a.csv", "MAX_COLUMNS", "columns"),
    ],
)
def test_reader_rejects_table_above_limit(save, monkeypatch, name, limit, unit):
    monkeypatch.setattr(limits, limit, 8)
    with pytest.raises(InputError, match=f"{name} has more than . {unit}, which is the limit"):
        FileReader().read_file(Path(save(name, {f"c{index}": [0.5, 0.25] for index in range(9)})))


def test_npy_oversized_header_rejected_without_allocation(read, binary):
    with Path("a.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f8", "fortran_order": False, "shape": (10**12,)})
    with pytest.raises(InputError, match=r"a\.npy is cut off"):
        read("a.npy")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((f"a.csv.{suffix}", {}) for suffix in ("zip", "bz2", "xz")),
        *(("a.csv", {"encoding": encoding}) for encoding in ("cp1252", "utf-16", "utf-8-sig")),
        ("a.xlsx", None),
    ],
)
def test_reader_gives_same_values_in_every_container(save, read, binary, name, options):
    table = {"id": [f"é€{row_id}" for row_id in binary.ids], "pred": binary.a / 3}
    save("train.csv", {"id": table["id"][::-1], "target": binary.y[::-1]})
    save("oof/README.md", "")
    pl.DataFrame(table).write_excel(f"oof/{name}") if options is None else save(f"oof/{name}", table, **options)
    assert read().pool.values[0].tolist() == pytest.approx(binary.a[::-1] / 3, abs=1e-14)
