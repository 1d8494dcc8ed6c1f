"""The report in a real browser, with no network."""

import pickle
import re
import shutil
import sys
from decimal import Decimal
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

import numpy as np
import pandas as pd
import pytest
from playwright.sync_api import sync_playwright
from sklearn.metrics import confusion_matrix, log_loss
from sklearn.neighbors import NearestNeighbors

import ensembler
from samples import make_embeddings, make_predictions

MARKUP_NAMES = [
    "<script>document.title='owned'</script>",
    '"><img src=x onerror=alert(1)>',
    "{{ 7*7 }} &amp; $x$",
    "é\u202eb",
]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("google-chrome")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def open_report(browser):
    page, errors = browser.new_page(offline=True, viewport={"width": 1100, "height": 800}), []
    for event in ("pageerror", "dialog", "console"):
        page.on(event, lambda error: errors.append(error))
    page.on("request", lambda request: request.url.endswith("report.html") or errors.append(request.url))

    def save_and_open(result):
        result.save("run", overwrite=True)
        page.goto(Path("run/report.html").absolute().as_uri())
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        return page

    yield save_and_open
    page.close()
    assert not errors


def get_table_rows(page, heading):
    """Return the body rows of the first table after `heading`."""
    table = page.locator(f'xpath=//*[text()="{heading}"]/following::table[1]')
    return [row.locator("th, td").all_inner_texts() for row in table.locator("tr").all()[1:]]


def assert_rounds_to(expected, text):
    """Assert that `text` has at least two significant digits, all of them correct."""
    _, digits, exponent = Decimal(text).as_tuple()
    assert len(digits) >= 2 and float(text) == pytest.approx(expected, abs=0.51 * 10**exponent)


def test_report_values_match_result(open_report):
    pool, y = make_predictions("multiclass")
    result = ensembler.blend(pool, y, metric="log_loss", search="greedy_blend", holdout=3)
    page, held_out, weights = open_report(result), result.held_out, result.weights
    header = page.locator("header").inner_text()
    assert f"Verdict: {held_out.verdict}." in header
    ensemble, best_single, mean_of_all, _ = get_table_rows(page, page.locator("h1").inner_text())
    assert_rounds_to(result.search_score, ensemble[1])
    assert_rounds_to(held_out.ensemble, ensemble[2])
    assert_rounds_to(held_out.best_single, best_single[2])
    assert_rounds_to(held_out.mean_of_all, mean_of_all[2])
    gains = re.search(r"log_loss: (\S+) \((\S+)%\), 95% confidence interval (\S+) to (\S+)", header).groups()
    expected_gains = (held_out.gain, 100 * held_out.gain / held_out.best_single, *held_out.gain_interval)
    for expected, text in zip(expected_gains, gains, strict=True):
        assert_rounds_to(expected, text)
    assert [row[1] for row in get_table_rows(page, "Search steps")] == [step.name for step in result.steps]

    ablation = get_table_rows(page, "Member ablation")
    names = [row[0].partition(" ")[2] for row in ablation]
    for name, (_, _, gain, fold_count) in zip(names, ablation, strict=True):
        others = sum(weight * pool[int(other)] for other, weight in weights.items() if other != name)
        if gain != "not measured":
            assert_rounds_to(log_loss(y, others / (1 - weights[name])) - result.search_score, gain.split()[0])
        assert fold_count == f"{sum(name in fold.members for fold in held_out.folds)} of 3 folds"
    assert ablation[0][2] != "not measured"
    errors = np.corrcoef([(pool[int(name)] - np.eye(4)[y]).ravel() for name in names])
    np.testing.assert_allclose(
        np.array(get_table_rows(page, "Correlation of the members' errors"))[:, 1:].astype(float), errors, atol=0.006
    )

    y_pred = result.held_out_predictions
    np.testing.assert_array_equal(
        np.array(get_table_rows(page, "Confusion matrix"))[:, 1:].astype(int), confusion_matrix(y, y_pred.argmax(1))
    )
    worst = [int(row[0]) - 1 for row in get_table_rows(page, "Rows with the largest errors")]
    assert worst == np.argsort(y_pred[np.arange(120), y])[:15].tolist()
    assert [chart.bounding_box()["height"] > 200 for chart in page.locator("figure svg").all()] == [True, True]


def test_report_escapes_names_labels_and_ids(open_report):
    pool, y = make_predictions("multiclass")
    ids, labels = [f"{MARKUP_NAMES[1]}{index}" for index in range(120)], np.array(MARKUP_NAMES)[y]
    frames = {
        f"{name}_8x8": pd.DataFrame(y_pred, columns=MARKUP_NAMES).assign(id=ids)
        for name, y_pred in zip(MARKUP_NAMES, pool, strict=False)
    }
    label_table = pd.DataFrame({"id": ids, "label": labels})
    result = ensembler.blend(frames, label_table, metric="log_loss", search={"use": "nested", "starts": 2}, holdout=2)
    page = open_report(result)
    text = page.locator("body").inner_text()
    assert all(name in text for name in (*MARKUP_NAMES[:3], "é\\u202eb"))
    assert page.locator("script, img").count() == 0 and page.title().startswith("Ensembler")
    page.set_content(result._repr_html_())
    assert page.locator("script, img").count() == 0 and "Verdict" in page.locator("body").inner_text()


