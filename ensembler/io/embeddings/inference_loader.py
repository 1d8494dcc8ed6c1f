"""Loads the members' embeddings for unlabeled rows, from paths, a dict, a list, an array or a frame."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ensembler.data.layout import Layout
from ensembler.data.pool import Array
from ensembler.errors import InputError
from ensembler.io.dataset import InferenceInputs
from ensembler.io.discovery.candidate_names import split_path
from ensembler.io.discovery.pairing import TestFileEntry, TestFilePairing
from ensembler.io.embeddings.matrices import FeatureMatrix, require_single_matrix
from ensembler.io.embeddings.reader import EmbeddingReader, find_id_files
from ensembler.io.inference_inputs import MemberInput, align_members, open_members
from ensembler.io.inference_loader import (
    InferenceReader,
    load_inference_inputs,
    match_members_by_name,
    match_members_by_position,
)
from ensembler.io.input_errors import collect_input_errors
from ensembler.io.memory_loader import is_frame, to_named_candidates
from ensembler.utils.messages import format_list

if TYPE_CHECKING:
    from ensembler.io.tabular.submission_template import SubmissionTemplate


def _make_inference_reader(layout: Layout, template: SubmissionTemplate | None) -> EmbeddingReader:
    return EmbeddingReader(layout, template.row_source if template else None, is_inference=True)


def _read_member_features(matrix: FeatureMatrix, name: str, layout: Layout, width: int) -> Array:
    matrix = matrix.match_features(layout.features.get(name, ()), width)
    if matrix.values.shape[1] != width:
        raise InputError(
            f"{matrix.origin} has the width {matrix.values.shape[1]:,}, but {name!r} had {width:,} in training."
        )
    return matrix.to_float32(layout.feature_offsets.get(name, {}))


def _make_embedding_input(matrix: FeatureMatrix, name: str, layout: Layout, widths: Mapping[str, int]) -> MemberInput:
    files = [matrix.file] if matrix.file else []
    return MemberInput(
        matrix.row_source,
        lambda: _read_member_features(matrix, name, layout, widths[name]),
        [*files, *find_id_files(files)],
    )


def _pair_member_entries(
    entries: Sequence[TestFileEntry], layout: Layout, members: Sequence[str]
) -> dict[str, list[int]]:
    pairing = TestFilePairing(entries, layout)
    if len(entries) == len(members) == 1 and not any(map(pairing.get_matches, layout.candidates)):
        return {members[0]: [0]}
    return {name: pairing.get_matches(name) for name in members}


def load_test_embedding_files(
    paths: Sequence[Path], layout: Layout, widths: Mapping[str, int], template: SubmissionTemplate | None
) -> InferenceInputs:
    """Files are paired with the members by name. One that is named for another candidate is not opened."""
    file_pairing = TestFilePairing([TestFileEntry(str(path), split_path(path)) for path in paths], layout)
    non_member_indices = {
        index for name in layout.candidates if name not in widths for index in file_pairing.get_matches(name)
    }
    reader = _make_inference_reader(layout, template)
    entries: list[TestFileEntry] = []
    all_matrices: list[FeatureMatrix] = []
    read_errors: list[str] = []
    for path in (path for index, path in enumerate(paths) if index not in non_member_indices):
        with collect_input_errors(read_errors):
            file_matrices = reader.read_matrices(path, str(path))
            all_matrices += file_matrices
            entries += [
                TestFileEntry(matrix.origin, split_path(path), matrix.part, len(file_matrices) == 1)
                for matrix in file_matrices
            ]
    members = list(widths)
    indices_by_member = _pair_member_entries(entries, layout, members)

    def open_member(name: str) -> list[MemberInput]:
        matrices = [all_matrices[index] for index in indices_by_member[name]]
        if len(matrices) > 1:
            raise InputError(
                f"The member {name!r} could be any of {format_list([matrix.origin for matrix in matrices])}."
            )
        if not matrices:
            names = format_list([path.name for path in paths])
            raise InputError(f"The member {name!r} has no usable embeddings among {names}. They are paired by name.")
        return [_make_embedding_input(matrices[0], name, layout, widths)]

    return align_members(open_members(members, open_member, read_errors), members, layout, template)


class _EmbeddingInferenceReader(InferenceReader):
    def __init__(self, layout: Layout, widths: Mapping[str, int], template_path: str | None) -> None:
        super().__init__(layout, list(widths), template_path)
        self._widths, self._reader = widths, _make_inference_reader(layout, self.template)

    def read_files(self, locations: list[str], excluded_paths: list[Path]) -> InferenceInputs:
        from ensembler.io.embeddings.file_selection import select_inference_embeddings

        paths = select_inference_embeddings(locations, excluded_paths)
        return load_test_embedding_files(paths, self.layout, self._widths, self.template)

    def match_inputs(self, data: Any) -> dict[str, Any]:
        if isinstance(data, Mapping):
            return match_members_by_name(to_named_candidates(data), self.layout, self.members)
        is_single_input = is_frame(data) or len(getattr(data, "shape", (0, 0, 0))) < 3
        return match_members_by_position(data, is_single_input, self.layout, self.members)

    def open_input(self, value: Any, name: str, origin: str) -> list[MemberInput]:
        is_single_row = not is_frame(value) and getattr(value, "shape", None) == (self._widths.get(name),)
        matrix = require_single_matrix(self._reader.read_matrices([value] if is_single_row else value, origin), origin)
        return [_make_embedding_input(matrix, name, self.layout, self._widths)]


def load_inference_embeddings(
    data: Any, layout: Layout, widths: Mapping[str, int], template_path: str | None = None
) -> InferenceInputs:
    """Return the embeddings of the members in `widths`, in its order."""
    return load_inference_inputs(data, _EmbeddingInferenceReader(layout, widths, template_path))
