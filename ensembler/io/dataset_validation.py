"""Validates a source's dataset before the search, so that a run cannot fail only when it is saved."""

from dataclasses import replace

import numpy as np

from ensembler.data.layout import LabelType, Layout
from ensembler.errors import InputError, PluginError
from ensembler.io.dataset import Dataset
from ensembler.io.tabular.label_encoding import parse_number
from ensembler.utils.messages import escape_unprintable


def validate_dataset(dataset: Dataset) -> Dataset:
    """Return `dataset` with the unset fields of its layout filled in from its pool and labels."""
    labels, layout, names = dataset.labels, dataset.layout, dataset.pool.names
    for name in (*names, *layout.candidates):
        if name.encode(errors="replace").decode() != name:
            raise InputError(f"The name of the candidate {escape_unprintable(name)} is not valid UTF-8. Rename it.")
    if labels.task in ("binary", "multiclass"):
        has_classes = len(labels.classes) == 2 if labels.task == "binary" else len(labels.classes) > 1
        if not (
            has_classes
            and labels.y.dtype.kind in "iu"
            and 0 <= np.min(labels.y) <= np.max(labels.y) < len(labels.classes)
        ):
            raise PluginError(
                "A source's `Labels` must name their `classes`, and `y` must hold zero-based class indices."
            )
    elif labels.y.ndim == 2 and len(labels.classes) != labels.y.shape[1]:
        raise PluginError("A source's `Labels` must name the columns of `y` in `classes`.")
    defaults = {"candidates": names, "classes": labels.classes, "order": layout.classes or labels.classes}
    updates: dict[str, object] = {key: value for key, value in defaults.items() if not getattr(layout, key)}
    if "classes" in updates and labels.y.ndim == 1 and labels.classes and "label_type" not in layout.model_fields_set:
        updates["label_type"] = "str"
    layout = layout.model_copy(update=updates)
    if (layout.task, layout.classes) != (labels.task, labels.classes) or sorted(layout.order) != sorted(layout.classes):
        raise PluginError(
            f"A source's `Layout` has task={layout.task!r}, classes={layout.classes} and order={layout.order}, "
            f"expected those of its `Labels`: task={labels.task!r} and classes={labels.classes}."
        )
    if labels.task in ("binary", "multiclass"):
        layout = layout.model_copy(update={"label_type": _resolve_label_type(layout)})
    notes = tuple(note.encode(errors="backslashreplace").decode() for note in dataset.notes)
    return replace(dataset, layout=layout, notes=notes)


def _resolve_label_type(layout: Layout) -> LabelType:
    """Return a `label_type` in which every class has a distinct value, as `predict_labels` needs."""
    is_valid = _can_convert_classes(layout.classes, layout.label_type)
    if "label_type" not in layout.model_fields_set:
        return layout.label_type if is_valid else "str"
    if not is_valid:
        raise PluginError(
            f"A source's `Layout` has label_type={layout.label_type!r}, but its classes {layout.classes} are not "
            "distinct values of that type. Set label_type='str'."
        )
    return layout.label_type


def _can_convert_classes(classes: tuple[str, ...], label_type: LabelType) -> bool:
    if label_type == "str":
        return True
    if label_type == "int":
        return all(name.removeprefix("-").isdecimal() for name in classes) and len({*map(int, classes)}) == len(classes)
    numbers = {number for name in classes if (number := parse_number(name)) is not None and not np.isnan(number)}
    return len(numbers) == len(classes) and (label_type == "float" or numbers <= {0, 1})
