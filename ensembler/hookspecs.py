"""The pluggy hook specifications. Each hook returns component classes."""

from collections.abc import Iterable

import pluggy

from ensembler.io.source import Source
from ensembler.probing.probe import Head
from ensembler.scoring.metric import Metric
from ensembler.search.strategy import Strategy
from ensembler.vision.base import Backbone, View

hookspec = pluggy.HookspecMarker("ensembler")
hookimpl = pluggy.HookimplMarker("ensembler")


@hookspec
def ensembler_metrics() -> Iterable[type[Metric]]:
    """Metrics, for a recipe's `metric`."""


@hookspec
def ensembler_strategies() -> Iterable[type[Strategy]]:
    """Search strategies, for a recipe's `search`."""


@hookspec
def ensembler_sources() -> Iterable[type[Source]]:
    """Sources, for a recipe's `candidates`."""


@hookspec
def ensembler_heads() -> Iterable[type[Head]]:
    """Heads, the models fitted on embeddings, for a recipe's `head`."""


@hookspec
def ensembler_backbones() -> Iterable[type[Backbone]]:
    """Backbones and encoders, for `candidates.backbones`."""


@hookspec
def ensembler_views() -> Iterable[type[View]]:
    """Image views (test-time augmentations), for `candidates.views`."""
