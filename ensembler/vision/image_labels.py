"""Loads images as rows: labeled by their directories or by a table, or unlabeled for inference."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl

from ensembler.cache.resumable_array import VisionCache
from ensembler.data.layout import Layout
from ensembler.data.options import LabelOptions, as_tuple
from ensembler.data.pool import Array, Labels, MetricRequirements
from ensembler.errors import InputError
from ensembler.io.dataset import InferenceInputs
from ensembler.io.formats import name_keywords
from ensembler.io.formats.file_reader import FileReader
from ensembler.io.formats.table import Table
from ensembler.io.tabular.label_loader import read_label_table
from ensembler.io.tabular.label_table import LabelTable
from ensembler.io.tabular.submission_template import SubmissionTemplate
from ensembler.utils.messages import format_list, pluralize
from ensembler.vision import image_discovery
from ensembler.vision.image_discovery import ImageDirectory
from ensembler.vision.image_files import ImageFiles, describe_skipped_files, validate_images
from ensembler.vision.image_listing import ImageListing, list_inference_images
from ensembler.vision.pixel_format import PixelFormat

_SPLIT_NAMES = name_keywords.TEST | name_keywords.OUT_OF_FOLD | {"train", "training", "testing", "images", "set"}
_CLASSIFICATION_REQUIREMENTS = MetricRequirements("classes", frozenset({"binary", "multiclass"}), "decisions")
_SKIP_INVALID_HINT = "To skip such images and their labels, set candidates.skip_invalid=true."


@dataclass(frozen=True)
class ImageRows:
    images: ImageFiles
    ids: pl.Series
    notes: tuple[str, ...] = ()
    labels: Labels | None = None
    layout: Layout | None = None
    submission_template: SubmissionTemplate | None = None

    def with_values(self, values: Sequence[Array]) -> InferenceInputs:
        listing = ImageListing(self.images.paths, self.ids, self.submission_template)
        return listing.with_values(values, self.layout)


def has_class_directories(directory: ImageDirectory) -> bool:
    """Whether the images are in more than one top-level subdirectory, counting the root as one."""
    return len({path.relative_to(directory.root).parent.parts[:1] for path in directory.images}) > 1


def _build_class_table(directory: ImageDirectory, options: LabelOptions) -> Table:
    if unlabeled := [path.name for path in directory.images if path.parent == directory.root]:
        raise InputError(
            f"{directory.root} has {pluralize(len(unlabeled), 'image')} outside any class directory "
            f"({format_list(unlabeled)}). Put every image in a directory named for its class, or set labels.path."
        )
    classes = [image_discovery.as_unicode(path.relative_to(directory.root).parts[0]) for path in directory.images]
    if any(name.lower().startswith("train") for name in classes) and all(
        name_keywords.has_only_words(name, _SPLIT_NAMES) for name in classes
    ):
        raise InputError(
            f"{directory.root} contains {format_list(sorted(set(classes)))}, which look like splits, not classes. Set "
            "candidates.path to the training directory, and candidates.test to the test directory."
        )
    columns = [pl.Series(image_discovery.make_image_ids(directory.images)), pl.Series(classes)]
    return Table(
        str(directory.root), ((*as_tuple(options.id), "id")[0], (*as_tuple(options.target), "label")[0]), columns
    )


def _read_image_labels(table: Table, options: LabelOptions, requirements: MetricRequirements | None) -> LabelTable:
    """Without a metric's `requirements`, integer labels are read as classes."""
    if requirements is None:
        with suppress(InputError):
            return read_label_table(table, table.origin, options, None, _CLASSIFICATION_REQUIREMENTS)
    return read_label_table(table, table.origin, options, None, requirements)


def _get_image_ids(label_table: LabelTable) -> pl.Series:
    if (id_index := label_table.id_index or label_table.frame_index) is None or len(label_table.row_source.key) > 1:
        raise InputError(f"{label_table.origin} has no single column that names the images. Set labels.id.")
    return id_index.ids


def _validate_groups_within_folds(labels: Labels, images: ImageFiles, origin: str) -> None:
    """Reject a fold column that splits one of the user's groups, since both constraints cannot hold."""
    if labels.groups is None or labels.folds is None:
        return
    _, first_rows, group_indices = np.unique(labels.groups, return_index=True, return_inverse=True)
    first_in_group = first_rows[group_indices]
    if len(split_rows := np.flatnonzero(labels.folds != labels.folds[first_in_group])):
        first, second = (images.paths[row].name for row in (first_in_group[split_rows[0]], split_rows[0]))
        raise InputError(
            f"{origin}: the fold column splits {pluralize(len(set(group_indices[split_rows])), 'group')}: {first} and "
            f"{second} have one group but different folds. Drop labels.fold to split by group, or labels.group to "
            "keep the given folds."
        )


