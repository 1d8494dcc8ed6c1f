"""The base class for sources of candidates."""

from __future__ import annotations

from abc import abstractmethod
from typing import TYPE_CHECKING, ClassVar, Literal, Self

from ensembler.data.component import Component
from ensembler.data.options import LabelOptions, SubmissionOptions
from ensembler.data.pool import MetricRequirements

if TYPE_CHECKING:
    from ensembler.io.dataset import Dataset


class Source(Component):
    """Loads a pool of candidates and its labels."""

    gives: ClassVar[Literal["predictions", "embeddings"]] = "predictions"

    @property
    def embedded(self) -> bool:
        """Whether the candidates are embeddings. Override it if the options decide that."""
        return self.gives == "embeddings"

    def with_seed(self, seed: int) -> Self:
        """Return this source with the recipe's `seed`. Override it if the source uses randomness."""
        return self

    @abstractmethod
    def load(self, labels: LabelOptions, submission: SubmissionOptions, needs: MetricRequirements) -> Dataset:
        """Return the candidates and labels, aligned and validated.

        Args:
            labels: The labels file and its columns.
            submission: The sample submission and the output scale.
            needs: The tasks and the kind of prediction that the metric supports.
        """
