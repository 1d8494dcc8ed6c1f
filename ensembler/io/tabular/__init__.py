"""Inference of what a table holds: labels, classes, prediction columns and submission outputs."""
