"""Candidates that are files of embeddings."""

from typing import Annotated

from pydantic import Field

from ensembler import Dataset, Location, Source
from ensembler.extend import LabelOptions, MetricRequirements, SubmissionOptions


class Embeddings(Source):
    """Embeddings from any model, in NumPy, Parquet or CSV files."""

    name = "embeddings"
    gives = "embeddings"

    files: Location | Annotated[tuple[Location, ...], Field(min_length=1)] = Field(examples=["embeddings"])
    """Files, directories or globs of embeddings, or a directory that `ensembler embed` wrote."""
    test: Location | tuple[Location, ...] | None = None
    """Files, directories or globs of test embeddings, which are paired with the candidates by name."""
    pred: str | tuple[str, ...] | None = None
    """The columns of a table that hold the embeddings, if not all that could."""
    exclude: str | tuple[str, ...] | None = None
    """Globs of the names or paths of candidates to leave out."""

    def load(self, labels: LabelOptions, submission: SubmissionOptions, needs: MetricRequirements) -> Dataset:
        from ensembler.extend import load_embedding_pool  # Late, so that listing components loads no table library.

        return load_embedding_pool(
            self.files, None, labels, needs, test=self.test, pred=self.pred, exclude=self.exclude, submission=submission
        )
