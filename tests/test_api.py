import doctest
import inspect
import re
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest

import ensembler
from ensembler.data.option_aliases import EMBED_OPTIONS, FIT_OPTIONS, OPTION_ALIASES, filter_job_options
from ensembler.data.options import LabelOptions
from ensembler.errors import RecipeError
from ensembler.testing.synthetic_data import SAMPLE_FILE_WRITERS
from ensembler.vision.image_source import ImageOptions
from samples import METRICS, compute_expected_blend, make_predictions, write_competition_files

POOL, Y = make_predictions("multiclass")
FAST_OPTIONS = {"search": "greedy_blend", "holdout": 0}
RUN_KEYWORDS = {"out", "overwrite", "progress", "cancel", "executor", "registry"}
ARRAY_ARGUMENTS = {"candidates", "y", "sample_weight", "groups", "folds", "times", "columns"}
EXPECTED_PARAMETERS = {
    "blend": {*ARRAY_ARGUMENTS, *filter_job_options(OPTION_ALIASES, "blend"), *RUN_KEYWORDS},
    "concat": {*ARRAY_ARGUMENTS, *filter_job_options(OPTION_ALIASES, "concat"), *RUN_KEYWORDS},
    "embed": {"recipe", "overrides", "trust", *EMBED_OPTIONS, *RUN_KEYWORDS},
    "fit": {"path", *FIT_OPTIONS, *RUN_KEYWORDS},
    "run": {"recipe", "overrides", "trust", *RUN_KEYWORDS},
}


def test_blend_accepts_dict_list_and_array_candidates():
    named = {str(index): y_pred for index, y_pred in enumerate(POOL)}
    results = [
        ensembler.blend(candidates, Y, metric="accuracy", **FAST_OPTIONS) for candidates in (named, list(POOL), POOL)
    ]
    weights = results[0].weights
    assert [result.weights for result in results] == [weights] * 3 and 1 < len(weights) < len(POOL)
    for candidates in (
        named,
        list(POOL),
        POOL,
        {name: named[name] for name in weights},
        [named[name] for name in weights],
    ):
        np.testing.assert_allclose(results[2].predict(candidates), compute_expected_blend(weights, POOL))


def test_blend_accepts_paths_with_file_or_array_labels():
    test_predictions = write_competition_files()
    from_file = ensembler.blend("runs/*/oof.csv", "train.csv", metric="log_loss", **FAST_OPTIONS)
    expected = sum(weight * test_predictions[name] for name, weight in from_file.weights.items())
    np.testing.assert_allclose(from_file.predict("runs/*/submission.csv"), expected, atol=1e-6)
    for index, y_pred in enumerate(POOL):
        np.save(f"{index}.npy", y_pred)
    from_array = ensembler.blend("*.npy", Y, metric="log_loss", **FAST_OPTIONS)
    assert from_array.weights == ensembler.blend(POOL, Y, metric="log_loss", **FAST_OPTIONS).weights


@pytest.mark.parametrize(("name", "task"), [(name, task) for name in METRICS for task in sorted(METRICS[name].tasks)])
def test_default_search_beats_best_candidate(name, task):
    pool, y = make_predictions(task)
    result = ensembler.blend(pool, y, metric=name, task=task, search={"use": "auto", "bags": 2}, holdout=0)
    single = ensembler.blend(pool, y, metric=name, task=task, max_members=1, **FAST_OPTIONS)
    assert (result.search_score > single.search_score) == result.record.higher_is_better
    np.testing.assert_array_equal(result.predict(pool), result.oof)


def test_blend_has_no_side_effects(capfd):
    pool, settings = POOL.astype(np.float32), dict(jax.config.values)
    pool.flags.writeable = False
    ensembler.blend(pool, Y, metric="log_loss", holdout=2)
    assert capfd.readouterr() == ("", "") and jax.config.values == settings


def test_seed_determines_result_and_folds():
    first, repeated, other = (
        ensembler.blend(POOL, Y, metric="accuracy", search={"use": "bagged", "bags": 2}, holdout=2, seed=seed)
        for seed in (1, 1, 2)
    )
    assert (first.weights, first.held_out) == (repeated.weights, repeated.held_out)
    assert first.held_out.folds != other.held_out.folds


def test_blend_suggests_nearest_keyword():
    with pytest.raises(ensembler.EnsemblerError, match="no option 'holdot'. Did you mean 'holdout'"):
        ensembler.blend(POOL, Y, metric="accuracy", holdot=3)


@pytest.mark.parametrize("name", EXPECTED_PARAMETERS)
def test_function_suggests_nearest_keyword(name):
    with pytest.raises(RecipeError, match=rf"{name}\(\) has no option 'progres'. Did you mean 'progress'"):
        getattr(ensembler, name)("quickstart", progres=print)


@pytest.mark.parametrize("name", EXPECTED_PARAMETERS)
def test_signature_matches_option_table(name):
    signature = inspect.signature(getattr(ensembler, name))
    assert set(signature.parameters) == EXPECTED_PARAMETERS[name]
    assert "**" not in str(signature)


