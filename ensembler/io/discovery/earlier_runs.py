"""Reading an earlier run's ensemble as a candidate."""

from pathlib import Path

from ensembler.errors import InputError


def get_held_out_path(path: Path) -> Path:
    """Return the file to read for the candidate `path`: `path` itself, unless it is the `oof.csv` of a run.

    That ensemble was fitted to every label, so the run's `held_out.csv` replaces it.
    """
    if path.name != "oof.csv":
        return path
    from ensembler.io.discovery.paths import is_run_directory  # Late import, because it loads Polars.

    if not is_run_directory(path.parent):
        return path
    if not (held_out_path := path.with_name("held_out.csv")).is_file():
        raise InputError(
            f"{path} is an ensemble that was fitted to every label, so it is not out of fold, and its run has no "
            "held_out.csv to use instead. Repeat that run with nested cross-validation (holdout of 2 or more)."
        )
    return held_out_path
