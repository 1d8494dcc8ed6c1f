import shutil

import jax
import numpy as np
import psutil
import pytest

from ensembler.cache.directory import get_cache_usage
from ensembler.cli import main
from ensembler.errors import OutputError, ResourceError, TrainingError
from ensembler.vision.networks.keras_backend import keras, use_full_precision
from ensembler.vision.training import resource_estimate, trainer
from ensembler.vision.training.train_step import TrainStep
from zoo_samples import build_small_model, make_training_recipe, run_with_sample_plugin, write_training_images


@pytest.fixture(autouse=True)
def training_images(isolated_directories):
    write_training_images()


def capture_first_job(monkeypatch, recipe):
    def raise_first_job(trainer, *_):
        raise LookupError(trainer.jobs[0])

    monkeypatch.setattr(resource_estimate, "report_training_plan", raise_first_job)
    with pytest.raises(LookupError) as caught:
        run_with_sample_plugin(recipe)
    return caught.value.args[0]


@pytest.mark.parametrize(
    ("name", "reference"),
    [("adamw", lambda: keras.optimizers.AdamW(0.03, 0.01)), ("sgd", lambda: keras.optimizers.SGD(0.03, 0.9))],
)
def test_train_step_matches_keras_training(monkeypatch, name, reference):
    with use_full_precision():
        layers = keras.layers
        inner = keras.Sequential(
            [layers.DepthwiseConv2D(3, 2, use_bias=False), layers.BatchNormalization(), layers.ReLU()]
        )
        model = keras.Sequential(
            [keras.Input((12, 12, 3)), layers.Rescaling(0.01), inner, layers.Conv2D(4, 3, activation="tanh")]
        )
    step = TrainStep(
        capture_first_job(monkeypatch, make_training_recipe({"optimizer": name, "size": 12}, backbones=model)),
        [(12, 12, 3)],
    )
    rng = np.random.default_rng(0)
    x, y_true = rng.uniform(0, 255, (8, 12, 12, 3)).astype("f"), np.eye(3, dtype="f")[rng.integers(3, size=8)]
    state, sample_weight, optimizer = step.create_initial_state(), rng.uniform(0.5, 2, 8).astype("f"), reference()
    for _ in range(3):  # The frozen part is the rescaling.
        state, _ = step(state, (x.reshape(8, -1) * 0.01, y_true, sample_weight), 1, 0.99, rng)
    with use_full_precision():
        optimizer.exclude_from_weight_decay([weight for weight in step.weights if weight.ndim < 2])
        step.model.compile(optimizer, "categorical_crossentropy")
        for _ in range(3):
            step.model.train_on_batch(x, y_true, sample_weight=sample_weight)
    for actual, expected in zip([*state.weights, *state.statistics], [*step.weights, *step.statistics], strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-3, atol=2e-4)


def test_frozen_feature_cache_does_not_change_predictions(monkeypatch):
    recipe = make_training_recipe(
        {"layers": 3, "optimizer": "sgd", "augment": {"rotate": 20, "contrast": 0.2, "brightness": 0.2}}, holdout=0
    )
    events = []
    expected = run_with_sample_plugin(recipe, progress=events.append).oof
    assert "embedding" in {event.stage for event in events}
    main(["cache", "clear"])
    monkeypatch.setattr(resource_estimate, "_MAX_FROZEN_FEATURE_BYTES", 0)
    np.testing.assert_allclose(run_with_sample_plugin(recipe).oof, expected, atol=1e-4)


def test_training_does_not_modify_user_model():
    model = build_small_model()
    before = model.get_weights()
    run_with_sample_plugin(make_training_recipe({"size": 12}, backbones=model, holdout=0))
    for old, new in zip(before, model.get_weights(), strict=True):
        np.testing.assert_array_equal(old, new)


def test_mixed_precision_trains_and_preserves_host_policy(monkeypatch):
    result = run_with_sample_plugin(
        make_training_recipe({"mixed_precision": True, "epochs": 6}, metric="accuracy", holdout=0)
    )
    assert result.search_score > 0.9 and keras.config.dtype_policy().name == "float32"
    step = TrainStep(capture_first_job(monkeypatch, make_training_recipe({"mixed_precision": True})), [(12, 12, 3)])
    assert "bf16" in step._executable.as_text()


def test_nan_loss_stops_run_and_keeps_finished_folds(monkeypatch):
    calls, load_batch = [], trainer._load_batch

    def load_corrupt_batch(*arguments):
        x, y_true, sample_weight = load_batch(*arguments)
        calls.append(1)
        return x, y_true * (np.nan if len(calls) > 12 else 1), sample_weight

    monkeypatch.setattr(trainer, "_load_batch", load_corrupt_batch)
    with pytest.raises(TrainingError, match="tiny diverged in epoch 2 of fold 2"):
        run_with_sample_plugin(make_training_recipe(), out="run")
    assert get_cache_usage("models")[0] == 1


@pytest.mark.usefixtures("use_cpu_device")
def test_insufficient_memory_or_disk_is_rejected_before_training(monkeypatch):
    with monkeypatch.context() as patch:
        memory = psutil.virtual_memory()._replace(available=100)
        patch.setattr(psutil, "virtual_memory", lambda: memory)
        with pytest.raises(ResourceError, match="Out of memory: a batch of 8 for tiny needs .* train.batch_size"):
            run_with_sample_plugin(make_training_recipe())
    with monkeypatch.context() as patch:

        def raise_out_of_memory(*_):
            raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 9 GB")

        patch.setattr(TrainStep, "__init__", raise_out_of_memory)
        with pytest.raises(ResourceError, match="allocate 9 GB"):
            run_with_sample_plugin(make_training_recipe())
    usage = shutil.disk_usage(".")._replace(free=500)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    with pytest.raises(OutputError, match="Training and prediction need"):
        run_with_sample_plugin(make_training_recipe())
    assert get_cache_usage("models")[0] == 0
