"""The `.keras` format. It uses only built-in layers and operations, so that Keras loads it without Ensembler."""

import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from zipfile import ZipFile

import numpy as np

from ensembler.data.pool import Array
from ensembler.results.export.ensemble_graph import EnsembleGraph
from ensembler.results.export.signature import IMAGE_INPUT_NAME, get_image_extractor, get_member_shapes
from ensembler.results.inference_model import InferenceModel
from ensembler.vision.networks.keras_backend import keras, run_in_isolated_thread
from ensembler.vision.networks.serialization import build_extractor_model

METADATA_FILE = "ensembler.json"
"""A member of the ZIP archive, which Keras ignores."""
TOLERANCE = 1e-3
"""Keras computes in float32, and `predict` in float64."""
IMAGE_TOLERANCE = 5e-2
"""In float32, resizing rounds a few percent of the pixels differently than Pillow does."""


def serialize_model(model: InferenceModel, metadata: Mapping[str, Any]) -> bytes:
    """Return the content of a file whose input is images, or else a list with one array for each member."""
    extractor = get_image_extractor(model)
    extractor_model = extractor and build_extractor_model(extractor.members)
    graph = EnsembleGraph(model, keras.ops, lambda head, *arguments: head.as_keras(*arguments))

    def build_and_serialize() -> bytes:
        if extractor and extractor_model:  # Called as a nested model, to avoid duplicate layer names.
            inputs = keras.Input((None, None, 3), name=IMAGE_INPUT_NAME)
            outputs = zip(extractor.names, keras.tree.flatten(extractor_model(inputs)), strict=True)
            members = {name: keras.layers.Identity(name=name)(output) for name, output in outputs}
        else:
            members = {name: keras.Input(shape) for name, shape in get_member_shapes(model.record).items()}
            inputs = list(members.values())
            members = {name: graph.convert_input(name, values) for name, values in members.items()}
        with TemporaryDirectory() as directory:
            keras.Model(inputs, graph.predict(members), name="ensemble").save(file := Path(directory, "model.keras"))
            with ZipFile(file, "a") as archive:
                archive.writestr(METADATA_FILE, json.dumps(metadata, ensure_ascii=False))
            return file.read_bytes()

    return run_in_isolated_thread(build_and_serialize)


def load_function(content: bytes, member_names: Sequence[str]) -> Callable[[Sequence[Array]], list[Array]]:
    """Return a function from the file's inputs to its predictions, followed by the outputs of `member_names`."""

    def load_model() -> Any:
        with TemporaryDirectory() as directory:
            (file := Path(directory, "model.keras")).write_bytes(content)
            model = keras.saving.load_model(file)
        return keras.Model(model.inputs, [*model.outputs, *(model.get_layer(name).output for name in member_names)])

    model = run_in_isolated_thread(load_model)

    def predict_batch(inputs: Sequence[Array]) -> list[Array]:
        outputs = run_in_isolated_thread(lambda: model.predict_on_batch(list(inputs)))
        return [np.asarray(output) for output in keras.tree.flatten(outputs)]

    return predict_batch
