"""Derives candidate names from paths, and groups per-fold files into candidates."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

from ensembler.io.formats import name_keywords

PathParts: TypeAlias = tuple[str, ...]

_MAX_FOLD_CHECKS = 5
"""After this many sets of numbered files prove to be separate models, no more sets are opened."""
_MAX_FOLD_NUMBER_DEPTH = 3
"""Trailing path parts that are searched for a fold number."""
_MAX_NAME_DEPTH = 3
_GENERIC_WORDS = name_keywords.ROLE | {"out", "of", "fold", "folds", "cv"}
"""The words of a file name that says nothing about the model, such as `predictions_out_of_folds`."""
_FOLD_PATTERN = re.compile(r"(?i)[\W_]*k?fold[\W_]?(\d+)(?!\.?\d)")
_PARTITION_PATTERN = re.compile(r"(?i)[\W_]*(?<![a-z])(?:f|k|cv|part|split)[\W_]?(\d+)(?!\.?\d)")
_SCORE_PATTERN = re.compile(r"(?i)[\W_]*(?:(?<![a-z])(?:cv|lb|auc|acc|rmse|loss|score)[\W_]?)?\d+\.\d+")
_KEY_NUMBER = re.compile(r"<[^>]*>")
_LAST_NUMBER_PATTERN = re.compile(r"(?i)[_-]?(?:(?<![a-z])(?:f|k|cv|part|split)[_-]?)?(\d+)(?=\D*$)")


def split_path(path: Path) -> PathParts:
    """Return the directories of `path`, followed by its file name without the format suffix."""
    name = path.stem if path.suffix.lower() in (".gz", ".zip", ".bz2", ".xz") else path.name
    return (*path.parts[:-1], name.rpartition(".")[0] or name)


def _strip_number(parts: PathParts, pattern: re.Pattern[str]) -> tuple[PathParts, int | None]:
    """Return `parts` without the number that `pattern` matches in the last matching part, and that number."""
    for index in reversed(range(max(len(parts) - _MAX_FOLD_NUMBER_DEPTH, 0), len(parts))):
        if match := pattern.search(parts[index]):
            remainder = (parts[index][: match.start()] + parts[index][match.end() :]).strip("_- ")
            return (*parts[:index], *([remainder] if remainder else []), *parts[index + 1 :]), int(match[1])
    return parts, None


def strip_fold_number(parts: PathParts) -> tuple[PathParts, int | None]:
    """`oof_m1_fold0` and `m1/part_0/oof` are folds of `oof_m1` and `m1/oof`."""
    stripped = _strip_number(parts, _FOLD_PATTERN)
    return stripped if stripped[1] is not None else _strip_number(parts, _PARTITION_PATTERN)


def strip_score(name: str) -> str:
    """Remove a score such as `_cv0.812`, which differs among the files of one model."""
    return _SCORE_PATTERN.sub("", name)


def _iter_fold_stems(parts: PathParts) -> Iterator[tuple[PathParts, int | None]]:
    """Yield each interpretation of a path as a model and a fold number. Only the first two are unambiguous."""
    for pattern in (_FOLD_PATTERN, _PARTITION_PATTERN, _LAST_NUMBER_PATTERN):
        yield _strip_number(parts, pattern)
        yield _strip_number((*parts[:-1], strip_score(parts[-1])), pattern)


def group_fold_files(paths: Sequence[Path], are_disjoint: Callable[[Path, Path], bool]) -> list[tuple[Path, ...]]:
    """Group `paths` by candidate. If the names are ambiguous, `are_disjoint` must confirm that they are folds."""
    groups: list[tuple[Path, ...]] = []
    stem_iterators = {path: _iter_fold_stems(split_path(path)) for path in sorted(paths, key=lambda path: path.parts)}
    rejected_groups: set[tuple[Path, ...]] = set()
    for attempt in range(6):
        files_by_stem = defaultdict(list)
        for path, (stem, number) in zip(stem_iterators, map(next, stem_iterators.values()), strict=True):
            if number is not None:
                files_by_stem[stem, path.suffix].append((number, path))
        for numbered_files in files_by_stem.values():
            numbers, files = zip(*sorted(numbered_files), strict=True)
            # `fold5` and `fold10` are the fold counts of two models.
            if len(files) < 2 or numbers[0] > 1 or len(set(numbers)) < len(files):
                continue
            if attempt < 2 or (
                files not in rejected_groups and len(rejected_groups) < _MAX_FOLD_CHECKS and are_disjoint(*files[:2])
            ):
                groups.append(files)
                for path in files:
                    del stem_iterators[path]
            else:
                rejected_groups.add(files)
    return sorted([*groups, *((path,) for path in stem_iterators)], key=lambda files: files[0].parts)


def get_common_parts(files: Sequence[Path]) -> PathParts:
    """Return the path that a candidate's files share, without the fold number."""
    if len(files) == 1:
        return split_path(files[0])
    interpretations = zip(*(_iter_fold_stems(split_path(path)) for path in files), strict=True)
    return next(
        stems[0][0] for stems in interpretations if len({stem for stem, _ in stems}) == 1 and stems[0][1] is not None
    )


