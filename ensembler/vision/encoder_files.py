"""Saves an encoder as one ZIP archive, and restores it.

The archive holds a record and the encoder's ONNX graph. An encoder without a graph is stored as its options, which
need its plugin, and as a pickle, which needs `trust`.
"""

import pickle
from collections.abc import Callable
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import Any, cast
from zipfile import BadZipFile, ZipFile, ZipInfo

import numpy as np
from pydantic import JsonValue, ValidationError

from ensembler.data.options import Options
from ensembler.data.pool import Array
from ensembler.errors import InputError, RecipeError
from ensembler.runtime.progress import log
from ensembler.utils import hashing
from ensembler.utils.messages import summarize_error
from ensembler.vision.base import Backbone, Modality
from ensembler.vision.encoder import Encoder
from ensembler.vision.encoder_checks import InputSize, load_encoder_function, make_example_batch, measure_difference
from ensembler.vision.encoder_conversion import CONVERSION_TOLERANCE, get_checked_graph, load_graph_function
from ensembler.vision.onnx_graph import ImageFunction, OnnxGraph, TextFunction

_RECORD_FILE, _GRAPH_FILE, _TOKENIZER_FILE = "encoder.json", "model.onnx", "tokenizer.json"
_PICKLE_FILE = "encoder.pkl"
_RESTORE_TOLERANCE = 1e-2
"""The largest relative change in the features of an encoder without a graph, which may run on another device."""


class _EncoderRecord(Options):
    name: str
    size: InputSize
    digests: dict[str, str]
    """The digest of each other file in the archive."""
    prompt: str = ""
    options: JsonValue = None
    example_features: tuple[tuple[float, ...], ...] | None = None
    """Without a graph, the features of the example batch, which detect a change to the model."""


class SavedEncoder(Encoder):
    """An encoder that reads its graph from a run's archive on first use, or else wraps the restored `original`."""

    name = "saved"

    file: Path
    digest: str
    record: _EncoderRecord
    original: Any = None

    def get_modality(self) -> Modality:
        return "image" if self.record.size else "text"

    def get_name_prefix(self) -> str:
        return self.record.name

    def fingerprint(self) -> str:
        return hashing.hash_json(self.digest, self.original and self.original.fingerprint())

    def read_file(self, name: str) -> bytes:
        """The archive's checksums and its unchanged record verify the content, faster than another digest."""
        with suppress(OSError, BadZipFile, KeyError, ValueError), ZipFile(self.file) as archive:
            if _EncoderRecord.model_validate_json(archive.read(_RECORD_FILE)) == self.record:
                return archive.read(name)
        raise InputError(f"{self.file} was moved or replaced after the run was loaded. Load the run again.")

    def to_onnx(self, size: InputSize = None) -> OnnxGraph | None:
        if _GRAPH_FILE not in self.record.digests:
            return None
        tokenizer = None if self.record.size else self.read_file(_TOKENIZER_FILE).decode()
        return OnnxGraph(self.read_file(_GRAPH_FILE), tokenizer, self.record.prompt)

    def load_image_function(self, height: int, width: int) -> ImageFunction:
        return self._load_function()

    def load_text_function(self) -> TextFunction:
        return self._load_function()

    def _load_function(self) -> Callable[[Any], Array]:
        size, expected = self.record.size, self.record.example_features
        if graph := self.to_onnx():
            return load_graph_function(graph, size)
        if self.original is None:
            raise InputError(
                f"{self.record.name} could not be saved with this run, so the run predicts only from embeddings."
            )
        function = load_encoder_function(self.original, size)
        if expected and measure_difference(function(make_example_batch(size)), np.array(expected)) > _RESTORE_TOLERANCE:
            raise InputError(
                f"{self.record.name} returns other features than when {self.file} was saved. Restore the model, code "
                "and files that it had then, or repeat the run."
            )
        return function


def convert_encoder(encoder: Encoder, size: InputSize = None) -> OnnxGraph:
    """Return the ONNX graph of `encoder` for images of `size`, or for text, after comparing their features.

    Raises:
        RecipeError: If the encoder has no graph, the conversion fails, or the features differ.
    """
    if graph := encoder.to_onnx() if isinstance(encoder, SavedEncoder) else get_checked_graph(encoder, size):
        return graph
    raise RecipeError(
        f"{encoder.get_name_prefix()} has no ONNX graph. Use an `hf:` or `.onnx` backbone, or an `Encoder` that "
        "implements `to_onnx`."
    )


