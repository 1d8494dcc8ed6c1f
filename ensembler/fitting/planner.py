"""Completes the options of `fit` to a recipe, and runs it."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ensembler.columns.options import TableOptions
from ensembler.data.option_aliases import COLUMN_OPTIONS
from ensembler.data.options import format_option
from ensembler.errors import InputError, RecipeError
from ensembler.fitting import default_backbones
from ensembler.fitting.backbone_choice import BackboneChooser
from ensembler.fitting.duration import estimate_backbone_seconds, estimate_search_seconds, format_duration
from ensembler.fitting.metric_choice import choose_metric
from ensembler.fitting.split_directories import find_split_directories
from ensembler.fitting.workload import Workload, read_workload
from ensembler.io.dataset import Dataset
from ensembler.io.memory_loader import is_frame
from ensembler.io.output_directory import check_output_directory
from ensembler.pipeline import execute_run
from ensembler.recipe.schema import Recipe, Settings
from ensembler.recipe.validation import validate_document
from ensembler.recipe.yaml_document import RecipeDocument
from ensembler.registry import Registry
from ensembler.results.result import Result
from ensembler.runtime.device import is_cpu_device
from ensembler.runtime.execution_options import ExecutionOptions
from ensembler.runtime.progress import Progress, report_progress
from ensembler.utils.messages import format_list
from ensembler.vision.candidates import expand_candidates
from ensembler.vision.image_source import ImageOptions

DEFAULT_SETTINGS: dict[tuple[str, ...], Any] = {("budget", "prune"): 1, ("umap",): False}
"""Where `fit` differs from a recipe's defaults. UMAP alone can take longer than the search."""
DEFAULT_TIME_LIMIT = 3600.0
"""Without a time limit, the backbones are chosen as for this one, but no search is stopped."""
EMBEDDING_TIME_FRACTION = 0.75
MIN_SEARCH_TIME_FRACTION = 0.1
"""The fractions of a time limit that embedding may be planned to take, and that the searches get in any case."""

_BACKBONES, _METRIC, _TIME_LIMIT = ("candidates", "backbones"), ("metric",), ("budget", "seconds")


def run_fit(
    path: Any, document: RecipeDocument, registry: Registry, overwrite: bool, execution: ExecutionOptions
) -> Result:
    """Fit on `path`: a directory, a table file or a data frame. Whatever `document` already sets is kept."""
    planner = _Planner(document, registry)
    draft = planner.set_source(path)
    if draft.out:
        check_output_directory(Path(draft.out), overwrite)
    # The time is measured on this machine, so no cluster is connected.
    with replace(execution, executor=None).enable_context(draft.device, None):
        recipe = planner.build_recipe(draft)

    def load_dataset() -> tuple[Dataset, Settings]:
        dataset = recipe.candidates.load(recipe.labels, recipe.submission, recipe.metric.requirements)
        return replace(dataset, notes=(*planner.notes, *dataset.notes)), recipe

    return execute_run(load_dataset, recipe, overwrite, execution)


def _get_source(recipe: Recipe) -> ImageOptions | TableOptions:
    assert isinstance(recipe.candidates, ImageOptions | TableOptions)
    return recipe.candidates


