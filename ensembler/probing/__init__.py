"""Probing: heads on frozen embeddings, scored by cross-validation."""