def serialize_encoder(encoder: Encoder, size: InputSize = None) -> bytes:
    """Return the archive of `encoder` for images of `size`, or for text. A failed conversion is only a warning."""
    if isinstance(encoder, SavedEncoder):
        return _build_archive(encoder.record, {name: encoder.read_file(name) for name in encoder.record.digests})
    try:
        graph = get_checked_graph(encoder, size)
    except RecipeError as error:
        log.warning("%s The saved run refers to the original model instead, and needs it to predict.", error)
        graph = None
    fields: dict[str, Any]
    if graph:
        files = {_GRAPH_FILE: graph.model, **({_TOKENIZER_FILE: graph.tokenizer.encode()} if graph.tokenizer else {})}
        fields = {"prompt": graph.prompt}
    else:
        files = _pickle_encoder(encoder)
        fields = {"options": _dump_options(encoder), "example_features": _compute_example_features(encoder, size)}
    digests = {name: hashing.hash_bytes(content) for name, content in files.items()}
    return _build_archive(_EncoderRecord(name=encoder.get_name_prefix(), size=size, digests=digests, **fields), files)


def _build_archive(record: _EncoderRecord, files: dict[str, bytes]) -> bytes:
    with ZipFile(buffer := BytesIO(), "w") as archive:
        for name, content in {_RECORD_FILE: record.model_dump_json().encode(), **files}.items():
            archive.writestr(ZipInfo(name), content)  # A `ZipInfo` has a constant timestamp.
    return buffer.getvalue()


def _pickle_encoder(encoder: Encoder) -> dict[str, bytes]:
    import cloudpickle

    try:
        return {_PICKLE_FILE: cloudpickle.dumps(encoder)}
    except Exception as error:  # Pickling calls arbitrary `__reduce__` methods.
        log.warning(
            "%s cannot be pickled (%s), so the saved run may predict only from embeddings.",
            encoder.get_name_prefix(),
            summarize_error(error),
        )
        return {}


def _dump_options(encoder: Encoder) -> JsonValue:
    with suppress(ValueError):
        return None if encoder.runs_code else {**encoder.model_dump(mode="json"), "views": []}
    return None


def _compute_example_features(encoder: Encoder, size: InputSize) -> list[list[float]] | None:
    """Return None if the encoder rejects the example batch, or if its features are random or not finite."""
    with suppress(Exception):
        function, batch = load_encoder_function(encoder, size), make_example_batch(size)
        if measure_difference(features := function(batch), function(batch)) <= CONVERSION_TOLERANCE:
            return np.asarray(features, np.float64).tolist()
    return None


def load_encoder(path: Path, digest: str, registry: object, trust: bool = False) -> Encoder:
    """Restore the archive at `path`, whose content must have the `hash_bytes` digest `digest`."""
    hashing.verify_saved_file(path, digest)
    try:
        with ZipFile(path) as archive:
            record = _EncoderRecord.model_validate_json(archive.read(_RECORD_FILE))
    except (BadZipFile, KeyError, ValueError) as error:
        raise InputError(f"{path} is not a saved encoder: {summarize_error(error)}.") from None
    saved = SavedEncoder(file=path.absolute(), digest=digest, record=record)
    if _GRAPH_FILE in record.digests:
        return saved
    return saved.model_copy(update={"original": _restore_original(saved, registry, trust)})


def _restore_original(saved: SavedEncoder, registry: object, trust: bool) -> Encoder | None:
    record, cause = saved.record, ""
    if record.options:
        try:
            encoder = Backbone.model_validate(record.options, context={"registry": registry})
            if isinstance(encoder, Encoder) and (trust or not encoder.runs_code):
                return encoder
        except ValidationError as error:
            message = error.errors()[0]["msg"].removeprefix("Value error, ")
            cause = f" Its options cannot be used instead: {message} If a file defines it, pass that with --plugin."
    if _PICKLE_FILE not in record.digests:
        return None
    if not trust:
        raise InputError(
            f"{saved.file} holds {record.name} as a pickle, which can execute arbitrary code. If you trust its source, "
            f"pass --trust (trust=True in Python).{cause}"
        )
    try:
        return cast(Encoder, pickle.loads(saved.read_file(_PICKLE_FILE)))
    except Exception as error:  # Unpickling imports modules and calls arbitrary constructors.
        raise InputError(f"{saved.file}: {record.name} cannot be unpickled: {summarize_error(error)}.") from error
