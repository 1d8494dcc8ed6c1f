"""The manual's examples. A block whose first line names a file is saved; `text` needs data that are not shipped."""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import ensembler
from ensembler.recipe.validation import read_recipe
from ensembler.recipe.yaml_document import RecipeDocument

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
SETUP_CODE = """
import numpy as np, sklearn.metrics, ensembler
rng = np.random.default_rng(0)
y = rng.integers(2, size=120)
pool = 1 / (1 + np.exp(1 - 2 * y + rng.normal(size=(6, 120))))
oof_a, oof_b, test_a, test_b = pool[:4]
def profit(y_true, y_pred):
    return (y_pred * (3 * y_true - 1)).mean()
"""


def find_code_blocks(page, *languages):
    blocks = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(), re.M | re.S)
    return [(language, text) for language, text in blocks if language in languages]


def run_examples(page, setup_code=""):
    search_path, python_code = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", ""
    for language, text in find_code_blocks(page, "sh", "python", "yaml", "toml"):
        if file_name_match := re.match(r"# (\w+\.\w+)\n", text):
            Path(file_name_match[1]).write_text(text)
        elif language == "sh":
            environment = os.environ | {"PATH": search_path}
            subprocess.run(["bash", "-ec", text], env=environment, check=True, stdout=subprocess.DEVNULL)
        elif language == "python":
            python_code += text
    return subprocess.check_output([sys.executable, "-c", setup_code + python_code], text=True)


def test_recipe_guide_runs():
    run_examples(ROOT / "docs/running.md")
    assert len(ensembler.load("small").weights) == 3 and Path("first/report.html").exists() and Path("new.csv").exists()


def test_readme_recipe_beats_every_baseline():
    (recipe,) = re.findall(r"bin/ensembler run (\w+)", (ROOT / "README.md").read_text())
    result = ensembler.run(recipe)
    held_out = result.held_out
    assert result.record.search == "auto" and held_out.verdict == "gain"
    assert held_out.ensemble < min(held_out.best_single, held_out.mean_of_all, held_out.constant)


def test_competition_guide_runs():
    run_examples(ROOT / "docs/competition.md")
    verdicts = [ensembler.compare(*runs).verdict for runs in (("monday", "tuesday"), ("tuesday", "wednesday"))]
    members = ensembler.load("thursday").weights
    assert verdicts == ["gain", "no clear gain"] and "v44" in members and Path("submission.csv").exists()


def test_forecasting_guide_runs():
    assert run_examples(ROOT / "docs/forecasting.md").startswith("84 intervals")
    assert Path("forecast.csv").read_text().startswith("store,date,sales,lower,upper\n")


def test_fit_guide_runs():
    assert run_examples(ROOT / "docs/fit.md") == "1.0 ['cards']\n"


def test_plugin_guide_runs():
    run_examples(ROOT / "docs/plugins.md")
    assert ensembler.load("run").metric == "huber"


def test_python_guide_runs():
    output = run_examples(ROOT / "docs/python.md")
    assert "Verdict" in output and output.endswith("cancelled\n")


@pytest.mark.parametrize("page", ["README.md", "docs/metrics.md"])
def test_page_python_examples_run(page):
    assert find_code_blocks(ROOT / page, "python") and run_examples(ROOT / page, SETUP_CODE) == ""


@pytest.mark.parametrize(
    "text", [text for page in PAGES for _, text in find_code_blocks(page, "yaml")], ids=lambda text: text[:20]
)
def test_recipe_example_is_valid(text):
    Path("recipe.yaml").write_text(text)
    values = RecipeDocument.from_file(Path("recipe.yaml")).values
    source = {"use": "images", "path": "images", "backbones": "ResNet18", "views": values.pop("views", [])}
    recipe = read_recipe({"candidates": source, "metric": "accuracy", **values}, (), ensembler.Registry.installed())
    assert recipe.candidates.name in ("predictions", "images", "table")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_links_resolve(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / (file or page.name)
        assert target.exists()
        titles = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else []
        assert not anchor or anchor in [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles]


def test_generated_pages_are_current():
    pages = runpy.run_path(str(ROOT / "docs/reference.py"))["generate_pages"]()
    assert pages == {name: (ROOT / "docs" / name).read_text() for name in ("reference.md", "api.md")}
