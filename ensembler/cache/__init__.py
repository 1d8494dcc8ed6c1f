"""The disk cache of parsed files, embeddings and trained models."""
