"""Contract checks for heads."""

from contextlib import suppress
from dataclasses import replace
from io import BytesIO
from typing import Any

import numpy as np

from ensembler.data.pool import CONTINUOUS_TASKS, Array, Labels, Pool
from ensembler.errors import RecipeError
from ensembler.io.writers import to_pool_shape
from ensembler.probing.probe import Head, HeadParameters, Probe, validate_head_output
from ensembler.testing.assertions import enforce_rule, require_close, require_condition
from ensembler.testing.synthetic_data import make_embeddings, make_perturbed_labels, make_predictions

_EMBEDDING_NAMES, _ROW_COUNT = ("e0", "e1"), 600
_LOW_SAMPLE_WEIGHT = 1e-3


def check_head(head: Head) -> None:
    rejections = []
    for task in sorted(head.tasks):
        pool, y = make_embeddings(task, widths=(8, 8), rows=_ROW_COUNT)
        sample_weight, *labels = make_perturbed_labels(task, y)
        probe, perturbed_probe = (
            Probe.from_pool(Pool(_EMBEDDING_NAMES, list(pool.values())), variant, head, sample_weight, 0)
            for variant in labels
        )
        with enforce_rule(f"on a {task} task"):
            try:
                parameters = probe.fit_head(probe.concatenate_standardized(_EMBEDDING_NAMES), sample_weight)
            except RecipeError as error:  # Its options may rule out a task.
                rejections.append(str(error))
            else:
                y_pred = _check_fit_and_predict(probe, parameters)
                _check_sample_weights(probe)
                _check_absent_class(probe, y_pred)
                with enforce_rule("`predict` must depend only on its `parameters`, and not on a later `fit`"):
                    require_close(
                        head.predict(parameters, probe.concatenate_standardized(_EMBEDDING_NAMES), task), y_pred, 1e-5
                    )
                _check_fast_paths(probe, perturbed_probe, y_pred)
                _check_zero_weight_rows(probe, perturbed_probe)
    require_condition(len(rejections) < len(head.tasks), f"it must fit one of its `tasks`. {' '.join(rejections[:1])}")


def _check_fit_and_predict(probe: Probe, arrays: dict[str, Any]) -> Array:
    head, task, x = probe.head, probe.labels.task, probe.concatenate_standardized(_EMBEDDING_NAMES)
    with enforce_rule("`fit` must return named arrays that can be saved without pickle"):
        np.savez(file := BytesIO(), allow_pickle=False, **arrays)
        parameters = dict(np.load(BytesIO(file.getvalue())))
    with enforce_rule("`predict` must return finite values, shaped as in `Pool`"):
        y_pred = np.asarray(head.predict(parameters, x, task))
        shape = make_predictions(task, 0, 1, _ROW_COUNT)[0].shape[1:]
        require_condition(
            y_pred.shape == shape and np.isfinite(y_pred).all(), f"Expected the shape {shape}; found {y_pred.shape}"
        )
    if task not in CONTINUOUS_TASKS:
        is_normalized = task != "multiclass" or np.allclose(y_pred.sum(axis=1), 1, atol=1e-4)
        require_condition(
            y_pred.min() >= 0 and y_pred.max() <= 1 + 1e-6 and is_normalized, "`predict` must return probabilities"
        )
    y_true = np.eye(y_pred.shape[1])[probe.labels.y] if task == "multiclass" else probe.labels.y
    covariance = ((y_pred - y_pred.mean(axis=0)) * (y_true - y_true.mean(axis=0))).sum()
    require_condition(
        covariance > 0, "`predict` must follow the labels that `fit` was given, with the classes in their order"
    )
    with enforce_rule("the same seed must give the same fit"):
        require_close(head.predict(probe.fit_head(x, probe.sample_weight), x, task), y_pred, 1e-5)
    with enforce_rule("a row's prediction must not depend on the other rows in its batch"):
        require_close(head.predict(parameters, x[:7], task), y_pred[:7], 1e-4)
        require_close(head.predict(parameters, x[:1], task), y_pred[:1], 1e-4)
    if type(head).as_keras is not Head.as_keras:
        with enforce_rule("`as_keras` must equal `predict`"):
            require_close(to_pool_shape(_predict_with_keras(head, parameters, x, probe.labels), task), y_pred, 1e-3)
    return y_pred


def _check_sample_weights(probe: Probe) -> None:
    """Odd rows get wrong labels. Moving the weight from them to the even rows must improve the fit."""
    head, labels, x = probe.head, probe.labels, probe.concatenate_standardized(_EMBEDDING_NAMES)
    y, is_wrong = labels.y, np.arange(len(x)) % 2 == 1
    is_multiclass = labels.task == "multiclass"
    wrong_y = (y + 1) % len(labels.classes) if is_multiclass else y.max() + y.min() - y
    mixed_y = y.copy()
    mixed_y[is_wrong] = wrong_y[is_wrong]
    y_true = np.eye(len(labels.classes))[y] if is_multiclass else y

    def compute_covariance(is_downweighted: Array) -> float:
        parameters = head.fit(
            x, replace(labels, y=mixed_y), np.where(is_downweighted, _LOW_SAMPLE_WEIGHT, 1.0), probe.seed
        )
        return float((head.predict(parameters, x, labels.task) * (y_true - y_true.mean(axis=0))).mean())

    with (
        enforce_rule("`fit` must use the sample weights `w`, or raise `RecipeError` if they differ"),
        suppress(RecipeError),
    ):
        clean, corrupted = compute_covariance(is_wrong), compute_covariance(~is_wrong)
        require_condition(
            clean > corrupted + 1e-6, "Its predictions do not follow the labels of the rows with more weight"
        )


