import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from PIL import Image

import ensembler
from ensembler.cli import main
from ensembler.search.predictor import PostProcessor
from ensembler.vision.networks.keras_backend import keras
from samples import make_embeddings, make_predictions


def predict_with_export(result, inputs):
    result.export("model.keras", overwrite=True)
    with jax.numpy_rank_promotion("allow"):
        return np.asarray(keras.saving.load_model("model.keras")(inputs))


def test_moved_concat_run_predicts_from_members_only():
    pool, y = make_embeddings("multiclass", rows=150)
    for name, x in pool.items():
        for directory, rows in (("train", x[:120]), ("test", x[120:])):
            Path(directory).mkdir(exist_ok=True)
            np.save(f"{directory}/{name}.npy", rows)
    pd.DataFrame({"label": np.array(list("abcd"))[y[:120]]}).to_csv("y.csv", index=False)
    options = ["--labels", "y.csv", "--metric", "log_loss", "--test", "test", "--holdout", "2", "--max-members", "3"]
    assert main(["concat", "train", *options, "--out", "run"]) == 0
    assert ensembler.run("run/recipe.yaml", out="again").weights == ensembler.load("run").weights
    shutil.rmtree("train")
    result = ensembler.load(Path("run").rename("moved"))
    for name in set(pool) - set(result.weights):
        Path(f"test/{name}.npy").unlink()

    assert main(["predict", "moved", "test", "--out", "new.csv"]) == 0
    expected = result.predict({name: x[120:] for name, x in pool.items()})
    np.testing.assert_allclose(pd.read_csv("new.csv").filter(like="prob_"), expected)
    np.testing.assert_allclose(pd.read_csv("moved/submission.csv")[list("abcd")], expected)
    assert (expected.argmax(axis=1) == y[120:]).mean() > 0.5


@pytest.mark.parametrize(
    ("task", "head", "post_processor"),
    [
        ("multiclass", "linear", PostProcessor(temperature=1.5, offsets=(0.3, 0, -1, 0.1))),
        ("binary", "mlp", PostProcessor(offsets=(0.7,))),
        ("multilabel", "ridge", PostProcessor(temperature=0.8)),
        ("regression", "knn", PostProcessor(cuts=((7.2, 7.5), (8.1, 8.5)))),
        ("multitarget", "paper", PostProcessor()),
    ],
)
def test_export_matches_predict(task, head, post_processor):
    pool, y = make_embeddings(task, widths=(8, 8, 8))
    metric, search = "rmse" if y.dtype.kind == "f" else "log_loss", {"use": "bagged", "bags": 2, "inner": "auto"}
    ensembler.concat(pool, y, metric=metric, head=head, search=search, holdout=0, out="run")
    model = ensembler.load("run").model
    result = ensembler.Result(replace(model, record=model.record.model_copy(update={"finish": post_processor})))
    np.testing.assert_allclose(
        predict_with_export(result, [pool[name] for name in result.weights]), result.predict(pool), 1e-4, 1e-5
    )


def test_image_run_predicts_and_exports_without_backbone_file_or_cache():
    rng = np.random.default_rng(0)
    images = (rng.integers(0, 150, (30, 24, 24, 3)) + 60 * np.eye(3)[np.arange(30) % 3][:, None, None]).astype("uint8")
    for index, image in enumerate(images):
        directory = Path("new") if index >= 24 else Path("train", "rgb"[index % 3])
        directory.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(directory / f"{index}.png")
    with jax.numpy_rank_promotion("allow"):
        initializer = keras.initializers.GlorotUniform(0)
        layers = [
            keras.Input((None, None, 3)),
            keras.layers.Conv2D(8, 3, activation="relu", kernel_initializer=initializer),
        ]
        keras.Sequential(layers).save("tiny.keras")
    source = {
        "use": "images",
        "path": "train",
        "backbones": ["tiny.keras"],
        "views": {"size": 24, "flip": [False, True]},
    }
    search = {"use": "nested", "starts": 2, "inner": "greedy_concat", "combine": "average"}
    ensembler.run({"candidates": source, "metric": "accuracy", "search": search, "holdout": 2}, out="run")
    Path("tiny.keras").unlink()
    Path("run").rename("moved")

    assert main(["cache", "clear"]) == main(["predict", "moved", "new", "--out", "new.csv"]) == 0
    table = pd.read_csv("new.csv")
    np.testing.assert_allclose(ensembler.load("moved").predict("new/*.png"), table.filter(like="prob_"))
    assert list(table.iloc[:, 0]) == [f"{index}.png" for index in range(24, 30)] and "".join(table["label"]) == "rgbrgb"
    assert main(["export", "moved", "--out", "model.keras"]) == 0
    np.save("images.npy", images[24:])
    script = (
        "import sys; sys.modules['ensembler'] = sys.modules['ensembler_plugins'] = None; import keras, numpy as np;"
        "np.save('y_pred.npy', keras.saving.load_model('model.keras').predict(np.load('images.npy')))"
    )
    subprocess.run([sys.executable, "-c", script], env=os.environ | {"KERAS_BACKEND": "jax"}, check=True)
    np.testing.assert_allclose(np.load("y_pred.npy"), table.filter(like="prob_"), atol=1e-4)


def test_damaged_heads_and_unsupported_exports_are_rejected():
    result = ensembler.concat(*make_embeddings("binary"), metric="accuracy", holdout=0, out="run")
    Path("run/heads.npz").write_bytes(Path("run/heads.npz").read_bytes()[:200])
    with pytest.raises(ensembler.EnsemblerError, match="heads.npz is damaged"):
        ensembler.load("run")
    with pytest.raises(ensembler.EnsemblerError, match="ends in .keras"):
        result.export("model.h5")
    with pytest.raises(ensembler.EnsemblerError, match="this one blends predictions"):
        ensembler.blend(*make_predictions("binary"), metric="accuracy", holdout=0).export("model.keras")
