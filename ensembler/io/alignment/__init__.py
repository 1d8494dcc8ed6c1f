"""Matching rows between the labels, candidates, test files and the sample submission."""
