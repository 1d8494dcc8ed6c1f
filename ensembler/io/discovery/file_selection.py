"""Selection of the candidate files and the test files among the discovered files."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ensembler.errors import InputError
from ensembler.io.discovery.file_roles import FileRoles, is_named_as_predictions
from ensembler.io.discovery.paths import DiscoveredFile, find_earlier_run_files, get_file_identity, scan_locations
from ensembler.io.formats import name_keywords
from ensembler.io.formats.file_reader import is_unsupported_format

_UNSUPPORTED_REASON = "in a format that is not read"


@dataclass(frozen=True)
class FileSelection:
    candidates: tuple[Path, ...]
    uncertain_files: frozenset[Path]
    """Files that are skipped, rather than rejected, if they hold no predictions."""
    auxiliary_files: frozenset[Path]
    """Files that are named like data or a log, and are candidates only if their header indicates predictions."""
    discovered_files: frozenset[Path]
    test_files: tuple[Path, ...]
    excluded_files: dict[str, list[Path]]
    """The files that the notes list, keyed by the reason for the exclusion."""
    exclusion_rules: dict[Path, str]
    """The name of the rule that excluded each file."""


def select_inference_files(files: Sequence[DiscoveredFile], excluded_paths: Iterable[Path] = ()) -> list[Path]:
    """Return the files that may hold test predictions, other than `excluded_paths`."""
    excluded_identities = {get_file_identity(path) for path in excluded_paths}
    run_files = find_earlier_run_files(files)
    paths = [
        file.path
        for file in files
        if file.path not in run_files and get_file_identity(file.path) not in excluded_identities
    ]
    if not paths:
        return []
    roles = FileRoles(paths)
    selected = [
        path for path in paths if roles.get_role(path) not in ("oof", "data") and not is_unsupported_format(path)
    ]
    return selected or paths


class _SelectionState:
    """The inputs of the exclusion rules, and in `paths` the files that no rule has excluded yet."""

    def __init__(
        self, files: list[DiscoveredFile], test_matches: list[DiscoveredFile], labels: str | None, sample: str | None
    ) -> None:
        self.files, self.test_matches, self.labels, self.sample = files, test_matches, labels, sample
        self.paths = [file.path for file in files]
        self.discovered_paths = {file.path for file in files if file.is_discovered}
        self.roles = FileRoles(self.paths)
        self.test_named_paths = self.roles.find_test_files(self.paths)
        self.label_candidates: set[Path] = set()
        """The labels file, if it may also be a candidate."""
        self._identities = {path: get_file_identity(path) for path in self.paths}

    def find_same_files(self, locations: Iterable[Path | str | None]) -> set[Path]:
        """Return the remaining files that are at `locations`, following links."""
        identities = {get_file_identity(Path(location)) for location in locations if location}
        return {path for path in self.paths if self._identities[path] in identities}

    def find_by_role(self, *roles: str) -> set[Path]:
        return {path for path in self.paths if self.roles.get_role(path) in roles}


def _find_explicit_test_files(state: _SelectionState) -> set[Path]:
    # An archive can hold both sets of rows, and a directory can hold both kinds of file.
    explicit_paths = (
        file.path
        for file in state.test_matches
        if not file.is_from_directory and (file.path.suffix != ".npz" or file.path in state.test_named_paths)
    )
    return state.find_same_files(explicit_paths) - state.find_by_role("oof")


def _find_matched_test_files(state: _SelectionState) -> set[Path]:
    return state.find_same_files(file.path for file in state.test_matches) & state.test_named_paths


def _find_unsupported_files(state: _SelectionState) -> set[Path]:
    return {path for path in state.discovered_paths if is_unsupported_format(path)}


def _find_labels_file(state: _SelectionState) -> set[Path]:
    """A labels file that was named explicitly, or is named like a candidate, goes to `label_candidates` instead."""
    roles, paths = state.roles, state.find_same_files([state.labels])
    stem_counts = Counter(map(roles.get_stem, state.paths))
    state.label_candidates = {
        path
        for path in paths
        if path not in state.discovered_paths
        or stem_counts[roles.get_stem(path)] > 1
        or roles.get_role(path) == "oof"
        or is_named_as_predictions(path)
    }
    return paths - state.label_candidates


def _find_data_files(state: _SelectionState) -> set[Path]:
    return state.find_by_role("data") if state.find_by_role("oof", "other") else set()


class _ExclusionRule(NamedTuple):
    name: str
    find_files: Callable[[_SelectionState], set[Path]]
    reason: str = ""
    """The text of the note. Files that an option names need no note."""
    can_exclude_all: bool = False
    """Otherwise the rule is a heuristic, and is skipped if it would leave no file."""


_EXCLUSION_RULES = (
    _ExclusionRule("explicit_test_file", _find_explicit_test_files),
    _ExclusionRule("sample_submission", lambda state: state.find_same_files([state.sample]), can_exclude_all=True),
    _ExclusionRule("matched_test_file", _find_matched_test_files, can_exclude_all=True),
    _ExclusionRule("earlier_run", lambda state: find_earlier_run_files(state.files), "earlier runs"),
    _ExclusionRule("test_file_name", lambda state: state.test_named_paths, "test predictions, by their names"),
    _ExclusionRule("unsupported_format", _find_unsupported_files, _UNSUPPORTED_REASON),
    _ExclusionRule("labels_file", _find_labels_file),
    _ExclusionRule("data_file_name", _find_data_files, "not predictions, by their names"),
)
"""Applied in order, each to the files that the earlier rules left."""


def _apply_exclusion_rules(state: _SelectionState) -> dict[_ExclusionRule, list[Path]]:
    """Remove files from `state.paths`, and return them by rule."""
    exclusions = {}
    for rule in _EXCLUSION_RULES:
        excluded = rule.find_files(state).intersection(state.paths)
        if excluded and (rule.can_exclude_all or len(excluded) < len(state.paths)):
            state.paths = [path for path in state.paths if path not in excluded]
            exclusions[rule] = sorted(excluded)
    return exclusions


def _find_uncertain_files(state: _SelectionState) -> tuple[set[Path], set[Path]]:
    """Return the remaining files whose names suggest other content, and the auxiliary files among them."""
    auxiliary = set(filter(state.roles.is_auxiliary, state.paths))
    uncertain = auxiliary | state.find_by_role("test", "data")
    uncertain |= {
        path for path in state.discovered_paths if path.suffix == ".xlsx" and not is_named_as_predictions(path)
    }
    if state.find_by_role("oof"):
        uncertain |= state.find_by_role("other") & state.discovered_paths
    if len(uncertain) == len(state.paths) and not state.find_by_role("data"):
        return set(), set()
    return uncertain, auxiliary


def _list_unread_files(state: _SelectionState, skipped_paths: list[Path], test_files: list[Path]) -> list[Path]:
    """A note abbreviates a long list, so names that indicate predictions come first."""
    paths = {file.path for file in state.test_matches if is_unsupported_format(file.path)}
    paths.update(skipped_paths)
    paths -= {*state.paths, *test_files, *find_earlier_run_files(state.test_matches)}
    paths -= {Path(location).absolute() for location in (state.labels, state.sample) if location}
    return sorted(paths, key=lambda path: (not name_keywords.has_word(path.name, name_keywords.PREDICTION), path))


def select_prediction_files(
    locations: Iterable[str], test_locations: Iterable[str], labels: str | None, sample: str | None
) -> FileSelection:
    files, skipped_paths = scan_locations(locations)
    test_matches, skipped_test_paths = scan_locations(test_locations)
    state = _SelectionState(files, test_matches, labels, sample)
    exclusions = _apply_exclusion_rules(state)
    if not state.paths:
        raise InputError(f"{', '.join(locations)} holds only test files or the sample submission.")

    uncertain, auxiliary = _find_uncertain_files(state)
    training_paths = [path for path in state.paths if path not in uncertain and path.suffix != ".npz"]
    test_files = select_inference_files(test_matches, [*training_paths, *map(Path, filter(None, (labels, sample)))])
    if test_matches and not test_files:
        raise InputError(
            f"{', '.join(test_locations)} matches only candidates, labels or earlier runs, and no test file."
        )

    excluded_files = {rule.reason: paths for rule, paths in exclusions.items() if rule.reason}
    skipped_paths += [*skipped_test_paths, *excluded_files.get(_UNSUPPORTED_REASON, ())]
    if unread_paths := _list_unread_files(state, skipped_paths, test_files):
        excluded_files[_UNSUPPORTED_REASON] = unread_paths
    return FileSelection(
        candidates=tuple(state.paths),
        uncertain_files=frozenset(uncertain | state.label_candidates),
        auxiliary_files=frozenset(auxiliary),
        discovered_files=frozenset(state.discovered_paths),
        test_files=tuple(sorted(test_files)),
        excluded_files=excluded_files,
        exclusion_rules={path: rule.name for rule, paths in exclusions.items() for path in paths},
    )
