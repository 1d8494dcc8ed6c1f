from datetime import date, timedelta

import numpy as np
import pytest
from hypothesis import given, strategies as st

from ensembler.columns.tabular import ColumnEncoding
from ensembler.errors import InputError
from table_samples import make_rows


def encode_cells(training_cells, cells, kind="number"):
    encoding = ColumnEncoding.fit_column(make_rows(x=training_cells), "x", kind, max_width=100)
    features = encoding.encode_rows(make_rows(x=cells))
    assert features.shape == (len(cells), encoding.width)
    return features


def compute_residuals(features, target):
    design = np.c_[features, np.ones(len(features))]
    return target - design @ np.linalg.lstsq(design, target)[0]


@given(st.lists(st.none() | st.floats(), min_size=1, max_size=30))
def test_number_encoding_is_bounded_for_any_floats(cells):
    features = encode_cells([*cells, 0.5], cells)
    assert ((features >= 0) & (features <= 1)).all()


def test_number_encoding_represents_a_linear_function_exactly():
    values = np.random.default_rng(0).normal(size=500)
    assert np.abs(compute_residuals(encode_cells(values, values), values)).max() < 1e-5


@pytest.mark.parametrize("row_count", [20, 1000])
def test_number_encoding_keeps_its_resolution_beside_an_outlier(row_count):
    values = np.random.default_rng(0).uniform(size=row_count)
    features = encode_cells([*values, 1e12], np.sort(values))
    assert features[-1, -1] > 0.2


def test_number_encoding_separates_the_values_of_a_mostly_zero_column():
    features = encode_cells([0] * 950 + list(range(1, 51)), [0, 10, 30, 50])
    assert np.linalg.matrix_rank(features) == 3


def test_number_encoding_distinguishes_missing_values_from_the_median():
    missing, median, placeholder = encode_cells(["1", "2", "3", *[None, "?"] * 3], [None, "2", "?"])
    assert (missing != median).any() and (missing != placeholder).any()


def test_number_encoding_rejects_text_that_training_lacked():
    with pytest.raises(InputError, match="column 'x' has '12 kg', expected a plain number"):
        encode_cells([1, 2, 3], ["12 kg"])


@pytest.mark.parametrize(("cell", "same_cell"), [("007", 7), ("7", 7.0), ("TRUE", True), ("NA", None), ("a", " A")])
def test_category_encoding_matches_file_and_frame_spellings(cell, same_cell):
    training_cells = [cell, "other"] * 3
    expected = encode_cells(training_cells, [cell], "category")
    assert expected.sum() == 1 and (encode_cells(training_cells, [same_cell], "category") == expected).all()


def test_category_encoding_of_unseen_category_is_zero_with_a_warning(caplog):
    assert not encode_cells(["a", "b"] * 3, ["c"], "category").any() and "has 'c'" in caplog.text


def test_date_encoding_represents_a_weekly_cycle():
    dates = [date(2024, 1, 1) + timedelta(days) for days in range(100)]
    target = np.array([np.sin(2 * np.pi * day.weekday() / 7) for day in dates])
    features = encode_cells(dates, [day.isoformat() for day in dates], "date")
    assert np.abs(compute_residuals(features, target)).max() < 1e-4
