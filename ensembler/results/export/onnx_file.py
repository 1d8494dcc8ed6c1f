"""The `.onnx` format. Networks compute in float32, and what follows them in float64, as in `predict`."""

import json
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import onnx

from ensembler.data.pool import Array, Task
from ensembler.onnx_graph.builder import GraphBuilder, TensorSpec, create_session
from ensembler.onnx_graph.tracing import convert_function
from ensembler.probing.probe import Head, HeadParameters
from ensembler.results.export.ensemble_graph import EnsembleGraph
from ensembler.results.export.signature import (
    IMAGE_INPUT_NAME,
    get_image_extractor,
    get_member_shapes,
    get_prediction_shape,
)
from ensembler.results.inference_model import InferenceModel
from ensembler.vision.base import Tensor

TOLERANCE = 1e-4
IMAGE_TOLERANCE = 1e-2


def serialize_model(model: InferenceModel, metadata: Mapping[str, Any]) -> bytes:
    """Return the content of a file whose input is images, or else has one array for each member."""
    record, shapes = model.record, get_member_shapes(model.record)
    if extractor := get_image_extractor(model):
        from ensembler.vision.networks.onnx_extractor import add_extractor

        graph = GraphBuilder([TensorSpec(IMAGE_INPUT_NAME, ("batch", "height", "width", 3))])
        add_extractor(graph, extractor.members, IMAGE_INPUT_NAME)
        if record.trained:
            shapes = dict.fromkeys(shapes, (1 if record.layout.is_single_output else len(record.layout.classes),))
    else:
        graph = GraphBuilder([TensorSpec(name, ("batch", *shape)) for name, shape in shapes.items()])
    specs = [TensorSpec(f"input{index}", ("batch", *shape)) for index, shape in enumerate(shapes.values())]
    with jax.enable_x64(True):
        ensemble = convert_function(partial(_trace_ensemble, model, not extractor), specs, "The ensemble's head")
    output_name = "predictions"
    while output_name in shapes:
        output_name += "_"
    output = TensorSpec(output_name, ("batch", *get_prediction_shape(record.layout)), np.float64)
    proto = graph.build_model(graph.add_model(ensemble, list(shapes)), [output])
    onnx.helper.set_model_props(proto, {key: json.dumps(value, ensure_ascii=False) for key, value in metadata.items()})
    return proto.SerializeToString()


def _trace_ensemble(model: InferenceModel, converts_inputs: bool, *inputs: Tensor) -> Tensor:
    graph = EnsembleGraph(model, jnp, _trace_head)
    # As in `predict`, embeddings stay in float32 until they are standardized.
    dtype = np.float32 if model.heads else np.float64
    members = {name: values.astype(dtype) for name, values in zip(model.record.weights, inputs, strict=True)}
    if converts_inputs:
        members = {name: graph.convert_input(name, values).astype(dtype) for name, values in members.items()}
    return graph.predict(members)


def _trace_head(head: Head, parameters: HeadParameters, x: Tensor, task: Task) -> Tensor:
    with jax.enable_x64(False):  # Keras warns if it is first imported in 64-bit mode.
        from ensembler.vision.networks.keras_backend import keras, run_in_isolated_thread
        from ensembler.vision.networks.onnx_conversion import trace_keras_model

    def build_head_model() -> Any:
        features = keras.Input(x.shape[1:])
        return keras.Model(features, head.as_keras(parameters, features, task))

    # `predict` gives a head float32 features.
    features = x.astype(np.float32).astype(np.float64)
    return trace_keras_model(run_in_isolated_thread(build_head_model), features).astype(np.float64)


def load_function(content: bytes, member_names: Sequence[str]) -> Callable[[Sequence[Array]], list[Array]]:
    """Return a function from the file's inputs to its predictions, followed by the outputs of `member_names`."""
    proto = onnx.load_from_string(content)
    proto.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, member_names))
    session = create_session(proto)
    input_names = [entry.name for entry in session.get_inputs()]
    return lambda inputs: session.run(None, dict(zip(input_names, inputs, strict=True)))
