"""The validation rules' false positive rate on simulated valid pools, and their detection rate on injected errors.

    python benchmarks/false_refusals.py [--pools 100] [--quality DIRECTORY]

Each pool is treated as files without ids or column names, to which every rule applies. DIRECTORY holds the pools that
`train_pools.py` writes.
"""

import argparse
import zlib
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ensembler.data.options import LabelOptions
from ensembler.data.pool import Pool
from ensembler.errors import InputError
from ensembler.io.dataset import CandidateInfo, Dataset
from ensembler.io.tabular.label_loader import read_label_table
from ensembler.io.validation.context import PoolContext
from ensembler.io.validation.inference_predictions import validate_test_predictions
from ensembler.io.validation.rules import CANDIDATE_RULES, POOL_RULES

TASKS = ("binary", "multiclass", "multilabel", "regression", "multitarget")
CLASSIFICATION = TASKS[:3]
FOLD_COUNT = 5


@dataclass(frozen=True)
class Problem:
    task: str
    y: np.ndarray
    oof: np.ndarray
    test: np.ndarray | None = None


def apply_link(task, scores):
    if task == "multiclass":
        odds = np.exp(scores - scores.max(axis=-1, keepdims=True))
        return odds / odds.sum(axis=-1, keepdims=True)
    return 1 / (1 + np.exp(-scores)) if task in CLASSIFICATION else scores


def simulate_problem(rng, task, signal=(1.0, 2.5), rarity=0.0, shift=False, ordinal=False, min_row_count=100):
    """Candidates see the true scores through shared and independent noise, and are miscalibrated by up to 3 times."""
    row_count, test_count = (int(np.exp(rng.uniform(np.log(min_row_count), np.log(5000)))) for _ in range(2))
    candidate_count = rng.integers(2, 9)
    width = 1 if task in ("binary", "regression") else rng.integers(3, 9)
    strength = rng.uniform(*signal)
    bias = -rarity * (rng.uniform(0.6, 1, 1) if width == 1 else rng.permutation(np.linspace(0, 1, width)))
    shared_noise, independent_noise = rng.uniform(0, 0.8), rng.uniform(0.15, 0.8, (candidate_count, 1, 1))
    confidence = 3 ** rng.uniform(-1, 1, (candidate_count, 1, 1)) / (1 + shared_noise**2 + independent_noise**2)
    has_class_weights = rng.random((candidate_count, 1, 1)) < 0.2

    def draw_rows(count, scale=1.0, offset=0.0, noise_factor=1.0):
        dimension = 1 if ordinal else width
        latent = scale * rng.normal(size=(count, dimension)) + offset
        noise = shared_noise * rng.normal(size=latent.shape)
        noise = noise + noise_factor * independent_noise * rng.normal(size=(candidate_count, *latent.shape))
        loadings = strength * (np.linspace(-1, 1, width) if ordinal else 1)
        predictions = apply_link(task, confidence * loadings * (latent + noise) + np.where(has_class_weights, 0, bias))
        return loadings * latent + bias, predictions[..., 0] if width == 1 else predictions

    scores, oof = draw_rows(row_count)
    if task == "multiclass":
        y = (scores + rng.gumbel(size=scores.shape)).argmax(axis=1)
        y[:width] = np.arange(width)
    elif task in CLASSIFICATION:
        y = (scores + rng.logistic(size=scores.shape) > 0).astype(int)
        y[0], y[1] = 0, 1
    else:
        y = scores + rng.normal(size=scores.shape)
    if shift:
        offset = rng.normal(0, 0.5, 1 if ordinal else width)
        test = draw_rows(test_count, rng.uniform(0.4, 1.6), offset, rng.uniform(0.4, 1.5))[1]
    else:
        test = draw_rows(test_count)[1]
    return Problem(task, y[:, 0] if width == 1 else y, oof, test)


