"""Chooses the default backbones and views that can embed a workload in the available time."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from ensembler.fitting import default_backbones as defaults
from ensembler.fitting.default_backbones import DefaultView
from ensembler.fitting.duration import format_duration
from ensembler.fitting.workload import Workload, sample_evenly

TEXT_SAMPLE_SIZE = 256


@dataclass
class BackboneChooser:
    """`estimate_seconds` takes one item of a recipe's `backbones`."""

    workload: Workload
    estimate_seconds: Callable[[Any], float]
    deadline: float
    """The value of `time.perf_counter` by which the embedding should end. The measurements use part of that time."""
    seconds: float = 0.0
    """The estimated time of the backbones that are chosen so far."""
    notes: list[str] = field(default_factory=list)

    @property
    def available_seconds(self) -> float:
        return max(0.0, self.deadline - time.perf_counter() - self.seconds)

    def choose_image_backbones(self, use_extra_views: bool) -> list[dict[str, Any]]:
        """Take the views in order of priority, until one does not fit. There is always at least one."""
        aspect_ratio = defaults.choose_aspect_ratio(self.workload.read_image_sizes())
        views: list[DefaultView] = []
        for view in (*defaults.BASE_VIEWS, *(defaults.EXTRA_VIEWS if use_extra_views else ())):
            seconds = self.estimate_seconds(*defaults.build_backbone_options([view], aspect_ratio))
            if not self._reserve_time(seconds, f"{view.backbone} at size {view.size}"):
                views += self._reduce_view(view, seconds, views)
                break
            views.append(view)
        return defaults.build_backbone_options(views, aspect_ratio)

    def _reduce_view(self, view: DefaultView, seconds: float, chosen: list[DefaultView]) -> list[DefaultView]:
        """Return a smaller view that fits, if its backbone has none among `chosen`. Time is proportional to area."""
        times = {size: seconds * (size / view.size) ** 2 for size in defaults.REDUCED_SIZES}
        sizes = [size for size in times if times[size] <= self.available_seconds] or ([] if chosen else [min(times)])
        if not sizes or any(other.backbone == view.backbone for other in chosen):
            return []
        self.seconds += times[max(sizes)]
        return [replace(view, size=max(sizes))]

    def add_base_backbones(self) -> list[dict[str, Any]]:
        """Return the default image backbones without views, for those that the user sets. None is left out."""
        backbones = defaults.list_base_backbones()
        self.seconds += sum(map(self.estimate_seconds, backbones))
        return backbones

    def choose_text_backbones(self) -> list[str]:
        texts = [text for column in self.workload.text_columns for text in sample_evenly(column, TEXT_SAMPLE_SIZE)]
        if (encoder := defaults.choose_text_encoder(texts)) is None:
            self.notes.append(
                "Text is embedded by n-grams only. A sentence encoder is usually more accurate: install the extra "
                "`torch`, as in `pip install '.[torch]'`, and `fit` adds one."
            )
            return []
        return [encoder] if self._reserve_time(self.estimate_seconds(encoder), encoder) else []

    def _reserve_time(self, seconds: float, name: str) -> bool:
        """Return whether `seconds` are available. If not, add a note about `name`."""
        if seconds > self.available_seconds:
            self.notes.append(f"Left out: {name} would take {format_duration(seconds)}; a higher --time-limit adds it.")
            return False
        self.seconds += seconds
        return True
