"""Loads embeddings from any model, as a pool or as unlabeled rows."""
