from pathlib import Path

import numpy as np
import pytest

import ensembler
from ensembler.results import text_summary
from ensembler.results.summary_tables import build_scores_table, build_selection_table
from ensembler.search.predictor import PostProcessor
from samples import make_embeddings, make_predictions


@pytest.fixture
def record():
    return ensembler.blend(*make_predictions("regression"), metric="rmse", search="greedy_blend", holdout=2).record


def update_held_out(record, **fields):
    return record.model_copy(update={"held_out": record.held_out.model_copy(update=fields)})


def test_summary_gives_gain_and_interval_in_percent(record):
    summary = text_summary.format_summary(update_held_out(record, best_single=2, gain=0.1, gain_interval=(-0.02, 0.3)))
    assert "+0.10 (+5.0%), 95% confidence interval -0.020 to +0.30 (-1.0% to +15%)" in summary


def test_summary_explains_no_clear_gain(record):
    summary = text_summary.format_summary(update_held_out(record, verdict="no clear gain"))
    assert "Verdict: no clear gain. The ensemble is not shown to be better" in summary


@pytest.mark.parametrize("stored", [{"ensemble": 2, "discarded_ensemble": 2.5}, {"ensemble": 2.5}], ids=["2", "1"])
def test_scores_table_marks_baseline_as_final_model_in_each_format(record, stored):
    record = update_held_out(record, best_single=2, mean_of_all=3, constant=None, **stored)
    assert build_scores_table(record.model_copy(update={"delivered": "best_single", "search_score": 1.5})).rows == [
        ("ensemble (discarded)", "", "2.500", "-0.50 (-25%)"),
        ("best single candidate (final model)", "1.500", "2.000", ""),
        ("simple average of all candidates", "", "3.000", "-1.0 (-50%)"),
    ]


@pytest.mark.parametrize(("gain", "is_explained"), [(0.01, False), (-0.01, True)])
def test_concat_steps_explain_negative_gain_and_omit_weights(gain, is_explained):
    record = ensembler.concat(*make_embeddings("multiclass"), metric="accuracy", holdout=0).record
    steps = (record.steps[0], record.steps[1].model_copy(update={"gain": gain}))
    assert ("by log loss" in text_summary.describe_steps(record, steps, True)[-1]) == is_explained
    assert not any("weight" in title for title in build_selection_table(record, 10).header)


@pytest.mark.parametrize("name", ["blend_cuts", "blend_nested", "blend_temperature", "concat_linear"])
def test_format_1_run_has_repr_and_notebook_view(name):
    result = ensembler.load(Path(__file__).parents[1] / "fixtures/format_1/runs" / name)
    assert all("in-sample" in text for text in (repr(result), result._repr_html_()))


def test_summary_of_stacked_model_names_stacker_and_its_gain():
    first, second = np.random.default_rng(0).uniform(1, 3, (2, 400))
    record = ensembler.blend([4 * first, 4 * second], 4 * (first + second) - 8, metric="rmse", holdout=2).record
    text = " ".join(text_summary.describe_post_processing(record) + text_summary.format_comparisons(record))
    assert "reads 2 candidates" in text and f"stacking {record.held_out.stacking_gain:+.1f}" in text


@pytest.mark.parametrize(("metric", "expected"), [("log_loss", "Calibration"), ("f1", "Threshold tuning")])
def test_summary_describes_offsets_by_metric(metric, expected):
    record = ensembler.blend(*make_predictions("binary"), metric=metric, search="fixed", holdout=0).record
    (line,) = text_summary.describe_post_processing(record.model_copy(update={"finish": PostProcessor(offsets=(1,))}))
    assert line.startswith(expected)
