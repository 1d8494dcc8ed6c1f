import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import yaml

import ensembler
from ensembler.cli import main
from ensembler.fitting import default_backbones
from zoo_samples import save_image, write_training_images


def compute_mean_colors(images):
    return images.mean(axis=(1, 2))


def write_tinted_images(directory, count, seed, classes="012"):
    rng = np.random.default_rng(seed)
    for index in range(count):
        tint = np.eye(3)[index % 3] * rng.uniform(0, 40)
        pixels = (rng.integers(0, 200, (8, 8, 3)) + tint).astype(np.uint8)
        save_image(Path(directory, classes[index % 3], f"{index:02}.png"), pixels)


def fit_colors(path="photos", **options):
    return ensembler.fit(path, backbones=compute_mean_colors, views={"size": 8}, holdout=0, **options)


def make_tickets(count, seed):
    rng = np.random.default_rng(seed)
    queues, words = rng.permutation(count) % 2, np.array(["card", "loan", "late", "my", "help", "fee", "today"])
    bodies = [" ".join([words[queue], *rng.choice(words, 7)]) for queue in queues]
    return pl.DataFrame({"body": bodies, "queue": np.array(["cards", "loans"])[queues]})


@pytest.fixture
def photos():
    write_tinted_images("photos/train", 30, 0)
    write_tinted_images("photos/test", 21, 1)


def test_fit_scores_test_directory_beside_training_directory(photos):
    result, paths = fit_colors(), sorted(Path("photos/test").glob("*/*.png"))
    accuracy = np.mean(result.predict_labels(paths).astype(str) == [path.parent.name for path in paths])
    assert (result.classes, result.metric, result.test.rows) == (("0", "1", "2"), "accuracy", 21)
    assert result.test.score == pytest.approx(accuracy) and 0.5 < accuracy < 1


def test_fit_with_unknown_test_class_explains_missing_score(photos):
    Path("photos/test/2").rename("photos/test/zebra")
    result = fit_colors()
    assert result.test is None and any("no training row has: zebra" in note for note in result.record.notes)


def test_fit_warns_of_training_image_among_test_images(photos):
    shutil.copy("photos/train/0/00.png", "photos/test/0/copy.png")
    assert any("optimistic: 1 test image" in note for note in fit_colors().record.notes)


def test_fit_reports_plan_before_embedding(photos):
    updates = []
    fit_colors(progress=updates.append)
    plan_index = next(index for index, update in enumerate(updates) if "Estimated time" in (update.plan or ""))
    assert "Metric: accuracy" in updates[plan_index].plan
    assert plan_index < [update.stage for update in updates].index("embedding")


def test_fit_with_label_table_infers_regression():
    result = fit_colors("leaves", labels=write_training_images(), target="value")
    assert (result.metric, result.record.layout.task) == ("rmse", "regression")


def test_fit_saves_default_backbones_in_recipe(photos, monkeypatch):
    monkeypatch.setattr(default_backbones, "BASE_VIEWS", (default_backbones.DefaultView("ResNet18", "random", 32, 32),))
    monkeypatch.setattr(default_backbones, "EXTRA_VIEWS", ())
    ensembler.fit("photos/train", holdout=0, time_limit=1000, out="run")
    recipe = yaml.safe_load(Path("run/recipe.yaml").read_text())
    (backbone,) = recipe["candidates"]["backbones"]
    assert (backbone["use"], backbone["views"]) == ("ResNet18", [{"height": [32], "width": [32]}])
    assert recipe["budget"]["prune"] == 1 and recipe["budget"]["seconds"] <= 1000


def test_fit_command_saves_recipe_that_run_repeats(monkeypatch, capsys):
    monkeypatch.setattr(default_backbones, "find_spec", lambda _: None)
    make_tickets(60, 0).write_csv("train.csv"), make_tickets(30, 1).write_csv("test.csv")
    assert main(["fit", "train.csv", "--target", "queue", "--test", "test.csv", "--holdout", "2", "--out", "run"]) == 0
    output, record = capsys.readouterr(), json.loads(Path("run/result.json").read_text())
    assert "extra `torch`" in output.err and "Test accuracy" in output.out
    assert "Test accuracy" in Path("run/report.html").read_text()
    repeated = ensembler.run("run")
    assert (repeated.test.score, repeated.held_out.ensemble) == (
        record["test"]["score"],
        record["held_out"]["ensemble"],
    )


def test_fit_on_data_frame_predicts_strings():
    result = ensembler.fit(make_tickets(60, 0), text="body", target="queue", backbones=[], holdout=0)
    assert result.predict_labels(["card card card", "loan loan loan"]).tolist() == ["cards", "loans"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent"], "no directory or file absent"),
        (["photos", "--text", "body"], "is a directory"),
        (["photos", "--backbone", "ResNet19"], "ResNet18"),
        (["photos", "--backbone", "{use: ResNet18, layers: 1}"], "layers"),
        (["photos", "--views", "{size: 0}"], "size"),
        (["photos", "--out", "photos"], "no run wrote"),
    ],
)
def test_fit_command_refuses_invalid_arguments(photos, capsys, arguments, message):
    assert main(["fit", "--out", "run", *arguments]) == 2 and message in capsys.readouterr().err
