"""Orders image files for inference and assigns their ids, without reading them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import polars as pl

from ensembler.data.layout import Layout
from ensembler.data.pool import Array
from ensembler.errors import InputError
from ensembler.io.dataset import InferenceInputs
from ensembler.io.formats.file_reader import FileReader
from ensembler.io.tabular.submission_template import SubmissionTemplate, read_submission_template
from ensembler.vision import image_discovery
from ensembler.vision.image_discovery import ImageDirectory
from ensembler.vision.image_files import describe_skipped_files


@dataclass(frozen=True)
class ImageListing:
    paths: Sequence[Path]
    ids: pl.Series
    template: SubmissionTemplate | None = None
    notes: tuple[str, ...] = ()

    def with_values(self, values: Sequence[Array], layout: Layout | None) -> InferenceInputs:
        template = self.template
        id_name = (template and template.id_name) or (layout and layout.id) or "id"
        template_paths = [Path(template.table.origin)] if template else []
        return InferenceInputs(list(values), self.ids, id_name, template, (*self.paths, *template_paths))


def list_inference_images(
    directories: Sequence[ImageDirectory], layout: Layout | None, sample: str | None
) -> ImageListing:
    """List the images in the given order or that of `sample`. A repeated path gives a repeated row."""
    paths = [path for directory in directories for path in directory.images]
    unique_paths = list(dict.fromkeys(paths))
    ids_by_path = dict(zip(unique_paths, image_discovery.make_image_ids(unique_paths), strict=True))
    ids, template = pl.Series([ids_by_path[path] for path in paths]), None
    notes = [
        note
        for directory in directories
        for note in describe_skipped_files("not images", directory.other_files, directory.root)
    ]
    if sample:
        if layout is None:
            raise InputError(f"{sample} is a sample submission, which needs labels to define its columns.")
        template = read_submission_template(Path(sample), layout, FileReader())
        if template.id_index is None:
            raise InputError(f"{sample} has no column that names the images, so their order is unknown.")
        ids = template.id_index.ids
        combined = ImageDirectory(image_discovery.find_common_root(directories), unique_paths, [])
        paths = image_discovery.match_ids_to_images(ids.to_list(), sample, combined)
        notes += describe_skipped_files("not in the sample", sorted(set(combined.images) - set(paths)), combined.root)
    return ImageListing(paths, ids, template, tuple(notes))
