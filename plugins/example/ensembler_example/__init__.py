"""The hook implementations. Each returns a list of component classes."""

import ensembler
from ensembler_example.backbone import ColorTexture
from ensembler_example.head import Lda
from ensembler_example.metric import PoissonDeviance
from ensembler_example.source import SqlitePredictions
from ensembler_example.strategy import LeastSquares


@ensembler.hookimpl
def ensembler_backbones() -> list[type[ensembler.Backbone]]:
    return [ColorTexture]


@ensembler.hookimpl
def ensembler_metrics() -> list[type[ensembler.Metric]]:
    return [PoissonDeviance]


@ensembler.hookimpl
def ensembler_heads() -> list[type[ensembler.Head]]:
    return [Lda]


@ensembler.hookimpl
def ensembler_strategies() -> list[type[ensembler.Strategy]]:
    return [LeastSquares]


@ensembler.hookimpl
def ensembler_sources() -> list[type[ensembler.Source]]:
    return [SqlitePredictions]
