"""Embeds a column of images with the machinery of the `images` source."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from ensembler.cache.resumable_array import VisionCache
from ensembler.columns.block import (
    Block,
    ColumnCandidate,
    FittedBlock,
    SavedBlock,
    gather_embeddings,
    index_distinct_inputs,
)
from ensembler.columns.rows import InputRows, is_file
from ensembler.data.component import Component
from ensembler.data.pool import Array
from ensembler.errors import InputError
from ensembler.io.dataset import FileWriter
from ensembler.utils.messages import pluralize
from ensembler.vision.candidates import ImageCandidate, select_candidates
from ensembler.vision.extraction import extract_embeddings, get_costs
from ensembler.vision.extractor import ImageExtractor, load_extractor
from ensembler.vision.extractor_files import EXTRACTOR_RECORD_FILE
from ensembler.vision.image_files import validate_images
from ensembler.vision.pixel_format import DEFAULT_PIXEL_FORMAT
from ensembler.vision.thumbnails import render_thumbnail


def read_existing_images(rows: InputRows, column: str) -> list[Any]:
    """Return `rows.read_images(column)`, after checking that each path is a file."""
    images = rows.read_images(column)
    if absent := [image for image in images if isinstance(image, Path) and not is_file(image)]:
        raise InputError(
            f"{rows.table.origin}: column {column!r} names {pluralize(len(absent), 'file')} that cannot be found, such "
            f"as {absent[0]}. A path must be absolute, or relative to the table's directory or the working directory."
        )
    return images


@dataclass(frozen=True, eq=False)
class ImageBlock(Block):
    """One column, with a candidate for each backbone and view. A missing image has an embedding of zeros."""

    kind = "images"
    main_file = EXTRACTOR_RECORD_FILE

    candidates: tuple[ColumnCandidate, ...]
    extractor: ImageExtractor

    def embed_rows(self, rows: InputRows) -> list[Array]:
        images = read_existing_images(rows, self.candidates[0].columns[0])
        is_present = np.array([image is not None for image in images])
        if not is_present.any():
            return [np.zeros((len(rows), candidate.width), np.float32) for candidate in self.candidates]
        values = self.extractor.embed_images([image for image in images if image is not None]).values
        indices = np.where(is_present, np.cumsum(is_present) - 1, -1)
        return [gather_embeddings(embeddings, indices) for embeddings in values]

    def select_candidates(self, names: Collection[str]) -> Self:
        candidates = tuple(candidate for candidate in self.candidates if candidate.name in names)
        members = select_candidates(self.extractor.members, [candidate.name for candidate in candidates])
        return type(self)(candidates, ImageExtractor(members, pixel_format=self.extractor.pixel_format))

    def list_components(self) -> Sequence[Component]:
        return self.extractor.list_components()

    def find_serialization_error(self) -> str | None:
        return self.extractor.find_serialization_error()

    def get_file_writers(self) -> dict[str, FileWriter]:
        return self.extractor.get_file_writers()

    @classmethod
    def load_block(cls, saved: SavedBlock) -> Self:
        saved.read_verified_bytes()
        return cls(saved.candidates, load_extractor(saved.path.parent, saved.registry, saved.trust))


def embed_image_column(members: Sequence[ImageCandidate], column: str, rows: InputRows) -> FittedBlock:
    """Embed the training rows through the cache, each distinct file once."""
    paths, cache = read_existing_images(rows, column), VisionCache()
    distinct_paths = list(dict.fromkeys(filter(None, paths)))
    images, extrema = validate_images(distinct_paths, cache, DEFAULT_PIXEL_FORMAT, "To skip an image, empty its cell.")
    images = replace(images, pixel_format=DEFAULT_PIXEL_FORMAT.fit_range(extrema))
    values = extract_embeddings(members, [images], cache, measure_costs=True)[0]
    candidates = tuple(
        ColumnCandidate(name=member.name, columns=(column,), width=embeddings.shape[1])
        for member, embeddings in zip(members, values, strict=True)
    )
    # Copies of a file take the embedding of the first, so that they are recognized as duplicates exactly.
    _, first_indices, content_indices = np.unique(images.digests, return_index=True, return_inverse=True)
    indices = np.append(first_indices[content_indices], -1)[index_distinct_inputs(paths, distinct_paths)]
    return FittedBlock(
        ImageBlock(candidates, ImageExtractor(members, pixel_format=images.pixel_format)),
        (gather_embeddings(embeddings, indices) for embeddings in values),
        list(get_costs(members, images, cache).values()),
        lambda row: render_thumbnail(images, indices[row]) if indices[row] >= 0 else None,
    )