def test_embed_options_cover_label_and_image_keys():
    keys = {f"labels.{name}" for name in LabelOptions.model_fields}
    keys |= {f"candidates.{name}" for name in ImageOptions.model_fields}
    assert keys <= {alias.key for alias in EMBED_OPTIONS.values()}


@pytest.mark.parametrize("name", EXPECTED_PARAMETERS)
def test_docstring_describes_every_parameter(name):
    docstring = getattr(ensembler, name).__doc__ + (ensembler.blend.__doc__ if name == "concat" else "")
    entries = re.findall(r"^ {8}\*?([\w, ]+):", docstring, re.MULTILINE)
    assert EXPECTED_PARAMETERS[name] <= set(", ".join(entries).split(", "))


@pytest.mark.parametrize("name", EXPECTED_PARAMETERS)
def test_docstring_example_runs(name):
    SAMPLE_FILE_WRITERS["images"](Path("images"))
    example = doctest.DocTestParser().get_doctest(getattr(ensembler, name).__doc__, {}, name, None, None)
    failed, attempted = doctest.DocTestRunner(verbose=False).run(example)
    assert attempted and not failed


def test_ls_and_validate_import_no_heavy_library():
    code = "import sys; from ensembler.cli import main; main(['ls']); main(['validate', 'quickstart'])\n"
    code += "assert not {'jax', 'keras', 'polars', 'clevercsv'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr == ""


def test_predict_keeps_row_order_of_first_frame_even_if_not_a_member():
    pool, y = make_predictions("regression", candidates=3)
    pool[0] += 3
    ids = [f"row{index}" for index in range(120)]
    frames = {str(index): pd.Series(y_pred, ids).rename_axis("id") for index, y_pred in enumerate(pool)}
    result = ensembler.blend(frames, pd.Series(y, ids).rename_axis("id"), metric="rmse", max_members=2, **FAST_OPTIONS)
    shuffled = {name: frame if name == "0" else frame.sample(frac=1, random_state=1) for name, frame in frames.items()}
    assert "0" not in result.weights
    np.testing.assert_allclose(result.predict(shuffled), compute_expected_blend(result.weights, pool))


def test_predict_reads_list_in_member_order_when_all_candidates_are_members():
    pool, y = make_predictions("regression", candidates=3)
    pool[2] = (pool[2] + y) / 2
    result = ensembler.blend(pool, y, metric="rmse", **FAST_OPTIONS)
    assert result.steps[0].name == "2" and len(result.weights) == 3
    np.testing.assert_allclose(result.predict([pool[int(name)] for name in result.weights]), result.oof)


@pytest.mark.parametrize(("task", "metric"), [("multilabel", "log_loss"), ("multitarget", "rmse")])
def test_blend_keeps_all_targets_when_one_is_named_like_a_label(task, metric):
    (pool, y), names = make_predictions(task), ["x", "y", "z", "t"]
    frames = [pd.DataFrame(y_pred, columns=names) for y_pred in pool]
    result = ensembler.blend(frames, pd.DataFrame(y, columns=names), metric=metric, **FAST_OPTIONS)
    assert result.classes == tuple(names)
    assert result.search_score == pytest.approx(ensembler.blend(pool, y, metric=metric, **FAST_OPTIONS).search_score)


def test_quadratic_kappa_requires_order_of_string_classes():
    class_names = ["low", "mid", "high", "top"]
    arguments = [pd.DataFrame(y_pred, columns=class_names) for y_pred in POOL], np.array(class_names)[Y]
    with pytest.raises(ensembler.EnsemblerError, match="needs the order of the classes .* --classes"):
        ensembler.blend(*arguments, metric="quadratic_kappa", **FAST_OPTIONS)
    ordered = ensembler.blend(*arguments, metric="quadratic_kappa", classes=class_names, **FAST_OPTIONS)
    assert ordered.search_score == ensembler.blend(POOL, Y, metric="quadratic_kappa", **FAST_OPTIONS).search_score


def test_leak_check_accepts_targets_with_large_offset():
    pool, y = make_predictions("regression")
    far, near = (ensembler.blend(pool + shift, y + shift, metric="mae", **FAST_OPTIONS) for shift in (1e7, 0))
    assert far.search_score == pytest.approx(near.search_score, rel=1e-3)


def test_blend_rejects_inverted_probabilities_unless_positive_is_set():
    pool, y = make_predictions("binary")
    with pytest.raises(ensembler.EnsemblerError, match="higher for '0'.*--positive"):
        ensembler.blend(1 - pool, y, metric="roc_auc", **FAST_OPTIONS)
    assert ensembler.blend(1 - pool, y, metric="roc_auc", positive=0, **FAST_OPTIONS).search_score > 0.85


@pytest.mark.parametrize("metric", ["accuracy", "log_loss", "roc_auc", "brier"])
def test_small_blend_does_not_import_jax(metric):
    code = "import sys, numpy as np, ensembler; p = np.random.default_rng(0).random((4, 200));"
    code += f"ensembler.blend(p, p.mean(0) > 0.5, metric={metric!r}); assert 'jax' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
