"""Expands backbones and view grids into named candidates."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from ensembler.errors import RecipeError, suggest_name
from ensembler.vision import view_grid
from ensembler.vision.base import Backbone, ResizeSpec, View, ViewGrids
from ensembler.vision.encoder import Encoder

if TYPE_CHECKING:
    from ensembler.vision.networks.checkpoints import Checkpoint
    from ensembler.vision.training.augmentation import EpochAugmentation


@dataclass(frozen=True)
class OutputSpec:
    """The output layer for training: its unit count (`width`) and its Keras activation (`link`)."""

    width: int
    link: str


@dataclass(frozen=True)
class ImageCandidate:
    """One backbone with one view: images are resized to `frame`, then transformed by `changes` in order."""

    name: str
    backbone: Backbone
    frame: ResizeSpec
    changes: tuple[View, ...] = ()
    output: OutputSpec | None = None
    checkpoints: tuple[Checkpoint, ...] = ()
    """One per fold, if the candidate is trained."""
    epoch: EpochAugmentation | None = None
    """If set, the output is the activations of the frozen layers for this epoch's augmented images."""

    @property
    def size(self) -> tuple[int, int]:
        return self.frame.height, self.frame.width

    @property
    def network_key(self) -> tuple[int, int, int]:
        """Candidates with equal keys share one built model."""
        return id(self.backbone), *self.size


def _build_candidate(backbone: Backbone, default_size: tuple[int, int], views: Sequence[View]) -> ImageCandidate:
    frame = default = backbone.get_default_resize()
    for view in views:
        frame = view.frame(frame)
    frame = replace(frame, height=frame.height or default_size[0], width=frame.width or default_size[1])
    changes = tuple(view for view in views if view.is_pixel_transform)
    default_crop_fraction = default.crop_fraction if frame.aspect == default.aspect else 1
    parts = [
        backbone.label or backbone.get_name_prefix(),
        f"{frame.height}x{frame.width}",
        *([frame.resample] if frame.resample != default.resample else []),
        *([frame.aspect] if frame.aspect != default.aspect else []),
        *([f"center{frame.crop_fraction:g}"] if frame.crop_fraction != default_crop_fraction else []),
        *(view.tag for view in changes),
    ]
    return ImageCandidate(re.sub(r"[^\w.+-]", "-", "_".join(parts)), backbone, frame, changes)


def _validate_image_backbone(backbone: Backbone) -> None:
    if backbone.get_modality() != "image":
        raise RecipeError(
            f"{backbone.get_name_prefix()} embeds text, but the inputs are images. Choose an image backbone, or use "
            "the source `table` with a `text` column."
        )
    if backbone.train and isinstance(backbone, Encoder):
        raise RecipeError(
            f"`train` needs Keras backbones, and {backbone.get_name_prefix()} is not one. Remove `train`, or embed "
            "with that backbone in a separate run."
        )


def _split_by_aspect(backbone: Backbone, candidates: Sequence[ImageCandidate]) -> list[ImageCandidate]:
    """Give each `aspect` its own copy of `backbone`, which is then trained on images that are resized that way."""
    backbones = {candidate.frame.aspect: backbone.model_copy() for candidate in candidates}
    return [replace(candidate, backbone=backbones[candidate.frame.aspect]) for candidate in candidates]


def expand_candidates(backbones: Sequence[Backbone], views: ViewGrids) -> list[ImageCandidate]:
    """Return the candidates sorted by name. The names are valid, distinct file names, even ignoring case."""
    view_grid.check_candidate_count(
        sum(view_grid.count_combinations(backbone.views or views) for backbone in backbones)
    )
    candidates_by_name: dict[str, ImageCandidate] = {}
    for backbone in backbones:
        _validate_image_backbone(backbone)
        default_size = backbone.get_training_size()
        candidates = [
            _build_candidate(backbone, default_size, combination)
            for combination in view_grid.iter_view_combinations(backbone.views or views)
        ]
        for size in sorted(
            {*(candidate.size for candidate in candidates), *([default_size] if backbone.train else [])}
        ):
            backbone.check_size(*size)
        for candidate in _split_by_aspect(backbone, candidates) if backbone.train else candidates:
            if candidates_by_name.setdefault(candidate.name.casefold(), candidate) != candidate:
                raise RecipeError(
                    f"two different candidates would be named {candidate.name!r}. Set a distinct `label` on each "
                    "backbone, or use view values that differ more."
                )
    return sorted(candidates_by_name.values(), key=lambda candidate: candidate.name)


def select_candidates(candidates: Iterable[ImageCandidate], names: Sequence[str]) -> list[ImageCandidate]:
    candidates_by_name = {candidate.name: candidate for candidate in candidates}
    for name in names:
        if name not in candidates_by_name:
            raise RecipeError(f"There is no candidate named {name!r}. {suggest_name(name, candidates_by_name)}")
    return [candidates_by_name[name] for name in names]
