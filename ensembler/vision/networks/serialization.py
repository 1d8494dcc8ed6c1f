"""Serializes networks and views with built-in Keras layers only, so that they load without Ensembler."""

from collections.abc import Sequence

import numpy as np

from ensembler.data.pool import Array
from ensembler.errors import InputError, RecipeError
from ensembler.utils.messages import format_list, summarize_error
from ensembler.vision.base import Model, Tensor
from ensembler.vision.candidates import ImageCandidate
from ensembler.vision.encoder import Encoder
from ensembler.vision.networks.builder import build_network
from ensembler.vision.networks.compilation import apply_views
from ensembler.vision.networks.keras_backend import (
    build_without_initializers,
    keras,
    run_in_isolated_thread,
    set_weights,
)
from ensembler.vision.networks.layer_names import escape_architecture
from ensembler.vision.networks.tensor_resizing import resize_tensor


def serialize_architecture(model: Model) -> str:
    try:
        return model.to_json()
    except (NotImplementedError, TypeError) as error:
        raise InputError(f"Keras cannot save this backbone: {summarize_error(error)}.") from error


def deserialize_model(architecture: str, arrays: Sequence[Array], origin: str) -> Model:
    """Uses Keras's safe mode, which rejects layers that contain code."""
    try:
        model = build_without_initializers(lambda: keras.models.model_from_json(escape_architecture(architecture)))
        set_weights(model, arrays)
    except Exception as error:  # Keras raises many exception types for an invalid file.
        raise InputError(
            f"{origin} contains a model that Keras cannot load safely: {summarize_error(error)}."
        ) from error
    return model


def apply_dense_layer(x: Tensor, kernel: Array, bias: Array, activation: str | None = None) -> Tensor:
    """Apply a new `Dense` layer with these weights to the symbolic tensor `x`."""
    layer = keras.layers.Dense(len(bias), activation, kernel_initializer="zeros")
    output = layer(x)
    set_weights(layer, [np.asarray(array, np.float32) for array in (kernel, bias)])
    return output


def build_member_model(member: ImageCandidate) -> Model:
    """Return the member's network or, if it is trained, the average of its per-fold networks."""
    model = build_network(member.backbone, *member.size, member.output)
    if not member.checkpoints:
        return model

    def build() -> Model:
        images, architecture, outputs = keras.Input(model.input_shape[1:]), serialize_architecture(model), []
        for checkpoint in member.checkpoints:
            fold_model = deserialize_model(
                architecture, checkpoint.load_all_weights(model.weights, member.name), member.name
            )
            fold_model.name = f"fold_{checkpoint.fold + 1}"
            outputs.append(fold_model(images))
        return keras.Model(images, keras.layers.Average()(outputs))

    return run_in_isolated_thread(build)


def build_extractor_model(members: Sequence[ImageCandidate]) -> Model:
    """Return a model from RGB images `(batch, None, None, 3)` in 0-255 to a list of the members' outputs."""
    if encoder_members := [member.name for member in members if isinstance(member.backbone, Encoder)]:
        raise RecipeError(
            f"A .keras file holds only Keras backbones, and these members have others: {format_list(encoder_members)}. "
            "Export the run as .onnx."
        )
    member_by_network = {member.network_key: member for member in members}
    networks = {key: build_member_model(member) for key, member in member_by_network.items()}

    def build() -> Model:
        for number, model in enumerate(networks.values(), 1):
            model.name = f"network_{number}"
        images = keras.Input((None, None, 3), name="images")
        frames = sorted({member.frame for member in members})
        resized = {frame: resize_tensor(images, frame, keras.ops) for frame in frames}
        features = [
            keras.layers.Identity(name=member.name)(
                networks[member.network_key](apply_views(member.changes, resized[member.frame]))
            )
            for member in members
        ]
        return keras.Model(images, features, name="extractor")

    return run_in_isolated_thread(build)
