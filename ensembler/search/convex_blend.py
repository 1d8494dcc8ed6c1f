"""Blend weights that minimize a metric's training loss, by Newton's method on Gram matrices.

Bagging and pruning work on the solver's last quadratic model, so they need no further search over the rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ensembler.data.pool import Array
from ensembler.data.training_loss import TrainingLoss
from ensembler.runtime.threads import map_in_threads, map_row_chunks, single_threaded_blas
from ensembler.search.ensemble import Ensemble
from ensembler.search.problem import Problem
from ensembler.stacking.blend_losses import make_blend_loss, make_vector_encoder
from ensembler.stacking.blend_solvers import QuadraticModel, minimize_pairwise_loss, minimize_pointwise_loss
from ensembler.stacking.quadratic import solve_simplex_quadratic

PRUNING_TOLERANCE = 2e-4
"""Members are dropped while the loss of the bagged blend changes by less than this fraction."""
PRUNING_TRIAL_COUNT = 12
WORKING_SET_ROUNDS = 3
"""In a pool larger than the working set, each round replaces its unused part by the most promising candidates."""
MAX_KEPT_FRACTION = 2 / 3


def can_fit_convex_blend(problem: Problem) -> bool:
    """Whether `fit_convex_blends` optimizes a faithful stand-in for the metric of `problem`, within its budget."""
    metric, labels = problem.metric, problem.labels
    if not (training_loss := metric.get_training_loss(labels.task)):
        return False
    if problem.first_candidate or not problem.budget.is_within_budget(problem.pool.names):
        return False
    if labels.task == "multitarget" or labels.probabilities is not None:
        return False
    if metric.reads == "scores":  # A pointwise loss would penalize a candidate for a scale that the metric ignores.
        return training_loss.kind == "pairwise" or problem.has_probabilities()
    return problem.has_threshold_tuning or not metric.needs_threshold_tuning


def fit_convex_blends(problems: Sequence[Problem], bag_count: int, working_set_size: int) -> list[Ensemble]:
    """Fit non-negative weights for a batch of problems that pass `can_fit_convex_blend`.

    Args:
        problems: See `Strategy.search_batch`.
        bag_count: The number of bootstrap samples over which the weights are averaged.
        working_set_size: The maximum number of candidates that are optimized jointly.
    """
    control, candidate_count = problems[0].control, len(problems[0].pool)
    pool = _VectorPool.from_problem(problems[0])
    candidates = np.linspace(0, candidate_count - 1, min(candidate_count, working_set_size)).round().astype(int)
    uniform = np.full(len(candidates), 1 / len(candidates))
    searches = [_ConvexSearch(problem, pool, candidates, uniform) for problem in problems]
    value_count = len(candidates) * pool.vectors.shape[1]
    with control.handle_interrupt(), single_threaded_blas:
        control.on_step()
        map_in_threads(_ConvexSearch.optimize_weights, searches, value_count)
        for _ in range(WORKING_SET_ROUNDS if candidate_count > working_set_size else 0):
            if control.poll_stop_reason():
                break
            control.on_step()
            control.has_screened = True
            derivatives = pool.compute_derivatives(np.array([search.get_blend_gradient() for search in searches]))
            map_in_threads(lambda pair: pair[0].renew_working_set(pair[1]), zip(searches, derivatives, strict=True))
        if not control.poll_stop_reason():
            control.on_step()
            map_in_threads(lambda search: search.bag_and_prune(bag_count), searches, value_count)
    reason = control.stop_reason or "the weights converged, and the members that gain too little were dropped"
    return [search.to_ensemble(reason) for search in searches]


@dataclass(frozen=True)
class _VectorPool:
    """What all searches share: each candidate as one float32 vector, `(candidates, values)`."""

    vectors: Array
    training_loss: TrainingLoss
    are_probabilities: bool

    @classmethod
    def from_problem(cls, problem: Problem) -> "_VectorPool":
        values, training_loss = problem.pool.values, problem.metric.get_training_loss(problem.labels.task)
        assert training_loss
        are_probabilities = problem.has_probabilities()
        encode_vector = make_vector_encoder(problem.labels, training_loss, values[0], are_probabilities)
        vectors = np.empty((len(values), encode_vector(values[0]).size), np.float32)
        map_in_threads(
            lambda index: np.copyto(vectors[index], encode_vector(values[index]).ravel()),
            range(len(values)),
            problem.pool.value_count,
        )
        return cls(vectors, training_loss, are_probabilities)

    def compute_derivatives(self, blend_gradients: Array) -> Array:
        """Return each search's derivative toward each candidate, `(searches, candidates)`, in one pass."""
        return map_row_chunks(lambda vectors: np.vecdot(vectors[:, None], blend_gradients), self.vectors).T


