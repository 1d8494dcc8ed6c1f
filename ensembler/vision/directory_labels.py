"""The labels of test images that are in directories named for their classes."""

from pathlib import Path

import polars as pl

from ensembler.data.options import LabelOptions
from ensembler.data.pool import Labels, MetricRequirements
from ensembler.io.formats.table import Table
from ensembler.io.tabular.evaluation_labels import read_test_labels
from ensembler.io.tabular.label_encoding import find_class_index
from ensembler.utils.messages import pluralize
from ensembler.vision.image_discovery import as_unicode
from ensembler.vision.image_labels import ImageRows


def read_directory_labels(
    train: ImageRows, test: ImageRows, test_roots: list[Path], requirements: MetricRequirements
) -> tuple[Labels | None, list[str]]:
    """Return the labels of `test`, or None unless a subdirectory of `test_roots` is named for a class, and notes."""
    layout = train.layout
    if layout is None or layout.task not in ("binary", "multiclass"):
        return None, []
    names = [_get_class_name(path, test_roots) for path in test.images.paths]
    if all(name is None or find_class_index(name, layout.classes) is None for name in set(names)):
        return None, []
    table = Table(str(test_roots[0]), ("label",), [pl.Series(names, dtype=pl.String)])
    layout = layout.model_copy(update={"target": table.names})
    labels, notes = read_test_labels(table, layout, LabelOptions(), requirements)
    training_digests = set(train.images.digests)
    if labels and (copy_count := sum(digest in training_digests for digest in test.images.digests)):
        notes.append(f"The test score is optimistic: {pluralize(copy_count, 'test image')} also in the training set.")
    return labels, notes


def _get_class_name(path: Path, roots: list[Path]) -> str | None:
    root = next((root for root in roots if root in path.parent.parents), None)
    return as_unicode(path.relative_to(root).parts[0]) if root else None
