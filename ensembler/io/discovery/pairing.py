"""Pairing of test predictions with candidates, by name and never by sort order."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ensembler.data.layout import Layout
from ensembler.errors import InputError
from ensembler.io.discovery.candidate_names import (
    PathParts,
    is_numeric_variant,
    make_model_key,
    strip_fold_number,
    strip_score,
)
from ensembler.utils.messages import format_list

_MAX_PATH_DEPTH = 6


@dataclass(frozen=True)
class TestFileEntry:
    """Test predictions that a candidate could be paired with."""

    origin: str
    parts: PathParts
    """The file's path, or the dict key."""
    column: str = ""
    """The column name in a wide table."""
    is_whole_file: bool = True


def _iter_path_suffixes(entry: TestFileEntry) -> Iterator[PathParts]:
    """Yield the suffixes of the entry's path that could be a candidate's name, longest first."""
    for path in dict.fromkeys((entry.parts, strip_fold_number(entry.parts)[0])):
        column_paths = [(*path, entry.column)] if entry.column else []
        for parts in [*column_paths, *([path] if entry.is_whole_file else [])]:
            for start in range(max(len(parts) - _MAX_PATH_DEPTH, 0), len(parts)):
                yield parts[start:]


def _is_other_setting(entry: TestFileEntry, name: str) -> bool:
    """Return whether `entry` differs from `name` only in a number, which forbids pairing them by elimination."""
    keys = {make_model_key(parts) for parts in _iter_path_suffixes(entry)}
    return make_model_key([name]) not in keys and any(is_numeric_variant(key, make_model_key([name])) for key in keys)


class TestFilePairing:
    """Maps each candidate to the indices of its test entries."""

    def __init__(self, entries: Sequence[TestFileEntry], layout: Layout) -> None:
        self._entries = entries
        self._layout = layout
        self._names_by_key = defaultdict(list)
        for name in layout.candidates:
            self._names_by_key[make_model_key([name])].append(name)
        exact_keys = set(self._names_by_key)
        for name in layout.candidates:
            if (scoreless_key := make_model_key([strip_score(name)])) and scoreless_key not in exact_keys:
                self._names_by_key[scoreless_key].append(name)
        self._name_by_directory = {
            make_model_key([directory]): name
            for name, directory in layout.folders.items()
            if make_model_key([directory])
        }
        self._name_matches: dict[str, list[int]] = defaultdict(list)
        self._directory_matches: dict[str, list[int]] = defaultdict(list)
        self._ambiguous_matches: dict[str, list[int]] = defaultdict(list)
        for entry_index, entry in enumerate(entries):
            if not self._match_by_name(entry_index, entry):
                self._match_by_directory(entry_index, entry)
        if len(layout.candidates) == len(entries) == 1 and not _is_other_setting(entries[0], layout.candidates[0]):
            self._name_matches[layout.candidates[0]] = [0]

    def _match_by_name(self, entry_index: int, entry: TestFileEntry) -> bool:
        suffixes = list(_iter_path_suffixes(entry))
        for parts in suffixes:
            if names := self._names_by_key.get(make_model_key(parts)):
                exact_names = {"/".join(suffix) for suffix in suffixes}
                matched_names = names if len(names) == 1 else [name for name in names if name in exact_names]
                for name in matched_names or names:
                    (self._name_matches if len(matched_names) == 1 else self._ambiguous_matches)[name].append(
                        entry_index
                    )
                return True
        return False

    def _match_by_directory(self, entry_index: int, entry: TestFileEntry) -> None:
        *directories, stem = strip_fold_number(entry.parts)[0] or ("",)
        for stop in range(len(directories), max(len(directories) - 2, 0), -1):
            for start in range(max(stop - _MAX_PATH_DEPTH, 0), stop):
                directory = make_model_key(directories[start:stop])
                # Next to `oof_lgb`, `sub_xgb` belongs to another model. Next to `oof`, any name matches.
                if (name := self._name_by_directory.get(directory)) and (
                    make_model_key([name]) == directory or make_model_key([stem]) in make_model_key([name])
                ):
                    self._directory_matches[name].append(entry_index)
                    return

    def get_matches(self, name: str) -> list[int]:
        return self._name_matches.get(name) or self._directory_matches.get(name) or []

    def require_matches(self, name: str) -> list[int]:
        """Return the index of the member's entry, or one index per fold. Raise `InputError` otherwise."""
        matches = self.get_matches(name)
        if not matches and (ambiguous := self._ambiguous_matches.get(name)):
            names = [candidate for candidate, indices in self._ambiguous_matches.items() if ambiguous[0] in indices]
            raise InputError(
                f"{self._entries[ambiguous[0]].origin} could belong to any of the candidates "
                f"{format_list(names)}. "
                "Give it the same name as its candidate."
            )
        if not matches:
            raise InputError(
                f"The member {name!r} has no test predictions among "
                f"{format_list([entry.origin for entry in self._entries])}. They are paired by name, as `sub_X` is "
                "with `oof_X`, or by being in the same directory."
            )
        stems, folds = zip(
            *(strip_fold_number(self._entries[entry_index].parts) for entry_index in matches), strict=True
        )
        if len(matches) > 1 and (len(set(stems)) > 1 or None in folds or len(set(folds)) < len(folds)):
            raise InputError(
                f"The member {name!r} has {len(matches)} sets of test predictions: "
                f"{format_list([self._entries[entry_index].origin for entry_index in matches])}. Give only one."
            )
        return matches
