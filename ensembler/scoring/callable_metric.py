"""Adapts a Python function or a scikit-learn scorer to `Metric`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, get_args

import numpy as np

from ensembler.data.layout import Layout, PredictionKind
from ensembler.data.pool import Array, Labels
from ensembler.errors import Cancelled, RecipeError, suggest_name
from ensembler.io import writers
from ensembler.scoring.function_arguments import (
    GROUPS_PARAMETER,
    FunctionArguments,
    get_parameters,
    list_required_parameters,
)
from ensembler.scoring.metric import Metric, require_label_columns
from ensembler.utils.messages import format_list

SHRINKAGE = 0.1
"""The fraction by which synthetic predictions move from the labels toward their center."""
CORRUPTED_FRACTION = 0.3
"""The fraction of rows that get another row's prediction in the noisy synthetic predictions."""
EQUAL_SCORE_TOLERANCE = 1e-9
"""The relative difference below which two scores count as equal."""
MAX_MEAN_REPEAT_COUNT = 10
"""Integer sample weights with a smaller mean are applied by repeating rows."""


@dataclass(frozen=True)
class Function:
    """A Python function or a scikit-learn scorer, to pass as `metric`.

    Attributes:
        function: `function(y_true, y_pred[, sample_weight])`, which returns a number, or a scorer. `y_true` holds
            the original label values. `y_pred` is shaped as in `Pool`, or like `y_true` for decisions.
            A parameter named `groups` receives the group ids, numbered from 0, and any other required parameter
            receives the column of the label table that has its name.
        higher_is_better: The direction of the score. If None, it is inferred from synthetic predictions.
        reads: What `y_pred` holds: "probabilities", "decisions" (predicted labels) or "scores" (of which only
            the order matters). If None, it is inferred from synthetic predictions.

    Examples:
        >>> from sklearn.metrics import f1_score
        >>> metric = Function(f1_score, higher_is_better=True, reads="decisions")
    """

    function: Callable[..., Any]
    higher_is_better: bool | None = None
    reads: PredictionKind | None = None

    def __post_init__(self) -> None:
        if self.reads not in (None, *get_args(PredictionKind)):
            raise RecipeError(
                f"Function got reads={self.reads!r}. {suggest_name(str(self.reads), get_args(PredictionKind))}"
            )

    @property
    def name(self) -> str:
        return getattr(self.function, "__name__", None) or repr(self.function)

    @property
    def is_scorer(self) -> bool:
        names = [*get_parameters(self.function), "", ""]
        return names[0] in ("estimator", "est", "clf") or names[1] == "X"

    @property
    def data_parameters(self) -> list[str]:
        """The required parameters after the labels and predictions: sample weights, groups or columns."""
        return list_required_parameters(self.function)[3 if self.is_scorer else 2 :]

    def to_metric(self, labels: Labels, layout: Layout, name: str | None = None) -> Metric:
        """Infer `reads` and the direction from synthetic predictions, so that no candidate influences them."""
        name = name or self.name
        prediction_kinds: list[PredictionKind] = (
            ["probabilities", "decisions"] if layout.is_classification else ["probabilities"]
        )
        prediction_kinds = [self.reads] if self.reads else prediction_kinds
        is_specified = self.higher_is_better is not None and len(prediction_kinds) == 1
        arguments = FunctionArguments.from_labels(self.function, self.data_parameters, labels, layout)
        require_label_columns(name, labels, arguments.needs_groups, arguments.columns)
        rows = np.arange(len(labels)) if labels.weights is None else labels.weights > 0
        y, cause = _encode_unweighted(arguments, labels, rows), "it gives good and bad predictions the same score"
        for reads in prediction_kinds:
            call = _MetricCall(self, self.is_scorer, layout, _get_class_values(layout), reads, arguments)
            for pair in _generate_prediction_pairs(labels.y[rows], layout):
                try:
                    good_score, bad_score = (call.score_finite(y, y_pred) for y_pred in pair)
                except RecipeError as error:
                    cause = str(error)
                    continue
                if not is_specified and _is_equal_score(good_score, bad_score):
                    continue
                if self.higher_is_better is not None:
                    return _build_metric(name, call, self.higher_is_better)
                if reads != "decisions" and not self.is_scorer:
                    _require_sorted_classes(name, layout)
                if good_score < bad_score and _is_concordance_like(call, y, pair[0]):
                    cause = "it may be a loss, or a score of risks that decrease as the label increases"
                    break
                return _build_metric(name, call, good_score > bad_score)
        if is_specified:  # It may reject only synthetic predictions, so defer the check to the candidates.
            return _build_metric(name, call, bool(self.higher_is_better), accepts_synthetic=False)
        raise RecipeError(
            f"The metric {name} cannot be used on this {labels.task} task: {cause}. "
            "Specify its direction and input with ensembler.Function(function, higher_is_better=..., reads=...)."
        )


