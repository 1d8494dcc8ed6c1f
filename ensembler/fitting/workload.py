"""The labels, images and texts that a recipe's source will embed, read before any backbone is chosen."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar, get_args

from ensembler.cache.resumable_array import VisionCache
from ensembler.columns.loader import inspect_table
from ensembler.columns.options import TableOptions
from ensembler.data.layout import Layout
from ensembler.data.pool import Labels, MetricRequirements, Task
from ensembler.data.relations import select_rows
from ensembler.errors import InputError
from ensembler.recipe.schema import Recipe
from ensembler.vision.base import Modality
from ensembler.vision.decoding import load_encoded_image, translate_decoding_errors
from ensembler.vision.image_source import ImageOptions
from ensembler.vision.pixel_format import DEFAULT_PIXEL_FORMAT

T = TypeVar("T")

IMAGE_SAMPLE_SIZE = 16
_ANY_TASK = MetricRequirements("any", frozenset(get_args(Task)), "decisions")
_CLASSIFICATION = MetricRequirements("any", frozenset({"binary", "multiclass"}), "decisions")


def sample_evenly(items: Sequence[T], max_count: int) -> Sequence[T]:
    """Return the middle item of each of up to `max_count` equal parts."""
    count = min(max_count, len(items))
    return [items[(2 * index + 1) * len(items) // (2 * count)] for index in range(count)]


@dataclass(frozen=True)
class Workload:
    labels: Labels
    layout: Layout
    test_row_count: int
    image_columns: Sequence[Sequence[Path]] = ()
    """The distinct images of each column. A directory is one column."""
    text_columns: Sequence[Sequence[str]] = ()
    """The distinct texts of each column."""

    @property
    def default_modality(self) -> Modality:
        """What a backbone without a modality of its own embeds, as the `table` source decides it."""
        return "image" if self.image_columns else "text"

    def read_image_sizes(self) -> list[tuple[int, int]]:
        """Return the `(width, height)` of a sample of the images. The source reports those that are invalid."""
        sizes = []
        for path in sample_evenly([path for column in self.image_columns for path in column], IMAGE_SAMPLE_SIZE):
            with suppress(InputError), translate_decoding_errors(path):
                sizes.append(load_encoded_image(path.read_bytes(), DEFAULT_PIXEL_FORMAT, draft=False)[0].size)
        return sizes or [(1, 1)]


def read_workload(recipe: Recipe, has_metric: bool) -> Workload:
    """Unless `has_metric`, the recipe's metric is a placeholder, and the labels alone determine the task."""
    source, requirements = recipe.candidates, recipe.metric.requirements if has_metric else _ANY_TASK
    if isinstance(source, ImageOptions):
        if not (has_metric or recipe.labels.path or recipe.labels.task):
            requirements = _CLASSIFICATION  # Directories named 0 to 9 are classes.
        train, test = source.load_image_rows(recipe.labels, recipe.submission, requirements, VisionCache())
        assert train.labels and train.layout
        return Workload(train.labels, train.layout, len(test.ids) if test else 0, [train.images.paths])
    assert isinstance(source, TableOptions)
    table = inspect_table(source, recipe.labels, requirements)
    labels, is_labeled = table.label_table.labels, table.label_table.is_labeled
    rows = table.rows if is_labeled is None else table.rows.take_rows(is_labeled.nonzero()[0])
    return Workload(
        labels if is_labeled is None else select_rows(labels, is_labeled),
        table.label_table.layout,
        len(table.test_rows or ()),
        [list(dict.fromkeys(filter(None, rows.read_images(column)))) for column in table.roles.image],
        [list(dict.fromkeys(filter(str.strip, rows.read_texts(column)))) for column in table.roles.text],
    )