def _check_absent_class(probe: Probe, y_pred: Array) -> None:
    """Class or label 1 gets no rows, as happens to a rare one in a fold."""
    head, labels, x = probe.head, probe.labels, probe.concatenate_standardized(_EMBEDDING_NAMES)
    if labels.task not in ("multiclass", "multilabel"):
        return
    is_absent = labels.y == 1 if labels.task == "multiclass" else labels.y[:, 1] == 1
    with (
        enforce_rule("a class absent from the training rows must keep its column, with a lower probability"),
        suppress(RecipeError),
    ):
        output = head.predict(probe.fit_head(x, probe.sample_weight * ~is_absent), x, labels.task)
        absent_pred = validate_head_output(head, output, labels.task, *y_pred.shape)
        absent, present = absent_pred[:, 1].mean(), y_pred[:, 1].mean()
        require_condition(absent < present, f"Its mean probability is {absent:.3g}, and {present:.3g} when it has rows")


def _check_zero_weight_rows(probe: Probe, perturbed_probe: Probe) -> None:
    """`perturbed_probe` has different labels in the zero-weight rows. Their embeddings are perturbed here too."""
    head, rows = probe.head, probe.sample_weight > 0
    if all(getattr(type(head), name) is getattr(Head, name) for name in ("extend", "refit", "tune_hyperparameters")):
        return
    values = [np.where(rows[:, None], x, 3 * x[::-1]) for x in probe.embeddings.pool.values]
    modified_probe = Probe.from_pool(
        Pool(_EMBEDDING_NAMES, values), perturbed_probe.labels, head, probe.sample_weight, probe.seed
    )
    with enforce_rule(
        "a weight of zero must equal a dropped row in `extend`, `tune_hyperparameters` and `refit`, "
        "or nested cross-validation leaks"
    ):
        require_close(
            probe.get_oof_predictions(_EMBEDDING_NAMES)[rows],
            modified_probe.get_oof_predictions(_EMBEDDING_NAMES)[rows],
            1e-6,
        )
        if type(head).refit is not Head.refit:
            fits = (variant.refit_heads({_EMBEDDING_NAMES: 1.0}) for variant in (probe, modified_probe))
            first, second = (fit.predict_rows(probe.embeddings.__getitem__, np.flatnonzero(rows)) for fit in fits)
            require_close(first, second, 1e-6)


def _predict_with_keras(head: Head, parameters: HeadParameters, x: Array, labels: Labels) -> Array:
    from ensembler.vision.networks.keras_backend import keras, run_in_isolated_thread

    def predict_batch() -> Array:
        inputs = keras.Input(x.shape[1:])
        return keras.Model(inputs, head.as_keras(parameters, inputs, labels.task)).predict_on_batch(x)

    return run_in_isolated_thread(predict_batch)


def _check_fast_paths(probe: Probe, perturbed_probe: Probe, y_pred: Array) -> None:
    head, task, rows = probe.head, probe.labels.task, probe.sample_weight > 0

    def require_within_tolerance(actual: Array, expected: Array) -> None:
        require_condition(
            np.shape(actual) == expected.shape, f"Expected the shape {expected.shape}; found {np.shape(actual)}"
        )
        difference = np.abs(actual - expected)[rows].mean() / (probe.labels.y.std() if task in CONTINUOUS_TASKS else 1)
        require_condition(
            difference <= head.tolerance,
            f"They differ by {difference:.3g} on average, and its `tolerance` is {head.tolerance}",
        )

    with enforce_rule("`refit` must equal `fit`"):
        if (parameters := head.refit(probe, _EMBEDDING_NAMES)) is not None:
            require_within_tolerance(
                head.predict(parameters, probe.concatenate_standardized(_EMBEDDING_NAMES), task), y_pred
            )
    if type(head).extend is not Head.extend or type(head).tune_hyperparameters is not Head.tune_hyperparameters:
        with enforce_rule("`extend` must equal `fit` and `predict` in each of the probe's folds"):
            require_within_tolerance(
                probe.get_oof_predictions(_EMBEDDING_NAMES),
                Probe(
                    probe.embeddings, probe.labels, head.tune_hyperparameters(probe), probe.sample_weight
                ).predict_out_of_fold(_EMBEDDING_NAMES),
            )
        with enforce_rule("the labels of zero-weight rows must have no effect, or nested cross-validation leaks"):
            require_close(
                probe.get_oof_predictions(_EMBEDDING_NAMES), perturbed_probe.get_oof_predictions(_EMBEDDING_NAMES), 0
            )
