"""The exceptions for user errors. The command line prints them and exits with status 2."""

from collections.abc import Iterable
from difflib import get_close_matches

_MAX_NAMES_SHOWN = 30


class EnsemblerError(ValueError):
    """The base class of every exception that Ensembler raises."""


class InputError(EnsemblerError):
    """Invalid predictions, embeddings, images or labels."""


class RecipeError(EnsemblerError):
    """An invalid recipe or option."""


class PluginError(EnsemblerError):
    """A plugin that cannot be loaded or violates its contract."""


class OutputError(EnsemblerError):
    """An output path that is not writable, or where writing would overwrite data."""


class ResourceError(EnsemblerError):
    """Insufficient memory."""


class TrainingError(EnsemblerError):
    """Training failed, for example with a NaN loss."""


class ClusterError(EnsemblerError):
    """An unreachable or unusable Dask scheduler or worker."""


class Cancelled(EnsemblerError):
    """The caller set the run's `cancel` event."""


def suggest_name(name: str, valid_names: Iterable[str]) -> str:
    """A sentence that suggests the closest match to `name`, or else lists `valid_names`."""
    names = sorted(valid_names)
    if matches := get_close_matches(name.lower(), [candidate.lower() for candidate in names], n=1):
        return f"Did you mean {next(candidate for candidate in names if candidate.lower() == matches[0])!r}?"
    if not names:
        return "There are none to choose from."
    return f"Expected one of: {', '.join(names[:_MAX_NAMES_SHOWN])}{', ...' if len(names) > _MAX_NAMES_SHOWN else ''}."
