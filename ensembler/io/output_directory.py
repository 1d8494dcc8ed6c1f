"""Atomic writes that never replace an input, an edited file or a file that Ensembler did not write."""

import itertools
import json
import os
import secrets
import shutil
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path

from ensembler.errors import OutputError
from ensembler.io.dataset import FileWriter
from ensembler.io.manifest import add_digests, compute_file_digest, split_digests
from ensembler.runtime.progress import log

HEADS_FILE, REPORT_FILE = "heads.npz", "report.html"
CANDIDATES_FILE, HELD_OUT_ROWS_FILE = "candidates.csv", "held_out_rows.parquet"
RUN_FILES = (
    *("result.json", "recipe.yaml", "oof.csv", "held_out.csv", "submission.csv"),
    *(REPORT_FILE, HEADS_FILE, "extractor.json", "extractor.safetensors", CANDIDATES_FILE, HELD_OUT_ROWS_FILE),
)
OVERWRITE_HINT = "Choose another path, or replace it with --overwrite (overwrite=True in Python)."


@dataclass(frozen=True)
class DirectorySpec:
    """A kind of output directory. The `files` of its JSON record lists those besides `standard_files`."""

    record_file: str
    standard_files: tuple[str, ...]
    unknown_files_text: str
    existing_output_text: str


RUN_DIRECTORY_SPEC = DirectorySpec("result.json", RUN_FILES, "no run wrote", "an earlier run")


def check_output_directory(
    directory: Path, overwrite: bool, inputs: Iterable[Path] = (), kind: DirectorySpec = RUN_DIRECTORY_SPEC
) -> None:
    """Raise `OutputError` if `directory` cannot be written or replaced. Call it before the work starts."""
    with _translate_os_errors(directory):
        nearest_existing = next(path for path in (directory, *directory.absolute().parents) if path.exists())
        if not nearest_existing.is_dir():
            raise OutputError(f"{nearest_existing} is a file, expected a directory for the results.")
        if not os.access(nearest_existing, os.W_OK):
            raise OutputError(f"{nearest_existing}: no permission to write there.")
        written = _list_recorded_files(directory, kind)
        subdirectories = {
            parent for name in written for parent in (directory / name).parents if parent.is_relative_to(directory)
        }
        existing_paths = {
            path for parent in {directory, *subdirectories} if parent.is_dir() for path in parent.iterdir()
        }
    if not existing_paths:
        return
    if unknown_files := sorted(
        str(path.relative_to(directory))
        for path in existing_paths - subdirectories - {directory / name for name in written}
    ):
        raise OutputError(
            f"{directory} holds files that {kind.unknown_files_text} ({', '.join(unknown_files[:3])}). "
            "Choose a new or empty directory."
        )
    _check_inputs_preserved(inputs, existing_paths)
    if not overwrite:
        raise OutputError(f"{directory} holds {kind.existing_output_text}. {OVERWRITE_HINT}")
    with _translate_os_errors(directory):
        edited = [
            name
            for name, digest in written.items()
            if digest and directory / name in existing_paths and compute_file_digest(directory / name) != digest
        ]
    if edited:
        raise OutputError(
            f"{directory} holds files that were edited after they were written ({', '.join(edited[:3])}), "
            "and replacing it would lose them. Move or delete those files, or choose another directory."
        )


def _list_recorded_files(directory: Path, kind: DirectorySpec) -> dict[str, str | None]:
    """Map each file that Ensembler wrote in `directory` to its digest, or to None if it has none to compare."""
    try:
        record, digests = split_digests(
            directory / kind.record_file, json.loads((directory / kind.record_file).read_bytes())
        )
        if digests is None:
            return dict.fromkeys([*kind.standard_files, *map(str, record["files"])])
    except (OSError, ValueError, TypeError, RecursionError):
        return {}
    return {**digests, kind.record_file: None}


def _has_digests(record_path: Path) -> bool:
    return split_digests(record_path, json.loads(record_path.read_bytes()))[1] is not None


