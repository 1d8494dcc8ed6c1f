"""The built-in sources of candidates."""

from ensembler import Source, hookimpl
from ensembler_plugins.sources.embeddings import Embeddings
from ensembler_plugins.sources.images import Images
from ensembler_plugins.sources.predictions import Predictions
from ensembler_plugins.sources.table import Table


@hookimpl
def ensembler_sources() -> list[type[Source]]:
    return [Images, Predictions, Embeddings, Table]
