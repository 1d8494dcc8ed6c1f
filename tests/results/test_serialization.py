import pickle
from collections.abc import Callable
from pathlib import Path

import cloudpickle
import numpy as np
import pytest

import ensembler
from ensembler.errors import PluginError
from ensembler.vision.networks.keras_backend import keras
from samples import make_embeddings, make_predictions
from zoo_samples import run_with_sample_plugin, write_class_directories

POOL, Y = make_embeddings("regression", widths=(8,))


class LeastSquares(ensembler.Head):
    name = "least_squares"
    factor: float = 1.0

    def fit(self, x, labels, w, seed):
        return {"coefficients": np.linalg.lstsq(np.c_[x, np.ones(len(x))], labels.y)[0]}

    def predict(self, parameters, x, task):
        return self.factor * np.c_[x, np.ones(len(x))] @ parameters["coefficients"]


class ObjectParameters(LeastSquares):
    def fit(self, *arguments):
        return {"state": super().fit(*arguments)}

    def predict(self, parameters, x, task):
        return super().predict(parameters["state"], x, task)


class InfiniteOption(LeastSquares):
    limit: float = float("inf")


class OmittedOption(LeastSquares):
    def dump_options(self):
        return {}


class RequiredCallable(OmittedOption):
    function: Callable


class LambdaBackbone(ensembler.Backbone):
    name = "lambda"
    size = 8

    def build(self, height, width):
        layer = keras.layers.Lambda(lambda x: x / 255, output_shape=(height, width, 3))
        return keras.Sequential([keras.Input((height, width, 3)), layer])


UNSAVEABLE_HEADS = [
    (ObjectParameters(), "holds Python objects"),
    (InfiniteOption(), "`limit`"),
    (OmittedOption(factor=0.5), "predicts differently"),
    (RequiredCallable(function=abs), "`function`"),
]


def fit_head(head):
    return ensembler.concat(POOL, Y, metric="rmse", head=head, holdout=0)


def fit_images(backbone, **views):
    source = {
        "use": "images",
        "path": str(write_class_directories(count=12)),
        "backbones": [backbone],
        "views": {"size": 8, **views},
    }
    return run_with_sample_plugin({"candidates": source, "metric": "log_loss", "holdout": 0})


@pytest.mark.parametrize("head", [LeastSquares(), *(head for head, _ in UNSAVEABLE_HEADS)])
def test_pickle_with_unregistered_head_predicts_the_same(head):
    result = fit_head(head)
    np.testing.assert_array_equal(pickle.loads(cloudpickle.dumps(result)).predict(POOL), result.predict(POOL))


@pytest.mark.parametrize(("backbone", "views"), [("pixels", {"invert": True}), (LambdaBackbone(), {})])
def test_pickle_with_unregistered_backbone_or_view_predicts_the_same(backbone, views):
    result = fit_images(backbone, **views)
    restored = pickle.loads(cloudpickle.dumps(result))
    np.testing.assert_allclose(restored.predict("pets/cat"), result.predict("pets/cat"), atol=1e-6)


def test_pickle_keeps_out_of_fold_and_held_out_predictions():
    result = ensembler.blend(*make_predictions("binary"), metric="log_loss", search="greedy_blend", holdout=2)
    restored = pickle.loads(pickle.dumps(result))
    np.testing.assert_array_equal(
        [restored.oof, restored.held_out_predictions], [result.oof, result.held_out_predictions]
    )


def test_save_of_unpickled_result_loads():
    result, registry = fit_head(LeastSquares(factor=0.9)), ensembler.Registry.installed()
    registry.add(LeastSquares)
    pickle.loads(cloudpickle.dumps(result)).save("run")
    np.testing.assert_array_equal(ensembler.load("run", registry=registry).predict(POOL), result.predict(POOL))


@pytest.mark.parametrize(("head", "cause"), UNSAVEABLE_HEADS)
def test_save_with_head_that_cannot_be_restored_is_refused(head, cause):
    with pytest.raises(PluginError, match=cause):
        fit_head(head).save("run")
    assert not Path("run").exists()


def test_save_with_backbone_that_keras_cannot_restore_is_refused():
    with pytest.raises(PluginError, match="register_keras_serializable"):
        fit_images(LambdaBackbone()).save("run")
