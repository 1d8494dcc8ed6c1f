"""Consistency checks on the parts of a run. Format 1 has no digests, so only these detect its corruption."""

import math
from collections.abc import Mapping
from typing import TypeVar

import numpy as np

from ensembler.data.pool import Array
from ensembler.probing.probe import FittedHeadEnsemble
from ensembler.results.inference_model import InferenceModel
from ensembler.results.record import EnsembleNode, RunRecord
from ensembler.search.ensemble import Ensemble

K = TypeVar("K")
WEIGHT_TOLERANCE = 1e-6
"""A strategy may compute its weights in float32."""


def find_inconsistency(model: InferenceModel) -> str | None:
    """Describe the first disagreement, if there is one."""
    record, names = model.record, [member.name for member in model.record.members]
    if model.extractor and list(model.extractor.names) != names:
        return f"extractor.json has the members {list(model.extractor.names)}, expected {names}"
    return (
        _find_weight_error(record)
        or _find_postprocessing_error(record)
        or (_find_scaling_error(record, model.heads) if model.heads else None)
    )


def find_head_output_error(model: InferenceModel) -> str | None:
    """Only a head knows the shapes of its parameters, so they are checked by predicting one row."""
    if model.heads is None:
        return None
    layout = model.record.layout
    expected_shape = (1,) if layout.is_single_output else (1, len(layout.classes))
    try:
        shapes = [prediction.shape for prediction in predict_example_row(model.heads)]
    except Exception as error:  # A head raises any type of error for parameters that are not its own.
        return f"the {model.heads.head.name!r} head cannot use heads.npz ({type(error).__name__}: {error})"
    if wrong_shapes := [shape for shape in shapes if shape != expected_shape]:
        return f"heads.npz predicts the shape {wrong_shapes[0]} for one row, expected {expected_shape}"
    return None


def predict_example_row(heads: FittedHeadEnsemble) -> list[Array]:
    """Return each term's prediction for one fixed row of standardized features."""
    rows = [np.linspace(1, -1, len(term.mean), dtype=np.float32)[None] for term in heads.terms]
    return [
        np.asarray(heads.head.predict(term.parameters, row, heads.task))
        for term, row in zip(heads.terms, rows, strict=True)
    ]


def _build_ensemble(node: EnsembleNode) -> Ensemble:
    parts = tuple((_build_ensemble(part) if part.name is None else part.name, part.weight) for part in node.parts)
    return Ensemble(parts, "", is_concatenation=node.joined)


def _are_weights_equal(first: Mapping[K, float], second: Mapping[K, float]) -> bool:
    return all(abs(first.get(key, 0) - second.get(key, 0)) <= WEIGHT_TOLERANCE for key in {*first, *second})


def _find_weight_error(record: RunRecord) -> str | None:
    weights, ensemble = record.predictor.weights, _build_ensemble(record.tree)
    if abs((total := math.fsum(weights.values())) - 1) > WEIGHT_TOLERANCE:
        return f"the weights of `members` sum to {total:.7g}, expected 1"
    if not _are_weights_equal(linear.coefficients if (linear := record.finish.linear) else weights, ensemble.weights):
        return "`members` and `tree` have different names or weights"
    if embeddings := record.embeddings:
        if not _are_weights_equal({term.members: term.weight for term in embeddings.concats}, ensemble.terms):
            return "`embeddings.concats` and `tree` have different members or weights"
        if list(embeddings.widths) != list(weights):
            return f"`embeddings.widths` is for {list(embeddings.widths)}, expected {list(weights)}"
    return None


def _find_postprocessing_error(record: RunRecord) -> str | None:
    finish, column_count = record.finish, 1 if record.layout.is_single_output else len(record.layout.classes)
    if finish.temperature <= 0:
        return f"`finish.temperature` is {finish.temperature}, expected a positive number"
    if len(finish.offsets) not in (0, column_count):
        return f"`finish.offsets` has {len(finish.offsets)} values, expected {column_count}"
    if finish.linear and len(finish.linear.intercept) not in (1, column_count):
        return f"`finish.linear.intercept` has {len(finish.linear.intercept)} values, expected 1 or {column_count}"
    if finish.stacker and len(finish.stacker.inputs.centers) != column_count:
        return f"`finish.stacker` has {len(finish.stacker.inputs.centers)} columns, expected {column_count}"
    read_names = [
        *(finish.linear.coefficients if finish.linear else ()),
        *(finish.stacker.inputs.names if finish.stacker else ()),
    ]
    if unknown_names := [name for name in read_names if name not in record.weights]:
        return f"`finish` reads {unknown_names[0]!r}, which is not in `members`"
    if list(finish.cuts) != sorted(finish.cuts):
        return "`finish.cuts` is not in ascending order"
    for member in record.members if record.space == "rank" else ():
        knots = record.knots.get(member.name, ())
        if len(knots) != column_count or not all(0 < len(values) == len(ranks) for values, ranks in knots):
            return f"`knots` lacks the quantiles of the member {member.name!r}"
    return None


def _find_scaling_error(record: RunRecord, heads: FittedHeadEnsemble) -> str | None:
    assert record.embeddings
    for term in heads.terms:
        expected_shape = (sum(record.embeddings.widths.get(name, 0) for name in term.members),)
        for values in (term.mean, term.scale):
            if values.shape != expected_shape:
                return f"heads.npz standardizes features of shape {values.shape}, expected {expected_shape}"
    return None