def select_partial_run_directory(directory: Path) -> Path:
    """Return `directory` if it is new or empty, and otherwise a new sibling: a partial run replaces nothing."""
    with _translate_os_errors(directory):
        if not (directory.is_dir() and any(directory.iterdir())):
            return directory
        directory = directory.resolve()
        suffixes = itertools.chain([""], (f"-{number}" for number in itertools.count(2)))
        siblings = (directory.with_name(f"{directory.name}.interrupted{suffix}") for suffix in suffixes)
        return next(sibling for sibling in siblings if not sibling.exists())


def check_output_file(path: Path, overwrite: bool, inputs: Iterable[Path] = ()) -> None:
    if path.is_dir():
        raise OutputError(f"{path} is a directory, expected the name of a file to write.")
    if path.exists():
        _check_inputs_preserved(inputs, [path])
        if not overwrite:
            raise OutputError(f"{path} already exists. {OVERWRITE_HINT}")


def write_directory(directory: Path, files: Mapping[str, FileWriter], check: Callable[[Path], None]) -> None:
    """Write a staging directory, then rename it. A kill between the two renames leaves `NAME.replaced-*` intact.

    The last of the files is the JSON record, to which the digests of all the files are added.
    """
    directory = directory.resolve()
    with _translate_os_errors(directory), _stage_output(directory) as staging_path:
        check(directory)
        *names, record_name = files
        staging_path.mkdir()
        for name in names:
            (staging_path / name).parent.mkdir(parents=True, exist_ok=True)
            _write_and_sync(staging_path / name, files[name])
        files[record_name](record := BytesIO())
        content = add_digests(
            record_name, record.getvalue(), {name: compute_file_digest(staging_path / name) for name in names}
        )
        _write_and_sync(staging_path / record_name, lambda file: file.write(content))
        check(directory)
        if not directory.exists():
            staging_path.rename(directory)
        elif not any(directory.iterdir()):
            # An empty directory may be a mount point or a shell's working directory, so it is kept.
            for name in dict.fromkeys(name.partition("/")[0] for name in files):
                shutil.move(staging_path / name, directory / name)
        else:
            is_verified = _has_digests(directory / record_name)
            backup = directory.with_name(f"{directory.name}.replaced-{secrets.token_hex(4)}")
            try:
                directory.rename(backup)
                staging_path.rename(directory)
            finally:
                if not directory.exists():
                    backup.rename(directory)
            if is_verified:
                shutil.rmtree(backup)
            else:
                log.warning(
                    "%s had no digests to show that its files are unedited, so it is kept as %s.", directory, backup
                )


def write_file(path: Path, write: FileWriter) -> None:
    path = path.resolve()
    with _translate_os_errors(path), _stage_output(path) as staging_path:
        _write_and_sync(staging_path, write)
        staging_path.replace(path)


def _check_inputs_preserved(inputs: Iterable[Path], replaced_paths: Iterable[Path]) -> None:
    def get_file_id(path: Path) -> tuple[int, int]:
        return (status := path.stat()).st_dev, status.st_ino

    replaced_ids = {get_file_id(path) for path in replaced_paths if path.exists()}
    for path in inputs:
        if path.exists() and get_file_id(path) in replaced_ids:
            raise OutputError(f"{path} is an input, and the output would replace it. Choose another path.")


def _write_and_sync(path: Path, write: FileWriter) -> None:
    with path.open("xb") as file:
        write(file)
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def _stage_output(target: Path) -> Iterator[Path]:
    target.parent.mkdir(parents=True, exist_ok=True)
    staging_path = target.with_name(f".{target.name}.partial-{secrets.token_hex(4)}")
    try:
        yield staging_path
    finally:
        shutil.rmtree(staging_path, ignore_errors=True)
        staging_path.unlink(missing_ok=True)


@contextmanager
def _translate_os_errors(target: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OutputError(f"{target}: cannot be written ({error.strerror or error}). Nothing was changed.") from error
