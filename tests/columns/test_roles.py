import numpy as np
import pytest

from ensembler.columns.roles import ColumnProfile, infer_column_role
from table_samples import make_rows, make_tickets

ROWS = range(40)
SHUFFLED = np.random.default_rng(0).permutation(40)


@pytest.mark.parametrize(
    ("name", "cells", "expected"),
    [
        ("body", make_tickets(40)["body"], "text"),
        ("body", make_tickets(12)["body"].to_list() * 4, "text"),
        ("body", [f"我的卡还没有到{row}" for row in ROWS], "text"),
        ("answer", ["neither agree nor disagree", "I strongly agree with it"] * 20, "tabular"),
        ("city", ["New York", "San Jose", "Paris", None] * 10, "tabular"),
        ("weight", SHUFFLED * 1.5, "tabular"),
        ("price", SHUFFLED**2, "tabular"),
        ("id_02", SHUFFLED / 7, "tabular"),
        ("flag", ["x", None] * 20, "tabular"),
        ("customer_id", SHUFFLED // 4, "id"),
        ("line", SHUFFLED + 1000, "row number"),
        ("serial", [row**2 for row in ROWS], "row number"),
        ("kfold", SHUFFLED % 5, "fold"),
        ("sample_weight", SHUFFLED / 7, "sample weight"),
        ("token", [f"a{row}f-b{row}" for row in ROWS], "distinct codes, not plain numbers or ISO dates"),
        ("created", [f"01/02/2024 10:{row:02}" for row in ROWS], "distinct codes, not plain numbers or ISO dates"),
        ("version", ["v1"] * 40, "constant"),
        ("notes", ["NA", None] * 20, "constant"),
        ("vector", [[0.5, row] for row in ROWS], "lists"),
        ("photo", [f"{row}.jpg" for row in ROWS], "images not found"),
    ],
)
def test_infer_column_role_by_name_and_cells(name, cells, expected):
    assert infer_column_role(make_rows(**{name: cells}), name) == expected


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["1,5", "2,25", "NA"], "number"),
        ([*map(str, range(15)), *["?"] * 25], "number"),
        (["02134", "90210"], "category"),
        (["1", "2", "3+"], "category"),
        ([True, False], "category"),
        (["2024-01-31", "2024/02/01 10:30", None], "date"),
    ],
)
def test_column_profile_kind_by_cells(cells, expected):
    assert ColumnProfile(make_rows(x=cells), "x").kind == expected
