"""Contract checks for strategies and sources."""

from typing import get_args

import numpy as np

from ensembler.data.options import LabelOptions, SubmissionOptions
from ensembler.data.pool import Array, Labels, MetricRequirements, Pool, Task
from ensembler.io.dataset_validation import validate_dataset
from ensembler.io.source import Source
from ensembler.probing.probe import Head
from ensembler.registry import Registry
from ensembler.scoring.metric import Metric
from ensembler.search.constraints import find_contract_violation
from ensembler.search.probe_fitter import attach_probe
from ensembler.search.problem import Problem
from ensembler.search.strategy import Strategy
from ensembler.testing.assertions import enforce_rule, require_condition
from ensembler.testing.synthetic_data import make_embeddings, make_perturbed_labels, make_predictions

_METRIC_BY_TASK: dict[Task, str] = {"binary": "roc_auc", "multiclass": "log_loss", "regression": "rmse"}


def check_strategy(strategy: Strategy, registry: Registry) -> None:
    needs_embeddings = any(getattr(component, "needs_embeddings", False) for component in strategy.iter_components())
    head = registry.get(Head, "linear")()

    def run_search(values: list[Array], labels: Labels, sample_weight: Array) -> tuple[dict[str, float], list[float]]:
        problem = Problem(
            Pool(tuple("abcdef"), values), labels, registry.get(Metric, _METRIC_BY_TASK[labels.task])(), sample_weight
        )
        if needs_embeddings:
            problem = attach_probe(problem, head, strategy)
        with enforce_rule("`search` must return an `Ensemble`, and not modify the problem's arrays"):
            ensemble = strategy.make_plan(problem).strategy.search(problem)
        violation = find_contract_violation(ensemble, problem)
        require_condition(violation is None, f"it {violation}")
        return ensemble.weights, ensemble.total_intercept.tolist()

    for task in _METRIC_BY_TASK:
        pool, y = make_embeddings(task) if needs_embeddings else make_predictions(task)
        values = list(pool.values() if isinstance(pool, dict) else pool)
        sample_weight, labels, perturbed_labels = make_perturbed_labels(task, y)
        for array in (*values, sample_weight, labels.y):
            array.flags.writeable = False
        with enforce_rule(f"on a {task} task"):
            expected = run_search(values, labels, sample_weight)
            require_condition(
                run_search(values, labels, sample_weight) == expected,
                "it must be deterministic given `problem.seed`",
            )
            require_condition(
                run_search(values, perturbed_labels, sample_weight) == expected,
                "the labels of zero-weight rows must have no effect, or nested cross-validation leaks",
            )


def check_source(source: Source) -> None:
    requirements = MetricRequirements("any", frozenset(get_args(Task)), "decisions")
    with enforce_rule("`load` must return a `Dataset`"):
        first, second = (
            validate_dataset(source.load(LabelOptions(), SubmissionOptions(), requirements)) for _ in range(2)
        )
        pool, labels, layout = first.pool, first.labels, first.layout
    require_condition(
        0 < len(set(pool.names)) == len(pool) == len(pool.values), "each candidate must have a unique name"
    )
    require_condition(
        (layout.task, layout.classes) == (labels.task, labels.classes), "its layout must agree with its labels"
    )
    for name, values in zip(pool.names, pool.values, strict=True):
        columns = values.shape[-1:] if source.embedded else () if layout.is_single_output else (len(labels.classes),)
        is_valid = values.shape == (len(labels), *columns) and values.dtype.kind == "f" and np.isfinite(values).all()
        require_condition(
            is_valid, f"{name!r} must hold finite floats, shaped as in `Pool`; its shape is {values.shape}"
        )
    same = pool.names == second.pool.names and all(map(np.array_equal, pool.values, second.pool.values))
    require_condition(same, "loading it twice must give the same pool")
