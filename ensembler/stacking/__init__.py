"""Meta-models on top of a blend, and the convex solver that fits them."""
