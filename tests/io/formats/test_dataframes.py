import numpy as np
import pandas as pd
import pytest

import ensembler
from ensembler.data.options import FileOptions, LabelOptions, SubmissionOptions
from ensembler.io import file_loader
from ensembler.io.formats.dataframes import as_table
from ensembler.io.formats.file_reader import FileReader
from ensembler.io.pool_loader import require_valid_dataset

ROW_COUNT = 40
DATES = pd.date_range("2024-03-20", periods=ROW_COUNT, freq="D")
TEMPORAL_INDEXES = {
    **{f"datetime_{unit}": DATES.as_unit(unit) for unit in ("s", "ms", "us", "ns")},
    **{f"timedelta_{unit}": (DATES - DATES[0]).as_unit(unit) for unit in ("s", "ns")},
    "time_zone": DATES.as_unit("s").tz_localize("Europe/Paris"),
    "period": DATES.to_period("D"),
    "monthly_period": pd.period_range("2020-01", periods=ROW_COUNT, freq="M"),
    "categorical": pd.CategoricalIndex(DATES.as_unit("s")),
}
TARGET = np.random.default_rng(0).normal(size=ROW_COUNT)
PREDICTIONS = TARGET + np.random.default_rng(1).normal(scale=0.3, size=ROW_COUNT)


def blend_reversed(label_index, prediction_index):
    predictions = pd.Series(PREDICTIONS, prediction_index).iloc[::-1]
    return ensembler.blend({"a": predictions}, pd.Series(TARGET, label_index), metric="rmse", holdout=0).oof


@pytest.mark.parametrize("kind", TEMPORAL_INDEXES)
def test_blend_aligns_temporal_index(kind):
    np.testing.assert_allclose(blend_reversed(TEMPORAL_INDEXES[kind], TEMPORAL_INDEXES[kind]), PREDICTIONS, 1e-6)


@pytest.mark.parametrize("kind", ["datetime", "timedelta"])
def test_blend_aligns_indexes_of_different_units(kind):
    indexes = TEMPORAL_INDEXES[f"{kind}_s"], TEMPORAL_INDEXES[f"{kind}_ns"]
    np.testing.assert_allclose(blend_reversed(*indexes), PREDICTIONS, 1e-6)


@pytest.mark.parametrize("kind", TEMPORAL_INDEXES)
def test_temporal_column_orders_rows(save, kind):
    labels = as_table(pd.DataFrame({"target": TARGET, "date": TEMPORAL_INDEXES[kind]}), "y")
    options = FileOptions(files=save("a.npy", PREDICTIONS)), LabelOptions(time="date"), SubmissionOptions()
    dataset = require_valid_dataset(file_loader.inspect_files(*options, None, labels))
    assert (np.diff(dataset.labels.times) > 0).all()


@pytest.mark.parametrize("unit", ["s", "h"])
def test_npz_accepts_coarse_datetime_unit(tmp_path, unit):
    np.savez(tmp_path / "a.npz", pred=PREDICTIONS, date=DATES.to_numpy().astype(f"datetime64[{unit}]"))
    assert FileReader().read_file(tmp_path / "a.npz").read_text(1)[1].startswith("2024-03-21 00:00:00")
