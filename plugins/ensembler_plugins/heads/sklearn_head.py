"""A scikit-learn estimator as a head. It is refitted for every candidate and fold, so it is slow."""

import pickle
from contextlib import suppress
from functools import cache
from typing import Any, Self

import numpy as np
import yaml
from pydantic import Field, model_validator

from ensembler import Head, Labels
from ensembler.errors import RecipeError, suggest_name
from ensembler.extend import CONTINUOUS_TASKS, Array, HeadParameters, Task, to_pool_shape


def _parse_parameter_value(value: Any) -> Any:
    """Recipe values are strings, and no schema gives their types."""
    if not isinstance(value, str):
        return list(map(_parse_parameter_value, value)) if isinstance(value, list) else value
    for number_type in (int, float):
        with suppress(ValueError):
            return number_type(value)
    return yaml.safe_load(value) if value.lower() in ("true", "false") else str(value)


@cache
def _list_estimators() -> dict[str, Any]:
    from sklearn.utils import all_estimators

    return dict(all_estimators(["classifier", "regressor"]))


class SklearnHead(Head):
    """A scikit-learn estimator: its class name, or in Python an instance."""

    name = "sklearn"
    runs_code = True

    estimator: Any = Field(examples=["LogisticRegression"])
    params: dict[str, Any] = Field(default_factory=dict)
    """The estimator's hyperparameters."""

    @model_validator(mode="after")
    def _validate_estimator(self) -> Self:
        """Skip a `repr`, which is all that a saved result stores for an estimator instance."""
        if self.params or "(" not in str(self.estimator):
            self._build_estimator(0)
        return self

    def dump_options(self) -> dict[str, Any]:
        is_name = isinstance(self.estimator, str)
        return {**dict(self), "estimator": self.estimator if is_name else repr(self.estimator)}

    def _build_estimator(self, seed: int) -> Any:
        try:
            from sklearn.base import clone
        except ImportError:
            raise RecipeError("the head 'sklearn' needs scikit-learn, which is not installed") from None
        if hasattr(self.estimator, "fit"):
            model = clone(self.estimator)
        elif (name := str(self.estimator)) in (estimators := _list_estimators()):
            model = estimators[name]()
        else:
            raise RecipeError(f"scikit-learn has no estimator named {name!r}. {suggest_name(name, estimators)}")
        model.set_params(**{key: _parse_parameter_value(value) for key, value in self.params.items()})
        unseeded = [key for key, value in model.get_params().items() if key.endswith("random_state") and value is None]
        return model.set_params(**dict.fromkeys(unseeded, seed % 2**32))

    def fit(self, x: Array, labels: Labels, w: Array, seed: int) -> HeadParameters:
        model = self._build_estimator(seed)
        if labels.task not in CONTINUOUS_TASKS and not hasattr(model, "predict_proba"):
            raise RecipeError(f"The head {model!r} has no predict_proba. Wrap it in CalibratedClassifierCV.")
        parameters = {"classes": np.array(len(labels.classes))}
        if labels.task not in CONTINUOUS_TASKS and (labels.y == labels.y[0]).all():
            # Many classifiers reject a single class, which is all that a fold of a rare class may contain.
            constant = labels.y[0] if labels.task == "multilabel" else np.eye(len(labels.classes))[labels.y[0]]
            return parameters | {"constant": np.asarray(constant[1] if labels.task == "binary" else constant, float)}
        try:
            model.fit(x, labels.y, **({} if (w == w[0]).all() else {"sample_weight": w}))
        except (ValueError, TypeError) as error:
            raise RecipeError(f"The head {model!r} cannot be fitted on this {labels.task} task: {error}") from error
        return parameters | {"pickle": np.frombuffer(pickle.dumps(model), np.uint8)}

    def predict(self, parameters: HeadParameters, x: Array, task: Task) -> Array:
        if "constant" in parameters:
            return np.repeat(parameters["constant"][None], len(x), axis=0)
        model = pickle.loads(parameters["pickle"].data)
        if task in CONTINUOUS_TASKS:
            predictions = np.reshape(model.predict(x), (len(x), -1))
            return to_pool_shape(predictions, task)
        probabilities = model.predict_proba(x)
        if task != "multilabel":
            y_pred = _align_columns(probabilities, model.classes_, int(parameters["classes"]))
            return y_pred[:, 1] if task == "binary" else y_pred
        if not isinstance(probabilities, list):
            return probabilities
        per_label = zip(probabilities, model.classes_, strict=True)
        return np.stack([_align_columns(columns, classes, 2)[:, 1] for columns, classes in per_label], axis=1)


def _align_columns(probabilities: Array, fitted_classes: Array, class_count: int) -> Array:
    """One column for each class index. A class that is absent from `fitted_classes` has probability 0."""
    aligned = np.zeros((len(probabilities), class_count))
    aligned[:, np.asarray(fitted_classes, int)] = probabilities
    return aligned
