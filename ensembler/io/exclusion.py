"""The `exclude` option: globs of the names or paths of candidates to leave out."""

import os
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TypeVar

from ensembler.data.options import format_option
from ensembler.errors import InputError
from ensembler.io.dataset import CandidateInfo, LoadedCandidate
from ensembler.utils.messages import format_list

CandidateT = TypeVar("CandidateT", bound=LoadedCandidate)
_MAX_LISTED_CANDIDATES = 100


class Exclusion:
    """A glob matches a candidate's name, or the end of the path of its file or of one of its own directories."""

    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = patterns
        self._excluded_names: list[str] = []

    def _is_match(self, pattern: str, candidate: CandidateInfo, root_length: int) -> bool:
        if pattern == candidate.name or fnmatchcase(candidate.name, pattern):
            return True
        paths = (path for file in candidate.files for path in (file, *file.parents) if len(path.parts) > root_length)
        absolute_pattern = Path(os.path.abspath(pattern))  # noqa: PTH100
        return bool(Path(pattern).parts) and any(path.match(pattern) or path == absolute_pattern for path in paths)

    def find_matches(self, candidates: Sequence[CandidateInfo]) -> dict[str, list[int]]:
        """Return the indices of the `candidates` that each glob matches."""
        files = [file for candidate in candidates for file in candidate.files] if self._patterns else []
        root_length = len(Path(os.path.commonpath([file.parent for file in files])).parts) if files else 0
        return {
            pattern: [index for index, info in enumerate(candidates) if self._is_match(pattern, info, root_length)]
            for pattern in self._patterns
        }

    def filter_candidates(self, candidates: Sequence[CandidateT]) -> list[CandidateT]:
        """Return the others. Raise `InputError` if a glob matches nothing, or if nothing remains."""
        infos = [loaded.candidate for loaded in candidates]
        matches = self.find_matches(infos)
        if unmatched := [repr(pattern) for pattern, indices in matches.items() if not indices]:
            raise InputError(
                f"{format_option('exclude')} has {format_list(unmatched)}, which matches no candidate's name or path. "
                f"The candidates are {format_list([info.name for info in infos], 20)}."
            )
        excluded = {index for indices in matches.values() for index in indices}
        if len(excluded) == len(infos):
            raise InputError(f"{format_option('exclude')} matches every candidate.")
        self._excluded_names = sorted(infos[index].name for index in excluded)
        return [loaded for index, loaded in enumerate(candidates) if index not in excluded]

    def describe_excluded(self) -> list[str]:
        names = format_list(self._excluded_names, _MAX_LISTED_CANDIDATES)
        return [f"Left out (excluded): {names}."] if self._excluded_names else []
