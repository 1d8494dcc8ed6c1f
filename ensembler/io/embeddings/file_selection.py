"""Selects the embedding files of the labeled rows and of the unlabeled rows."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from ensembler.errors import InputError
from ensembler.io.discovery.candidate_names import split_path
from ensembler.io.discovery.file_roles import FileRoles
from ensembler.io.discovery.paths import (
    MAX_LISTED_FILES,
    DiscoveredFile,
    expand_locations,
    find_earlier_run_files,
    get_file_identity,
    scan_locations,
)
from ensembler.io.embeddings import embed_directory
from ensembler.io.embeddings.matrices import ROW_METADATA_WORDS
from ensembler.io.formats import name_keywords
from ensembler.io.formats.file_reader import is_unsupported_format
from ensembler.utils.messages import format_list

_NON_FEATURE_WORDS = ROW_METADATA_WORDS | {"classes", "metadata", "sample", "submission"}


def _is_metadata_file(path: Path) -> bool:
    """True for `y_train` and `test_ids`, false for `X_train` and `train_features`."""
    stem = split_path(path)[-1]
    return path.name == embed_directory.EMBED_RECORD_FILE or (
        name_keywords.has_word(stem, _NON_FEATURE_WORDS)
        and name_keywords.has_only_words(stem, _NON_FEATURE_WORDS | name_keywords.ROLE)
    )


def _exclude_paths(paths: Sequence[Path], excluded_paths: Iterable[Path]) -> list[Path]:
    """Return `paths` without the files in `excluded_paths`, unless none would remain."""
    excluded_identities = set(map(get_file_identity, excluded_paths))
    return [path for path in paths if get_file_identity(path) not in excluded_identities] or list(paths)


def _find_embedding_files(
    files: Sequence[DiscoveredFile], locations: Sequence[str], excluded_paths: Iterable[Path]
) -> list[Path]:
    files = [file for file in files if not _is_unsupported(file)]
    run_files = find_earlier_run_files(files)
    paths = [file.path for file in files if file.path not in run_files and not _is_metadata_file(file.path)]
    if not paths:
        raise InputError(f"{format_list(locations)} holds no embeddings, only labels, ids or earlier runs.")
    return _exclude_paths(paths, excluded_paths)


def _describe_skipped_files(files: Sequence[DiscoveredFile], skipped_paths: Sequence[Path]) -> list[str]:
    """Return a note that lists the files of unsupported formats."""
    paths = [*skipped_paths, *(file.path for file in files if _is_unsupported(file))]
    names = sorted(path.name for path in map(Path, paths) if not _is_metadata_file(path))
    return [f"Left out (in a format that is not read): {format_list(names, MAX_LISTED_FILES)}."] if names else []


def _is_unsupported(file: DiscoveredFile) -> bool:
    return file.is_discovered and is_unsupported_format(file.path)


def select_inference_embeddings(locations: Sequence[str], excluded_paths: Iterable[Path]) -> list[Path]:
    return _select_inference_files(expand_locations(locations), locations, excluded_paths)


def _select_inference_files(
    files: Sequence[DiscoveredFile], locations: Sequence[str], excluded_paths: Iterable[Path]
) -> list[Path]:
    """Return the files of unlabeled rows. An `embed` directory selects its own arrays, not those in its `test/`."""
    paths = _find_embedding_files(files, locations, excluded_paths)
    paths = _exclude_paths(paths, embed_directory.find_embed_test_files(paths))
    return sorted(FileRoles(paths).find_test_files(paths)) or paths


def select_embedding_files(
    locations: Sequence[str], test_locations: Sequence[str], excluded_paths: Sequence[Path]
) -> tuple[list[Path], list[Path], list[str]]:
    """Return the candidate files, the test files (by default those that `embed` wrote) and notes on skipped files."""
    files, skipped_paths = scan_locations(locations)
    paths, notes = (
        _find_embedding_files(files, locations, excluded_paths),
        _describe_skipped_files(files, skipped_paths),
    )
    embed_test_paths = embed_directory.find_embed_test_files(paths)
    paths = _exclude_paths(paths, embed_test_paths | FileRoles(paths).find_test_files(paths))
    if not test_locations:
        return paths, sorted(embed_test_paths), notes
    test_files = expand_locations(test_locations)
    paths = _exclude_paths(paths, (file.path for file in test_files))
    test_paths = _select_inference_files(test_files, test_locations, [*excluded_paths, *paths])
    # Only an archive can hold both sets of rows.
    if any(path in paths and path.suffix.lower() != ".npz" for path in test_paths):
        raise InputError(f"{format_list(test_locations)} matches only candidates, and no file of test embeddings.")
    return paths, test_paths, notes
