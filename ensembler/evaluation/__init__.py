"""Held-out evaluation by nested cross-validation: the whole fit is repeated in each outer fold."""
