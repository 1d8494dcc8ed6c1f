from dataclasses import replace
from pathlib import Path

import pytest
import yaml

import ensembler
from ensembler.api import run_job
from ensembler.io.memory_loader import load_prediction_pool
from samples import make_predictions

POOL, Y = make_predictions("regression")
LATENCIES = {str(index): 10.0 * (index + 1) for index in range(len(POOL))}


def run_with_latencies(**options):
    def load_pool(*arguments, **keywords):
        return replace(load_prediction_pool(*arguments, **keywords), costs=LATENCIES)

    return run_job("blend", POOL, Y, "rmse", loader=load_pool, search="greedy_blend", holdout=0, **options)


def test_max_cost_caps_measured_latency():
    result = run_with_latencies(max_cost=65)
    assert 10 < sum(LATENCIES[name] for name in result.weights) == result.curve[-1].cost <= 65


def test_given_costs_replace_measured_latencies():
    result = run_with_latencies(budget={"costs": dict.fromkeys(LATENCIES, 2)})
    assert result.curve[-1].cost == 2 * len(result.weights) and not result.record.latencies


def test_max_cost_below_every_latency_names_cheapest():
    with pytest.raises(ensembler.EnsemblerError, match="the cheapest, '0', costs 10"):
        run_with_latencies(max_cost=5)


def test_saved_run_shows_latency_but_recipe_omits_it():
    result = run_with_latencies(out="run")
    assert f"{result.curve[-1].cost:.0f} ms per row" in str(ensembler.load("run"))
    assert "Score by latency" in Path("run/report.html").read_text()
    assert yaml.safe_load(Path("run/recipe.yaml").read_text())["budget"]["costs"] == {}
