import sqlite3
from contextlib import closing

import numpy as np
import polars as pl
import pytest

import ensembler
from ensembler.errors import InputError, RecipeError
from ensembler.testing import check_component
from ensembler_example import SqlitePredictions

TRAIN_ROW_COUNT, ROW_COUNT = 100, 110
RNG = np.random.default_rng(0)
Y_TRUE = RNG.normal(size=ROW_COUNT)
PREDICTIONS = {name: Y_TRUE + RNG.normal(size=ROW_COUNT) for name in ("forest", "mlp", "ridge")}


@pytest.fixture
def database(tmp_path):
    labels = [(index, target if index < TRAIN_ROW_COUNT else None) for index, target in enumerate(Y_TRUE)]
    rows = [(name, index, value) for name, values in PREDICTIONS.items() for index, value in enumerate(values)]
    with closing(sqlite3.connect(path := tmp_path / "runs.db")) as connection, connection:
        connection.executescript("CREATE TABLE labels(id, target); CREATE TABLE predictions(model, id, value)")
        connection.executemany("INSERT INTO labels VALUES (?, ?)", labels)
        connection.executemany("INSERT INTO predictions VALUES (?, ?, ?)", rows[::-1])
    return path


def run_recipe(database, **options):
    return ensembler.run({"candidates": {"use": "sqlite", "path": database}, "metric": "rmse", "holdout": 0, **options})


def test_source_satisfies_contract(database):
    check_component(SqlitePredictions(path=str(database)))


def test_source_predicts_test_rows(database, tmp_path):
    result = run_recipe(database, search={"use": "auto", "stack": False}, out=tmp_path / "run")
    test_predictions = {name: values[TRAIN_ROW_COUNT:] for name, values in PREDICTIONS.items()}
    expected = sum(weight * test_predictions[name] for name, weight in result.weights.items())
    submission = pl.read_csv(tmp_path / "run" / "submission.csv")
    assert len(result.weights) > 1
    assert submission["id"].to_list() == list(range(TRAIN_ROW_COUNT, ROW_COUNT))
    np.testing.assert_allclose(submission["target"], expected, rtol=1e-6)
    np.testing.assert_allclose(result.predict(test_predictions), expected)
    np.testing.assert_allclose(ensembler.load(tmp_path / "run").predict(test_predictions), expected)


def test_source_rejects_missing_prediction(database):
    with closing(sqlite3.connect(database)) as connection, connection:
        connection.execute("DELETE FROM predictions WHERE model = 'mlp' AND id = 7")
    with pytest.raises(InputError, match="'mlp' has no finite prediction for id 7"):
        run_recipe(database)


def test_source_rejects_missing_database(tmp_path):
    with pytest.raises(InputError, match="cannot be read"):
        run_recipe(tmp_path / "missing.db")


@pytest.mark.parametrize("options", [{"metric": "accuracy"}, {"labels": {"weight": "w"}}])
def test_source_rejects_unsupported_options(database, options):
    with pytest.raises(RecipeError, match="The source 'sqlite'"):
        run_recipe(database, **options)