def _group_duplicates(labels: Labels, images: ImageFiles) -> tuple[Labels, list[str]]:
    """Put identical images in one group, merging any of the user's groups that they connect."""
    _, first_rows, content_indices = np.unique(images.digests, return_index=True, return_inverse=True)
    rows = np.arange(len(images))
    if len(first_rows) == len(rows):
        return labels, []
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    representatives = [first_rows[content_indices]]
    if labels.groups is not None:
        representatives.append(np.unique(labels.groups, return_index=True)[1][labels.groups])
    edges = (np.tile(rows, len(representatives)), np.concatenate(representatives))
    groups = connected_components(coo_array((np.ones(len(edges[0])), edges), (len(rows),) * 2), directed=False)[1]
    duplicate_rows = np.flatnonzero(representatives[0] != rows)
    pairs = [f"{images.paths[row].name} = {images.paths[representatives[0][row]].name}" for row in duplicate_rows]
    note = f"Identical images are kept in one group: {format_list(pairs, 3)}."
    if conflict_count := int((labels.y != labels.y[representatives[0]]).reshape(len(rows), -1).any(axis=1).sum()):
        note += f" The labels differ in {pluralize(conflict_count, 'pair')}."
    return replace(labels, groups=groups.astype(np.int32)), [note]


def _select_valid_images(
    paths: Sequence[Path], directory: ImageDirectory, cache: VisionCache, skip_invalid: bool, pixel_format: PixelFormat
) -> tuple[ImageFiles, list[str]]:
    images, extrema = validate_images(paths, cache, pixel_format, None if skip_invalid else _SKIP_INVALID_HINT)
    images = replace(images, pixel_format=pixel_format.fit_range(extrema))
    return images, describe_skipped_files("not readable", sorted(set(paths) - set(images.paths)), directory.root)


def _describe_pixel_range(pixel_format: PixelFormat) -> list[str]:
    if pixel_format.pixel_range is None:
        return []
    black, white = pixel_format.pixel_range
    return [f"Images with more than 8 bits per channel are read with pixel_range [{black:g}, {white:g}]."]


def load_unlabeled_images(
    directory: ImageDirectory, cache: VisionCache, skip_invalid: bool, pixel_format: PixelFormat
) -> ImageRows:
    images, skip_notes = _select_valid_images(directory.images, directory, cache, skip_invalid, pixel_format)
    notes = (
        f"Images: {directory.root} ({pluralize(len(images), 'row')}, with no labels).",
        *_describe_pixel_range(images.pixel_format),
        *skip_notes,
        *describe_skipped_files("not images", directory.other_files, directory.root),
    )
    return ImageRows(images, pl.Series(image_discovery.make_image_ids(images.paths)), notes)


def load_labeled_images(
    directory: ImageDirectory,
    options: LabelOptions,
    requirements: MetricRequirements | None,
    cache: VisionCache,
    skip_invalid: bool,
    pixel_format: PixelFormat,
) -> ImageRows:
    """Rows follow the order of the label table, if there is one."""
    if options.path:
        table = FileReader().read_file(Path(options.path), verbatim=True)
        if not isinstance(table, Table):
            raise InputError(f"{options.path} must be a table with a column of image names and one of labels.")
    else:
        table = _build_class_table(directory, options)
        options = options.model_copy(update={"id": table.names[0], "target": table.names[1]})
    label_table = _read_image_labels(table, options, requirements)
    paths = (
        image_discovery.match_ids_to_images(_get_image_ids(label_table).to_list(), table.origin, directory)
        if options.path
        else directory.images
    )
    images, skip_notes = _select_valid_images(paths, directory, cache, skip_invalid, pixel_format)
    if skip_notes:
        is_valid = pl.Series(list(map(set(images.paths).__contains__, paths)))
        label_table = _read_image_labels(
            replace(table, columns=[column.filter(is_valid) for column in table.columns]), options, requirements
        )
    if requirements:
        _validate_groups_within_folds(label_table.labels, images, table.origin)
    labels, duplicate_notes = _group_duplicates(label_table.labels, images)
    classes = f"; classes {format_list(labels.classes, 15)}" if labels.classes else ""
    positive = f"; the positive class is {labels.classes[1]!r}" if labels.task == "binary" else ""
    notes = (
        f"Labels: {table.origin} ({labels.task}, {pluralize(len(labels), 'image')}{classes}{positive}).",
        *label_table.notes,
        *_describe_pixel_range(images.pixel_format),
        *duplicate_notes,
        *skip_notes,
        *describe_skipped_files("no label", sorted(set(directory.images) - set(paths)), directory.root),
        *describe_skipped_files(
            "not images", [path for path in directory.other_files if str(path) != options.path], directory.root
        ),
    )
    return ImageRows(images, _get_image_ids(label_table), notes, labels, label_table.layout)


def load_inference_images(
    directories: Sequence[ImageDirectory],
    cache: VisionCache,
    pixel_format: PixelFormat,
    layout: Layout | None = None,
    sample: str | None = None,
) -> ImageRows:
    """Load images for inference, in the given order or that of `sample`. A repeated path gives a repeated row.

    Invalid images are never skipped, since each needs a prediction. `pixel_format` is that of the training images.
    """
    listing = list_inference_images(directories, layout, sample)
    images, extrema = validate_images(listing.paths, cache, pixel_format)
    images = replace(images, pixel_format=pixel_format.validate_range(extrema))
    return ImageRows(images, listing.ids, listing.notes, layout=layout, submission_template=listing.template)
