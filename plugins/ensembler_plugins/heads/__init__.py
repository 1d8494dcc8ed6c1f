"""The built-in probe heads. They import JAX lazily, so that listing them does not load it."""

from ensembler import Head, hookimpl
from ensembler_plugins.heads.dense import Linear, Mlp, Paper, Ridge
from ensembler_plugins.heads.keras_head import KerasHead
from ensembler_plugins.heads.knn import Neighbours
from ensembler_plugins.heads.rbf import Rbf
from ensembler_plugins.heads.sklearn_head import SklearnHead


@hookimpl
def ensembler_heads() -> list[type[Head]]:
    return [Linear, Ridge, Rbf, Paper, Mlp, Neighbours, SklearnHead, KerasHead]
