"""The test error of `fit` with its defaults, against a tuned scikit-learn probe on the best single default backbone.

    python benchmarks/fit.py DATA [SET ...]

`fit_data.py` writes DATA. The probe is `LogisticRegressionCV` on standardized features, fitted on each candidate that
`fit` considers. The table shows the candidate with the best cross-validated accuracy, and the one with the lowest test
error, which no user could choose. The standard errors are those of the paired difference from `fit`.

For the cold time on 1,000 photographs, run `fit` on the beans with an empty cache:

    XDG_CACHE_HOME=$(mktemp -d) HF_HOME=~/.cache/huggingface bash -c 'time ensembler fit DATA/beans/train --out run'
"""

import argparse
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
from sklearn.linear_model import LogisticRegressionCV
from sklearn.model_selection import StratifiedKFold
from sklearn.preprocessing import StandardScaler

import ensembler
from ensembler.recipe.validation import read_recipe

SET_NAMES = ("beans", "cats_and_dogs", "sign_digits", "banking77")
MAX_FIVE_FOLD_ROWS = 5000
"""The probe is tuned on three folds of a larger set."""


def fit_probe(x_train, y_train, x_test):
    """Return the cross-validated accuracy, and the predicted test classes."""
    scaler = StandardScaler().fit(x_train)
    folds = StratifiedKFold(5 if len(y_train) <= MAX_FIVE_FOLD_ROWS else 3, shuffle=True, random_state=0)
    with warnings.catch_warnings(action="ignore"):
        probe = LogisticRegressionCV(cv=folds, scoring="accuracy").fit(scaler.transform(x_train), y_train)
    scores = next(iter(probe.scores_.values())) if isinstance(probe.scores_, dict) else probe.scores_
    return scores.reshape(folds.n_splits, -1).mean(axis=0).max(), probe.predict(scaler.transform(x_test))


def run_fit(directory, output_directory):
    if (directory / "train.csv").exists():
        return ensembler.fit(
            directory / "train.csv", target="category", test=directory / "test.csv", out=output_directory
        )
    return ensembler.fit(directory, out=output_directory)


def evaluate_set(directory):
    """Return the result, its CPU seconds, and the masks of test errors: of `fit`, and of the two probes by name."""
    with tempfile.TemporaryDirectory() as output_directory:
        start_time = time.process_time()
        result = run_fit(directory, output_directory)
        seconds = time.process_time() - start_time
        recipe = read_recipe(output_directory, (), ensembler.Registry.installed())
    dataset = recipe.candidates.load(recipe.labels, recipe.submission, recipe.metric.requirements)
    y_test, names = dataset.test_labels.y, dataset.pool.names
    y_pred = result.model.predict_inputs(dataset.test(list(result.record.predictor.weights)))
    fit_errors = (y_pred.argmax(axis=1) if y_pred.ndim == 2 else y_pred > 0.5) != y_test
    accuracies, errors = {}, {}
    for name, x_train, x_test in zip(names, dataset.pool.values, dataset.test(names).values, strict=True):
        accuracies[name], classes = fit_probe(np.asarray(x_train), dataset.labels.y, np.asarray(x_test))
        errors[name] = classes != y_test
    best_names = max(names, key=accuracies.get), min(names, key=lambda name: errors[name].sum())
    return result, seconds, fit_errors, [(name, errors[name]) for name in best_names]


def format_probe(name, errors, fit_errors):
    differences = errors.astype(float) - fit_errors
    return f"{errors.mean():.2%} ± {differences.std(ddof=1) / np.sqrt(len(errors)):.2%} ({name})"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("sets", nargs="*", default=SET_NAMES)
    arguments, error_rates = parser.parse_args(), []
    print("| Set | Rows | Test rows | `fit` | Probe, chosen by CV | Probe, best on test | Members | CPU seconds |")
    print("|---" * 8 + "|", flush=True)
    for name in arguments.sets:
        result, seconds, fit_errors, probes = evaluate_set(arguments.data / name)
        cells = [name, f"{result.record.rows:,}", f"{len(fit_errors):,}", f"{fit_errors.mean():.2%}"]
        cells += [*(format_probe(*probe, fit_errors) for probe in probes), ", ".join(result.weights), f"{seconds:.0f}"]
        print(f"| {' | '.join(cells)} |", flush=True)
        error_rates.append([fit_errors.mean(), *(errors.mean() for _, errors in probes)])
    print(f"| mean | | | {' | '.join(f'{rate:.2%}' for rate in np.mean(error_rates, axis=0))} | | |")


if __name__ == "__main__":
    main()