class _Planner:
    """Adds its choices to `document`, and a sentence for each to `notes`."""

    def __init__(self, document: RecipeDocument, registry: Registry) -> None:
        self.document, self.registry = document, registry
        self.notes: list[str] = []
        self.start_time = time.perf_counter()

    def set_source(self, path: Any) -> Recipe:
        """Return a draft of the recipe, in which the metric and the backbones may be placeholders."""
        document = self.document
        if not (is_frame(path) or isinstance(path, str)):
            raise InputError(f"Expected a directory of images, a table file or a data frame; found {path!r:.80}.")
        if isinstance(path, str) and not Path(path).expanduser().exists():
            raise InputError(f"There is no directory or file {path}.")
        has_images = isinstance(path, str) and Path(path).expanduser().is_dir()
        if has_images:
            path = self._resolve_image_directory(Path(path).expanduser())
        document.set_value(("candidates", "use"), "images" if has_images else "table", "")
        document.set_value(("candidates", "path"), path, "")
        for keys, value in DEFAULT_SETTINGS.items():
            if document.get_value(keys) is None:
                document.set_value(keys, value, "")
        placeholders = {_METRIC: "accuracy", _BACKBONES: default_backbones.list_base_backbones() if has_images else []}
        return self._validate_with({keys: value for keys, value in placeholders.items() if not self._is_set(keys)})

    def _resolve_image_directory(self, directory: Path) -> str:
        if column_option := next((name for name in COLUMN_OPTIONS if self._is_set(("candidates", name))), None):
            raise RecipeError(f"{format_option(column_option)} names a table's column, but {directory} is a directory.")
        if self._is_set(("labels", "path")) or not (splits := find_split_directories(directory)):
            return str(directory)
        unused, note = list(splits.unused), f"Training directory: {splits.train}."
        if splits.test and not self._is_set(("candidates", "test")):
            self.document.set_value(("candidates", "test"), str(splits.test), "")
            note += f" Test directory: {splits.test}."
        elif splits.test:
            unused.append(splits.test)
        self.notes.append(note + (f" Not used for training: {format_list(unused)}." if unused else ""))
        return str(splits.train)

    def build_recipe(self, draft: Recipe) -> Recipe:
        """Choose what is unset, and report the choices and the estimated time."""
        workload = read_workload(draft, self._is_set(_METRIC))
        if not self._is_set(_METRIC):
            metric = choose_metric(workload.labels, workload.layout, draft.labels.task is not None)
            self.document.set_value(_METRIC, metric.name, "")
            self.notes.append(f"Metric: {metric.name} ({metric.reason}).")
        embedding_seconds = self._choose_backbones(draft, workload)
        if time_limit := draft.budget.seconds:
            remaining_seconds = time_limit - self._get_elapsed_seconds() - (embedding_seconds or 0)
            search_limit = max(remaining_seconds, MIN_SEARCH_TIME_FRACTION * time_limit)
            self.document.set_value(_TIME_LIMIT, float(f"{search_limit:.2g}"), "")
        recipe = self._validate_with({})
        names = _list_candidate_names(_get_source(recipe), workload)
        self.notes += [f"Embeddings: {format_list(names, 10)}."] if names else []
        estimate = (
            [] if embedding_seconds is None else [self._describe_time(recipe, workload, names, embedding_seconds)]
        )
        if time_limit and self._get_elapsed_seconds() + (embedding_seconds or 0) > time_limit:
            estimate.append(f"That exceeds the time limit of {format_duration(time_limit)}, which stops only searches.")
        report_progress(Progress("building", plan="\n".join([*self.notes, *estimate])))
        return recipe

    def _choose_backbones(self, draft: Recipe, workload: Workload) -> float | None:
        """Return the estimated time to embed, or None for fine-tuning, which reports its own estimate."""
        source, time_limit = _get_source(draft), draft.budget.seconds
        if isinstance(source, ImageOptions) and source.has_training:
            if not self._is_set(_BACKBONES):
                self.document.set_value(_BACKBONES, default_backbones.list_base_backbones(), "")
            return None
        if self._is_set(_BACKBONES):
            return sum(estimate_backbone_seconds(backbone, source.views, workload) for backbone in source.backbones)

        def estimate_seconds(options: Any) -> float:
            (backbone,) = _get_source(self._validate_with({_BACKBONES: [options]})).backbones
            return estimate_backbone_seconds(backbone, source.views, workload)

        deadline = self.start_time + EMBEDDING_TIME_FRACTION * (time_limit or DEFAULT_TIME_LIMIT)
        chooser = BackboneChooser(workload, estimate_seconds, deadline)
        backbones: list[Any] = chooser.choose_text_backbones() if workload.text_columns else []
        if workload.image_columns and source.views:
            backbones += chooser.add_base_backbones()
        elif workload.image_columns:
            backbones += chooser.choose_image_backbones(use_extra_views=bool(time_limit) or not is_cpu_device())
        self.document.set_value(_BACKBONES, backbones, "")
        self.notes += chooser.notes
        return chooser.seconds

    def _describe_time(self, recipe: Recipe, workload: Workload, names: Sequence[str], embedding_seconds: float) -> str:
        search_seconds = estimate_search_seconds(workload, max(1, len(names)), 1 + recipe.holdout)
        search_seconds = min(search_seconds, recipe.budget.seconds or search_seconds)
        return (
            f"Estimated time on this machine: {format_duration(embedding_seconds + search_seconds)} "
            f"({format_duration(embedding_seconds)} to embed, {format_duration(search_seconds)} to search and check)."
        )

    def _validate_with(self, values: Mapping[Any, Any]) -> Recipe:
        """Validate a copy of the document that also has `values`."""
        document = replace(self.document, values=dict(self.document.values))
        for keys, value in values.items():
            document.set_value(keys, value, "")
        return validate_document(Recipe, document, self.registry)

    def _is_set(self, keys: tuple[str, ...]) -> bool:
        return self.document.get_value(keys) is not None

    def _get_elapsed_seconds(self) -> float:
        return time.perf_counter() - self.start_time


def _list_candidate_names(source: ImageOptions | TableOptions, workload: Workload) -> list[str]:
    """Return the names of the embeddings of images and text, without those of their columns."""
    backbones = [backbone.with_default_modality(workload.default_modality) for backbone in source.backbones]
    image_backbones = [backbone for backbone in backbones if backbone.get_modality() == "image"]
    return [
        *(candidate.name for candidate in expand_candidates(image_backbones, source.views)),
        *(backbone.label or backbone.get_name_prefix() for backbone in backbones if backbone.get_modality() == "text"),
        *(["n-grams"] if workload.text_columns else []),
    ]
