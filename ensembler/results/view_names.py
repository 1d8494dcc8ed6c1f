"""Parses the model and the view from a candidate's name, such as `ResNet18_160x224_flip`."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from ensembler.registry import Registry
from ensembler.vision.base import Backbone
from ensembler.vision.encoder import Encoder


class ParsedViewName(NamedTuple):
    model: str
    height: int
    width: int
    mirror: bool
    other_transforms: str
    """The remaining transforms of the view."""


def parse_view_from_name(name: str) -> ParsedViewName | None:
    if not (match := re.fullmatch(r"(.+)_([0-9]{1,4})x([0-9]{1,4})(_.*)?", name)):
        return None
    other_transforms, mirror_count = re.subn(r"_flip(?!_vertical)(?=_|$)", "", match[4] or "")
    return ParsedViewName(match[1], int(match[2]), int(match[3]), bool(mirror_count), other_transforms.strip("_"))


def parse_view_names(names: Iterable[str], from_images: bool) -> dict[str, ParsedViewName]:
    """The candidates that are views of images, by name.

    A size alone is no evidence, since `mlp_64x32` gives layer widths. The run must be `from_images`, or the model must
    be named after an installed backbone or have a mirrored view among `names`.
    """
    views = {name: view for name in names if (view := parse_view_from_name(name))}
    if from_images or not views:
        return views
    backbones = Registry.installed().components[Backbone]
    # An encoder or a backbone with a `path` loads any model, so its name identifies no architecture.
    prefixes = tuple(
        _normalize_name(name)
        for name, backbone in backbones.items()
        if "path" not in backbone.model_fields and not issubclass(backbone, Encoder)
    )
    mirrored_models = {view.model for view in views.values() if view.mirror}
    return {
        name: view
        for name, view in views.items()
        if view.model in mirrored_models or _normalize_name(view.model).startswith(prefixes)
    }


def _normalize_name(name: str) -> str:
    return re.sub(r"[_-]", "", name).casefold()
