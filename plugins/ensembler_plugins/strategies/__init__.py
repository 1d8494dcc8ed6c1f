"""The built-in strategies. They import the scoring code lazily, so that listing them does not load JAX."""

from ensembler import Strategy, hookimpl
from ensembler_plugins.strategies.auto import Auto
from ensembler_plugins.strategies.fixed import Fixed
from ensembler_plugins.strategies.greedy_blend import Caruana, GreedyBlend
from ensembler_plugins.strategies.greedy_concat import GreedyConcat
from ensembler_plugins.strategies.meta import Bagged, Nested
from ensembler_plugins.strategies.stack import Stack


@hookimpl
def ensembler_strategies() -> list[type[Strategy]]:
    return [Auto, GreedyBlend, GreedyConcat, Caruana, Nested, Bagged, Stack, Fixed]