def make_function_metric(function: Function | Callable[..., Any], name: str | None = None) -> Metric:
    """Wrap a function or a scorer as a metric, which `Metric.bind_labels` completes once the labels are loaded."""
    return define_function_metric(function, name)()


def define_function_metric(function: Function | Callable[..., Any], name: str | None = None) -> type[Metric]:
    """Return the class of `make_function_metric(function, name)`."""
    function = function if isinstance(function, Function) else Function(function)
    attributes = {
        "name": name or function.name,
        "function": function,
        "reads": function.reads or "decisions",
        "needs_groups": GROUPS_PARAMETER in function.data_parameters,
        "label_columns": tuple(name for name in function.data_parameters if name != GROUPS_PARAMETER),
    }
    return type("FunctionMetric", (_UnboundFunctionMetric,), attributes)


def _build_metric(name: str, call: "_MetricCall", higher_is_better: bool, accepts_synthetic: bool = True) -> Metric:
    attributes = {
        "name": name,
        "reads": call.reads,
        "higher_is_better": higher_is_better,
        "has_units": not call.layout.is_classification,
        "needs_groups": call.arguments.needs_groups or bool(call.arguments.group_columns),
        "label_columns": call.arguments.columns,
    }
    return type("FunctionMetric", (_FunctionMetric,), attributes)(call=call, accepts_synthetic=accepts_synthetic)


def _encode_unweighted(arguments: FunctionArguments, labels: Labels, rows: Array) -> Array:
    return arguments.encode_targets(replace(labels, weights=None))[rows]


def _is_equal_score(score: float, other_score: float) -> bool:
    return abs(score - other_score) <= EQUAL_SCORE_TOLERANCE * abs(score)


def _is_concordance_like(call: "_MetricCall", y: Array, y_pred: Array) -> bool:
    """Whether the function resembles a concordance index: it reads a column, and ignores the predictions' scale."""
    if call.layout.is_classification or set(call.arguments.columns) <= set(call.arguments.group_columns):
        return False
    try:
        return _is_equal_score(call.score_finite(y, y_pred), call.score_finite(y, 2 * y_pred))
    except RecipeError:
        return False


def _generate_prediction_pairs(y: Array, layout: Layout) -> Iterator[tuple[Array, Array]]:
    """Synthetic (good, bad) predictions, strictly inside the range of the labels, where any metric is defined.

    The first pair is all correct and all incorrect. The second is noisy and random, for a function that divides
    by the count of errors or of correct rows, or that ignores the sign of a correlation.
    """
    if layout.task == "multiclass":
        exact = np.eye(len(layout.classes))[y]
        inverted, center = np.roll(exact, 1, axis=1), 1 / len(layout.classes)
    elif layout.is_classification:
        exact, inverted, center = y * 1.0, 1.0 - y, 0.5
    else:
        exact, inverted, center = y, y.max(axis=0) + y.min(axis=0) - y, y.mean(axis=0)
    good, bad = ((1 - SHRINKAGE) * values + SHRINKAGE * center for values in (exact, inverted))
    yield good, bad
    rng = np.random.default_rng(0)
    shuffled, noisy = rng.permutation(good), good.copy()
    corrupted_rows = rng.permutation(len(y))[: int(CORRUPTED_FRACTION * len(y))]
    noisy[corrupted_rows] = shuffled[corrupted_rows]
    yield noisy, shuffled


def _require_sorted_classes(name: str, layout: Layout) -> None:
    """Reject unsorted classes: a function that assumes the sorted order would be optimized in the wrong direction."""
    if (classes := _get_class_values(layout)) is not None and (classes != np.sort(classes)).any():
        description = (
            f"the probability of {layout.classes[1]!r}"
            if layout.is_single_output
            else f"probabilities in the order {format_list(layout.classes)}"
        )
        raise RecipeError(
            f"The metric {name} would get {description}, but scikit-learn's functions take the classes in "
            "sorted order. Use a built-in metric or a scorer. If it does expect this order, pass it as "
            "ensembler.Function(function, higher_is_better=...)."
        )


def _get_class_values(layout: Layout) -> Array | None:
    """Return the classes as the original label values."""
    if layout.task not in ("binary", "multiclass"):
        return None
    return writers.decode_predictions(
        np.arange(2.0) if layout.is_single_output else np.eye(len(layout.classes)), layout
    )


class _UnboundFunctionMetric(Metric):
    compiled = False
    function: ClassVar[Function]

    def bind_labels(self, labels: Labels, layout: Layout) -> Metric:
        return self.function.to_metric(labels, layout, self.name)

    def score(self, y: Array, p: Array, w: Array) -> float:
        raise TypeError(f"Call bind_labels on the metric {self.name!r} before scoring.")


