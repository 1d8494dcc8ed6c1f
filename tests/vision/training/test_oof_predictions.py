import json
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ensembler
from ensembler.cache.directory import get_cache_usage
from ensembler.cli import main
from ensembler.errors import InputError, OutputError, RecipeError
from ensembler.recipe.validation import read_recipe
from ensembler.vision.networks import compilation
from ensembler.vision.networks.keras_backend import keras, use_full_precision
from ensembler.vision.training import train_step
from zoo_samples import get_sample_registry, make_training_recipe, run_with_sample_plugin, write_training_images

VIEWS = {"height": [12, 16], "width": 16, "flip": [False, True]}
NAMES = ["tiny_12x16", "tiny_12x16_flip", "tiny_16x16", "tiny_16x16_flip"]


def run_and_record_progress(recipe, **options):
    events = []
    result = run_with_sample_plugin(recipe, progress=events.append, **options)
    return result, {event.stage for event in events}, "\n".join(event.plan for event in events if event.plan)


def test_training_run_writes_predictions_submission_and_predictor(monkeypatch):
    write_training_images(), write_training_images("new", 6, seed=1)
    compiled_names, compile_function = [], compilation.compile_with_memory_check

    def record_compilation(traced, description, *options):
        compiled_names.append(description)
        return compile_function(traced, description, *options)

    for module in (compilation, train_step):  # `train_step` binds the function when it is imported.
        monkeypatch.setattr(module, "compile_with_memory_check", record_compilation)
    result, _, plan = run_and_record_progress(
        make_training_recipe({"layers": 2, "epochs": 6}, views=VIEWS, test="new"), out="run"
    )

    assert "tiny: train the head and 2 of 5 layers at 12x12 for 6 epochs, in 3 of 3 folds; predict 4 of 4" in plan
    assert "Disk space needed" in plan and "Estimated time" in plan
    # Each size is compiled for batches, and for the single image that its cost is measured on.
    expected_counts = {"a batch of": 1, "tiny_12x16": 2, "tiny_16x16": 2}
    assert Counter(name[:10] for name in compiled_names if name != "tiny") == expected_counts
    assert (result.held_out.split, len(result.held_out.folds)) == ("given", 3)
    assert (np.array(result.classes)[result.oof.argmax(axis=1)] == np.resize(list("rgb"), 36)).mean() > 0.9
    first_step = json.loads(Path("run/result.json").read_text())["steps"][0]
    assert (first_step["model"], first_step["width"], first_step["mirror"]) == (
        "tiny",
        16,
        first_step["name"].endswith("flip"),
    )
    assert first_step["final_weight"] == result.weights[first_step["name"]]

    assert sorted(path.stem for path in Path("run/predictions/oof").iterdir()) == NAMES
    reblended = ensembler.blend(
        "run/predictions/oof", metric="log_loss", search="greedy_blend", fold="fold", test="run/predictions/test"
    )
    assert reblended.weights == pytest.approx(result.weights)
    assert reblended.held_out.ensemble == pytest.approx(result.held_out.ensemble, abs=1e-6)
    submitted = pd.read_csv("run/submission.csv").iloc[:, 1:]
    np.testing.assert_allclose(reblended.predict("run/predictions/test"), submitted, atol=1e-6)

    shutil.move("run", "moved"), shutil.rmtree("leaves"), main(["cache", "clear"])
    ensembler.load("moved").save("copy")
    loaded = ensembler.load("copy")
    np.testing.assert_allclose(loaded.predict("new"), submitted, atol=1e-6)
    loaded.export("model.keras")
    images = np.array([keras.utils.load_img(path) for path in sorted(Path("new").iterdir())], np.float32)
    with use_full_precision():
        np.testing.assert_allclose(keras.saving.load_model("model.keras")(images), submitted, atol=0.01)

    Path("copy/predictions/oof/user.csv").write_text("user")
    with pytest.raises(OutputError, match="no run wrote .predictions/oof/user.csv"):
        result.save("copy", overwrite=True)
    next(Path("copy/models").iterdir()).write_bytes(b"cut")
    with pytest.raises(InputError, match="safetensors is damaged"):
        ensembler.load("copy")


def test_new_view_metric_or_strategy_does_not_retrain():
    write_training_images()
    assert "training" in run_and_record_progress(make_training_recipe())[1]
    _, stages, plan = run_and_record_progress(
        make_training_recipe(views=[{"size": 12}, {"size": 16}], metric="accuracy", search="caruana")
    )
    assert "training" not in stages and "already trained; predict 1 of 2 views" in plan
    assert run_and_record_progress(make_training_recipe(metric="f1_macro"))[1] == {"reading", "building", "searching"}
    assert "training" in run_and_record_progress(make_training_recipe(seed=1))[1]


