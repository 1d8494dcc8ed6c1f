"""One side of a comparison: a result or a run's directory, and its metric."""

from collections.abc import Mapping
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

import yaml

from ensembler.data.options import Options
from ensembler.errors import InputError, RecipeError
from ensembler.evaluation.held_out import HeldOutSummary
from ensembler.io.dataset import FileWriter
from ensembler.recipe.validation import validate_document
from ensembler.recipe.yaml_document import RecipeDocument
from ensembler.registry import Registry
from ensembler.results.held_out_rows import HeldOutRows, read_file_content, read_held_out_rows
from ensembler.results.record import RunRecord
from ensembler.results.result import Result, read_run_directory
from ensembler.scoring.metric import Metric


class _MetricOption(Options):
    metric: Metric


@dataclass(frozen=True)
class ComparedRun:
    """`origin` names the run in messages."""

    origin: str
    record: RunRecord
    rows: HeldOutRows
    files: Mapping[str, FileWriter]

    @property
    def summary(self) -> HeldOutSummary:
        assert self.record.held_out
        return self.record.held_out

    def restore_metric(self, metric: Any, registry: Registry) -> Metric:
        """Return `metric`, or by default the one in the run's recipe, bound to the run's labels."""
        labels, layout = self.rows.labels, self.record.layout
        try:
            document = RecipeDocument({"metric": metric or self._read_recipe_metric()})
            return validate_document(_MetricOption, document, registry).metric.bind_labels(labels, layout)
        except RecipeError as error:
            raise RecipeError(
                f"The metric of {self.origin} cannot be restored: {error} If it is a function or a plugin, pass its "
                "file with --plugin, or the metric itself as metric= in Python."
            ) from None

    def _read_recipe_metric(self) -> Any:
        """Without a readable recipe, as in a pickle, use the metric's default options. Rescoring verifies them."""
        try:
            return yaml.safe_load(read_file_content(self.files["recipe.yaml"]))["metric"]
        except (KeyError, TypeError, yaml.YAMLError):
            return self.record.metric


def open_compared_run(run: Any, parameter_name: str) -> ComparedRun:
    """Open a `Result` or a directory. The model is not restored, so no head or backbone is needed."""
    if isinstance(run, Result):
        return ComparedRun(parameter_name, run.record, run.get_held_out_rows(parameter_name), run.files)
    if not isinstance(run, str | PathLike):
        raise InputError(f"{parameter_name} is a {type(run).__name__}, expected a Result or the directory of a run.")
    record, _, files = read_run_directory(Path(run))
    return ComparedRun(str(run), record, read_held_out_rows(record, files, str(run)), files)
