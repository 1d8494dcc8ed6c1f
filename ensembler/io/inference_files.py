"""Reads the test prediction files of the members."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from ensembler.data.layout import Layout
from ensembler.errors import InputError
from ensembler.io.dataset import InferenceInputs
from ensembler.io.discovery.candidate_names import split_path
from ensembler.io.discovery.fold_files import format_group_origin, has_disjoint_ids
from ensembler.io.discovery.pairing import TestFileEntry, TestFilePairing
from ensembler.io.formats.file_reader import FileReader
from ensembler.io.formats.table import Table, concatenate_tables
from ensembler.io.inference_inputs import MemberInput, align_members, make_prediction_input, open_members
from ensembler.io.tabular.candidate_columns import ModelColumns, extract_models
from ensembler.io.tabular.submission_template import SubmissionTemplate
from ensembler.utils.messages import format_list


class InferenceFileReader:
    """Pairs files with members by path and opens them on demand. Wide and long tables are paired by their parts."""

    def __init__(
        self, paths: Sequence[Path], layout: Layout, template: SubmissionTemplate | None, reader: FileReader
    ) -> None:
        self._layout, self._template, self._reader = layout, template, reader
        self._paths = list(paths)
        self._file_pairing = TestFilePairing([TestFileEntry(str(path), split_path(path)) for path in paths], layout)

    def _open_files(self, paths: tuple[Path, ...], layout: Layout) -> list[ModelColumns]:
        """Several `paths` are one member's folds, which predict either the same rows or disjoint ones."""
        template = self._template
        row_count = len(template.table) if template else None
        parts = {str(path): self._reader.read_file(path, verbatim=True, rows=row_count, new=True) for path in paths}
        tables = [part for part in parts.values() if isinstance(part, Table)]
        if len(tables) == len(paths) > 1 and has_disjoint_ids(tables[0], tables[1], layout.id):
            parts = {format_group_origin(paths): concatenate_tables(tables, format_group_origin(paths))}
        reference = template.row_source if template else None
        return [
            model
            for origin, data in parts.items()
            for model in extract_models(data, origin, layout, reference, new=True)
        ]

    def _open_parts(self, path: Path) -> list[ModelColumns]:
        """Without `wide`, a file is wide only if it names several members, and may be no test file at all."""
        layout = self._layout
        if layout.wide:
            return self._open_files((path,), layout)
        with suppress(InputError):
            if len(models := self._open_files((path,), layout)) > 1 or models[0].model_columns:
                return models
        with suppress(InputError):
            return self._open_files((path,), layout.model_copy(update={"wide": True}))
        return []

    @cached_property
    def _parts(self) -> tuple[list[tuple[Path, ModelColumns]], TestFilePairing]:
        models_by_path = [(path, self._open_parts(path)) for path in self._paths]
        entries = [
            TestFileEntry(model.repeats[0].origin, split_path(path), model.name, is_whole_file=len(models) == 1)
            for path, models in models_by_path
            for model in models
        ]
        parts = [(path, model) for path, models in models_by_path for model in models]
        return parts, TestFilePairing(entries, self._layout)

    def _is_paired_by_part(self, name: str) -> bool:
        layout = self._layout
        return layout.wide or (name in layout.table_parts and not self._file_pairing.get_matches(name))

    def get_files(self, name: str) -> tuple[Path, ...]:
        if self._is_paired_by_part(name):
            parts, pairing = self._parts
            return tuple(parts[index][0] for index in pairing.get_matches(name))
        return tuple(self._paths[index] for index in self._file_pairing.get_matches(name))

    def _open_member(self, name: str) -> list[MemberInput]:
        paths = self.get_files(name)
        if self._is_paired_by_part(name) and (paths or self._layout.wide):
            parts, pairing = self._parts
            models = [parts[index][1] for index in pairing.require_matches(name)]
        else:
            self._file_pairing.require_matches(name)
            models = self._open_files(paths, self._layout)
            if len(names := {model.name for model in models if model.model_columns}) > 1:
                raise InputError(f"{paths[0]} holds the models {format_list(sorted(names))}, expected only {name!r}.")
        return [
            make_prediction_input(columns, name, self._layout, paths) for model in models for columns in model.repeats
        ]

    def read_members(self, members: Sequence[str]) -> InferenceInputs:
        return align_members(open_members(members, self._open_member), members, self._layout, self._template)
