"""Saves one method's test predictions. Usage: quality_methods.py METHOD OUTPUT_DIRECTORY POOL_FILE ...

`quality.py` runs this in each method's own environment, so a method imports its packages only when it is called.
A method maps a `Split` and a metric to test predictions, and never reads `test_y`.
"""

import sys
import time
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import peers
from pool_files import Split, infer_task, load_splits, save_arrays
from quality_losses import MIN_PROBABILITY, TASK_METRICS, compute_loss

HILL_CLIMBING_WEIGHT_STEP = 0.05


def predict_with_ensembler(split: Split, metric: str) -> np.ndarray:
    import ensembler

    # public_pools.py has verified the alignment, and some AutoML models are constant on many rows.
    result = ensembler.blend(split.pool, split.y, metric=metric, holdout=0, confirm_alignment=True)
    return result.predict(split.test_pool)


def predict_best_single(split: Split, metric: str) -> np.ndarray:
    return split.test_pool[np.argmin([compute_loss(metric, split.y, y_pred) for y_pred in split.pool])]


def predict_mean_of_all(split: Split, metric: str) -> np.ndarray:
    return split.test_pool.mean(axis=0, dtype=float)


def predict_with_autogluon(split: Split, metric: str) -> np.ndarray:
    weights = peers.make_autogluon_search(metric, infer_task(split.pool, split.y))(split.pool, split.y)
    return np.tensordot(weights, split.test_pool, 1)


def make_hill_climbing_scorer(metric: str) -> SimpleNamespace:
    """The climber scores 40 weights per candidate and step, so it gets the loss without any input validation."""

    def compute_log_loss(y: np.ndarray, y_pred: np.ndarray) -> float:
        true_class_probabilities = (
            np.abs(1 - y - y_pred.clip(0, 1)) if y_pred.ndim == 1 else y_pred[np.arange(len(y)), y]
        )
        return -np.log(true_class_probabilities.clip(MIN_PROBABILITY).astype(np.float32)).mean(dtype=float)

    def compute_error_rate(y: np.ndarray, y_pred: np.ndarray) -> float:
        return np.count_nonzero((y_pred > 0.5 if y_pred.ndim == 1 else y_pred.argmax(axis=1)) != y) / len(y)

    losses = {
        "log_loss": compute_log_loss,
        "accuracy": compute_error_rate,
        "mae": lambda y, y_pred: abs(y - y_pred).mean(),
    }
    error = losses.get(metric) or peers.get_tabarena_scorer(metric).error
    return SimpleNamespace(error=error, needs_pred=False, needs_quantile=False)


def predict_with_hill_climbing(split: Split, metric: str) -> np.ndarray:
    from tabarena.simulation.ensemble.hill_climbing_ensembler import HillClimbingEnsembler

    climber = HillClimbingEnsembler(
        problem_type=infer_task(split.pool, split.y),
        metric=make_hill_climbing_scorer(metric),
        precision=HILL_CLIMBING_WEIGHT_STEP,
        max_rounds=peers.ROUNDS,
        allow_negative_weights=True,
    )
    climber.fit(predictions=split.pool, labels=split.y.astype(bool) if metric == "roc_auc" else split.y)
    return climber.predict_proba(split.test_pool.astype(float))


def predict_with_tabarena_stacker(split: Split, metric: str) -> np.ndarray:
    from tabarena.simulation.ensemble.stacking_ensembler import StackingEnsembler

    # `n_splits` only affects the validation score, which is not used.
    stacker = StackingEnsembler(problem_type=infer_task(split.pool, split.y), metric=None, n_splits=2)
    stacker.fit(predictions=split.pool.astype(float), labels=split.y)
    return stacker.predict_proba(split.test_pool.astype(float))


def predict_with_linear_stacker(split: Split, metric: str) -> np.ndarray:
    return peers.fit_linear_stacker(split.pool, split.y)(split.test_pool)


METHODS = {
    "default": predict_with_ensembler,
    "previous": predict_with_ensembler,
    "best_single": predict_best_single,
    "mean_of_all": predict_mean_of_all,
    "autogluon": predict_with_autogluon,
    "hill_climbing": predict_with_hill_climbing,
    "tabarena_stacker": predict_with_tabarena_stacker,
    "linear_stacker": predict_with_linear_stacker,
}
METRIC_INDEPENDENT_METHODS = ("mean_of_all", "tabarena_stacker", "linear_stacker")


def save_test_predictions(method: str, pool_path: Path, output_directory: Path) -> None:
    """Writes an array per metric, with the test rows of all splits concatenated."""
    splits, predictions = load_splits(pool_path), {}
    for metric in TASK_METRICS[infer_task(splits[0].pool, splits[0].y)]:
        if not (predictions and method in METRIC_INDEPENDENT_METHODS):
            y_pred = np.concatenate([METHODS[method](split, metric) for split in splits])
        predictions[metric] = y_pred
    save_arrays(output_directory / pool_path.name, **predictions)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for path in map(Path, sys.argv[3:]):
        start_time = time.process_time()
        save_test_predictions(sys.argv[1], path, Path(sys.argv[2]))
        print(f"{sys.argv[1]} on {path.stem}: {time.process_time() - start_time:.1f} CPU seconds", file=sys.stderr)
