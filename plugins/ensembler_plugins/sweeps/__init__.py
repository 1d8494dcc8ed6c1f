"""Specialized sweeps for the built-in metrics. Most load JAX, so the metrics import them lazily."""
