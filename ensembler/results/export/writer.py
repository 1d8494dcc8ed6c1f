"""Writes an exported model, after checking it against `predict`."""

from collections.abc import Iterable
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from ensembler.errors import EnsemblerError, InputError, OutputError, RecipeError
from ensembler.io.output_directory import check_output_file, write_file
from ensembler.results.export.signature import get_image_extractor
from ensembler.results.export.verification import verify_on_images, verify_on_member_inputs
from ensembler.results.inference_model import InferenceModel
from ensembler.runtime.progress import log
from ensembler.utils.extras import require_extra
from ensembler.utils.messages import format_list, summarize_error


def export_model(
    model: InferenceModel, classes: tuple[str, ...], path: Path, overwrite: bool, protected_paths: Iterable[Path]
) -> None:
    """See `Result.export`."""
    file_format = _import_format(model, path)
    check_output_file(path, overwrite, protected_paths)
    _check_views(model)
    try:
        content = _serialize_verified(model, file_format, _build_metadata(model, classes))
    except EnsemblerError:
        raise
    except Exception as error:  # A user's layers, Keras and ONNX Runtime raise many exception types.
        raise InputError(f"The model cannot be exported as {path.suffix}: {summarize_error(error)}.") from error
    write_file(path, lambda file: file.write(content))
    _log_input_conventions(model)


def _import_format(model: InferenceModel, path: Path) -> ModuleType:
    if path.suffix == ".onnx":
        require_extra(("onnx", "onnxruntime"), "onnx", "ONNX export")
        return import_module("ensembler.results.export.onnx_file")
    if path.suffix != ".keras":
        raise OutputError(f"{path}: expected a name that ends in .keras or .onnx, which selects the format.")
    if not (model.heads or model.record.trained):
        raise InputError(f"{path}: .keras suits runs on embeddings or images; this one blends predictions. Use .onnx.")
    return import_module("ensembler.results.export.keras_file")


def _check_views(model: InferenceModel) -> None:
    for member in extractor.members if (extractor := get_image_extractor(model)) else ():
        if view := next((view for view in member.changes if not view.portable), None):
            raise RecipeError(
                f"{member.name} cannot be exported, because its view {view.name!r} is not written in keras.ops. "
                "Implement its `apply` with keras.ops, and set `portable = True`."
            )


def _build_metadata(model: InferenceModel, classes: tuple[str, ...]) -> dict[str, Any]:
    record = model.record
    input_kind = "images" if get_image_extractor(model) else "embeddings" if model.heads else "predictions"
    return {"task": record.layout.task, "classes": classes, "members": list(record.weights), "inputs": input_kind}


def _serialize_verified(model: InferenceModel, file_format: ModuleType, metadata: dict[str, Any]) -> bytes:
    """A model of images is also checked without its networks, on many more rows and to a tighter tolerance."""
    from_members = replace(model, extractor=None)
    content = file_format.serialize_model(from_members, metadata)
    verify_on_member_inputs(from_members, file_format.load_function(content, ()), file_format.TOLERANCE)
    if extractor := get_image_extractor(model):
        content = file_format.serialize_model(model, metadata)
        verify_on_images(
            model, extractor, file_format.load_function(content, extractor.names), file_format.IMAGE_TOLERANCE
        )
    return content


def _log_input_conventions(model: InferenceModel) -> None:
    """Warn wherever the file's inputs differ from those of `predict`."""
    if get_image_extractor(model):
        return
    layout, members = model.record.layout, list(model.record.weights)
    conventions = {
        "embeddings (from `Result.compute_embeddings`), not the table's columns,": members if model.extractor else (),
        "indicators (1 for the predicted class, else 0), not class labels,": layout.votes,
        f"columns in the order {format_list(layout.order)}": layout.column_orders,
        "float32, which rounds the features that are far from zero,": layout.feature_offsets,
    }
    for convention, names in conventions.items():
        if affected := [name for name in members if name in names]:
            log.warning("The exported model takes %s for %s.", convention, format_list(affected))
