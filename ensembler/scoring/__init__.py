"""Metrics, and batched scoring of trial blends."""
