"""Compares an exported file with `predict`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from logging import LogRecord
from threading import get_ident

import numpy as np

from ensembler.data.layout import Layout
from ensembler.data.pool import Array
from ensembler.errors import InputError
from ensembler.io.writers import to_input_shape
from ensembler.results.export.sample_inputs import make_image_batches, make_member_inputs
from ensembler.results.inference_model import InferenceModel
from ensembler.runtime.progress import log
from ensembler.vision.extractor import ImageExtractor

ExportedFunction = Callable[[Sequence[Array]], list[Array]]

MAX_MISMATCHED_ROWS = 1
"""Rounding can change the choice between two nearly equidistant neighbors, which changes that row's prediction."""
_FLOAT32_TOLERANCE = 1e-6
"""A few units in the last place, relative to the value."""
_SPREAD_TO_STD_RATIO = 3.3
"""The distance between a normal distribution's 5th and 95th percentiles."""
_SEED = 0


def verify_on_member_inputs(model: InferenceModel, function: ExportedFunction, tolerance: float) -> None:
    """Raise `InputError` unless `function` agrees with `model` on synthetic embeddings or predictions."""
    inputs = make_member_inputs(model, np.random.default_rng(_SEED))
    # An exported model's columns are always in the order of `Result.classes`.
    layout = model.record.layout.model_copy(update={"column_orders": {}})
    model = replace(model, record=model.record.model_copy(update={"layout": layout}))
    with _suppress_warnings():
        y_pred = model.predict_inputs(model.read_inputs(inputs))
    _compare_predictions(function(list(inputs.values()))[0], y_pred, layout, tolerance)


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    """This thread's warnings concern the synthetic rows, such as those that a member leaves unpredicted."""
    thread_id = get_ident()

    def is_other_thread(record: LogRecord) -> bool:
        return record.thread != thread_id

    log.addFilter(is_other_thread)
    try:
        yield
    finally:
        log.removeFilter(is_other_thread)


def verify_on_images(
    model: InferenceModel, extractor: ImageExtractor, function: ExportedFunction, tolerance: float
) -> None:
    """Also compare each member's output, since saturated probabilities would hide a wrong network."""
    batches = make_image_batches(np.random.default_rng(_SEED))
    outputs = zip(*(function([batch.astype(np.float32)]) for batch in batches), strict=True)
    y_pred, *member_outputs = map(np.concatenate, outputs)
    images = [image for batch in batches for image in batch]
    inputs = _use_float32_networks(extractor).embed_images(images, model.record.layout)
    for name, actual, expected in zip(extractor.names, member_outputs, inputs.values, strict=True):
        expected = expected.reshape(len(expected), -1)
        magnitude = 1.0 if model.record.trained and model.record.layout.is_classification else np.abs(expected).max()
        _compare_arrays(f"the output of the member {name!r}", actual, expected, tolerance * magnitude, 0)
    _compare_predictions(y_pred, model.predict_inputs(inputs), model.record.layout, tolerance)


def _use_float32_networks(extractor: ImageExtractor) -> ImageExtractor:
    """`mixed_precision` is an approximation for speed, which an exported model does not make."""
    if not any(member.backbone.mixed_precision for member in extractor.members):
        return extractor
    members = [
        replace(member, backbone=member.backbone.model_copy(update={"mixed_precision": False}))
        for member in extractor.members
    ]
    return ImageExtractor(members, pixel_format=extractor.pixel_format)


def _compare_predictions(actual: Array, y_pred: Array, layout: Layout, tolerance: float) -> None:
    """`tolerance` is absolute for probabilities, and otherwise relative to the values' standard deviation."""
    expected = to_input_shape(y_pred, layout)
    scale = 1.0 if layout.is_classification else np.maximum(expected.std(axis=0), _estimate_label_std(layout))
    limits = tolerance * scale + _FLOAT32_TOLERANCE * np.abs(expected)
    _compare_arrays("the output", actual, expected, limits, MAX_MISMATCHED_ROWS)


def _estimate_label_std(layout: Layout) -> float:
    low, high = layout.spread or (0.0, 0.0)
    return (high - low) / _SPREAD_TO_STD_RATIO


def _compare_arrays(subject: str, actual: Array, expected: Array, limits: Array | float, allowed_rows: int) -> None:
    prefix = f"The exported model disagrees with `predict`, so nothing was written: {subject}"
    if actual.shape != expected.shape:
        raise InputError(f"{prefix} has the shape {actual.shape}, expected {expected.shape}.")
    errors = np.abs(actual - expected)
    is_mismatch = ~(errors <= limits)
    if (row_count := is_mismatch.reshape(len(actual), -1).any(axis=1).sum()) > allowed_rows:
        raise InputError(
            f"{prefix} differs by up to {errors[is_mismatch].max():.2g} in {row_count} of {len(actual)} test rows. "
            "Possible causes are a custom head, view or backbone, and tied neighbors in a `knn` head."
        )