def simulate_ties(rng, task):
    problem = simulate_problem(rng, task, signal=(0.3, 2.5), rarity=rng.uniform(0, 3) * (task in CLASSIFICATION))
    step_count = rng.choice([1, 3, 5, 10, 100])

    def quantize_values(values):
        if task == "multiclass":
            return rng.multinomial(step_count, values) / step_count
        return (
            rng.binomial(step_count, values) / step_count
            if task in CLASSIFICATION
            else np.round(values * step_count) / step_count
        )

    return replace(problem, oof=quantize_values(problem.oof), test=quantize_values(problem.test))


def simulate_exact_zeros(rng, task):
    """Clipped or thresholded predictions. For regression, the labels are zero-inflated in half of the pools."""
    problem = simulate_problem(rng, task, signal=(0.3, 2.5))
    cutoff = np.quantile(problem.oof, rng.uniform(0.05, 0.6))
    offset = cutoff * rng.integers(2) if task == "binary" else cutoff
    oof, test = (np.where(values > cutoff, values - offset, 0) for values in (problem.oof, problem.test))
    y = problem.y if task == "binary" else np.maximum(problem.y - cutoff, 0 if rng.integers(2) else -np.inf)
    return Problem(task, y, oof, test)


def simulate_sorted_rows(rng, task):
    problem = simulate_ties(rng, task) if task == "multiclass" or rng.integers(2) else simulate_exact_zeros(rng, task)
    order = np.argsort(problem.y, kind="stable")
    return replace(problem, y=problem.y[order], oof=problem.oof[:, order])


VALID_POOLS = {
    "weak signal": (TASKS, lambda rng, task: simulate_problem(rng, task, signal=(0.1, 0.5))),
    "heavy ties": (TASKS, simulate_ties),
    "exact zeros": (("binary", "regression"), simulate_exact_zeros),
    "rows sorted by label": (("binary", "multiclass", "regression"), simulate_sorted_rows),
    "rare classes": (CLASSIFICATION, lambda rng, task: simulate_problem(rng, task, signal=(0.3, 2), rarity=6)),
    "neighboring grades": (("multiclass",), lambda rng, task: simulate_problem(rng, task, (0.5, 3), 2, ordinal=True)),
    "train-test shift": (TASKS, lambda rng, task: simulate_problem(rng, task, signal=(0.3, 2.5), shift=True)),
}


def transform_first_candidate(problem, field, transform):
    values = getattr(problem, field).copy()
    values[0] = transform(values[0])
    return replace(problem, **{field: values})


def swap_columns(values):
    return values[..., [1, 0, *range(2, values.shape[-1])]]


def fill_fold(problem, rows, filler):
    oof = problem.oof.copy()
    oof[:, rows] = filler
    return replace(problem, oof=oof)


def make_in_sample(_, problem):
    """A forest has each training row in 63% of its trees."""
    targets = np.eye(problem.oof.shape[-1])[problem.y] if problem.task == "multiclass" else problem.y
    return transform_first_candidate(problem, "oof", lambda values: 0.63 * targets + 0.37 * values)


