"""Export of a fitted ensemble to one ONNX or Keras file, which predicts without Ensembler."""
