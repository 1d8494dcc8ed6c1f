"""Runs exported files as a user would."""

import numpy as np
import pytest


def run_onnx_model(model, inputs):
    """`model` is a path or the bytes of a file. Return its first output."""
    session = pytest.importorskip("onnxruntime").InferenceSession(model)
    return session.run(None, dict(zip([entry.name for entry in session.get_inputs()], inputs, strict=True)))[0]


def export_and_predict(result, inputs, suffix=".onnx"):
    inputs = [np.asarray(values, np.float32) for values in inputs]
    if suffix == ".onnx":
        pytest.importorskip("onnx")
        result.export("model.onnx", overwrite=True)
        return run_onnx_model("model.onnx", inputs)
    from ensembler.vision.networks.keras_backend import keras, use_full_precision

    result.export("model.keras", overwrite=True)
    with use_full_precision():
        return keras.saving.load_model("model.keras").predict_on_batch(inputs)