MULTICOLUMN = ("multiclass", "multilabel", "multitarget")
INJECTED_ERRORS = {
    "two columns swapped in all": (
        MULTICOLUMN,
        lambda _, problem: replace(problem, oof=swap_columns(problem.oof), test=None),
    ),
    "two columns swapped in one": (
        MULTICOLUMN,
        lambda _, problem: transform_first_candidate(problem, "oof", swap_columns),
    ),
    "rows shuffled in all": (TASKS, lambda rng, problem: replace(problem, y=rng.permutation(problem.y))),
    "rows shuffled in one": (
        TASKS,
        lambda rng, problem: transform_first_candidate(replace(problem, test=None), "oof", rng.permutation),
    ),
    "one candidate inverted": (
        ("binary", "regression"),
        lambda _, problem: transform_first_candidate(problem, "oof", lambda values: 1 - values),
    ),
    "contiguous fold of zeros": (TASKS, lambda _, problem: fill_fold(problem, slice(len(problem.y) // FOLD_COUNT), 0)),
    "scattered fold of zeros": (
        TASKS,
        lambda rng, problem: fill_fold(problem, rng.random(len(problem.y)) < 1 / FOLD_COUNT, 0),
    ),
    "scattered fold of the mean": (
        TASKS,
        lambda rng, problem: fill_fold(
            problem, rng.random(len(problem.y)) < 1 / FOLD_COUNT, problem.oof.mean(axis=(0, 1))
        ),
    ),
    "test rows shuffled in one": (
        TASKS,
        lambda rng, problem: transform_first_candidate(problem, "test", rng.permutation),
    ),
    "test columns swapped in one": (
        MULTICOLUMN,
        lambda _, problem: transform_first_candidate(problem, "test", swap_columns),
    ),
    "test file inverted in one": (
        ("binary", "regression"),
        lambda _, problem: transform_first_candidate(problem, "test", lambda values: 1 - values),
    ),
    "one candidate in-sample": (TASKS, make_in_sample),
}


def find_violated_rule(problem):
    """The name of the first rule that rejects the problem, or None."""
    options = LabelOptions(task=problem.task)
    label_table = read_label_table(problem.y, "y", options, problem.oof[0], None)
    names = tuple(map(str, range(len(problem.oof))))
    for rule_name, rule in CANDIDATE_RULES.items():
        if any(rule(values, label_table.labels, label_table.layout) for values in problem.oof):
            return rule_name
    candidates = [CandidateInfo(name, files=(Path(f"{name}.npy"),)) for name in names]
    context = PoolContext(candidates, list(problem.oof), label_table, options)
    for rule_name, rule in POOL_RULES.items():
        if any(rule(context)):
            return rule_name
    if problem.test is not None:
        dataset = Dataset(Pool(names, list(problem.oof)), label_table.labels, label_table.layout)
        try:
            validate_test_predictions(dataset, names, list(problem.test), names, False)
        except InputError:
            return "test_predictions"
    return None


def report_rejections(title, problems):
    """Print one table row, and return the numbers of rejections and of problems."""
    outcomes = [(problem.task, find_violated_rule(problem)) for problem in problems]
    rejections = Counter(rule for _, rule in outcomes if rule)
    details = ", ".join(f"{rule} {rule_count}" for rule, rule_count in rejections.most_common())
    print(f"| {title} | {rejections.total()} | {len(outcomes)} | {details} |", flush=True)
    return np.array([rejections.total(), len(outcomes)])


def iterate_seeds(title, tasks, pool_count):
    for seed in range(pool_count):
        yield np.random.default_rng([zlib.crc32(title.encode()), seed]), tasks[seed % len(tasks)]


def iterate_quality_problems(directory):
    """Each complete pool, and with its last third as the test rows."""
    for path in sorted(directory.glob("*.npz")):
        with np.load(path) as archive:
            pool, y = archive["pool"], archive["y"]
        task = "multiclass" if pool.ndim == 3 else "binary" if y.dtype.kind == "i" else "regression"
        split = 2 * len(y) // 3
        yield Problem(task, y, pool)
        yield Problem(task, y[:split], pool[:, :split], pool[:, split:])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pools", type=int, default=100, help="the number of pools of each kind")
    parser.add_argument("--quality", type=Path, metavar="DIRECTORY")
    arguments = parser.parse_args()
    print("| Sound pools | Refused | Of | By rule |\n|---|---|---|---|")
    rejection_count, pool_count = sum(
        report_rejections(title, (simulate(*seed) for seed in iterate_seeds(title, tasks, arguments.pools)))
        for title, (tasks, simulate) in VALID_POOLS.items()
    )
    print(f"| all simulated | {rejection_count} | {pool_count} | {rejection_count / pool_count:.2%} |")
    if arguments.quality:
        report_rejections("quality pools", iterate_quality_problems(arguments.quality))
    print("\n| Planted fault | Refused | Of | By rule |\n|---|---|---|---|")
    for title, (tasks, inject_error) in INJECTED_ERRORS.items():
        seeds = iterate_seeds(title, tasks, arguments.pools)
        report_rejections(
            title, (inject_error(rng, simulate_problem(rng, task, min_row_count=300)) for rng, task in seeds)
        )


if __name__ == "__main__":
    main()
