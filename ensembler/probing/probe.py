"""The `Head` base class, and the `Probe` that cross-validates and refits a head on concatenated embeddings."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import chain
from typing import Any, ClassVar, TypeAlias, TypeVar, get_args

import numpy as np
from pydantic import Field

from ensembler.data.component import Component
from ensembler.data.pool import Array, Labels, Pool, Task, is_regression_task
from ensembler.data.relations import select_rows
from ensembler.data.splits import CvSplits, split_inner_folds
from ensembler.errors import PluginError, RecipeError
from ensembler.io.writers import to_pool_shape
from ensembler.probing.device_embeddings import MAX_OPEN_EMBEDDINGS, DeviceEmbeddings, write_pool_for_workers
from ensembler.probing.projection import MAX_GRAM_ROWS, Projection, choose_selection_rank, project_pool
from ensembler.probing.ridge_selector import RidgeSelector
from ensembler.runtime.executor import current_worker_pool, map_on_executor
from ensembler.runtime.progress import raise_if_cancelled
from ensembler.scoring.transforms import compute_weighted_sum, from_logits

T = TypeVar("T")
R = TypeVar("R")

_CANDIDATES_PER_REMOTE_TASK, _CANDIDATES_PER_LOCAL_TASK = 5, 40
"""The task sizes. In this process, a task boundary is only a cancellation point."""
_MAX_CACHED_GRAM_BYTES = 2**27
_HEAD_RANK_FACTOR = 2
"""A linear head on projections uses this many times the components that the search does."""


def _needs_projection(row_count: int, width: int) -> bool:
    return width > row_count > MAX_GRAM_ROWS


@dataclass(frozen=True, eq=False)
class Probe:
    """Fits a head on subsets of embeddings, and caches its out-of-fold predictions.

    Rows with zero weight affect nothing: not the standardization, the inner folds or a head. The exception is
    `projections`, which outer folds share, and which depend on no label.

    Attributes:
        embeddings: The `(rows, width)` array of each candidate, by name.
        labels: The labels of all rows.
        head: The head, before `Head.tune_hyperparameters`.
        sample_weight: Non-negative weights `(rows,)`.
        seed: The seed of the inner folds and of `Head.fit`.
        projections: If not empty, ridge regression on these ranks the concatenations, instead of the head.
        standardizations: The cache of `get_mean_and_scale`.
        head_cache: Storage for results that the head's `extend` and `refit` share.
    """

    embeddings: DeviceEmbeddings
    labels: Labels
    head: Head
    sample_weight: Array
    seed: int = 0
    remote: _RemoteProbe | None = None
    projections: Mapping[str, Projection] = field(default_factory=dict)
    head_cache: dict[Hashable, Any] = field(default_factory=dict, init=False)
    _gram_cache: dict[str, Array] = field(default_factory=dict, init=False)
    standardizations: dict[str, tuple[Array, Array]] = field(default_factory=dict, init=False)
    _prediction_cache: dict[frozenset[str], Array] = field(default_factory=dict, init=False)

    @classmethod
    def from_pool(
        cls, pool: Pool, labels: Labels, head: Head, sample_weight: Array, seed: int, selects_by_ridge: bool = False
    ) -> Probe:
        """Create a probe that fits its heads on the current workers, if there are any."""
        embeddings, remote = DeviceEmbeddings(pool), None
        projections: Mapping[str, Projection] = {}
        if selects_by_ridge:
            is_wide = _needs_projection(len(labels), sum(x.shape[1] for x in pool.values))
            rank = choose_selection_rank(labels) * (_HEAD_RANK_FACTOR if is_wide else 1)
            projections = project_pool(embeddings, sample_weight, rank, seed)
        if worker_pool := current_worker_pool.get():
            remote = _RemoteProbe(write_pool_for_workers(pool, worker_pool.directory), labels, head, seed, projections)
        return cls(embeddings, labels, head, sample_weight, seed, remote, projections)

    def select_embeddings(self, names: Sequence[str]) -> Probe:
        """Return a probe with only the embeddings `names` and the same predictions, so that the pool can be freed."""
        pool = Pool(tuple(names), [self.embeddings[name] for name in names])
        projections = {name: self.projections[name] for name in names if self.projections}
        probe = Probe(
            DeviceEmbeddings(pool), self.labels, self._tuned_head, self.sample_weight, self.seed, None, projections
        )
        probe._prediction_cache.update(
            {key: y_pred for key, y_pred in self._prediction_cache.items() if key <= set(names)}
        )
        return probe

    @cached_property
    def _folds(self) -> CvSplits:
        return split_inner_folds(self.labels, self.sample_weight, self.head.folds, self.seed)

    @cached_property
    def training_weights(self) -> Array:
        """The sample weights for training each inner fold's model, `(folds, rows)`."""
        return np.array([self.sample_weight * self._folds.get_masks(fold)[0] for fold in range(len(self._folds))])

    @cached_property
    def validation_folds(self) -> Array:
        """The inner fold whose model predicts each row, or 0 for a row without validation weight."""
        return np.maximum(self._folds.row_folds, 0)

    @cached_property
    def is_training_only(self) -> Array:
        """The mask `(rows,)` of training rows that have no out-of-fold prediction: with times, the first period."""
        return (self.sample_weight > 0) & (self._folds.row_folds < 0)

    @cached_property
    def validation_weights(self) -> Array:
        """The sample weights for scoring out-of-fold predictions, `(rows,)`."""
        return np.where(self.is_training_only, 0, self.sample_weight)

    @property
    def selector(self) -> Probe | RidgeSelector:
        """The source of the out-of-fold predictions that a search compares: ridge if there are `projections`."""
        return self._ridge_selector if self.projections else self

    @cached_property
    def _ridge_selector(self) -> RidgeSelector:
        folds = [
            (weights, np.flatnonzero(self._folds.row_folds == fold))
            for fold, weights in enumerate(self.training_weights)
        ]
        return RidgeSelector(self.projections, self.labels, self.sample_weight, folds)

    @cached_property
    def _is_pool_projected(self) -> bool:
        return self.is_projected(list(self.projections))

    def get_mean_and_scale(self, name: str) -> tuple[Array, Array]:
        """Return the mean and the inverse standard deviation (0 if constant) of each column, both `(width,)`."""
        if self._is_pool_projected:  # A head on projections must standardize as they do.
            return self.projections[name].mean, self.projections[name].scale
        if name not in self.standardizations:
            self.standardizations[name] = self.embeddings.compute_mean_and_scale(name, self.sample_weight)
        return self.standardizations[name]

    def get_unit_scale(self, name: str) -> float:
        """Return the factor that gives the standardized rows of the embedding `name` a mean squared length of 1."""
        return max(1, int(np.count_nonzero(self.get_mean_and_scale(name)[1]))) ** -0.5

    def get_column_scales(self, names: Sequence[str]) -> Array:
        """Return the factors `(total width,)` that give each embedding an equal share of a unit squared length."""
        scales = [np.full(len(self.get_mean_and_scale(name)[0]), self.get_unit_scale(name)) for name in names]
        return (np.concatenate(scales) * len(names) ** -0.5).astype(np.float32)

    def get_gram(self, name: str) -> Array:
        """Return the Gram matrix `(rows, rows)` of `name`, standardized and at unit scale. Recent ones are cached."""
        if (gram := self._gram_cache.pop(name, None)) is None:
            mean, scale = self.get_mean_and_scale(name)
            x = self.embeddings[name] - mean
            x *= scale * self.get_unit_scale(name)
            gram = x @ x.T
        if len(self._gram_cache) * gram.nbytes >= _MAX_CACHED_GRAM_BYTES:
            del self._gram_cache[next(iter(self._gram_cache))]
        return self._gram_cache.setdefault(name, gram)

    def is_projected(self, names: Sequence[str]) -> bool:
        """Whether a linear head on `names` uses `projections`: the rows are many, and the columns are even more."""
        width = sum(len(self.projections[name].mean) for name in names if self.projections)
        return _needs_projection(len(self.sample_weight), width)

    def concatenate_standardized(self, names: Sequence[str], rows: Array | slice = slice(None)) -> Array:
        """Return `rows` of the embeddings `names`, standardized and concatenated: `(rows, total width)`."""
        statistics = zip(names, map(self.get_mean_and_scale, names), strict=True)
        blocks = [(self.embeddings[name][rows] - mean) * scale for name, (mean, scale) in statistics]
        return blocks[0] if len(blocks) == 1 else np.hstack(blocks)

    def predict_extensions(self, members: Sequence[str], candidates: Sequence[str]) -> list[Array]:
        """Return, for each candidate, the out-of-fold predictions of a head on `members` plus that candidate."""
        if pending := [name for name in candidates if frozenset({*members, name}) not in self._prediction_cache]:
            size = _CANDIDATES_PER_REMOTE_TASK if self.remote else _CANDIDATES_PER_LOCAL_TASK
            chunks = (pending[start : start + size] for start in range(0, len(pending), size))
            tasks = [(self._tuned_head, members, chunk) for chunk in chunks]
            outputs = chain.from_iterable(self._dispatch_tasks(self._compute_extensions, tasks))
            shape = len(self.sample_weight), len(self.labels.classes)
            for name, output in zip(pending, outputs, strict=True):
                y_pred = validate_head_output(self.head, output, self.labels.task, *shape)
                self._prediction_cache[frozenset({*members, name})] = y_pred
        return [self._prediction_cache[frozenset({*members, name})] for name in candidates]

    def get_oof_predictions(self, names: Sequence[str]) -> Array:
        """Return the cached out-of-fold predictions of a head on the embeddings `names`, shaped as in `Pool`."""
        return self.predict_extensions(names[:-1], names[-1:])[0]

    def predict_candidates(self) -> Pool:
        """Return each embedding's out-of-fold predictions by `selector`, as a pool that a strategy can search."""
        names = self.embeddings.pool.names
        return Pool(names, self.selector.predict_extensions((), names))

    def refit_heads(self, terms: Mapping[tuple[str, ...], float]) -> FittedHeadEnsemble:
        """Fit a head on all rows for each entry of `terms`, which is as in `Ensemble.terms`."""
        limit = float(np.sqrt(np.count_nonzero(self.sample_weight)))
        return FittedHeadEnsemble(
            self.head, self.labels.task, tuple(self._dispatch_tasks(self._fit_term, terms.items())), limit
        )

    @cached_property
    def _tuned_head(self) -> Head:
        return next(self._dispatch_tasks(self._tune_head, [self.head]))

    def _dispatch_tasks(self, method: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
        """Map `method` over `items`, on the workers if there are any. Every head is fitted through this."""
        if self.remote:
            yield from map_on_executor(
                self.remote.call_method, [(self.sample_weight, method.__name__, item) for item in items]
            )
            return
        for item in items:
            raise_if_cancelled()
            yield method(item)

    def _tune_head(self, head: Head) -> Head:
        return head.tune_hyperparameters(self)

    def _compute_extensions(self, task: tuple[Head, Sequence[str], Sequence[str]]) -> list[Array]:
        head, members, candidates = task
        return head.extend(self, members, candidates) or [
            self.predict_out_of_fold([*members, name]) for name in candidates
        ]

    def _fit_term(self, task: tuple[tuple[str, ...], float]) -> FittedHead:
        names, weight = task
        parameters = self.head.refit(self, names) or self.fit_head(
            self.concatenate_standardized(names), self.sample_weight
        )
        mean, scale = (np.concatenate(arrays) for arrays in zip(*map(self.get_mean_and_scale, names), strict=True))
        return FittedHead(names, weight, mean, scale, parameters)

    def select_training_rows(self, x: Array, sample_weight: Array) -> tuple[Array, Labels, Array]:
        """Return `x`, the labels and `sample_weight` for the rows where `sample_weight` is positive."""
        return x[sample_weight > 0], select_rows(self.labels, sample_weight > 0), sample_weight[sample_weight > 0]

    def fit_head(self, x: Array, sample_weight: Array) -> dict[str, Array]:
        """Call `Head.fit` on the rows of `x` `(rows, width)` that have a positive `sample_weight`."""
        return self.head.fit(*self.select_training_rows(x, sample_weight), self.seed)

    def _fit_and_predict(self, x: Array, labels: Labels, sample_weight: Array, x_new: Array) -> Array:
        output = self.head.predict(self.head.fit(x, labels, sample_weight, self.seed), x_new, labels.task)
        return validate_head_output(self.head, output, labels.task, len(x_new), len(labels.classes))

    def predict_out_of_fold(self, names: Sequence[str], fit_and_predict: Callable[..., Array] | None = None) -> Array:
        """Compute out-of-fold predictions, shaped as in `Pool`, without the cache or `Head.extend`.

        Args:
            names: The embeddings to concatenate.
            fit_and_predict: `(x, labels, sample_weight, x_new) -> predictions`, called once per inner fold.
                The default calls `Head.fit` and `Head.predict`.
        """
        x, fit_and_predict = self.concatenate_standardized(names), fit_and_predict or self._fit_and_predict
        row_folds = np.where(self.is_training_only, -1, self.validation_folds)
        fold_predictions = [
            fit_and_predict(*self.select_training_rows(x, sample_weight), x[row_folds == fold])
            for fold, sample_weight in enumerate(self.training_weights)
        ]
        placeholders = np.repeat(fold_predictions[0][:1], np.count_nonzero(self.is_training_only), axis=0)
        return np.concatenate([placeholders, *fold_predictions])[np.argsort(np.argsort(row_folds, kind="stable"))]


@dataclass(eq=False)
class _RemoteProbe:
    """A worker's state: the memory-mapped pool, and one probe for each `sample_weight` that it has received."""

    pool: Pool
    labels: Labels
    head: Head
    seed: int
    projections: Mapping[str, Projection]
    _probes: dict[bytes, Probe] = field(default_factory=dict)

    @cached_property
    def _embeddings(self) -> DeviceEmbeddings:
        return DeviceEmbeddings(self.pool)

    def call_method(self, task: tuple[Array, str, Any]) -> Any:
        sample_weight, method, item = task
        probe = self._probes.setdefault(
            sample_weight.tobytes(),
            Probe(self._embeddings, self.labels, self.head, sample_weight, self.seed, None, self.projections),
        )
        return getattr(probe, method)(item)


HeadParameters: TypeAlias = dict[str, Array]
"""The state of a fitted head as named arrays, so that it can be saved without pickle."""


class Head(Component):
    """Base class of heads: small models that predict from embeddings.

    A subclass sets `name`, declares its options as pydantic fields, and implements `fit` and `predict`.
    The other methods are optional. `ensembler.testing.check_component` verifies the contract.

    Attributes:
        tasks: The supported tasks.
        tolerance: The mean absolute difference that `check_component` allows between the predictions of
            `extend` or `refit` and those of `fit`.
        supports_streaming: Whether `refit` reads one embedding at a time, so that any number fit in memory.
        is_thread_safe: Whether the outer folds of `auto` may fit the head concurrently, each with its own probe.
        runs_code: Whether loading the parameters can execute code, as a pickle can. Loading then needs `trust`.
    """

    tasks: ClassVar[frozenset[Task]] = frozenset(get_args(Task))
    tolerance: ClassVar[float] = 1e-4
    supports_streaming: ClassVar[bool] = False
    is_thread_safe: ClassVar[bool] = False
    runs_code: ClassVar[bool] = False

    folds: int = Field(2, ge=2, le=20)
    """The number of inner cross-validation folds that score the head."""

    @abstractmethod
    def fit(self, x: Array, labels: Labels, w: Array, seed: int) -> HeadParameters:
        """Fit the head and return its parameters as named arrays.

        Args:
            x: Standardized embeddings `(rows, width)`.
            labels: The labels of those rows.
            w: Positive sample weights `(rows,)`.
            seed: The seed for any randomness.
        """

    @abstractmethod
    def predict(self, parameters: HeadParameters, x: Array, task: Task) -> Array:
        """Return probabilities or regression values: `(rows,)` for binary and regression, else `(rows, columns)`.

        Args:
            parameters: The result of `fit` or `refit`.
            x: Standardized embeddings `(rows, width)`.
            task: The task that the head was fitted for.
        """

    def tune_hyperparameters(self, probe: Probe) -> Head:
        """Return a copy whose data-dependent options are set from `probe`. It is called once per search."""
        return self

    def extend(self, probe: Probe, members: Sequence[str], candidates: Sequence[str]) -> list[Array] | None:
        """Optional fast path: return `probe.predict_out_of_fold([*members, name])` for each name in `candidates`."""
        return None

    def refit(self, probe: Probe, members: Sequence[str]) -> HeadParameters | None:
        """Optional fast path: return the result of `fit` on `probe.concatenate_standardized(members)`.

        Unlike `fit`, this and `extend` know the embeddings' widths, and may apply `probe.get_column_scales`.
        """
        return None

    def as_keras(self, parameters: HeadParameters, x: Any, task: Task) -> Any:
        """Apply `predict` to the Keras tensor `x` `(batch, width)` with built-in layers; return `(batch, outputs)`."""
        raise RecipeError(f"The head {self.name!r} has no Keras form, so it cannot be exported. Use another head.")


MAX_CHUNK_VALUES = 2**20
PROBABILITY_TOLERANCE = 1e-3
"""The maximum distance of a head's probabilities from [0, 1], and of their row sums from 1."""


@dataclass(frozen=True)
class FittedHead:
    """A head on `(x - mean) * scale`, where `x` is the concatenation of `members`, and its blend weight."""

    members: tuple[str, ...]
    weight: float
    mean: Array
    scale: Array
    parameters: HeadParameters


@dataclass(frozen=True)
class FittedHeadEnsemble:
    head: Head
    task: Task
    terms: tuple[FittedHead, ...]
    limit: float
    """Standardized values are clipped to this bound, which no training row can exceed. Otherwise a feature that
    was nearly constant in training could dominate a prediction.
    """

    def predict_rows(self, embeddings: Callable[[str], Array], rows: Array) -> Array:
        """Predict the row indices `rows` in chunks, so that no embedding is copied in full."""

        get_embedding = lru_cache(MAX_OPEN_EMBEDDINGS)(embeddings)

        def predict_term(term: FittedHead, chunk: Array) -> Array:
            x = np.hstack([get_embedding(name)[chunk] for name in term.members])
            x = x.astype(np.result_type(x, term.mean), copy=False)
            x -= term.mean
            np.clip(np.multiply(x, term.scale, out=x), -self.limit, self.limit, out=x)
            return validate_head_output(self.head, self.head.predict(term.parameters, x, self.task), self.task, len(x))

        def predict_chunk(chunk: Array) -> Array:
            return compute_weighted_sum([(predict_term(term, chunk), term.weight) for term in self.terms])

        size = max(1, MAX_CHUNK_VALUES // max(len(term.mean) for term in self.terms))
        return np.concatenate([predict_chunk(rows[start : start + size]) for start in range(0, len(rows), size)])


def as_predictions(outputs: Array, task: Task) -> Array:
    """Convert logits or regression values `(rows, outputs)` to predictions, shaped as in `Pool`."""
    return to_pool_shape(outputs if is_regression_task(task) else from_logits(outputs.astype(np.float64), task), task)


def validate_head_output(head: Head, output: Any, task: Task, row_count: int, column_count: int | None = None) -> Array:
    """Return `output` as an array. Raise `PluginError` unless it holds valid predictions for `row_count` rows."""
    y_pred, prefix = np.asarray(output), f"The head {head.name!r} predicts"
    is_vector = task in ("binary", "regression")
    expected_shape = (
        (row_count,) if is_vector else (row_count, column_count or (y_pred.shape[-1] if y_pred.ndim else 0))
    )
    if y_pred.shape != expected_shape or y_pred.dtype.kind not in "biuf":
        expected = expected_shape if is_vector or column_count else f"({row_count}, columns)"
        raise PluginError(
            f"{prefix} {y_pred.dtype} of shape {y_pred.shape}, but a {task} task needs numbers of shape {expected}."
        )
    if not np.isfinite(y_pred).all():
        raise PluginError(f"{prefix} NaN or infinity.")
    if not is_regression_task(task):
        if y_pred.min() < -PROBABILITY_TOLERANCE or y_pred.max() > 1 + PROBABILITY_TOLERANCE:
            raise PluginError(
                f"{prefix} values from {y_pred.min():.3g} to {y_pred.max():.3g}, but must give probabilities."
            )
        if task == "multiclass" and abs(y_pred.sum(axis=1) - 1).max() > PROBABILITY_TOLERANCE:
            raise PluginError(f"{prefix} rows that do not sum to 1, but must give probabilities.")
    return y_pred
