"""Loads files, frames and arrays into a `Dataset`, and builds the output tables."""
