"""Functions and plugins that take groups or other columns of the label table."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ensembler
from ensembler.cli import main
from ensembler.errors import InputError, PluginError, RecipeError
from ensembler.testing import check_component
from samples import make_predictions

POOL, Y = make_predictions("regression")
ERAS = np.arange(120) ** 2 // 1200
OPTIONS = {"search": {"use": "greedy_blend", "step": 0.5}, "holdout": 2}
PLUGIN_SOURCE = """
import numpy as np

def worst_group_error(y_true, y_pred, groups):
    return max(np.abs(y_true - y_pred)[groups == group].mean() for group in set(groups))

def rmse(y_true, y_pred):
    return 0.0
"""


def compute_group_mae(y_true, y_pred, groups):
    indices = np.unique(groups, return_inverse=True)[1]
    return (np.bincount(indices, abs(y_true - y_pred)) / np.bincount(indices)).mean()


def compute_interval_with_builtin(**options):
    metric = {"use": "per_group", "metric": lambda y_true, y_pred: abs(y_true - y_pred).mean()}
    return ensembler.blend(POOL, Y, metric=metric, groups=ERAS, **OPTIONS, **options).held_out.gain_interval


@pytest.mark.parametrize("function", [compute_group_mae, lambda y, p, groups=None: compute_group_mae(y, p, groups)])
def test_function_of_groups_gets_resampled_groups_as_copies(function):
    result = ensembler.blend(POOL, Y, metric=function, groups=ERAS, **OPTIONS)
    assert result.held_out.gain_interval == pytest.approx(compute_interval_with_builtin())


@pytest.mark.parametrize("eras", [ERAS, np.array([f"era{era:02}" for era in ERAS])])
def test_function_of_the_group_column_gets_resampled_groups_as_copies(eras):
    table = pd.DataFrame({"y": Y, "era": eras})
    result = ensembler.blend(
        POOL, table, target="y", group="era", metric=lambda y, p, era: compute_group_mae(y, p, era), **OPTIONS
    )
    assert result.held_out.gain_interval == pytest.approx(compute_interval_with_builtin())


def test_function_of_groups_gets_original_sample_weights_in_resamples():
    sample_weight, seen = np.linspace(0.5, 1.5, 120), set()

    def record_weights(y_true, y_pred, groups, sample_weight):
        seen.update(sample_weight)
        return compute_group_mae(y_true, y_pred, groups)

    ensembler.blend(POOL, Y, metric=record_weights, groups=ERAS, sample_weight=sample_weight, **OPTIONS)
    assert seen - {1.0} == set(sample_weight)


def test_function_gets_text_column_by_parameter_name():
    table = pd.DataFrame({"y": Y, "region": np.where(ERAS % 2, "north", "south")})
    result = ensembler.blend(
        POOL, table, target="y", metric=lambda y, p, region: abs(y - p)[region == "north"].mean(), **OPTIONS
    )
    assert result.search_score == pytest.approx(abs(Y - result.oof)[ERAS % 2 == 1].mean())


def test_function_parameter_without_column_is_rejected():
    with pytest.raises(InputError, match="reads the column 'event'.*--labels"):
        ensembler.blend(POOL, Y, metric=lambda y, p, event: abs(y - p)[event > 0].mean())


def test_function_that_may_score_risks_needs_its_direction():
    def score_risks(times, risks, event):
        return np.corrcoef(times[event], -risks[event])[0, 1]

    table = pd.DataFrame({"y": Y, "event": ERAS % 2 == 0})
    with pytest.raises(RecipeError, match="risks.*higher_is_better"):
        ensembler.blend(POOL, table, target="y", metric=score_risks)


@pytest.fixture
def blend_arguments():
    Path("custom.py").write_text(PLUGIN_SOURCE)
    Path("oof").mkdir()
    pd.DataFrame({"id": range(120), "y": Y, "era": ERAS}).to_csv("train.csv", index=False)
    for index, y_pred in enumerate(POOL):
        pd.DataFrame({"id": range(120), "pred": y_pred}).to_csv(f"oof/m{index}.csv", index=False)
    return [
        "blend",
        "oof",
        "--labels",
        "train.csv",
        "--target",
        "y",
        "--group",
        "era",
        "--plugin",
        "custom.py",
        "--out",
        "run",
        "--holdout",
        "0",
    ]


def test_metric_flag_names_function_of_plugin_file(blend_arguments):
    assert main([*blend_arguments, "--metric", "worst_group_error", "--search", "caruana"]) == 0
    errors = pd.Series(abs(Y - pd.read_csv("run/oof.csv").iloc[:, -1]))
    record = json.loads(Path("run/result.json").read_text())
    assert record["search_score"] == pytest.approx(errors.groupby(ERAS).mean().max())


@pytest.mark.parametrize(
    ("name", "message"), [("rmse", "Rename the function"), ("worst_error", "'worst_group_error'?"), ("x", "--plugin")]
)
def test_metric_flag_ambiguous_or_unknown_name_is_rejected(blend_arguments, capsys, name, message):
    assert main([*blend_arguments, "--metric", name]) == 2 and message in capsys.readouterr().err


class GroupMae(ensembler.Metric):
    name = "group_mae"
    tasks = frozenset({"regression"})
    higher_is_better = compiled = False
    needs_groups = True
    label_columns = ("is_scored",)

    def score(self, y, p, w):
        y_true, groups, is_scored = self.split_targets(y)
        return (w * is_scored * abs(y_true - p) / np.bincount(groups)[groups]).sum()


def test_check_component_accepts_plugin_with_groups_and_column():
    check_component(GroupMae)


def test_check_component_rejects_plugin_that_ignores_group_multiplicity():
    class Unweighted(GroupMae):
        def score(self, y, p, w):
            y_true, groups, _ = self.split_targets(y)
            return compute_group_mae(y_true, p, groups)

    with pytest.raises(PluginError, match="two copies"):
        check_component(Unweighted)