class _FunctionMetric(Metric):
    compiled = False
    call: Any
    """A `_MetricCall`."""
    accepts_synthetic: bool
    """Whether it scored synthetic predictions on all rows, so that a failure on some rows is due to their labels."""

    def encode_targets(self, labels: Labels) -> Array:
        return self.call.arguments.encode_targets(labels)

    def score(self, y: Array, p: Array, w: Array) -> float:
        return self.call(y, p, w)

    def bundled(self, y: Array, p: Array, w: Array, blocks: Array) -> Callable[[Array], Any]:
        """Return NaN for a resample that lacks a rare class. The caller omits NaN."""
        score_counts = super().bundled(y, p, w, blocks)

        def score_resample(counts: Array) -> Any:
            try:
                return score_counts(counts)
            except RecipeError:
                if (counts > 0).all():
                    raise
                return np.nan

        return score_resample

    def undefined(self, labels: Labels, w: Array) -> str | None:
        if not self.accepts_synthetic:
            return None
        y, cause = _encode_unweighted(self.call.arguments, labels, w > 0), None
        for good, _ in _generate_prediction_pairs(labels.y[w > 0], self.call.layout):
            try:
                self.call.score_finite(y, good)
            except RecipeError as error:
                cause = str(error).rstrip(".")
            else:
                return None
        return cause

    def dump_options(self) -> dict[str, Any]:
        return {}


@dataclass(frozen=True, eq=False)
class _MetricCall:
    """Calls the function with the original label values, as scikit-learn would."""

    function: Function
    is_scorer: bool
    layout: Layout
    classes: Array | None
    reads: PredictionKind
    arguments: FunctionArguments

    def __call__(self, y: Array, y_pred: Array, sample_weight: Array) -> float:
        y, y_pred, sample_weight, columns = self.arguments.expand_resample(y, y_pred, sample_weight)
        if self.arguments.weight_parameter:
            columns[self.arguments.weight_parameter] = sample_weight
        elif (sample_weight != sample_weight[0]).any():
            if np.array_equal(sample_weight, np.rint(sample_weight)) and sample_weight.mean() < MAX_MEAN_REPEAT_COUNT:
                # Repeating rows also works for a function without a `sample_weight` parameter.
                rows = np.repeat(np.arange(len(y)), sample_weight.astype(int))
                y, y_pred, columns = y[rows], y_pred[rows], {name: values[rows] for name, values in columns.items()}
            else:
                columns["sample_weight"] = sample_weight
        # Always copies, so that a function that writes to its arguments cannot alter the labels or a candidate.
        y_true, y_pred = self._decode_labels(y), np.array(y_pred)
        try:
            if self.is_scorer:
                return float(self.function.function(self._make_dummy_estimator(), y_pred, y_true, **columns))
            return float(
                self.function.function(
                    y_true, self._decode_decisions(y_pred) if self.reads == "decisions" else y_pred, **columns
                )
            )
        except (Cancelled, MemoryError):
            raise
        except Exception as error:
            hint = " With sample weights, it must take `sample_weight`." if "sample_weight" in str(error) else ""
            raise RecipeError(f"{self.function.name} raised {type(error).__name__}: {error}{hint}") from error

    def score_finite(self, y: Array, y_pred: Array) -> float:
        """Score with unit weights. Raises `RecipeError` if the score is NaN or infinite."""
        with np.errstate(all="ignore"):
            score = self(y, y_pred, np.ones(len(y)))
        if not np.isfinite(score):
            raise RecipeError(f"{self.function.name} returned {score}")
        return score

    def _decode_labels(self, y: Array) -> Array:
        if self.classes is not None:
            return self.classes[y]
        return y.astype(self.layout.label_type) if self.layout.is_classification else y.copy()

    def _decode_decisions(self, y_pred: Array) -> Array:
        if self.classes is not None:
            return self.classes[y_pred.argmax(axis=1) if y_pred.ndim > 1 else (y_pred > 0.5).astype(int)]
        return self._decode_labels(y_pred > 0.5) if self.layout.is_classification else y_pred

    def _make_dummy_estimator(self) -> Any:
        """A fitted estimator whose features are its predictions."""
        from sklearn.dummy import DummyClassifier, DummyRegressor

        def predict(y_pred: Array) -> Array:
            return self._decode_decisions(y_pred)

        def predict_proba(y_pred: Array) -> Array:
            return (
                y_pred
                if self.classes is None
                else (np.c_[1 - y_pred, y_pred] if y_pred.ndim == 1 else y_pred)[:, self.classes.argsort()]
            )

        estimator = DummyClassifier() if self.layout.is_classification else DummyRegressor()
        # scikit-learn infers the task from `classes_`: one array for each label marks it as multi-label.
        per_label = [np.arange(2)] * len(self.layout.classes)
        estimator.classes_ = per_label if self.classes is None else np.sort(self.classes)
        # Only the method for `reads` is defined, so that `to_metric` can detect which one the scorer calls.
        uses_predict = self.reads == "decisions" or not self.layout.is_classification
        estimator.predict, estimator.predict_proba = (predict, None) if uses_predict else (None, predict_proba)
        return estimator
