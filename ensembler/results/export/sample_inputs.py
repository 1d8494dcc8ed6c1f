"""Synthetic inputs for checking an exported model. A saved run does not hold its training inputs."""

import numpy as np
from PIL import Image

from ensembler.data.pool import Array
from ensembler.io.embeddings.centering import expand_offsets
from ensembler.probing.probe import FittedHeadEnsemble
from ensembler.results.export.signature import get_prediction_shape
from ensembler.results.inference_model import InferenceModel
from ensembler.results.record import RunRecord
from ensembler.scoring.transforms import from_logits, to_logits
from ensembler.stacking.links import invert_link

ROW_COUNT = 256
IMAGE_SHAPES = ((3, 270, 361), (2, 331, 150))
"""The count, height and width of each batch: landscape, and portrait with one side below the usual input size."""
_NOISE_GRID_SIZES = (2, 5, 17, 65)
_LOGIT_SCALE = 3.0
_MIN_LOG10_AMPLITUDE = -2.0


def make_image_batches(rng: np.random.Generator) -> list[Array]:
    """Return uint8 batches of noise with detail at several scales, as photographs have."""

    def make_channel(height: int, width: int) -> Array:
        grids = (Image.fromarray(rng.standard_normal((size, size), np.float32)) for size in _NOISE_GRID_SIZES)
        noise = np.mean([np.asarray(grid.resize((width, height))) for grid in grids], axis=0)
        return np.clip(255 * (0.5 + 0.5 * noise), 0, 255).astype(np.uint8)

    return [
        np.stack([np.dstack([make_channel(height, width) for _ in range(3)]) for _ in range(count)])
        for count, height, width in IMAGE_SHAPES
    ]


def make_member_inputs(model: InferenceModel, rng: np.random.Generator) -> dict[str, Array]:
    """Return float32 embeddings or predictions for each member, in the order of `weights` and the range of training."""
    record = model.record
    inputs = _make_embeddings(record, model.heads, rng) if model.heads else _make_predictions(record, rng)
    return {name: inputs[name].astype(np.float32) for name in record.weights}


def _make_noise(rng: np.random.Generator, column_count: int) -> Array:
    """The rows' amplitudes vary, so that some rows are near a decision boundary and others far from it."""
    amplitudes = np.logspace(_MIN_LOG10_AMPLITUDE, 0, ROW_COUNT)[:, None]
    return amplitudes * rng.standard_normal((ROW_COUNT, column_count))


def _make_embeddings(record: RunRecord, heads: FittedHeadEnsemble, rng: np.random.Generator) -> dict[str, Array]:
    assert record.embeddings
    embeddings, widths = {}, record.embeddings.widths
    for term in heads.terms:
        x = term.mean + _make_noise(rng, len(term.mean)) / np.where(term.scale == 0, 1, term.scale)
        blocks = np.split(x, np.cumsum([widths[name] for name in term.members[:-1]], dtype=int), axis=1)
        for name, block in zip(term.members, blocks, strict=True):
            embeddings[name] = block + expand_offsets(record.layout.feature_offsets.get(name, {}), widths[name])
    return embeddings


def _make_predictions(record: RunRecord, rng: np.random.Generator) -> dict[str, Array]:
    """The members share a signal, and differ by noise. Each one that may leave rows unpredicted does so."""
    layout = record.layout
    signal = rng.standard_normal((ROW_COUNT, 1 if layout.is_single_output else len(layout.classes)))
    predictions = {}
    for index, name in enumerate(record.weights):
        y_pred = _to_predictions(record, name, signal + _make_noise(rng, signal.shape[1]))
        predictions[name] = _to_input_form(record, name, y_pred)
        if name in layout.partial and len(record.weights) > 1:
            predictions[name][index :: 2 * len(record.weights)] = np.nan
    return predictions


def _to_predictions(record: RunRecord, name: str, z_scores: Array) -> Array:
    layout, stacker = record.layout, record.finish.stacker
    if record.space == "rank" and layout.reads == "scores":  # Scores may have any range.
        columns = zip(from_logits(z_scores, "binary").T, record.knots[name], strict=True)
        return np.column_stack([np.interp(column, ranks, values) for column, (values, ranks) in columns])
    if layout.is_classification:
        return from_logits(_LOGIT_SCALE * z_scores, layout.task)
    if stacker and record.space != "rank":
        return invert_link(stacker.inputs.centers + z_scores * stacker.inputs.scales, stacker.inputs.link)
    low, high = layout.spread or (0.0, 1.0)
    return (low + high) / 2 + z_scores * (high - low) / 2


def _to_input_form(record: RunRecord, name: str, y_pred: Array) -> Array:
    """Invert the conversions that `predict` applies to the member's predictions."""
    layout = record.layout
    if name in layout.log1p:
        y_pred = np.log1p(np.abs(y_pred))
    if layout.task == "binary" and layout.two_columns:
        y_pred = np.hstack([y_pred if label == layout.classes[1] else 1 - y_pred for label in layout.order])
    if name in layout.logits:
        is_distribution = y_pred.shape[1] > 1 and layout.task != "multilabel"
        y_pred = to_logits(y_pred, "multiclass" if is_distribution else "binary")
    return y_pred.reshape(len(y_pred), *get_prediction_shape(layout)) / layout.scale