def make_model_key(parts: Sequence[str]) -> str:
    """Return a name without its role keywords: `oof_lgb` and `sub-LGB` have the same key.

    Numbers are verbatim and delimited, so `lr0.1` neither equals `lr0.01` nor is a substring of `lr0.15`.
    """
    tokens = (
        token
        for part in parts
        for token in name_keywords.split_keeping_numbers(part)
        if token not in name_keywords.ROLE
    )
    return "".join(f"<{token}>" if token[-1].isdigit() else token for token in tokens)


def is_numeric_variant(first_key: str, second_key: str) -> bool:
    """Return whether two keys name two configurations of one model, like those of `lr0.01` and `lr0.1`."""
    return first_key != second_key and _KEY_NUMBER.sub("<>", first_key) == _KEY_NUMBER.sub("<>", second_key)


def count_common_parts(paths: Sequence[PathParts]) -> int:
    """Return the length of the common prefix of `paths`."""
    first, last = min(paths), max(paths)
    return next((index for index, part in enumerate(first) if part != last[index]), len(first))


def _strip_common_parts(paths: Sequence[PathParts], keep_suffix: bool = False) -> list[PathParts]:
    """Remove the common prefix and suffix of `paths`, keeping at least one part of each."""
    min_length = min(map(len, paths))
    prefix_length = min(count_common_parts(paths), min_length - 1)
    suffix_length = (
        0 if keep_suffix else min(count_common_parts([path[::-1] for path in paths]), min_length - 1 - prefix_length)
    )
    return [path[prefix_length : len(path) - suffix_length] for path in paths]


def _choose_own_name(path: PathParts, has_siblings: bool) -> str:
    """Return the file's stem or, if that only gives its role as `oof` does, the nearest directory that says more."""
    if has_siblings:
        return path[-1]
    return next((part for part in reversed(path[-_MAX_NAME_DEPTH:]) if _is_model_name(part)), path[-1])


def _is_model_name(part: str) -> bool:
    return bool(make_model_key([part])) and not name_keywords.has_only_words(part, _GENERIC_WORDS)


def _find_clashes(names: Sequence[str], paths: Sequence[PathParts]) -> list[list[int]]:
    """Group the indices of equal names, and of names in different directories that would pair with one test file."""
    indices_by_key = defaultdict(list)
    for index, name in enumerate(names):
        indices_by_key[make_model_key([name])].append(index)
    clashes = []
    for indices in indices_by_key.values():
        if len({paths[index][:-1] for index in indices}) > 1:
            clashes.append(indices)
        else:
            counts = Counter(names[index] for index in indices)
            clashes += [[index for index in indices if names[index] == name] for name in counts if counts[name] > 1]
    return clashes


def derive_candidate_names(candidates: Sequence[tuple[tuple[Path, ...], str]]) -> list[str]:
    """Return a unique name for each candidate, given its files and its name within a wide or long table.

    A name depends on the candidates in other directories only if it would clash with theirs.
    """
    file_paths = {files: get_common_parts(files) for files, _ in candidates}
    file_counts = Counter(path[:-1] for path in file_paths.values())
    paths = [(*file_paths[files], part) if part else file_paths[files] for files, part in candidates]
    names = [
        part or _choose_own_name(file_paths[files], file_counts[file_paths[files][:-1]] > 1)
        for files, part in candidates
    ]
    for indices in _find_clashes(names, paths):
        is_part = any(candidates[index][1] for index in indices)
        for index, path in zip(indices, _strip_common_parts([paths[index] for index in indices], is_part), strict=True):
            names[index] = "/".join(path)
    # `v1/oof_lgb` and `v1/oof_xgb` are both `v1` so far, if `v2` has the same two files.
    name_counts = Counter(names)
    if indices := [index for index, name in enumerate(names) if name_counts[name] > 1]:
        distinct_paths = dict(zip(indices, _strip_common_parts([paths[index] for index in indices], True), strict=True))
        path_counts = Counter(distinct_paths.values())
        for index, path in distinct_paths.items():
            names[index] = "/".join(path if path_counts[path] == 1 else (*path[:-1], candidates[index][0][0].name))
    name_counts = Counter()
    return [
        name if (name_counts.update([name]) or name_counts[name]) == 1 else f"{name}#{name_counts[name]}"
        for name in names
    ]


def find_exclusive_directories(candidates: dict[str, tuple[Path, ...]]) -> dict[str, str]:
    """Map each candidate that has a directory to itself to the distinguishing part of that directory's path."""
    directories = {name: get_common_parts(files)[:-1] for name, files in candidates.items()}
    candidate_counts = Counter(directories.values())
    distinct_parts = dict(zip(candidate_counts, _strip_common_parts(list(candidate_counts)), strict=True))
    return {
        name: "/".join(distinct_parts[directory])
        for name, directory in directories.items()
        if candidate_counts[directory] == 1
    }
