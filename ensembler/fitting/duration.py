"""Estimates how long a fit takes, from short measurements on this machine."""

from collections.abc import Sequence
from timeit import repeat, timeit

import numpy as np

from ensembler.fitting.workload import Workload, sample_evenly
from ensembler.vision.base import Backbone, ViewGrids
from ensembler.vision.candidates import expand_candidates
from ensembler.vision.encoder import Encoder
from ensembler.vision.extraction import estimate_embedding_seconds

TEXTS_PER_BATCH, TIMED_BATCH_COUNT = 16, 8
PRODUCT_SIDE, PRODUCT_REPEATS = 512, 5
OPERATIONS_PER_SEARCHED_VALUE, OUTPUTS_PER_ROW_OFFSET = 1.5e5, 30
"""One search takes as long as a matrix product of this many operations for each row, candidate and output, if the
offset is added to the outputs. They were fitted to the four sets of `benchmarks/fit.py`."""


def estimate_backbone_seconds(backbone: Backbone, views: ViewGrids, workload: Workload) -> float:
    """Return the time to embed the training and test rows. It is 0 for images whose embeddings are cached."""
    backbone = backbone.with_default_modality(workload.default_modality)
    if isinstance(backbone, Encoder) and backbone.get_modality() == "text":
        seconds = _estimate_text_seconds(backbone, [text for column in workload.text_columns for text in column])
    else:
        candidates = expand_candidates([backbone], views)
        seconds = sum(sum(estimate_embedding_seconds(candidates, paths).values()) for paths in workload.image_columns)
    return seconds * (1 + workload.test_row_count / len(workload.labels))


def _estimate_text_seconds(encoder: Encoder, texts: Sequence[str]) -> float:
    """Time batches of similar length, as the source forms them, from evenly spaced quantiles of the length."""
    texts = sorted(texts, key=len)
    batches = [texts[start : start + TEXTS_PER_BATCH] for start in range(0, len(texts), TEXTS_PER_BATCH)]
    if not (sample := sample_evenly(batches, TIMED_BATCH_COUNT)):
        return 0.0
    embed_texts = encoder.load_text_function()
    embed_texts(sample[0])  # The first call initializes the model.
    return timeit(lambda: list(map(embed_texts, sample)), number=1) * len(batches) / len(sample)


def estimate_search_seconds(workload: Workload, candidate_count: int, search_count: int) -> float:
    """Return the time to select the members and fit their head `search_count` times."""
    value_count = len(workload.labels) * candidate_count * (len(workload.labels.classes) + OUTPUTS_PER_ROW_OFFSET)
    return search_count * value_count * OPERATIONS_PER_SEARCHED_VALUE * _measure_seconds_per_operation()


def _measure_seconds_per_operation() -> float:
    left, right = np.ones((2, PRODUCT_SIDE, PRODUCT_SIDE), np.float32)
    return min(repeat(lambda: left @ right, number=1, repeat=PRODUCT_REPEATS)) / (2 * PRODUCT_SIDE**3)


def format_duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    return f"{seconds / 60:.0f} min" if seconds < 5400 else f"{seconds / 3600:.1f} h"
