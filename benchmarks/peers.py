"""The baseline implementations, each run as its documentation recommends. Timings exclude imports."""

import os
from collections.abc import Callable
from typing import Any

import numpy as np

from pool_files import infer_task
from processes import time_call

ROUNDS = 25
MIN_STACKER_PROBABILITY = 1e-4
AUTOGLUON_NAMES = {"pearson": "pearsonr", "spearman": "spearmanr", "pinball": "pinball_loss"}


def make_autogluon_search(metric, task, rounds=ROUNDS):
    """A function from a pool and its labels to the candidates' weights."""
    from autogluon.core.metrics import get_metric
    from autogluon.core.models.greedy_ensemble.ensemble_selection import EnsembleSelection

    name = "roc_auc_ovr" if (metric, task) == ("roc_auc", "multiclass") else AUTOGLUON_NAMES.get(metric, metric)
    if metric == "pinball":
        scorer = get_metric(name, "quantile")
        selection = EnsembleSelection(rounds, "quantile", scorer, quantile_levels=[0.5])
        return lambda pool, y: selection.fit(list(pool[..., None]), y).weights_
    scorer = get_metric(name, task)
    return lambda pool, y: EnsembleSelection(rounds, task, scorer).fit(list(pool), y).weights_


def get_tabarena_scorer(metric: str) -> Any:
    from tabarena.metrics import _fast_log_loss, _fast_rmse, _fast_roc_auc

    return {
        "log_loss": _fast_log_loss.fast_log_loss,
        "roc_auc": _fast_roc_auc.fast_roc_auc_cpp,
        "rmse": _fast_rmse.fast_rmse,
    }[metric]


def make_tabarena_search(metric, task, rounds=ROUNDS):
    from tabarena.simulation.ensemble.greedy_ensembler import GreedyEnsembler

    scorer = get_tabarena_scorer(metric)

    def search(pool, y):
        if hasattr(scorer, "preprocess_bulk"):
            y, pool = scorer.preprocess_bulk(y, pool)
        problem_type = getattr(scorer, "post_problem_type", task)
        ensembler = GreedyEnsembler(problem_type=problem_type, metric=scorer, ensemble_size=rounds)
        ensembler.fit(predictions=pool, labels=y)
        return ensembler.weights_

    return search


def fit_linear_stacker(pool: np.ndarray, y: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """Fits `RidgeCV`, or `LogisticRegressionCV` on logits. Returns a function from a pool to its predictions."""
    from sklearn.linear_model import LogisticRegressionCV, RidgeCV
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    task = infer_task(pool, y)
    if task == "regression":
        ridge = make_pipeline(StandardScaler(), RidgeCV(np.logspace(-2, 5, 10))).fit(pool.T.astype(float), y)
        return lambda new_pool: ridge.predict(new_pool.T.astype(float))

    def compute_logits(probabilities: np.ndarray) -> np.ndarray:
        clipped = probabilities.clip(MIN_STACKER_PROBABILITY, 1 - MIN_STACKER_PROBABILITY)
        return np.log(clipped / (1 - clipped)).T if task == "binary" else np.hstack(np.log(clipped))

    model = make_pipeline(StandardScaler(), LogisticRegressionCV(cv=3, scoring="neg_log_loss"))
    model.fit(compute_logits(pool), y)
    return lambda new_pool: model.predict_proba(compute_logits(new_pool))[:, 1 if task == "binary" else slice(None)]


def time_fastest_blend(metric, pool, y):
    """Seconds for 25 rounds. The cost is linear in rounds and candidates, so a slow search is extrapolated."""
    task = infer_task(pool, y)
    if metric in ("log_loss", "rmse") or (metric, task) == ("roc_auc", "binary"):
        return time_call(make_tabarena_search(metric, task), pool, y)[0]
    subset = pool[: max(2, 4_000_000 // pool[0].size)]
    rounds = int(np.clip(8_000_000 // subset.size, 2, ROUNDS))
    search = make_autogluon_search(metric, task, rounds + 1)
    return (
        (time_call(search, subset, y)[0] - time_call(make_autogluon_search(metric, task, 1), subset, y)[0])
        * ROUNDS
        / rounds
        * len(pool)
        / len(subset)
    )


def build_linear_model(width):
    import keras

    return keras.layers.BatchNormalization()


def make_reference_head(head):
    """A head's Keras or scikit-learn equivalent, as a function `(x, y, x_test)` that returns predicted classes."""
    if head in ("paper", "mlp", "keras"):
        os.environ.setdefault("KERAS_BACKEND", "jax")
        import keras

        def fit_and_predict(x, y, x_test):
            hidden = [keras.layers.Dense(64, "relu")] if head == "mlp" else []
            layers = [keras.Input(x.shape[1:]), keras.layers.BatchNormalization(), *hidden]
            model = keras.Sequential([*layers, keras.layers.Dense(2, "softmax")])
            model.compile("adam", "sparse_categorical_crossentropy")
            model.fit(x, y.astype(np.int32), epochs=10, batch_size=32, verbose=0)
            return model.predict(x_test, batch_size=1024, verbose=0).argmax(1)

        return fit_and_predict
    from sklearn.linear_model import LogisticRegression, RidgeClassifier
    from sklearn.neighbors import KNeighborsClassifier
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    model = {"ridge": RidgeClassifier(), "knn": KNeighborsClassifier(15)}.get(head, LogisticRegression())
    return lambda x, y, x_test: make_pipeline(StandardScaler(), model).fit(x, y).predict(x_test)


def time_concat(head, pool, y, steps):
    """Seconds for a greedy concat in two folds. One fit is timed at each step, and scaled to all of that step's."""
    fit_and_predict, seconds = make_reference_head(head), 0
    fit_and_predict(pool[0][:100], y[:100], pool[0][:100])
    for count in range(steps):
        x = np.hstack(pool[: count + 1])
        seconds += 2 * (len(pool) - count) * time_call(fit_and_predict, x[::2], y[::2], x[1::2])[0]
    return seconds


def run_paper_step(pool, y, blend):
    """The paper's loop: the number of correct rows at each of 101 weights, for each candidate."""
    return np.array(
        [
            [(((1 - weight) * blend + weight * y_pred).argmax(1) == y).sum() for weight in np.arange(101) / 100]
            for y_pred in pool
        ]
    )


def run_torch_step(pool, y, blend):
    """The same on a GPU, with all 101 weights of a few candidates at once."""
    import torch

    weight = torch.arange(101, device=pool.device).reshape(-1, 1, 1) / 100
    counts = [(torch.lerp(blend, subset[:, None], weight).argmax(-1) == y).sum(-1) for subset in pool.split(16)]
    return torch.cat(counts).cpu().numpy()
