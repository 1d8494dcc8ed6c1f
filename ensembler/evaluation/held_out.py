"""The saved results of nested cross-validation."""

from typing import Literal, TypeAlias

from ensembler.data.options import Options

DeliveredModel: TypeAlias = Literal["ensemble", "best_single", "mean_of_all"]


class FoldScore(Options):
    """One outer fold: its scores, its best single candidate, and the members of the delivered model."""

    ensemble: float
    best_single: float
    best: str
    members: dict[str, float]


class HeldOutSummary(Options):
    """Held-out scores, pooled over all outer folds, in the metric's units."""

    ensemble: float
    """The score of the delivered model, which is a baseline if `discarded_ensemble` is set."""
    best_single: float
    """The best single candidate's score. It and `mean_of_all` get the same kind of post-processing as the ensemble."""
    mean_of_all: float | None
    """The uniform average's score. For embeddings, that of a head on all of them, or None if they are too large."""
    gain: float
    """The gain of the searched ensemble over the best single candidate; positive if the ensemble is better."""
    gain_interval: tuple[float, float] | None
    """The 95% confidence interval of `gain`. None if the rows cannot be resampled, as with a single group."""
    verdict: Literal["gain", "no clear gain", "worse"]
    suspect: str | None
    """The first of `suspects`."""
    suspects: tuple[str, ...] = ()
    """The candidates whose scores are so much better than the others' that they suggest label leakage, best first."""
    constant: float | None = None
    """The score of the best constant prediction. None if the metric is undefined for a constant."""
    beats_constant: bool | None = None
    """Whether the delivered model's gain over `constant` has a 95% interval above zero."""
    post_processing_gain: float | None = None
    """The best single candidate's gain from calibration or threshold tuning. It is not included in `gain`."""
    stacking_gain: float | None = None
    """The part of `gain` that is due to stacking; the rest is due to combining. None if stacking was not tried."""
    discarded_ensemble: float | None = None
    """The score of the searched ensemble, if a baseline replaced it."""
    unpruned: float | None = None
    """With `budget.prune`, the score that the folds' ensembles had before they were pruned."""
    split: str
    rows: int
    folds: tuple[FoldScore, ...]
