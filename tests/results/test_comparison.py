import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import mean_absolute_error, root_mean_squared_error

import ensembler
from ensembler.cli import main
from ensembler.errors import InputError, RecipeError
from samples import make_embeddings, make_predictions

FORMAT_1 = Path(__file__).parents[1] / "fixtures/format_1"
RNG = np.random.default_rng(0)
Y = RNG.normal(size=240)
POOL = {name: Y + RNG.normal(size=240) for name in "abc"}
WEIGHTS, GROUPS, ORDER = RNG.uniform(0.1, 3, 240), np.arange(240) // 12, RNG.permutation(240)


def run_blend(names, y=Y, rows=slice(None), **options):
    options = {"metric": "rmse", "search": "greedy_blend", "holdout": 3, **options}
    return ensembler.blend({name: POOL[name][rows] for name in names}, y[rows], **options)


def run_frames(pool, y, order, classes="wxyz", **options):
    keys = pd.DataFrame({"store": np.arange(len(y)) % 4, "day": np.arange(len(y)) // 4})
    frames = [keys.join(pd.DataFrame(y_pred, columns=list("wxyz"))[list(classes)]) for y_pred in pool]
    labels = keys.assign(label=np.array(list("wxyz"))[y]).iloc[order]
    options = {"id": ["store", "day"], "metric": "log_loss", "search": "fixed", "holdout": 2, **options}
    return ensembler.blend(frames, labels, **options)


@pytest.mark.parametrize("sample_weight", [None, WEIGHTS])
def test_compare_gain_is_difference_of_held_out_scores(sample_weight):
    runs = [run_blend(names, sample_weight=sample_weight) for names in ("a", "ab")]
    before, after = (root_mean_squared_error(Y, run.held_out_predictions, sample_weight=sample_weight) for run in runs)
    comparison = ensembler.compare(*runs)
    assert (comparison.gain, comparison.verdict) == (pytest.approx(before - after), "gain")


def test_compare_swapped_runs_negates_interval():
    before, after = run_blend("a"), run_blend("ab")
    forward, backward = ensembler.compare(before, after), ensembler.compare(after, before)
    assert (backward.gain_interval, backward.verdict) == (pytest.approx(-np.flip(forward.gain_interval)), "worse")


def test_compare_identical_runs_has_no_gain():
    comparison = ensembler.compare(run_blend("ab"), run_blend("ab"))
    assert (comparison.gain, comparison.verdict, comparison.moved) == (0, "no clear gain", {})


def test_compare_lists_member_changes():
    before, after = run_blend("ab"), run_blend("bc")
    comparison = ensembler.compare(before, after)
    assert (comparison.removed, comparison.added) == ({"a": before.weights["a"]}, {"c": after.weights["c"]})
    assert comparison.moved == {"b": (before.weights["b"], after.weights["b"])}


@pytest.mark.parametrize("relation", ["groups", "times", None])
def test_compare_interval_matches_standard_error_of_sampling_units(relation):
    errors = RNG.normal(size=(2, 20))[:, GROUPS]
    options = {"metric": "mae", "holdout": 4, **({relation: GROUPS} if relation else {})}
    runs = [ensembler.blend([Y + error], Y, search="fixed", **options) for error in errors]
    differences = (np.abs(errors[0]) - np.abs(errors[1]))[~np.isnan(runs[0].held_out_predictions)]
    units = differences[::12] if relation else differences
    expected = 2 * 2.05 * units.std(ddof=1) / np.sqrt(len(units)) * np.sqrt(1 + 4 / 3)
    assert np.ptp(ensembler.compare(*runs).gain_interval) == pytest.approx(expected, rel=0.15)


def test_compare_directories_and_pickles_equal_results():
    options = {"metric": "mae", "groups": GROUPS, "sample_weight": WEIGHTS}
    runs = run_blend("a", out="before", **options), run_blend("ab", out="after", **options)
    expected = ensembler.compare(*runs)
    assert ensembler.compare("before", Path("after")) == expected
    assert ensembler.compare(*pickle.loads(pickle.dumps(runs))) == expected


def test_compare_pairs_reordered_rows_by_compound_key():
    pool, y = make_predictions("multiclass")
    run_frames(pool, y, np.arange(120), out="before")
    after = run_frames(pool, y, ORDER[ORDER < 120], classes="zxwy", id=["day", "store"])
    assert ensembler.compare("before", after).gain_interval == pytest.approx((0, 0), abs=1e-6)


def test_compare_pairs_reordered_rows_by_distinct_labels():
    comparison = ensembler.compare(run_blend("ab", search="fixed"), run_blend("ab", rows=ORDER, search="fixed"))
    assert comparison.gain_interval == pytest.approx((0, 0), abs=1e-12)


def test_compare_with_other_positive_class_has_no_gain():
    pool, y = make_predictions("binary")
    options = {"metric": "log_loss", "search": "fixed", "holdout": 2}
    runs = ensembler.blend(pool, y, **options), ensembler.blend(1 - pool.astype(float), y, positive=0, **options)
    assert ensembler.compare(*runs).gain_interval == pytest.approx((0, 0), abs=1e-6)


def test_compare_with_other_time_folds_scores_common_rows():
    before, after = run_blend("a", times=GROUPS, holdout=4), run_blend("ab", times=GROUPS, holdout=2, seed=1)
    rows = ~np.isnan(after.held_out_predictions)
    expected = root_mean_squared_error(Y[rows], POOL["a"][rows]) - after.held_out.ensemble
    assert ensembler.compare(before, after).gain == pytest.approx(expected)


def test_compare_with_other_groups_resamples_coarser_ones():
    before, after = run_blend("a", groups=GROUPS), run_blend("b", groups=GROUPS)
    assert ensembler.compare(before, run_blend("b")).gain_interval == ensembler.compare(before, after).gain_interval


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"rows": slice(200)}, "different rows: 200 against 240"),
        ({"y": Y + (np.arange(240) < 3)}, "different labels in 3 of 240 rows"),
        ({"metric": "mae"}, "different metrics: rmse against mae"),
        ({"sample_weight": WEIGHTS}, "different sample weights"),
        ({"times": GROUPS}, "different times"),
        ({"holdout": 0}, "`after` has no held-out predictions"),
    ],
)
def test_compare_refuses_incomparable_runs(options, cause):
    with pytest.raises(InputError, match=cause):
        ensembler.compare(run_blend("a"), run_blend("ab", **options))


