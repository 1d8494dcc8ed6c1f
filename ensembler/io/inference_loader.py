"""Loads the members' inputs for unlabeled rows. An `InferenceReader` supplies what differs for embeddings."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ensembler.data.layout import Layout
from ensembler.errors import InputError
from ensembler.io.alignment.id_columns import find_named_key
from ensembler.io.dataset import InferenceInputs
from ensembler.io.discovery.pairing import TestFileEntry, TestFilePairing
from ensembler.io.formats.table import Table
from ensembler.io.inference_inputs import MemberInput, align_members, make_prediction_input, open_members
from ensembler.io.memory_loader import as_path_list, is_frame, to_named_candidates, to_table_or_array
from ensembler.io.tabular.candidate_columns import ModelColumns, extract_models
from ensembler.utils.messages import format_list, pluralize

if TYPE_CHECKING:
    from ensembler.io.tabular.submission_template import SubmissionTemplate


def load_optional_template(path: str | None, layout: Layout) -> SubmissionTemplate | None:
    if path is None:
        return None
    from ensembler.io.formats.file_reader import FileReader
    from ensembler.io.tabular.submission_template import read_submission_template

    return read_submission_template(Path(path), layout, FileReader())


class InferenceReader(ABC):
    """Reads the members' predictions or embeddings."""

    def __init__(self, layout: Layout, members: Sequence[str], template_path: str | None) -> None:
        self.layout, self.members = layout, members
        self.template = load_optional_template(template_path, layout)

    @abstractmethod
    def read_files(self, locations: list[str], excluded_paths: list[Path]) -> InferenceInputs: ...

    @abstractmethod
    def match_inputs(self, data: Any) -> dict[str, Any]:
        """Split in-memory `data` into an input for each member. A frame in the first entry sets the row order."""

    @abstractmethod
    def open_input(self, value: Any, name: str, origin: str) -> list[MemberInput]: ...


def load_inference_inputs(data: Any, reader: InferenceReader) -> InferenceInputs:
    """`data` is paths, a dict, a list, an array or a frame, with the whole pool or only the members."""
    members, template = reader.members, reader.template
    if locations := as_path_list(data):
        return reader.read_files(locations, [Path(template.table.origin)] if template else [])
    values = reader.match_inputs(data)

    def open_member(name: str) -> list[MemberInput]:
        return reader.open_input(values[name], name, f"{'member' if name in members else 'candidate'} {name!r}")

    first = next(iter(values))
    names = dict.fromkeys([first, *members] if is_frame(values[first]) else members)
    return align_members(open_members(names, open_member), members, reader.layout, template)


def match_members_by_name(inputs: dict[str, Any], layout: Layout, members: Sequence[str]) -> dict[str, Any]:
    if all(name in inputs for name in members):
        return inputs
    keys = list(inputs)
    pairing = TestFilePairing([TestFileEntry(repr(key), tuple(key.split("/"))) for key in keys], layout)
    if missing := [name for name in members if name not in inputs and len(pairing.get_matches(name)) != 1]:
        raise InputError(f"The members {format_list(missing)} are not among those given: {format_list(keys)}.")
    return {name: inputs[name if name in inputs else keys[pairing.get_matches(name)[0]]] for name in members}


def match_members_by_position(
    data: Any, is_single_input: bool, layout: Layout, members: Sequence[str]
) -> dict[str, Any]:
    inputs = [data] if is_single_input else list(to_named_candidates(data).values())
    for names in (layout.candidates, members):
        if len(inputs) == len(names):
            return dict(zip(names, inputs, strict=True))
    raise InputError(
        f"Expected the whole pool of {pluralize(len(layout.candidates), 'candidate')} or "
        f"the {pluralize(len(members), 'member')} ({format_list(members)}), but got {len(inputs):,}."
    )


class _PredictionInferenceReader(InferenceReader):
    def read_files(self, locations: list[str], excluded_paths: list[Path]) -> InferenceInputs:
        from ensembler.io.discovery.file_selection import select_inference_files
        from ensembler.io.discovery.paths import expand_locations
        from ensembler.io.formats.file_reader import FileReader
        from ensembler.io.inference_files import InferenceFileReader

        files = expand_locations(locations)
        paths = select_inference_files(files, excluded_paths) or [file.path for file in files]
        return InferenceFileReader(paths, self.layout, self.template, FileReader()).read_members(self.members)

    def _extract_models(self, value: Any, origin: str, wide: bool, has_votes: bool = False) -> list[ModelColumns]:
        data, layout = to_table_or_array(value, origin, new=True), self.layout
        is_long = isinstance(data, Table) and bool(find_named_key(data, layout.model_columns))
        row_shape = () if layout.is_single_output or has_votes else (len(layout.classes),)
        if not isinstance(data, Table) and not wide and data.shape == row_shape:
            data = data[None]
        layout = layout.model_copy(update={"wide": layout.wide if is_long else wide})
        return extract_models(data, origin, layout, self.template.row_source if self.template else None, new=True)

    def match_inputs(self, data: Any) -> dict[str, Any]:
        layout, members, ndim = self.layout, self.members, len(getattr(data, "shape", ()))
        if is_frame(data) and ndim != 1:
            models = self._extract_models(data, "the frame", wide=True)
            return match_members_by_name({model.name: model for model in models}, layout, members)
        if isinstance(data, Mapping):
            inputs = to_named_candidates(data)
            return inputs | match_members_by_name(inputs, layout, members)
        if (
            layout.wide and ndim == 2 and not layout.columns
        ):  # As in training, the array is `(rows, candidates * classes)`.
            models = self._extract_models(data, "the array", wide=True)
            if len(models) == len(layout.candidates) > 1:
                return dict(zip(layout.candidates, models, strict=True))
        is_single_input = len(members) == 1 and ndim == (
            1 if layout.is_single_output or members[0] in layout.votes else 2
        )
        return match_members_by_position(data, is_single_input, layout, members)

    def open_input(self, value: Any, name: str, origin: str) -> list[MemberInput]:
        models = (
            [value]
            if isinstance(value, ModelColumns)
            else self._extract_models(value, origin, False, name in self.layout.votes)
        )
        if len(models) > 1:
            raise InputError(
                f"{origin} holds the models {format_list([model.name for model in models])}, expected one."
            )
        return [make_prediction_input(columns, name, self.layout) for columns in models[0].repeats]


def load_inference_predictions(
    data: Any, layout: Layout, members: Sequence[str], template_path: str | None = None
) -> InferenceInputs:
    return load_inference_inputs(data, _PredictionInferenceReader(layout, members, template_path))
