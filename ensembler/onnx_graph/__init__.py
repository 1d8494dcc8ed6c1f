"""Builds ONNX models from JAX functions and from other ONNX models. It needs the `onnx` extra."""
