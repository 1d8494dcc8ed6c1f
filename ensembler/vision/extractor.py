"""The backbones and views of an ensemble's members: inference on new images."""

from __future__ import annotations

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from ensembler.cache.resumable_array import VisionCache
from ensembler.data.layout import Layout
from ensembler.data.pool import Array
from ensembler.errors import InputError
from ensembler.io.dataset import FileWriter, InferenceInputs
from ensembler.io.memory_loader import as_path_list
from ensembler.io.writers import to_pool_shape
from ensembler.vision import extractor_files, image_inputs
from ensembler.vision.base import View
from ensembler.vision.candidates import ImageCandidate
from ensembler.vision.image_predictor import ImagePredictor
from ensembler.vision.pixel_format import DEFAULT_PIXEL_FORMAT, FORMAT_1_PIXEL_FORMAT, PixelFormat
from ensembler.vision.serialization_checks import find_network_error

PathInput = str | PathLike[str]


class ImageExtractor:
    pixel_format = FORMAT_1_PIXEL_FORMAT
    """The class attribute applies to instances that were pickled in format 1, which have no such attribute."""

    def __init__(
        self,
        members: Sequence[ImageCandidate],
        model_cache: VisionCache | None = None,
        pixel_format: PixelFormat = DEFAULT_PIXEL_FORMAT,
    ) -> None:
        self.pixel_format = pixel_format
        self.members = tuple(members)
        self._models = model_cache  # This reference protects the checkpoints from cache eviction.

    @property
    def is_trained(self) -> bool:
        return bool(self.members[0].checkpoints)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(member.name for member in self.members)

    @property
    def _predictor(self) -> ImagePredictor:
        """Created on first use, since old pickles lack it. `setdefault` is atomic, so all threads share one."""
        return vars(self).setdefault("_shared_predictor", ImagePredictor(self.members, self.pixel_format))

    def read_inputs(self, inputs: Any, layout: Layout, sample_submission: str | None) -> InferenceInputs | None:
        if image_inputs.contains_images(inputs, {len(self.members), len(layout.candidates)}):
            return self.embed_images(inputs, layout, sample_submission)
        return None

    def list_components(self) -> list[View]:
        return [view for member in self.members for view in member.changes]

    def find_serialization_error(self) -> str | None:
        return find_network_error(self.members)

    def embed_images(self, images: Any, layout: Layout | None = None, sample: str | None = None) -> InferenceInputs:
        """Return the members' embeddings or, if they are trained, their predictions. This is thread-safe.

        Args:
            images: One or a list of: a path of a file, a directory or a glob, a PIL image, an array or a file's bytes.
                An array `(batch, height, width, channels)` holds several images.
            layout: The layout of the run's predictions.
            sample: A sample submission, which sets the order of the rows if `images` are paths.
        """
        if paths := as_path_list(images):
            from ensembler.vision.image_listing import list_inference_images

            listing = list_inference_images(image_inputs.scan_locations(paths), layout, sample)
            return listing.with_values(self._compute_values(listing.paths, layout), layout)
        if sample:
            raise InputError(f"{sample} orders images by their file names, so every image must be a path.")
        return InferenceInputs(self._compute_values(images, layout))

    def _compute_values(self, images: Any, layout: Layout | None) -> list[Array]:
        outputs = self._predictor.compute_outputs(image_inputs.list_image_inputs(images))
        return [to_pool_shape(y_pred, layout.task) for y_pred in outputs] if self.is_trained and layout else outputs

    def get_file_writers(self) -> dict[str, FileWriter]:
        """Return a writer for each file that `load_extractor` reads. Networks are built only when a writer runs."""
        return extractor_files.get_file_writers(self.members, self.pixel_format)


def load_extractor(directory: PathInput, registry: object, trust: bool = False) -> ImageExtractor:
    """Load the extractor that is saved in `directory`. `registry` resolves its views, and `trust` allows pickles."""
    members, pixel_format = extractor_files.load_members(Path(directory), registry, trust)
    return ImageExtractor(members, pixel_format=pixel_format)
