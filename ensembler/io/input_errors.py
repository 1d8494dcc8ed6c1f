"""Collects input errors, so that a run reports all of them at once."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ensembler.errors import InputError

_MAX_ERRORS_SHOWN = 20
_MAX_SIMILAR_ERRORS = 3


class NotAPredictionFileError(InputError):
    """A table that holds no predictions for the labels' rows, such as features or a training log."""


class AmbiguousColumnsError(InputError):
    """A table with several columns that could be its predictions. `is_unrelated` says that none is named so."""

    def __init__(self, message: str, is_unrelated: bool = False) -> None:
        super().__init__(message)
        self.is_unrelated = is_unrelated


@contextmanager
def collect_input_errors(messages: list[str]) -> Iterator[None]:
    """Suppress an `InputError` and append its text to `messages`, so that all can be reported at once."""
    try:
        yield
    except InputError as error:
        messages.append(str(error))


def combine_input_errors(messages: Sequence[str]) -> InputError:
    """Return one error that lists `messages`, abbreviating similar ones."""
    if len(messages) == 1:
        return InputError(messages[0])
    groups: dict[str, list[str]] = {}
    for message in messages:  # Similar errors end with the same advice.
        groups.setdefault(message[-80:], []).append(message)
    lines = [f"- {message}" for group in groups.values() for message in group[:_MAX_SIMILAR_ERRORS]][:_MAX_ERRORS_SHOWN]
    if len(messages) > len(lines):
        lines.append(f"and {len(messages) - len(lines):,} more, which `ensembler inspect` lists.")
    return InputError("\n".join([f"The inputs have {len(messages):,} problems:", *lines]))
