"""Ensemble selection: the problem, the greedy loop and post-processing."""
