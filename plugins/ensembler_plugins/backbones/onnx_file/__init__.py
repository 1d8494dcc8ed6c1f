"""The backbone `onnx`: an image or text encoder in an ONNX file."""
