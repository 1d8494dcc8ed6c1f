"""Utilities that depend only on `ensembler.errors`."""
