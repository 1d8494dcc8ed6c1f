"""Builds a backbone at one input size as a Keras model from RGB in 0-255 to features or predictions."""

from typing import Any

import numpy as np

from ensembler.errors import RecipeError, suggest_name
from ensembler.utils.messages import summarize_error
from ensembler.vision.base import CAFFE_MEAN, IMAGENET_MEAN, IMAGENET_STD, Backbone, Model, Preprocessing, Tensor
from ensembler.vision.candidates import OutputSpec
from ensembler.vision.networks.graph import LayerGraph, get_functional_model, list_nodes
from ensembler.vision.networks.keras_backend import keras, run_in_isolated_thread, set_weights
from ensembler.vision.networks.layer_names import escape_layer_name, unescape_layer_name
from ensembler.vision.training.options import Train

HEAD_LAYER_COUNT = 2
"""The head's layers that have weights: batch normalization and a dense layer."""


def _preprocess_images(images: Tensor, mode: Preprocessing) -> Tensor:
    rescaling = keras.layers.Rescaling
    match mode:
        case "tf":
            return rescaling(1 / 127.5, -1.0)(images)
        case "caffe":
            return rescaling(1.0, [-mean for mean in CAFFE_MEAN])(keras.ops.flip(images, axis=-1))
        case "torch":
            std = np.array(IMAGENET_STD)
            return rescaling((1 / 255 / std).tolist(), (-np.array(IMAGENET_MEAN) / std).tolist())(images)
    return images


def _truncate_model(model: Model, layer: str, backbone_name: str) -> Model:
    graph = get_functional_model(model)
    outputs = {node.operation.name: node.outputs[0] for node in (list_nodes(graph) if graph else ())}
    if (name := layer if layer in outputs else escape_layer_name(layer)) not in outputs:
        names = [unescape_layer_name(name) for name in outputs]
        raise RecipeError(f"{backbone_name} has no layer {layer!r}. {suggest_name(layer, names)}")
    return keras.Model(graph.inputs[0], outputs[name])


def _apply_pooling(features: Any, backbone: Backbone) -> Tensor:
    rank = len(getattr(features, "shape", ()))
    if rank not in (2, 3, 4):
        raise RecipeError(
            f"{backbone.get_name_prefix()} does not output a single feature map or vector. Select one with `layer`."
        )
    if rank == 2:
        return features
    if backbone.pooling != "cls":
        reduction = "Max" if backbone.pooling == "max" else "Average"
        return getattr(keras.layers, f"Global{reduction}Pooling{rank - 2}D")()(features)
    if rank == 4:
        raise RecipeError(
            f"{backbone.get_name_prefix()} outputs a feature map, which has no class token. "
            "Set `pooling` to avg or max."
        )
    return keras.layers.Flatten()(keras.layers.Cropping1D((0, features.shape[1] - 1))(features))


def _attach_head(features: Tensor, output: OutputSpec) -> Tensor:
    """Add the concat paper's linear probe. Batch normalization lets one learning rate suit every backbone."""
    layers, full_precision = keras.layers, {"dtype": "float32"}
    features = layers.BatchNormalization(epsilon=1e-5, center=False, name="head_norm", **full_precision)(features)
    outputs = layers.Dense(output.width, kernel_initializer="zeros", name="head", **full_precision)(features)
    return layers.Activation(output.link, name="head_link", **full_precision)(outputs)


def build_network(
    backbone: Backbone, height: int, width: int, output: OutputSpec | None = None, mixed_precision: bool = False
) -> Model:
    """With `output`, append an untrained head. With `mixed_precision`, the layers compute in bfloat16."""

    def build() -> Model:
        keras.config.set_dtype_policy("mixed_bfloat16" if mixed_precision else "float32")  # Thread-local.
        model = backbone.build(height, width)
        if output and backbone.has_size_specific_weights and (height, width) != backbone.get_training_size():
            set_weights(model, backbone.build(*backbone.get_training_size()).get_weights())
        if backbone.layer:
            model = _truncate_model(model, backbone.layer, backbone.name)
        images = keras.Input((height, width, 3))
        try:
            features = model(_preprocess_images(images, backbone.preprocessing()))
        except ValueError as error:
            raise RecipeError(
                f"{backbone.get_name_prefix()} does not accept the view {height}x{width}: {summarize_error(error)}."
            ) from error
        features = _apply_pooling(features, backbone)
        return keras.Model(images, _attach_head(features, output) if output else features)

    return run_in_isolated_thread(build)


def select_trained_layers(graph: LayerGraph, train: Train) -> list[Any]:
    """Return the layers that `train.layers` selects, which always include the head's."""
    if train.layers == "all":
        return graph.trainable_layers
    return graph.trainable_layers[-HEAD_LAYER_COUNT - (0 if train.layers == "head" else train.layers) :]