def test_compare_refuses_other_ids():
    frames = [pd.DataFrame({"id": np.arange(240) + shift, "y": Y, "pred": POOL["a"]}) for shift in (0, 7)]
    with pytest.raises(InputError, match="different rows.*7 ids missing"):
        ensembler.compare(*(ensembler.blend([frame], target="y", metric="rmse") for frame in frames))


def test_compare_refuses_other_function_with_same_name():
    metrics = [lambda y_true, y_pred: np.abs(y_true - y_pred).mean(), lambda y_true, y_pred: np.ptp(y_true - y_pred)]
    with pytest.raises(InputError, match="need the same metric"):
        ensembler.compare(*(run_blend("a", metric=metric) for metric in metrics))


def test_compare_saved_function_metric_needs_the_function():
    runs = [run_blend(names, metric=mean_absolute_error, search="fixed", out=names) for names in ("a", "ab")]
    with pytest.raises(RecipeError, match="metric= in Python"):
        ensembler.compare("a", "ab")
    assert ensembler.compare("a", "ab", metric=mean_absolute_error) == ensembler.compare("a", runs[1])


@pytest.mark.parametrize("path", sorted(FORMAT_1.glob("runs/*/held_out.csv")), ids=lambda path: path.parent.name)
def test_compare_reproduces_format_1_score(path):
    expected = ensembler.load(path.parent).held_out.ensemble
    assert ensembler.compare(path.parent, path.parent).before == pytest.approx(expected)


def test_compare_format_1_run_with_its_repetition_has_no_gain():
    shutil.copytree(FORMAT_1 / "inputs", "inputs")
    shutil.copy(FORMAT_1 / "runs/blend_plain/recipe.yaml", "recipe.yaml")
    comparison = ensembler.compare(ensembler.run("recipe.yaml"), FORMAT_1 / "runs/blend_plain")
    assert comparison.verdict == "no clear gain" and comparison.rows == 90


def test_compare_concat_runs_reproduces_scores():
    pool, y = make_embeddings("regression")
    runs = [ensembler.concat(pool, y, metric="rmse", holdout=2, max_members=count) for count in (1, 2)]
    assert ensembler.compare(*runs).gain == pytest.approx(runs[0].held_out.ensemble - runs[1].held_out.ensemble)


def test_compare_damaged_rows_file_is_refused():
    run_blend("a", out="run")
    Path("run/held_out_rows.parquet").write_bytes(b"PAR1")
    with pytest.raises(InputError, match="held_out_rows.parquet is damaged"):
        ensembler.compare("run", "run")


def test_compare_command_prints_comparison_as_json(capsys):
    expected = ensembler.compare(run_blend("a", out="before"), run_blend("ab", out="after"))
    assert main(["compare", "before", "after", "--json"]) == 0
    assert ensembler.Comparison(**json.loads(capsys.readouterr().out)) == expected


def make_ranking_run(names, k, order=slice(None), **options):
    relevance = np.digitize(Y, [0, 1])
    table = pd.DataFrame({"id": np.arange(240), "relevance": relevance, "query": GROUPS}).iloc[order]
    frames = {name: pd.DataFrame({"id": np.arange(240), "pred": POOL[name]}) for name in names}
    metric = {"use": "ndcg", "k": k}
    return ensembler.blend(frames, table, target="relevance", group="query", metric=metric, search="fixed", **options)


def test_compare_saved_grouped_metric_reproduces_scores():
    before, after = make_ranking_run("a", 3, out="before"), make_ranking_run("ab", 3, ORDER, out="after")
    expected = after.held_out.ensemble - before.held_out.ensemble
    assert ensembler.compare("before", "after").gain == pytest.approx(expected)


def test_compare_refuses_other_metric_options():
    with pytest.raises(InputError, match="same options"):
        ensembler.compare(make_ranking_run("a", 3), make_ranking_run("ab", 5))


def test_compare_saved_runs_restore_columns_of_function_metric():
    def compute_regional_error(y_true, y_pred, region):
        return np.abs(y_true - y_pred)[region == "north"].mean()

    options = {"metric": compute_regional_error, "columns": {"region": np.tile(["north", "south"], 120)}}
    runs = [run_blend(names, search="fixed", out=names, **options) for names in ("a", "ab")]
    assert ensembler.compare("a", "ab", metric=compute_regional_error) == ensembler.compare(*runs)
