"""The base class of metrics that average one score per group."""

from abc import abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from ensembler import Metric
from ensembler.extend import Array


class GroupMeanMetric(Metric):
    """The mean of per-group scores. A group's weight is the mean of its rows' positive sample weights.

    Multiplying a group's sample weights by `n` therefore equals `n` copies of the group, whatever its size.
    """

    needs_groups = True

    @abstractmethod
    def get_groups(self, y: Array) -> Array:
        """Return each row's group id `(rows,)`, from the encoded targets."""

    @abstractmethod
    def score_groups(self, y: Array, y_pred: Array, sample_weight: Array) -> tuple[Array, Array, Array]:
        """Return the id, score and weight of each group that counts, as three arrays `(groups,)`."""

    @abstractmethod
    def estimate(self, y: Any, p: Any, w: Any) -> Any: ...

    def score(self, y: Any, p: Any, w: Any) -> Any:
        _, scores, weights = self.score_groups(y, p, w)
        return (scores * weights).sum() / weights.sum()

    def bundled(self, y: Array, p: Array, w: Array, blocks: Array) -> Callable[[Array], Any]:
        """If no group spans two blocks, score each group once for all resamples."""
        groups, row_blocks = self.get_groups(y)[w > 0], blocks[w > 0]
        group_blocks = np.zeros(groups.max() + 1, int)
        group_blocks[groups] = row_blocks
        if (group_blocks[groups] != row_blocks).any():
            return super().bundled(y, p, w, blocks)
        group_ids, scores, weights = self.score_groups(y, p, w)
        scored_blocks = group_blocks[group_ids]

        def score_resample(counts: Array) -> Any:
            resampled_weights = weights * counts[scored_blocks]
            return (scores * resampled_weights).sum() / resampled_weights.sum()

        return score_resample
