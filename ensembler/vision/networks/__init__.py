"""All code that depends on Keras internals."""
