import numpy as np
import pytest

import ensembler
from ensembler.errors import PluginError
from ensembler.testing import check_component
from samples import HEADS, METRICS, REGISTRY
from zoo_samples import Inverted, Tiny

# The other backbones differ only in their configuration, and take minutes: see benchmarks/zoo_checks.py.
SKIPPED_BACKBONES = set(REGISTRY.components[ensembler.Backbone]) - {"keras", "ResNet18"}


@pytest.mark.parametrize(
    "component",
    [item for item in REGISTRY.plugins if item.name not in SKIPPED_BACKBONES],
    ids=lambda component: component.name,
)
def test_check_component_accepts_builtin(component):
    check_component(component)


def make_subclass(parent, **attributes):
    return type("Broken", (parent,), attributes)


class Mae(ensembler.Metric):
    name = "custom"
    tasks = frozenset({"regression"})
    higher_is_better = False

    def score(self, y, p, w):
        return (abs(p - y) * w).sum() / w.sum()


class First(ensembler.Strategy):
    name = "first"

    def search(self, problem):
        return make_single_member_ensemble(problem, 0)


def make_single_member_ensemble(problem, index, weight=1.0):
    return ensembler.Ensemble(((problem.pool.names[int(index) % 6], weight),), "done")


KNN, COUNTER = make_subclass(HEADS["knn"], as_keras=ensembler.Head.as_keras), iter(range(10**6))


def fit_unweighted(self, x, labels, w, seed):
    return HEADS["knn"].fit(self, x, labels, np.ones(len(w)), seed)


def fit_present_classes(self, x, labels, w, seed):
    present, y = np.unique(labels.y, return_inverse=True)
    return HEADS["knn"].fit(self, x, ensembler.Labels(labels.task, y, tuple(map(str, present))), w, seed)


def refit_all_rows(self, probe, names):
    return self.fit(
        probe.concatenate_standardized(names), probe.labels, np.maximum(probe.sample_weight, 0.01), probe.seed
    )


def predict_squeezed(self, parameters, x, task):
    return HEADS["knn"].predict(self, parameters, x, task).squeeze()


def score_unclipped_log_loss(self, y, p, w):
    xp = p.__array_namespace__()
    return -xp.average(y * xp.log(p) + (1 - y) * xp.log(1 - p), weights=w)


def build_nondeterministic(self, height, width):
    model = Tiny.build(self, height, width)
    model.set_weights([item + next(COUNTER) / 1e3 for item in model.get_weights()])
    return model


@pytest.mark.parametrize(
    ("component", "cause"),
    [
        (dict, "must subclass one of"),
        (make_subclass(ensembler.Metric, name="half"), "lacks score"),
        (make_subclass(Mae, score=lambda self, y, p, w: abs(p - y).mean()), "a weight of zero"),
        (make_subclass(Mae, score=lambda self, y, p, w: Mae.score(self, y, p, w > 0)), "a weight of two"),
        (make_subclass(Mae, higher_is_better=True), "higher_is_better"),
        (make_subclass(Mae, score=lambda self, y, p, w: np.average(np.abs(p - y), weights=w)), "cannot be compiled"),
        (make_subclass(Mae, estimate=lambda self, y, p, w: Mae.score(self, y, p, w) ** 2), "compiled `estimate`"),
        (make_subclass(Mae, sweep=METRICS["mse"].sweep, transform_means=METRICS["mse"].transform_means), "`sweep`"),
        (
            make_subclass(First, search=lambda self, problem: make_single_member_ensemble(problem, 0, np.nan)),
            "finite weights",
        ),
        (
            make_subclass(First, search=lambda self, problem: make_single_member_ensemble(problem, next(COUNTER))),
            "problem.seed",
        ),
        (
            make_subclass(
                First, search=lambda s, p: make_single_member_ensemble(p, (p.labels.y * np.arange(120)).sum() // 3)
            ),
            "leaks",
        ),
        (make_subclass(KNN, fit=lambda self, *_: {"model": object()}), "without pickle"),
        (make_subclass(KNN, predict=lambda self, *a: 2 * HEADS["knn"].predict(self, *a)), "must return probabilities"),
        (make_subclass(KNN, extend=lambda self, probe, *_: [probe.labels.y * 1.0]), "`extend` must equal"),
        (
            make_subclass(
                KNN,
                refit=lambda self, probe, names: probe.fit_head(
                    -probe.concatenate_standardized(names), probe.sample_weight
                ),
            ),
            "`refit` must",
        ),
        (make_subclass(Inverted, apply=lambda self, images: images[:, 1:])(value=True), "same shape"),
        (
            make_subclass(Inverted, apply=lambda self, images: images * 0 + images.mean())(value=True),
            "other images in the batch",
        ),
        (make_subclass(Inverted, apply=lambda self, images: images / 255 if self.value else images), "in 0 to 255"),
        (make_subclass(KNN, predict=lambda self, *a: 1 - HEADS["knn"].predict(self, *a)), "must follow the labels"),
        (make_subclass(KNN, fit=fit_unweighted), "must use the sample weights"),
        (make_subclass(KNN, fit=fit_present_classes, tasks=frozenset({"multiclass"})), "must keep its column"),
        (make_subclass(KNN, refit=refit_all_rows, tolerance=0.2), "a weight of zero must equal a dropped row"),
        (make_subclass(KNN, predict=predict_squeezed), "The shapes are"),
        (make_subclass(Mae, score=score_unclipped_log_loss, tasks=frozenset({"binary"})), "exactly 0 or 1"),
        (make_subclass(Tiny, build=build_nondeterministic), "the same weights"),
        (make_subclass(ensembler.Source, name="empty", load=lambda self, *_: None), "must return a `Dataset`"),
    ],
)
def test_check_component_rejects_contract_violation(component, cause):
    with pytest.raises(PluginError, match=f"(?s)breaks its contract.*{cause}"):
        check_component(component)


def test_check_component_accepts_unmodified_base_classes():
    for component in (Mae, First, Tiny, Inverted):
        check_component(component)