@pytest.mark.parametrize(
    ("target", "metric", "train"),
    [("label", "log_loss", {"class_weights": "balanced", "label_smoothing": 0.1}), ("value", "rmse", {"layers": 1})],
)
def test_oof_predictions_are_independent_of_fold_labels(target, metric, train):
    table = pd.read_csv(write_training_images())
    is_in_fold = (table["fold"] == 1).to_numpy()
    recipe = make_training_recipe(train, {"target": target}, metric=metric, holdout=0)
    before = run_with_sample_plugin(recipe).oof
    table.loc[is_in_fold, target] = table[target][1]
    table.to_csv("leaves.csv", index=False)
    main(["cache", "clear"])
    after = run_with_sample_plugin(recipe).oof
    np.testing.assert_array_equal(after[is_in_fold], before[is_in_fold])
    assert not np.allclose(after[~is_in_fold], before[~is_in_fold], rtol=0, atol=1e-3)


def test_killed_run_resumes_from_last_epoch():
    write_training_images()
    expected = run_with_sample_plugin(make_training_recipe(holdout=0)).oof
    main(["cache", "clear"])
    script = (
        f"import os, sys; sys.path.insert(0, {str(Path(__file__).parents[2])!r}); from zoo_samples import *\n"
        "run_with_sample_plugin(make_training_recipe(), progress=lambda event: "
        "event.stage == 'training' and event.done == 17 and os.kill(os.getpid(), 9))"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == -9
    events = []
    np.testing.assert_array_equal(
        run_with_sample_plugin(make_training_recipe(holdout=0), progress=events.append).oof, expected
    )
    # An epoch has 3 batches. The last finished one may have been killed while it was written.
    assert {event.total for event in events if event.stage == "training"} in ({27 - 15}, {27 - 12})


def test_regression_predicts_in_original_units():
    table = pd.read_csv(write_training_images(count=90))
    result = run_with_sample_plugin(make_training_recipe({"epochs": 12}, {"target": "value"}, metric="rmse", holdout=0))
    assert result.search_score < 0.7 * table["value"].std()
    assert np.abs(result.predict("leaves") - table["value"]).mean() < 0.7 * table["value"].std()


def test_backbone_train_options_override_shared_options():
    def list_train_options(recipe):
        return [candidate.backbone.train for candidate in recipe.candidates.list_candidates()]

    def read_train_recipe(shared, *overrides):
        backbones = [{"use": "tiny", "label": f"b{index}", "train": train} for index, train in enumerate(overrides)]
        recipe = make_training_recipe(backbones=backbones, seed=7)
        recipe["candidates"]["train"] = shared
        return read_recipe(recipe, (), get_sample_registry())

    shared = {"epochs": 4, "size": 20, "augment": {"flip": False}}
    overrides = {"epochs": 2, "folds": 3, "augment": {"rotate": 9}}
    first, second = list_train_options(recipe := read_train_recipe(shared, overrides, None))
    assert (first.epochs, first.size, first.seed) == (2, (20, 20), 7)
    assert (first.augment.flip, first.augment.rotate) == (False, 9)
    assert (second.epochs, second.folds, second.layers) == (4, 3, "all")
    Path("saved.yaml").write_text(recipe.to_yaml())
    assert list_train_options(read_recipe("saved.yaml", (), get_sample_registry())) == [first, second]
    changed = list_train_options(
        read_recipe("saved.yaml", ["seed=1", "candidates.train.batch_size=4"], get_sample_registry())
    )
    assert {(train.seed, train.batch_size) for train in changed} == {(1, 4)}
    assert [train.layers for train in list_train_options(read_train_recipe(None, {}, None))] == ["all", "head"]
    with pytest.raises(RecipeError, match="only one `folds`"):
        read_train_recipe({"folds": 3}, {"folds": 4})


@pytest.mark.parametrize(
    ("recipe", "cause"),
    [
        (make_training_recipe(search={"use": "bagged", "inner": "greedy_concat"}), "greedy_concat joins embeddings"),
        (make_training_recipe({"layers": "some"}), "layers: expected head, all or a number"),
        (make_training_recipe({"augment": {"flop": True}}), "Did you mean 'flip'"),
        (make_training_recipe({"class_weights": {"red": 2}}), "there is no class 'red'"),
        (
            make_training_recipe({"label_smoothing": 0.1}, {"target": "value"}, metric="rmse"),
            "label_smoothing requires classification",
        ),
        (make_training_recipe(labels={"fold": None, "time": "fold"}), "does not support time-series splits"),
        (make_training_recipe(backbones="pixels", views={"size": 6}), "pixels_6x6 has weights whose shapes differ"),
    ],
)
def test_invalid_recipe_is_rejected_before_training(recipe, cause):
    write_training_images()
    with pytest.raises(RecipeError, match=cause):
        run_with_sample_plugin(recipe)
    assert get_cache_usage("models")[0] == 0


def test_cassava_recipe_includes_paper_members():
    candidates = read_recipe("cassava", (), get_sample_registry()).candidates.list_candidates()
    names = {candidate.name for candidate in candidates}
    members = ["V2S_390x390", "B3_625x715_flip", "B3_300x285", "B3_420x625"]
    assert {"ConvNeXtSmall_224x224_flip", *(f"EfficientNet{member}" for member in members)} <= names
    assert len(names) == 1728
