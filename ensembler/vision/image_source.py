"""The options of the `images` source. Importing this module loads neither Keras nor Polars."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import Field, model_validator

from ensembler.data.options import LabelOptions, Location, Options, SubmissionOptions, as_tuple
from ensembler.data.pool import MetricRequirements, Pool
from ensembler.errors import InputError, RecipeError
from ensembler.io.dataset import Dataset, InferenceInputs
from ensembler.vision.base import Backbone, ViewGrids
from ensembler.vision.candidates import ImageCandidate, expand_candidates, select_candidates
from ensembler.vision.pixel_format import DEFAULT_BACKGROUND, GrayLevel, PixelFormat, PixelRange
from ensembler.vision.training.options import Train

if TYPE_CHECKING:
    from ensembler.cache.resumable_array import VisionCache
    from ensembler.vision.image_labels import ImageRows


class ImageOptions(Options):
    """The images to embed or train on, and the backbones and views to use."""

    path: Location = Field(examples=["images"])
    """A directory with one subdirectory per class, or with the images that the label table names."""
    test: Location | tuple[Location, ...] | None = None
    """Directories or files of test images."""
    backbones: Annotated[
        tuple[Backbone, ...],
        Field(min_length=1, examples=[[{"use": "ResNet18", "weights": "random", "views": {"size": 32}}]]),
    ]
    views: ViewGrids = ()
    """A grid of views, or a list of grids. By default, each backbone uses its default input size."""
    train: Train | None = None
    """Options for fine-tuning the backbones with cross-validation. If set, the candidates are their out-of-fold
    predictions instead of embeddings."""
    skip_invalid: bool = False
    """Whether to skip, and list, unreadable images under `path`."""
    pixel_range: PixelRange | None = None
    """The values of black and white in images with more than 8 bits per channel. Values outside them are clipped.
    By default, the smallest range of 8, 10, 12, 14 or 16 bits that holds all the images under `path`."""
    background: GrayLevel | None = DEFAULT_BACKGROUND
    """The gray level that transparent pixels are composited on. With null, the alpha channel is discarded."""

    _seed: int = 0

    @model_validator(mode="after")
    def _validate_candidates(self) -> Self:
        resolved = self.model_copy(update={"train": self.train and self._resolve_shared_training()})
        resolved.list_candidates()
        return resolved

    def _resolve_shared_training(self) -> Train:
        """Return the shared options, with `folds` and `seed` taken from whichever `train` sets them."""
        all_options, shared = [self.train, *(backbone.train for backbone in self.backbones)], self.train or Train()
        for key in ("folds", "seed"):
            values = {
                getattr(options, key) for options in all_options if options and key in options.model_fields_set
            } - {None}
            if len(values) > 1:
                raise RecipeError(f"all backbones share their folds, so `train` can have only one `{key}`.")
            shared = shared.model_copy(update={key: values.pop()} if values else {})
        return shared

    @property
    def has_training(self) -> bool:
        return any([self.train, *(backbone.train for backbone in self.backbones)])

    def with_seed(self, seed: int) -> Self:
        seeded = self.model_copy()
        seeded._seed = seed
        return seeded

    def list_candidates(self) -> list[ImageCandidate]:
        """Resolve each backbone's training options. If only some have any, the others train only their heads."""
        if not self.has_training:
            return expand_candidates(self.backbones, self.views)
        shared = self._resolve_shared_training()
        overrides = {"folds": shared.folds, "seed": self._seed if shared.seed is None else shared.seed}
        default = shared if self.train else shared.model_copy(update={"layers": "head"})
        settings = [
            (backbone.train.with_defaults(shared) if backbone.train else default).model_copy(update=overrides)
            for backbone in self.backbones
        ]
        pairs = zip(self.backbones, settings, strict=True)
        return expand_candidates(
            [backbone.model_copy(update={"train": train}) for backbone, train in pairs], self.views
        )

    def load_image_rows(
        self,
        labels: LabelOptions,
        submission: SubmissionOptions,
        requirements: MetricRequirements | None,
        cache: VisionCache,
    ) -> tuple[ImageRows, ImageRows | None]:
        """Load and validate the training and test images. Labels are optional if `requirements` is None."""
        from ensembler.vision import image_discovery, image_labels

        if not Path(self.path).is_dir():
            raise InputError(f"There is no directory {self.path}. Set candidates.path to the image directory.")
        directory = image_discovery.scan_image_directory(Path(self.path))
        test_directories = [image_discovery.scan_image_directory(Path(path)) for path in as_tuple(self.test)]
        if submission.sample and not test_directories:
            raise InputError(f"{submission.sample} is a sample submission, but candidates.test names no images.")
        nested_paths = {
            path for scanned in test_directories if directory.root in scanned.root.parents for path in scanned.images
        }
        if nested_paths and not labels.path:
            raise InputError(
                f"{min(nested_paths).parent} contains test images, and would be a class of {directory.root}. "
                "Move it outside that directory."
            )
        pixel_format = PixelFormat(
            pixel_range=self.pixel_range, clip=bool(self.pixel_range), background=self.background
        )
        if requirements or labels.path or image_labels.has_class_directories(directory):
            train = image_labels.load_labeled_images(
                directory, labels, requirements, cache, self.skip_invalid, pixel_format
            )
        else:
            train = image_labels.load_unlabeled_images(directory, cache, self.skip_invalid, pixel_format)
        if train.layout:
            train = replace(train, layout=train.layout.model_copy(update={"submission_scale": submission.scale}))
        if not test_directories:
            return train, None
        test = image_labels.load_inference_images(
            image_discovery.deduplicate_images(test_directories),
            cache,
            train.images.pixel_format,
            train.layout,
            submission.sample,
        )
        return replace(train, notes=(*train.notes, f"Test images: {len(test.ids):,}.", *test.notes)), test

    def build_dataset(
        self, labels: LabelOptions, submission: SubmissionOptions, requirements: MetricRequirements
    ) -> Dataset:
        from ensembler.cache.resumable_array import VisionCache
        from ensembler.vision.directory_labels import read_directory_labels
        from ensembler.vision.extraction import extract_embeddings, get_costs
        from ensembler.vision.extractor import ImageExtractor
        from ensembler.vision.thumbnails import render_thumbnail
        from ensembler.vision.training import oof_predictions

        cache, candidates = VisionCache(), self.list_candidates()
        train, test = self.load_image_rows(labels, submission, requirements, cache)
        assert train.labels is not None and train.layout is not None
        names = tuple(candidate.name for candidate in candidates)
        table_paths = [Path(path) for path in (labels.path, submission.sample) if path]
        layout = train.layout.model_copy(update={"candidates": names})
        input_paths = (*train.images.paths, *(test.images.paths if test else ()), *table_paths)
        dataset = Dataset(Pool((), ()), train.labels, layout, train.ids, train.notes, input_paths)
        dataset = replace(dataset, render_thumbnail=partial(render_thumbnail, train.images))
        if test:
            test_labels, notes = read_directory_labels(train, test, list(map(Path, as_tuple(self.test))), requirements)
            dataset = replace(dataset, test_labels=test_labels, notes=(*dataset.notes, *notes))
        if self.has_training:
            return oof_predictions.build_trained_dataset(candidates, dataset, train, test)

        def embed_test_images(members: Sequence[str]) -> InferenceInputs:
            assert test is not None
            return test.with_values(extract_embeddings(select_candidates(candidates, members), [test.images], cache)[0])

        return replace(
            dataset,
            pool=Pool(names, extract_embeddings(candidates, [train.images], cache, measure_costs=True)[0]),
            costs=get_costs(candidates, train.images, cache),
            test=embed_test_images if test else None,
            extractor=lambda members: ImageExtractor(
                select_candidates(candidates, members), pixel_format=train.images.pixel_format
            ),
        )
