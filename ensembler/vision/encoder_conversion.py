"""Converts an encoder to an ONNX graph, checks the graph against the encoder, and caches it."""

from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from ensembler.cache.resumable_array import VisionCache
from ensembler.data.pool import Array
from ensembler.errors import Cancelled, OutputError, RecipeError
from ensembler.io.output_directory import write_file
from ensembler.utils.hashing import hash_bytes, hash_json
from ensembler.utils.messages import summarize_error
from ensembler.vision.encoder import Encoder
from ensembler.vision.encoder_checks import InputSize, load_encoder_function, make_example_batch, measure_difference
from ensembler.vision.onnx_graph import OnnxGraph

CONVERSION_TOLERANCE = 1e-3
"""The largest relative difference between a graph's features and its encoder's."""
_GRAPH_CACHE_VERSION = 1
"""Part of every cache key. Increment it when a change to a built-in encoder alters its graph."""


def load_graph_function(graph: OnnxGraph, size: InputSize) -> Callable[[Any], Array]:
    return graph.load_image_function() if size else graph.load_text_function()


def build_checked_graph(encoder: Encoder, size: InputSize) -> OnnxGraph | None:
    """Return None if the encoder does not implement `to_onnx`. Raise `RecipeError` if its graph is unusable."""
    failure = f"{encoder.get_name_prefix()} cannot be converted to ONNX"
    try:
        if (graph := encoder.to_onnx(size)) is None:
            return None
        batch = make_example_batch(size)
        expected, actual = load_encoder_function(encoder, size), load_graph_function(graph, size)
        # Tracing can record a shape as a constant, which only a batch of another shape reveals.
        difference = max(measure_difference(actual(rows), expected(rows)) for rows in (batch, batch[:1]))
    except Cancelled:
        raise
    except Exception as error:  # Exporters and runtimes raise many exception types.
        raise RecipeError(f"{failure}: {summarize_error(error.__cause__ or error)}.") from error
    if difference > CONVERSION_TOLERANCE:
        raise RecipeError(f"{failure}: the graph's features differ by {difference:.2g}, relative to the largest.")
    return graph


def _read_cached_graph(path: Path) -> OnnxGraph | None:
    with suppress(OSError, safetensors.SafetensorError), safetensors.safe_open(path, "np") as file:
        model, metadata = file.get_tensor("model").tobytes(), file.metadata()
        if hash_bytes(model) == metadata["digest"]:
            return OnnxGraph(model, metadata["tokenizer"] or None, metadata["prompt"])
    return None


def _write_cached_graph(path: Path, graph: OnnxGraph) -> None:
    metadata = {"digest": hash_bytes(graph.model), "tokenizer": graph.tokenizer or "", "prompt": graph.prompt}
    content = safetensors.numpy.save({"model": np.frombuffer(graph.model, np.uint8)}, metadata)
    with suppress(OutputError):
        write_file(path, lambda file: file.write(content))


def get_checked_graph(encoder: Encoder, size: InputSize) -> OnnxGraph | None:
    """Like `build_checked_graph`, but cached on disk, since a conversion from PyTorch takes seconds."""
    cache = VisionCache("models")
    path = cache.reserve_path(hash_json("onnx", _GRAPH_CACHE_VERSION, encoder.fingerprint(), size), ".safetensors")
    if graph := _read_cached_graph(path):
        return graph
    if graph := build_checked_graph(encoder, size):
        cache.evict_entries(len(graph.model))
        _write_cached_graph(path, graph)
    return graph
