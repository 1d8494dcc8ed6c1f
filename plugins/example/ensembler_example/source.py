import sqlite3
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

import ensembler
from ensembler.errors import InputError, RecipeError
from ensembler.extend import InferenceInputs, LabelOptions, MetricRequirements, SubmissionOptions


class SqlitePredictions(ensembler.Source):
    """Regression predictions in a SQLite database. Rows whose `target` is NULL are the test set."""

    name = "sqlite"

    path: ensembler.Location
    """A database with the tables `labels(id, target)` and `predictions(model, id, value)`."""

    def load(self, labels: LabelOptions, submission: SubmissionOptions, needs: MetricRequirements) -> ensembler.Dataset:
        import polars as pl  # Imported lazily, so that `ensembler ls` starts quickly.

        if "regression" not in needs.tasks:
            raise RecipeError(f"The source 'sqlite' requires a regression metric, got {needs.metric!r}.")
        if labels != LabelOptions() or submission != SubmissionOptions():
            raise RecipeError("The source 'sqlite' takes no `labels` or `submission` options. Remove them.")
        names = tuple(name for (name,) in self._execute_query("SELECT DISTINCT model FROM predictions ORDER BY model"))
        rows = self._execute_query("SELECT id, target FROM labels ORDER BY id")
        targets = {row_id: target for row_id, target in rows if target is not None}
        test_ids = [row_id for row_id, target in rows if target is None]
        if not (names and targets):
            raise InputError(f"{self.path} has {len(names)} models and {len(targets)} targets, expected at least 1.")

        def load_test_predictions(members: Sequence[str]) -> InferenceInputs:
            """Called after the search, so only the selected members need test predictions."""
            values = [self._read_predictions(name, test_ids) for name in members]
            return InferenceInputs(values, pl.Series(map(str, test_ids)), "id")

        return ensembler.Dataset(
            ensembler.Pool(names, [self._read_predictions(name, list(targets)) for name in names]),
            ensembler.Labels("regression", np.array(list(targets.values()), np.float64)),
            ensembler.Layout(task="regression", id="id", target=("target",)),
            ids=pl.Series(map(str, targets)),
            inputs=(Path(self.path),),
            test=load_test_predictions if test_ids else None,
        )

    def _read_predictions(self, model: str, row_ids: list[Any]) -> Any:
        """Return the model's predictions in the order of `row_ids`."""
        value_by_id = dict(self._execute_query("SELECT id, value FROM predictions WHERE model = ?", model))
        values = np.array([value_by_id.get(row_id) for row_id in row_ids], np.float64)
        if not (is_finite := np.isfinite(values)).all():
            raise InputError(f"{self.path}: {model!r} has no finite prediction for id {row_ids[is_finite.argmin()]!r}.")
        return values

    def _execute_query(self, query: str, *parameters: str) -> list[Any]:
        try:
            with closing(sqlite3.connect(f"{Path(self.path).resolve().as_uri()}?mode=ro", uri=True)) as connection:
                return connection.execute(query, parameters).fetchall()
        except sqlite3.Error as error:
            raise InputError(f"{self.path} cannot be read: {error}.") from error