@dataclass
class _ConvexSearch:
    """One problem's `weights` for the working set `candidates`, which indexes the pool."""

    problem: Problem
    pool: _VectorPool
    candidates: Array
    weights: Array
    model: QuadraticModel | None = None

    @property
    def _values_per_row(self) -> int:
        return self.pool.vectors.shape[1] // len(self.problem.w)

    @cached_property
    def _weighted_values(self) -> tuple[Array, Array]:
        """The indices of the vectors' values that have weight, and their float32 weights."""
        sample_weight, label_mask = self.problem.w, self.problem.labels.label_mask
        weights = np.repeat(sample_weight / sample_weight[sample_weight > 0].mean(), self._values_per_row)
        weights = weights if label_mask is None else weights * label_mask.ravel()
        return (indices := np.flatnonzero(weights > 0)), weights[indices].astype(np.float32)

    def optimize_weights(self) -> None:
        pool, (indices, value_weights) = self.pool, self._weighted_values
        vectors = np.empty((len(self.candidates), len(indices)), np.float32)
        for candidate, vector in zip(self.candidates, vectors, strict=True):
            pool.vectors[candidate].take(indices, out=vector, mode="clip")  # The default mode copies through a buffer.
        if pool.training_loss.kind == "pairwise":
            y_true = self.problem.labels.y[indices]
            self.model = minimize_pairwise_loss(vectors, self.weights, y_true, value_weights, pool.are_probabilities)
        else:
            self.model = minimize_pointwise_loss(
                vectors, self.weights, lambda blend: make_blend_loss(pool.training_loss, value_weights, blend)
            )
        self.weights = self.model.weights

    def get_blend_gradient(self) -> Array:
        assert self.model
        gradient = np.zeros(self.pool.vectors.shape[1], np.float32)
        gradient[self._weighted_values[0]] = self.model.blend_gradient
        return gradient

    def renew_working_set(self, derivatives: Array) -> None:
        """Keep the heaviest members, and replace the rest of the set by the candidates of steepest descent."""
        size, derivatives = len(self.candidates), derivatives.copy()
        kept_count = min(int(np.count_nonzero(self.weights)), int(MAX_KEPT_FRACTION * size))
        kept = np.argsort(-self.weights, kind="stable")[:kept_count]
        derivatives[self.candidates[kept]] = np.inf
        candidates = np.r_[self.candidates[kept], np.argsort(derivatives, kind="stable")[: size - kept_count]]
        weights = np.r_[self.weights[kept] / self.weights[kept].sum(), np.zeros(size - kept_count)]
        self.candidates, self.weights = candidates, weights
        self.optimize_weights()

    def bag_and_prune(self, bag_count: int) -> None:
        """Average the minimizers of the model's bootstrap replicates, then keep the fewest members that match them."""
        model = self.model
        assert model
        # The replicates come in opposite pairs, and an odd one is the model itself.
        changes = model.compute_term_changes(self._draw_weight_changes(bag_count // 2))
        linear_terms = model.linear_term + np.r_[changes, -changes, np.zeros((bag_count % 2, len(self.weights)))]
        bagged = solve_simplex_quadratic(model.hessian, linear_terms, self.weights > 0).mean(axis=0)
        members = np.argsort(-bagged, kind="stable")[: np.count_nonzero(bagged)]
        hessian, target = model.hessian[np.ix_(members, members)], bagged[members]
        sizes = np.unique(np.geomspace(1, len(members), PRUNING_TRIAL_COUNT).round())
        is_allowed, linear_terms = np.arange(len(members)) < sizes[:, None], np.tile(-hessian @ target, (len(sizes), 1))
        trials = solve_simplex_quadratic(hessian, linear_terms, is_allowed, is_allowed)
        is_close = (
            np.einsum("ti,ij,tj->t", trials - target, hessian, trials - target) / 2 <= PRUNING_TOLERANCE * model.loss
        )
        weights = np.zeros(len(bagged))
        weights[members] = trials[is_close.argmax()] if is_close.any() else target
        self.weights = weights

    def _draw_weight_changes(self, count: int) -> Array:
        """Return `count` relative changes of the values' weights: +1 or -1 per sampling unit."""
        problem, indices = self.problem, self._weighted_values[0]
        units = np.zeros((len(problem.w), self._values_per_row), np.intp)
        units[problem.weighted_rows] = problem.sampling_units[:, None]
        shape = -(-count // 8), problem.sampling_units.max() + 1  # A random byte holds a unit's signs for 8 changes.
        codes = np.random.default_rng(problem.seed).integers(256, size=shape, dtype=np.uint8)
        code_indices, bit_indices = np.divmod(np.arange(count), 8)
        bits = codes.take(units.take(indices), axis=1)[code_indices] >> bit_indices.astype(np.uint8)[:, None] & 1
        return 2 * bits.view(np.int8) - 1

    def to_ensemble(self, stop_reason: str) -> Ensemble:
        names, order = self.problem.pool.names, np.argsort(self.candidates)
        pairs = zip(self.candidates[order], self.weights[order].tolist(), strict=True)
        return Ensemble.from_terms({(names[index],): weight for index, weight in pairs if weight > 0}, stop_reason)
