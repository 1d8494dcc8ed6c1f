"""Seeded synthetic pools of correlated candidates: a few model families, each with many views."""

import numpy as np

FAMILY_COUNT = 6
SIGNAL = 2.3


def generate_errors(rng, candidate_count, shape):
    """Each candidate's error: a common, a per-family and an independent component."""
    common = rng.standard_normal(shape, dtype=np.float32)
    families = rng.standard_normal((FAMILY_COUNT, *shape), dtype=np.float32)
    for index in range(candidate_count):
        independent = rng.standard_normal(shape, dtype=np.float32)
        yield 0.87 * common + 0.35 * families[index % FAMILY_COUNT] + rng.uniform(0.3, 0.42) * independent


def generate_paper_candidates(candidate_count=1700, row_count=21418, class_count=5, seed=0):
    """An iterator over the candidates' probabilities, and the labels. With five classes, accuracy is near 88%."""
    rng = np.random.default_rng(seed)
    class_priors = np.ones(class_count)
    class_priors[class_count // 2] = class_count  # one common class, as in the paper's Cassava leaves
    y = rng.choice(class_count, row_count, p=class_priors / class_priors.sum())
    # The logits include the class priors, as a trained model's do, so threshold tuning gains nothing.
    signal = (SIGNAL * np.eye(class_count)[y] + np.log(class_priors) / SIGNAL).astype(np.float32)
    odds = (
        np.exp(rng.uniform(1.8, 2.6) * (signal + error))
        for error in generate_errors(rng, candidate_count, (row_count, class_count))
    )
    return (values / (values @ np.ones((class_count, 1), np.float32)) for values in odds), y


def make_paper_pool(candidate_count=1700, row_count=21418, class_count=5, seed=0):
    """`generate_paper_candidates` as one array `(candidates, rows, classes)`."""
    stream, y = generate_paper_candidates(candidate_count, row_count, class_count, seed)
    return np.fromiter(stream, (np.float32, (row_count, class_count)), candidate_count), y


def make_binary_pool(candidate_count=100, row_count=500_000, seed=0):
    """The positive class's probabilities `(candidates, rows)` and labels, 30% positive."""
    rng = np.random.default_rng(seed)
    y = (rng.random(row_count) < 0.3).astype(int)
    pool = np.empty((candidate_count, row_count), np.float32)
    for index, error in enumerate(generate_errors(rng, candidate_count, (row_count,))):
        pool[index] = 1 / (1 + np.exp(-rng.uniform(1.3, 1.7) * (1.5 * y - 1.3 + error)))
    return pool, y


def make_regression_pool(candidate_count=200, row_count=500_000, seed=0):
    """Predictions `(candidates, rows)` and positive targets."""
    rng = np.random.default_rng(seed)
    y = (20 + 2 * rng.standard_normal(row_count)).astype(np.float32)
    pool = np.empty((candidate_count, row_count), np.float32)
    for index, error in enumerate(generate_errors(rng, candidate_count, (row_count,))):
        pool[index] = y + error
    return pool, y


def make_near_equal_pool(
    candidate_count: int = 200, row_count: int = 500_000, seed: int = 0
) -> tuple[np.ndarray, np.ndarray]:
    """A regression pool of five families whose errors are mostly independent, so that over 100 greedy steps gain."""
    rng = np.random.default_rng(seed)
    y = 20 + 2 * rng.standard_normal(row_count, np.float32)
    family_means = y + 0.5 * rng.standard_normal(row_count, np.float32)
    family_means = family_means + 0.3 * rng.standard_normal((5, row_count), np.float32)
    pool = rng.standard_normal((candidate_count, row_count), np.float32)
    for index, y_pred in enumerate(pool):
        y_pred += family_means[index % len(family_means)]
    return pool, y


def make_shrunken_pool(candidate_count: int, row_count: int, seed: int = 0) -> tuple[np.ndarray, np.ndarray]:
    """A regression pool whose candidates are all biased and shrunk toward the mean, which only a stacker corrects."""
    pool, y = make_regression_pool(candidate_count, row_count, seed)
    return y.mean() + 0.3 + 0.6 * (pool - y.mean()), y


def generate_embeddings(candidate_count=60, row_count=8000, width=1280, seed=0):
    """An iterator over ReLU embeddings, each a noisy projection of 128 latent factors, and binary labels."""
    rng = np.random.default_rng(seed)
    y = rng.integers(2, size=row_count)
    signal = np.outer(y - 0.5, 0.3 * rng.standard_normal(128)).astype(np.float32)

    def make_features(error):
        mixing = rng.standard_normal((128, width), dtype=np.float32) / np.float32(128**0.5)
        return np.maximum((signal + error) @ mixing + rng.standard_normal((row_count, width), dtype=np.float32) / 2, 0)

    return map(make_features, generate_errors(rng, candidate_count, (row_count, 128))), y
