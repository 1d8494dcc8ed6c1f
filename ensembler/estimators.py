"""Blends and concats as scikit-learn estimators. This module requires scikit-learn."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin, is_classifier
from sklearn.ensemble import StackingClassifier, StackingRegressor
from sklearn.utils import check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, column_or_1d, validate_data

from ensembler import api
from ensembler.data.options import LabelOptions
from ensembler.data.pool import Array, Labels, MetricRequirements, Task
from ensembler.errors import InputError
from ensembler.estimator_inputs import check_class_order, check_column_order, check_index_order, check_label_copies
from ensembler.io import memory_loader
from ensembler.io.dataset import Dataset, InferenceInputs
from ensembler.io.embeddings.centering import center_features, find_feature_offsets
from ensembler.io.tabular.label_encoding import RawTarget, encode_labels
from ensembler.utils.messages import format_list

__all__ = [
    "BlendClassifier",
    "BlendRegressor",
    "ConcatClassifier",
    "ConcatRegressor",
    "StackingBlendClassifier",
    "StackingBlendRegressor",
]

_VALIDATION_OPTIONS: dict[str, Any] = {"dtype": (np.float64, np.float32), "allow_nd": True}
_PROBABILITY_SUM_TOLERANCE = 0.01
_LABEL_TYPES = {"b": "bool", "i": "int", "u": "int", "f": "float"}
"""`Layout.label_type` for each NumPy dtype kind."""


def _unwrap_series(y: Any) -> Any:
    """scikit-learn would convert a pandas series of nullable integers or categorical booleans to floats."""
    return y.to_numpy() if hasattr(y, "iloc") and y.ndim == 1 else y


def _check_ordinal_classes(names: tuple[str, ...], options: LabelOptions, requirements: MetricRequirements) -> None:
    """`classes_` is sorted alphabetically, which is the ordinal order only if the names encode it."""
    try:
        encode_labels(RawTarget("y", np.array(names)), options, requirements, lambda _: None, None)
    except InputError:
        raise InputError(
            f"The metric {requirements.metric!r} needs the order of the classes {format_list(names)}. "
            "Encode y as integers, from the lowest class to the highest."
        ) from None


class _BaseEnsembleEstimator(BaseEstimator):  # type: ignore[misc]
    """`X` has a row for each sample, with the candidates side by side, or is `(rows, candidates, columns)`."""

    # Not requested by default, so that metadata routed to a splitter or scorer raises no error here.
    __metadata_request__fit: ClassVar = {"groups": False, "folds": False, "times": False}

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        groups: Any = None,
        folds: Any = None,
        times: Any = None,
        **options: Any,
    ) -> Self:
        """Select and weight the candidates in `X`.

        Args:
            X: The candidates, shaped as the class describes.
            y: The labels `(rows,)`.
            sample_weight, groups, folds, times: Arrays `(rows,)`. The last three define the cross-validation splits.
            **options: Other keywords of `ensembler.blend` or `ensembler.concat`, such as `progress`.
        """
        check_index_order(X, y)
        y = _unwrap_series(y)
        self._frame_columns = list(getattr(X, "columns", ()))
        X, y = validate_data(self, X, y, ensure_min_samples=2, y_numeric=not is_classifier(self), **_VALIDATION_OPTIONS)
        task: Task = "regression"
        if is_classifier(self):
            check_classification_targets(y)
            self.classes_, y = np.unique(y, return_inverse=True)
            if len(self.classes_) < 2:
                raise InputError("y has only one class; at least two are required.")
            task = "binary" if len(self.classes_) == 2 else "multiclass"
        self.shape_, self.columns_ = X.shape[1:], self._infer_column_slices(X)
        self.joined_ = self._needs_head(X.reshape(len(X), -1))
        seed = self.random_state
        seed = seed if isinstance(seed, Integral) else check_random_state(seed).randint(2**31)
        metric = self.metric or ("log_loss" if is_classifier(self) else "rmse")
        options = {"task": task, "holdout": self.holdout, "seed": int(seed), **self._get_job_options(), **options}
        options |= {"sample_weight": sample_weight, "groups": groups, "folds": folds, "times": times}
        job = "concat" if self.joined_ else "blend"
        candidates = self._split_candidates(X, self.columns_)
        class_names = tuple(map(str, getattr(self, "classes_", ())))
        self._check_candidates(candidates, Labels(task, y if class_names else y.astype(np.float64), class_names))
        self.result_ = api.run_job(job, candidates, y, metric, loader=self._build_dataset, **options)
        self.weights_ = self.result_.weights
        return self

    def _check_candidates(self, candidates: Mapping[str, Array], labels: Labels) -> None:
        check_label_copies(candidates, labels, are_features=self.joined_)
        if is_classifier(self) and not self.joined_:
            check_class_order(candidates, labels.y, self.classes_)

    def _build_dataset(
        self, candidates: Any, y: Array, label_options: LabelOptions, requirements: MetricRequirements, **options: Any
    ) -> Dataset:
        offsets = {name: find_feature_offsets(values) for name, values in candidates.items()} if self.joined_ else {}
        dataset = memory_loader.build_unchecked_dataset(
            self._center_features(candidates, offsets), y, label_options, requirements, **options
        )
        offsets = {name: by_column for name, by_column in offsets.items() if by_column}
        dataset = replace(dataset, layout=dataset.layout.model_copy(update={"feature_offsets": offsets}))
        if not is_classifier(self):
            return dataset
        labels, names = dataset.labels, tuple(map(str, self.classes_))
        if labels.weights is not None and np.ptp(labels.y[labels.weights > 0]) == 0:
            raise InputError("sample_weight leaves only one class with a positive weight; at least two are required.")
        label_type = _LABEL_TYPES.get(np.array(self.classes_.tolist()).dtype.kind, "str")
        if requirements.is_ordinal and label_type == "str" and len(names) > 2:
            _check_ordinal_classes(names, label_options, requirements)
        layout_updates = {"classes": names, "order": names, "label_type": label_type, "two_columns": True}
        return replace(
            dataset, labels=replace(labels, classes=names), layout=dataset.layout.model_copy(update=layout_updates)
        )

    def _split_candidates(self, X: Array, names: Any) -> dict[str, Array]:
        X = X.reshape(len(X), -1)
        is_single_column = not self.joined_ and len(getattr(self, "classes_", ())) <= 2
        blocks = {name: X[:, self.columns_[name]] for name in names}
        return {
            name: np.ascontiguousarray(block[:, -1] if is_single_column else block) for name, block in blocks.items()
        }

    def _center_features(
        self, candidates: dict[str, Array], offsets: Mapping[str, Mapping[int, float]]
    ) -> dict[str, Array]:
        if not self.joined_:
            return candidates
        return {
            name: center_features(values, offsets.get(name, {})).astype(np.float32, copy=False)
            for name, values in candidates.items()
        }

    def _predict_raw(self, X: Any) -> Array:
        check_is_fitted(self)
        frame, X = X, validate_data(self, X, reset=False, **_VALIDATION_OPTIONS)
        check_column_order(frame, getattr(self, "_frame_columns", None))  # Absent from older pickles.
        if X.shape[1:] != self.shape_:
            raise InputError(f"Each row of X has the shape {X.shape[1:]}, but had {self.shape_} in `fit`.")
        if not self.joined_ and self._needs_head(X.reshape(len(X), -1)):
            raise InputError(
                f"X held probabilities in `fit`, but now has values from {X.min():.4g} to {X.max():.4g} that are not "
                "probabilities. Pass the same kind of prediction."
            )
        members = self._split_candidates(X, self.result_.record.predictor.weights)
        members = self._center_features(members, self.result_.record.layout.feature_offsets)
        return self.result_.model.predict_inputs(InferenceInputs(list(members.values())))

    def _make_column_slices(self, X: Array, widths: Sequence[int], names: Sequence[str] | None) -> dict[str, slice]:
        names = list(map(str, range(len(widths)) if names is None else names))
        if not (
            sum(widths) == X[0].size
            and all(isinstance(width, Integral) and int(width) > 0 for width in widths)
            and len(set(names)) == len(names) == len(widths)
        ):
            raise InputError(
                f"X has {X[0].size} columns, which do not match the candidates {names} with widths {widths}."
            )
        ends = np.cumsum(widths).tolist()
        return {name: slice(end - width, end) for name, width, end in zip(names, widths, ends, strict=True)}


class _BaseEnsembleClassifier(ClassifierMixin, _BaseEnsembleEstimator):  # type: ignore[misc]
    def predict_proba(self, X: Any) -> Array:
        probabilities = self._predict_raw(X)
        return np.c_[1 - probabilities, probabilities] if probabilities.ndim == 1 else probabilities

    def predict(self, X: Any) -> Array:
        class_indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[class_indices]


class _BaseEnsembleRegressor(RegressorMixin, _BaseEnsembleEstimator):  # type: ignore[misc]
    def predict(self, X: Any) -> Array:
        return self._predict_raw(X)


class _BaseBlend(_BaseEnsembleEstimator):
    def __init__(
        self, *, names: Any = None, metric: Any = None, search: Any = "auto", holdout: int = 0, random_state: Any = 0
    ) -> None:
        self.names, self.metric, self.search = names, metric, search
        self.holdout, self.random_state = holdout, random_state

    def _infer_column_slices(self, X: Array) -> dict[str, slice]:
        class_count, column_count, names = len(getattr(self, "classes_", [0])), X[0].size, self.names
        width = (
            class_count
            if column_count % class_count == 0 and (class_count != 2 or _are_probabilities(X.reshape(-1, 2)))
            else 1
        )
        width = X[0, 0].size if X.ndim > 2 else width if names is None else max(1, column_count // max(1, len(names)))
        if width > 1 and not is_classifier(self):
            raise InputError(f"A regressor expects one column per candidate; found {width}.")
        names = getattr(self, "feature_names_in_", None) if names is None and width == 1 else names
        return self._make_column_slices(X, [width] * (column_count // width), names)

    def _needs_head(self, X: Array) -> bool:
        if not is_classifier(self):
            return False
        width, class_count = X.shape[1] // len(self.columns_), len(self.classes_)
        if (width, class_count) == (1, 2):
            return bool(X.min() < 0 or X.max() > 1)
        return not (width == class_count and _are_probabilities(X.reshape(-1, class_count)))

    def _get_job_options(self) -> dict[str, Any]:
        return {"search": "greedy_blend" if self.joined_ and self.search == "auto" else self.search}


def _are_probabilities(probabilities: Array) -> bool:
    return bool(
        probabilities.min() >= 0
        and np.abs(probabilities @ np.ones(probabilities.shape[1], probabilities.dtype) - 1).max()
        < _PROBABILITY_SUM_TOLERANCE
    )


class BlendClassifier(_BaseEnsembleClassifier, _BaseBlend):
    """A blend of out-of-fold class probabilities.

    `X` is `(rows, candidates, classes)` or `(rows, candidates * classes)`. A binary candidate may be only the positive
    class's column. If `X` holds other scores, such as margins, a linear head first converts them to probabilities.

    Args:
        names: The candidates' names, which also set their count. Default: inferred from `X`.
        metric: As in `ensembler.blend`. Default: `"log_loss"`.
        search: The strategy: a name, a mapping or a `Strategy`.
        holdout: The number of outer cross-validation folds for `result_.held_out`. The default, 0, skips them.
        random_state: A seed or a `RandomState`, for folds and bootstrap samples.

    Attributes:
        weights_: The members' weights by name.
        result_: The complete `Result`.
        joined_: Whether a head converts the scores.
    """


class BlendRegressor(_BaseEnsembleRegressor, _BaseBlend):
    """A blend of out-of-fold predictions `(rows, candidates)`.

    `names`, `metric`, `search`, `holdout`, `random_state` and the attributes are as in `BlendClassifier`.
    The default `metric` is `"rmse"`.
    """

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.regressor_tags.poor_score = True  # on features that are not predictions
        return tags


class _BaseConcat(_BaseEnsembleEstimator):
    def __init__(
        self,
        *,
        widths: Any = None,
        metric: Any = None,
        search: Any = "auto",
        head: Any = None,
        holdout: int = 0,
        random_state: Any = 0,
    ) -> None:
        self.widths, self.metric, self.search, self.head = widths, metric, search, head
        self.holdout, self.random_state = holdout, random_state

    def _infer_column_slices(self, X: Array) -> dict[str, slice]:
        widths = self.widths
        if widths is None:
            widths = [X[0, 0].size] * X.shape[1] if X.ndim > 2 else [X.shape[1]]
        if isinstance(widths, Integral):
            widths = [int(widths)] * (X[0].size // max(1, int(widths)))
        is_named = isinstance(widths, Mapping)
        return self._make_column_slices(
            X, list(widths.values() if is_named else widths), list(widths) if is_named else None
        )

    def _needs_head(self, X: Array) -> bool:
        return True

    def _get_job_options(self) -> dict[str, Any]:
        return {"search": self.search, "head": self.head}


class ConcatClassifier(_BaseEnsembleClassifier, _BaseConcat):
    """A classifier on a selection of concatenated embeddings.

    `X` is `(rows, candidates, width)` or `(rows, sum of widths)`.

    Args:
        widths: One width for all candidates, a list, or a mapping by name. By default a 2-D `X` is one candidate.
        head: The model fitted on the embeddings, as in `ensembler.concat`. Default: `"linear"`.
        metric: As in `ensembler.blend`. Default: `"log_loss"`.
        search: The strategy: a name, a mapping or a `Strategy`.
        holdout: The number of outer cross-validation folds for `result_.held_out`. The default, 0, skips them.
        random_state: A seed or a `RandomState`, for folds and bootstrap samples.

    Attributes:
        weights_: The members' weights by name.
        result_: The complete `Result`.
    """


class ConcatRegressor(_BaseEnsembleRegressor, _BaseConcat):
    """A regressor on a selection of concatenated embeddings.

    `X`, `widths`, `head`, `metric`, `search`, `holdout`, `random_state` and the attributes are as in
    `ConcatClassifier`. The default `metric` is `"rmse"`.
    """


class _StackedClassifier(BlendClassifier):
    """The final estimator of a stack, which passes and expects class indices. The metric receives `class_values`."""

    def __init__(
        self,
        *,
        class_values: Any = None,
        names: Any = None,
        metric: Any = None,
        search: Any = "auto",
        holdout: int = 0,
        random_state: Any = 0,
    ) -> None:
        super().__init__(names=names, metric=metric, search=search, holdout=holdout, random_state=random_state)
        self.class_values = class_values

    def fit(self, X: Any, y: Any, sample_weight: Any = None, **options: Any) -> Self:
        return super().fit(X, np.asarray(self.class_values)[column_or_1d(y)], sample_weight, **options)

    def predict(self, X: Any) -> Array:
        return self.predict_proba(X).argmax(axis=1)

    def _check_candidates(self, candidates: Mapping[str, Array], labels: Labels) -> None:
        """They come from `cross_val_predict`, so the column order is correct and perfect predictions are no leak."""


class _StackedRegressor(BlendRegressor):
    def _check_candidates(self, candidates: Mapping[str, Array], labels: Labels) -> None:
        """They come from `cross_val_predict`, so perfect predictions are no leak."""


class _StackingMixin:
    """scikit-learn's stacking makes the out-of-fold predictions and refits. The final estimator is a blend."""

    passthrough, verbose = False, 0
    final_estimator_: _BaseEnsembleEstimator

    def __init__(
        self,
        estimators: Any,
        *,
        cv: Any = None,
        n_jobs: int | None = None,
        metric: Any = None,
        search: Any = "auto",
        holdout: int = 0,
        random_state: Any = 0,
    ) -> None:
        self.estimators, self.cv, self.n_jobs = estimators, cv, n_jobs
        self.metric, self.search, self.holdout, self.random_state = metric, search, holdout, random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None, **fit_params: Any) -> Self:
        check_index_order(X, y)
        y = _unwrap_series(y)
        self._frame_columns = list(getattr(X, "columns", ()))
        if sample_weight is not None:
            fit_params["sample_weight"] = sample_weight
        return super().fit(X, y, **fit_params)  # type: ignore[misc]

    def _transform(self, X: Any) -> Array:
        check_column_order(X, getattr(self, "_frame_columns", None))
        return super()._transform(X)  # type: ignore[misc]

    @property
    def final_estimator(self) -> _BaseEnsembleEstimator:
        classifier = partial(_StackedClassifier, class_values=getattr(self, "classes_", None))
        blend = partial(classifier if isinstance(self, ClassifierMixin) else _StackedRegressor, metric=self.metric)
        names = [name for name, estimator in self.estimators if estimator != "drop"]
        return blend(names=names, search=self.search, holdout=self.holdout, random_state=self.random_state)

    @property
    def result_(self) -> Any:
        return self.final_estimator_.result_

    @property
    def weights_(self) -> dict[str, float]:
        return self.final_estimator_.weights_


