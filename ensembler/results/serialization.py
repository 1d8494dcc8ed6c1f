"""A model as the files of the saved format, for `Result.save` and for pickles."""

from __future__ import annotations

import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import ValidationError

from ensembler.data.component import Component, is_built_in
from ensembler.errors import PluginError
from ensembler.io.dataset import FeatureExtractor, FileWriter, copy_file
from ensembler.io.output_directory import HEADS_FILE
from ensembler.probing.probe import FittedHeadEnsemble, Head
from ensembler.registry import COMPONENT_KINDS, Registry
from ensembler.results.consistency import find_head_output_error, find_inconsistency, predict_example_row
from ensembler.results.inference_model import InferenceModel, load_extractor, read_heads
from ensembler.results.record import RECORD_FORMAT_VERSION, RunRecord
from ensembler.stacking.head_stacker import HeadStacker

RECORD = "result.json"
_RELOAD_TOLERANCE = 1e-5
"""The relative difference allowed between a head's predictions before and after it is saved."""


def serialize_record(record: RunRecord) -> bytes:
    """Return the JSON of `record` in the current format, after checking that it parses again."""
    try:
        content = record.model_copy(update={"format": RECORD_FORMAT_VERSION}).model_dump_json().encode()
        RunRecord.model_validate_json(content)
    except ValueError as error:
        raise PluginError(
            f"The result cannot be saved, because {RECORD} could not be loaded again: {_describe_error(error)}. "
            "A plugin must return finite numbers and JSON values."
        ) from error
    return content


def check_loadable(model: InferenceModel) -> None:
    """Raise `PluginError` if the saved `model` would not load, or would predict differently."""
    cause = find_inconsistency(model)
    if not cause and model.heads and not is_built_in(model.heads.head):
        cause = _find_head_error(model, model.heads)
    if not cause and model.extractor:
        cause = model.extractor.find_serialization_error()
    if cause:
        raise PluginError(f"The result cannot be saved, because it could not be loaded again: {cause}.")


def serialize_model(
    model: InferenceModel, writers: Mapping[str, FileWriter]
) -> tuple[dict[str, bytes], dict[str, Any]]:
    """Return the files that predict, and the user's objects that those files cannot restore.

    A file in `writers` is copied rather than generated again.
    """
    objects: dict[str, Any] = {}
    if (heads := model.heads) and not is_built_in(heads.head):
        # Its class may be unregistered, and its options and parameters need only be picklable.
        objects |= {"head": heads.head, "head_parameters": [term.parameters for term in heads.terms]}
        model = replace(model, heads=replace(heads, terms=tuple(replace(term, parameters={}) for term in heads.terms)))
    if isinstance(stacker := model.record.finish.stacker, HeadStacker) and not is_built_in(stacker.get_head()):
        objects["stacker_head"] = stacker.get_head()
    model_writers = model.get_file_writers()
    if (extractor := model.extractor) and extractor.find_serialization_error():
        objects["extractor"] = extractor
    elif extractor:
        model_writers |= {name: writers.get(name, write) for name, write in extractor.get_file_writers().items()}
        views = _walk_components(tuple(extractor.list_components()))
        objects["view_classes"] = list({type(view): None for view in views if not is_built_in(view)})
    files = {RECORD: serialize_record(model.record)}
    for name, write in model_writers.items():
        write(buffer := BytesIO())
        files[name] = buffer.getvalue()
    return files, objects


def deserialize_model(
    files: Mapping[str, bytes], objects: Mapping[str, Any]
) -> tuple[InferenceModel, dict[str, FileWriter]]:
    """Invert `serialize_model`. Also return writers for the extractor's files."""
    record = RunRecord.model_validate_json(files[RECORD])
    if isinstance(stacker := record.finish.stacker, HeadStacker):
        context = {"registry": Registry.installed()}
        stacker.bind_head(objects.get("stacker_head") or Head.model_validate(stacker.head, context=context))
    if not (record.embeddings or record.trained):
        return InferenceModel(record), {}
    registry, heads = _register_classes(Registry.installed(), objects.get("view_classes", ())), None
    if record.embeddings:
        head = objects.get("head") or Head.model_validate(record.embeddings.head, context={"registry": registry})
        heads = read_heads(record, head, BytesIO(files[HEADS_FILE]))
        if "head_parameters" in objects:
            pairs = zip(heads.terms, objects["head_parameters"], strict=True)
            heads = replace(heads, terms=tuple(replace(term, parameters=parameters) for term, parameters in pairs))
    if not (extractor_files := {name: content for name, content in files.items() if name not in (RECORD, HEADS_FILE)}):
        return InferenceModel(record, heads, objects.get("extractor")), {}
    extractor, writers = _restore_extractor(record, extractor_files, registry)
    return InferenceModel(record, heads, extractor), writers


def _restore_extractor(
    record: RunRecord, files: Mapping[str, bytes], registry: Registry
) -> tuple[FeatureExtractor, dict[str, FileWriter]]:
    """An extractor reads its weights lazily, so they stay in a temporary directory for its lifetime."""
    directory = Path(tempfile.mkdtemp(prefix="ensembler-"))
    remove_directory = partial(shutil.rmtree, directory, ignore_errors=True)
    try:
        for name, content in files.items():
            (directory / name).parent.mkdir(parents=True, exist_ok=True)
            (directory / name).write_bytes(content)
        extractor = load_extractor(record, directory, registry, trust=True)
    except BaseException:
        remove_directory()
        raise
    weakref.finalize(extractor, remove_directory)
    return extractor, {name: partial(copy_file, directory / name) for name in files}


def _walk_components(value: Any) -> Iterator[Component]:
    if isinstance(value, Component):
        yield value
        value = dict(value)
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _walk_components(item)


def _register_classes(registry: Registry, classes: Iterable[type[Component]]) -> Registry:
    for component_class in classes:
        for kind in COMPONENT_KINDS.values():
            if issubclass(component_class, kind):
                registry.components[kind][component_class.name] = component_class
    return registry


def _describe_error(error: Exception) -> str:
    if not isinstance(error, ValidationError):
        return str(error)
    detail = error.errors()[0]
    return f"`{'.'.join(map(str, detail['loc']))}` is {detail['input']!r} ({detail['msg']})"


def _find_head_error(model: InferenceModel, heads: FittedHeadEnsemble) -> str | None:
    """Restore a plugin's head as `load` would, and compare the predictions."""
    name = heads.head.name
    for key, value in (item for term in heads.terms for item in term.parameters.items()):
        if np.asarray(value).dtype.hasobject:
            return f"the parameter {key!r} of the head {name!r} holds Python objects, expected a plain array"
    record = RunRecord.model_validate_json(serialize_record(model.record))
    assert record.embeddings
    registry = _register_classes(Registry(), map(type, _walk_components(heads.head)))
    try:
        head = Head.model_validate(record.embeddings.head, context={"registry": registry})
    except ValueError as error:
        return f"the options of the head {name!r} are invalid when read from JSON: {_describe_error(error)}"
    model.get_file_writers()[HEADS_FILE](buffer := BytesIO())
    restored = read_heads(record, head, BytesIO(buffer.getvalue()))
    if cause := find_head_output_error(InferenceModel(record, restored)):
        return cause
    pairs = zip(predict_example_row(restored), predict_example_row(heads), strict=True)
    if not all(np.allclose(after, before, _RELOAD_TOLERANCE, equal_nan=True) for after, before in pairs):
        return f"the head {name!r} predicts differently when it is restored from its `options()` and parameters"
    return None
