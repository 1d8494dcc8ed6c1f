"""The base class of heads that predict from distances between rows."""

from abc import abstractmethod
from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from ensembler import Head, Labels
from ensembler.extend import Array, HeadParameters

if TYPE_CHECKING:
    from ensembler import Probe


class DistanceHead(Head):
    """Each concatenated embedding gets an equal share of the squared distance, whatever its width."""

    @abstractmethod
    def fit_scaled(self, column_scales: Array, x: Array, labels: Labels, w: Array, seed: int) -> HeadParameters:
        """Like `fit`, with distances between the rows of `x * column_scales`. `predict` still receives `x`."""

    def fit(self, x: Array, labels: Labels, w: Array, seed: int) -> HeadParameters:
        return self.fit_scaled(np.full(x.shape[1], x.shape[1] ** -0.5, np.float32), x, labels, w, seed)

    def extend(self, probe: "Probe", members: Sequence[str], candidates: Sequence[str]) -> list[Array]:
        def fit_and_predict(column_scales: Array, x: Array, labels: Labels, w: Array, x_new: Array) -> Array:
            return self.predict(self.fit_scaled(column_scales, x, labels, w, probe.seed), x_new, labels.task)

        return [
            probe.predict_out_of_fold(names, partial(fit_and_predict, probe.get_column_scales(names)))
            for names in ([*members, name] for name in candidates)
        ]

    def refit(self, probe: "Probe", members: Sequence[str]) -> HeadParameters:
        training_rows = probe.select_training_rows(probe.concatenate_standardized(members), probe.sample_weight)
        return self.fit_scaled(probe.get_column_scales(members), *training_rows, probe.seed)
