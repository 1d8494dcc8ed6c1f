import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

import ensembler
from ensembler.cli import main
from samples import make_predictions

HUBER = """
import jax.numpy as jnp
import ensembler

class Huber(ensembler.Metric):
    '''Squared for small errors and absolute for large ones.'''
    name = {name!r}
    higher_is_better = False
    delta: float = 1.0

    def score(self, y, p, w):
        clipped = jnp.minimum(abs(p - y), self.delta)
        return jnp.average(clipped * (abs(p - y) - clipped / 2), weights=w)

@ensembler.hookimpl
def ensembler_metrics():
    return [Huber]
"""


@pytest.fixture
def install_plugin(tmp_path, monkeypatch):
    """Writes a package and its dist-info as pip would."""

    def write_package(package, source):
        (info := tmp_path / f"{package}-1.0.dist-info").mkdir()
        (info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {package}\nVersion: 1.0\n")
        (info / "entry_points.txt").write_text(f"[ensembler]\n{package} = {package}\n")
        (tmp_path / f"{package}.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)

    return write_package


def test_plugin_metric_is_listed_validated_and_searched(install_plugin, capsys):
    install_plugin("robust", HUBER.format(name="huber"))
    assert main(["ls", "metrics"]) == 0 and "Squared for small errors" in capsys.readouterr().out
    assert main(["schema"]) == 0 and "delta" in json.loads(capsys.readouterr().out)["$defs"]["Huber"]["properties"]
    pool, y = make_predictions("regression")
    result = ensembler.blend(pool, y, metric={"use": "huber", "delta": 100}, search="greedy_blend", holdout=2)
    assert result.search_score == pytest.approx(np.mean((result.oof - y) ** 2) / 2)
    assert result.held_out.verdict == "gain"


@pytest.mark.parametrize(
    ("package", "source", "cause"),
    [
        ("a_missing", "import nowhere", "No module named 'nowhere'"),
        ("a_exits", "raise SystemExit(1)", "SystemExit"),
        ("a_typo", HUBER.format(name="x").replace("ensembler_metrics", "ensembler_metric"), "unknown hook"),
        ("a_abstract", HUBER.format(name="x").replace("def score", "def scor"), "lacks score"),
    ],
)
def test_broken_plugin_is_reported_and_skipped(install_plugin, capsys, package, source, cause):
    install_plugin(package, source)
    assert main(["ls", "metrics"]) == 0
    out, error = capsys.readouterr()
    assert "accuracy" in out and package in error and cause in error


def test_duplicate_component_name_error_names_both_plugins(install_plugin, capsys):
    install_plugin("twin", HUBER.format(name="rmse"))
    assert main(["ls"]) == 2
    error = capsys.readouterr().err
    assert all(word in error for word in ("'rmse'", "twin", "keras-ensembler"))


def test_untraceable_metric_error_suggests_fix():
    class Branching(ensembler.Metric):
        name = "branching"

        def score(self, y, p, w):
            return 1.0 if jnp.mean(p) > 0 else 0.0

    with pytest.raises(ensembler.EnsemblerError, match="'branching' cannot be compiled.*compiled = False"):
        ensembler.blend(*make_predictions("regression"), metric=Branching())


@pytest.mark.parametrize("weight", [0.0, float("nan"), float("inf")])
def test_strategy_without_finite_nonzero_weight_is_rejected(weight):
    class Invalid(ensembler.Strategy):
        name = "invalid"

        def search(self, problem):
            return ensembler.Ensemble(((problem.pool.names[0], weight),), "done")

    with pytest.raises(ensembler.EnsemblerError, match="'invalid' must return"):
        ensembler.blend(*make_predictions("regression"), metric="rmse", search=Invalid())


@pytest.mark.parametrize("source", [HUBER, HUBER.partition("@ensembler")[0]], ids=["hooks", "classes only"])
def test_plugin_file_is_loaded_only_where_specified(source, capsys):
    Path("custom.py").write_text(source.format(name="custom"))
    Path("recipe.yaml").write_text("candidates: {use: predictions, files: oof}\nmetric: {use: custom, delta: 2}")
    assert main(["validate", "recipe.yaml", "--plugin", "custom.py"]) == 0
    assert main(["validate", "recipe.yaml"]) == 2 and "no metric named 'custom'" in capsys.readouterr().err
    assert main(["validate", "recipe.yaml", "plugin=custom.py"]) == 2
    registry = ensembler.Registry.installed("custom.py")
    assert (
        ensembler.blend(*make_predictions("regression"), metric="custom", holdout=0, registry=registry).metric
        == "custom"
    )
    assert "custom" not in ensembler.Registry.installed().components[ensembler.Metric]


@pytest.mark.parametrize(
    ("source", "cause"), [("x = 1\ny = z", "custom.py, line 2: NameError"), ("x = 1", "custom.py has no components")]
)
def test_invalid_plugin_file_error_names_cause(source, cause, capsys):
    Path("custom.py").write_text(source)
    assert main(["ls", "--plugin", "custom.py"]) == 2 and cause in capsys.readouterr().err