def test_report_of_1728_views_is_small_and_has_size_heatmaps(open_report):
    pool, y = make_predictions("multiclass", candidates=1728)
    sizes = [f"{200 + 10 * h}x{200 + 10 * w}{flip}" for h in range(16) for w in range(18) for flip in ("", "_flip")]
    named = dict(zip([f"{model}_{size}" for model in "ABC" for size in sizes], pool, strict=True))
    page = open_report(
        ensembler.blend(
            named, y, metric="log_loss", search={"use": "nested", "starts": 3, "combine": "average"}, holdout=0
        )
    )
    assert Path("run/report.html").stat().st_size < 1e6 and page.evaluate("document.body.scrollHeight") < 8000
    assert page.locator("details").count() > 1 and page.locator("td[title]").count() == 3 * 16 * 18
    name, score = page.locator("td[title^=B_250x310]").get_attribute("title").split(": ")
    best = min(log_loss(y, named[f"B_250x310{flip}"]) for flip in ("", "_flip"))
    assert float(score) == pytest.approx(best, abs=1e-5) == pytest.approx(log_loss(y, named[name]), abs=1e-5)


def test_report_of_embeddings_has_projection_and_neighbor_rate(open_report, monkeypatch):
    pool, y = make_embeddings("multiclass")
    result = ensembler.concat(pool, y, metric="accuracy", holdout=0)
    x = np.hstack([pool[name] for name in result.weights])
    nearest = NearestNeighbors(n_neighbors=1).fit((x - x.mean(0)) / x.std(0)).kneighbors()[1][:, 0]
    monkeypatch.setattr("ensembler.results.report.projection.find_spec", lambda name: None)
    text = open_report(result).locator("body").inner_text()
    assert "PCA of" in text and "UMAP" not in text and f"{(y == y[nearest]).mean():.1%} have the same label" in text

    class Umap:
        def __init__(self, *_, **options):
            assert options["metric"] == "precomputed"

        def fit_transform(self, distances):
            return distances[:, :2]

    monkeypatch.setitem(sys.modules, "umap", ModuleType("umap"))
    sys.modules["umap"].UMAP = Umap
    monkeypatch.setattr("ensembler.results.report.projection.find_spec", lambda name: ModuleSpec(name, None))
    assert "UMAP of" in open_report(result).locator("body").inner_text()


@pytest.mark.parametrize(
    ("task", "metric", "options", "expected_text"),
    [
        ("regression", "rmse", {"budget": {"costs": dict(zip("012345", range(1, 7), strict=True))}}, "by total cost"),
        ("multitarget", "rmse", {}, "Residuals"),
        ("binary", "roc_auc", {"space": "rank"}, "probability of 1"),
        ("binary", "log_loss", {"space": "logit", "times": np.arange(120), "holdout": 2}, "Calibration"),
        ("multilabel", "log_loss", {"max_members": 1}, "false positives"),
    ],
)
def test_report_has_task_specific_sections(open_report, task, metric, options, expected_text):
    result = ensembler.blend(*make_predictions(task), metric=metric, search="greedy_blend", **{"holdout": 0, **options})
    text = open_report(result).locator("body").inner_text()
    assert expected_text in text and "nan" not in text.split()


def test_report_without_report_data_is_written(open_report):
    result = pickle.loads(pickle.dumps(ensembler.blend(*make_predictions("binary"), metric="log_loss", holdout=0)))
    assert "not evaluated on held-out rows" in open_report(result).locator("h1").inner_text()


def test_largest_errors_of_raw_scores_use_margin(open_report):
    pool, y = make_predictions("binary")
    result = ensembler.blend(10 * np.log(pool / (1 - pool)), y, metric="roc_auc", search="greedy_blend", holdout=0)
    first = int(get_table_rows(open_report(result), "Rows with the largest errors")[0][0]) - 1
    assert result.oof[first] in (result.oof[y == 0].max(), result.oof[y == 1].min())


def test_report_failure_does_not_fail_save(open_report, monkeypatch, caplog):
    monkeypatch.setattr("ensembler.results.report.page._build_error_section", lambda _: 1 / 0)
    page = open_report(ensembler.blend(*make_predictions("binary"), metric="log_loss", holdout=2))
    assert "Verdict" in page.locator("header").inner_text() and "ZeroDivisionError" in caplog.text