class StackingBlendClassifier(_StackingMixin, StackingClassifier):  # type: ignore[misc]
    """A `StackingClassifier` whose final estimator is a `BlendClassifier`. `X` is `(rows, features)`.

    Args:
        estimators: `(name, estimator)` pairs.
        cv: The splitter or fold count for the out-of-fold predictions. Default: 5 folds.
        n_jobs: The number of parallel jobs that fit `estimators`.
        metric: As in `ensembler.blend`. Default: `"log_loss"`.
        search: The strategy: a name, a mapping or a `Strategy`.
        holdout: The number of outer cross-validation folds for `result_.held_out`. The default, 0, skips them.
        random_state: A seed or a `RandomState`, for folds and bootstrap samples.

    Attributes:
        weights_: The members' weights by name.
        result_: The complete `Result`.
    """

    stack_method = "auto"

    def _concatenate_predictions(self, X: Any, predictions: list[Array]) -> Array:
        """The blend splits the columns evenly, so predicted classes and one-versus-one margins are padded."""
        if isinstance(self.classes_, list):
            raise InputError(f"y has {len(self.classes_)} columns, but the estimators take one target.")
        if len(self.classes_) > 2:
            blocks = [_fill_absent_margins(y_pred.reshape(len(y_pred), -1)) for y_pred in predictions]
            width = max(block.shape[1] for block in blocks)
            predictions = [np.pad(block, ((0, 0), (0, width - block.shape[1]))) for block in blocks]
        return super()._concatenate_predictions(X, predictions)


def _fill_absent_margins(margins: Array) -> Array:
    """`cross_val_predict` gives a class that a fold lacks the lowest float. The lowest real margin replaces it."""
    is_absent = margins <= np.finfo(np.float32).min
    return np.where(is_absent, margins[~is_absent].min(), margins)


class StackingBlendRegressor(_StackingMixin, StackingRegressor):  # type: ignore[misc]
    """A `StackingRegressor` whose final estimator is a `BlendRegressor`. `X` is `(rows, features)`.

    `estimators`, `cv`, `n_jobs`, `metric`, `search`, `holdout`, `random_state` and the attributes are as in
    `StackingBlendClassifier`. The default `metric` is `"rmse"`.
    """

    stack_method = "predict"
