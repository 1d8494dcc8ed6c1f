"""The backbones and views that `fit` considers, in order of priority. `benchmarks/fit.py` evaluates them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from importlib.util import find_spec
from typing import Any

import numpy as np

MIN_ELONGATION = 1.6
"""Views are square unless the median image's longer side is at least this many times the shorter."""
MAX_ELONGATION = 4.0
REDUCED_SIZES = (160, 128, 96, 64)
"""The sizes to try for a backbone whose first view takes too long."""
ENGLISH_ENCODER = "hf:sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_ENCODER = "hf:sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
MAX_ENGLISH_NON_ASCII_FRACTION = 0.01


@dataclass(frozen=True)
class DefaultView:
    """A backbone at one view: its area is `size` squared, and its sides are multiples of `stride`."""

    backbone: str
    weights: str
    stride: int
    size: int = 224

    def make_grid(self, aspect_ratio: float) -> dict[str, Any]:
        """Return the recipe's `views` grid for images whose width is `aspect_ratio` times their height."""
        sides = self.size / math.sqrt(aspect_ratio), self.size * math.sqrt(aspect_ratio)
        height, width = (self.stride * round(side / self.stride) for side in sides)
        return {"height": height, "width": width}


_EFFICIENTNET = DefaultView("EfficientNetB0", "hf:timm/efficientnet_b0.ra_in1k", 32)
_DINO = DefaultView("DINOv2Small", "hf:facebook/dinov2-small", 14)
_CONVNEXT = DefaultView("ConvNeXtTiny", "hf:timm/convnext_tiny.fb_in1k", 32)
BASE_VIEWS = (_EFFICIENTNET, _DINO, replace(_EFFICIENTNET, size=288))
EXTRA_VIEWS = (_CONVNEXT, replace(_DINO, size=336), replace(_EFFICIENTNET, size=160))
"""Added on a GPU, or if a time limit leaves room for them."""


def choose_aspect_ratio(image_sizes: Sequence[tuple[int, int]]) -> float:
    """Return the views' width over their height."""
    ratio = float(np.median([width / height for width, height in image_sizes]))
    is_elongated = max(ratio, 1 / ratio) >= MIN_ELONGATION
    return float(np.clip(ratio, 1 / MAX_ELONGATION, MAX_ELONGATION)) if is_elongated else 1.0


def build_backbone_options(views: Sequence[DefaultView], aspect_ratio: float) -> list[dict[str, Any]]:
    """Return the recipe's `backbones`: one entry for each backbone, with all of its views."""
    grids: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for view in views:
        grids.setdefault((view.backbone, view.weights), []).append(view.make_grid(aspect_ratio))
    return [{"use": name, "weights": weights, "views": grid} for (name, weights), grid in grids.items()]


def list_base_backbones() -> list[dict[str, Any]]:
    """Return the recipe's `backbones` for views that the user sets."""
    weights_by_backbone = {view.backbone: view.weights for view in BASE_VIEWS}
    return [{"use": name, "weights": weights} for name, weights in weights_by_backbone.items()]


def choose_text_encoder(texts: Sequence[str]) -> str | None:
    """Return a sentence encoder for `texts`, or None if the extra `torch` is not installed."""
    if not find_spec("sentence_transformers"):
        return None
    letters = [character for text in texts for character in text if character.isalpha()]
    non_ascii_count = sum(not letter.isascii() for letter in letters)
    return MULTILINGUAL_ENCODER if non_ascii_count > MAX_ENGLISH_NON_ASCII_FRACTION * len(letters) else ENGLISH_ENCODER
