"""Candidates that are made from images."""

from typing import Any

from pydantic import Field

from ensembler import Dataset, Source
from ensembler.extend import (
    BackboneList,
    ImageOptions,
    LabelOptions,
    MetricRequirements,
    SubmissionOptions,
    serialize_view_grids,
)


class Images(ImageOptions, Source):
    """Directories of images, embedded by each backbone at each view, or with `train`, predicted."""

    name = "images"
    gives = "embeddings"

    backbones: BackboneList = Field(min_length=1, examples=ImageOptions.model_fields["backbones"].examples)
    """The backbones: names, `hf:OWNER/NAME`, `.keras` or `.onnx` files, or mappings with `use` and options."""

    @property
    def embedded(self) -> bool:
        return not self.has_training

    def dump_options(self) -> dict[str, Any]:
        return {**super().dump_options(), "views": serialize_view_grids(self.views)}

    def load(self, labels: LabelOptions, submission: SubmissionOptions, needs: MetricRequirements) -> Dataset:
        return self.build_dataset(labels, submission, needs)
