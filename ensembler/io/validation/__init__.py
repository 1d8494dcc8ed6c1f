"""The validation step after alignment: whether the reading of the inputs is plausible. NumPy only."""
