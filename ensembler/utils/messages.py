"""Text formatting for messages."""

import re
from collections.abc import Iterable, Sequence
from itertools import islice

_MAX_ITEM_LENGTH = 80
_MAX_SUMMARY_LENGTH = 240


def format_first_items(items: Iterable[object], total: int, max_count: int = 5) -> str:
    """Join the first `max_count` of `total` items, and count the rest."""
    shown = ", ".join(str(item)[:_MAX_ITEM_LENGTH] for item in islice(items, max_count))
    return shown if total <= max_count else f"{shown} and {total - max_count:,} more"


def format_list(items: Sequence[object], max_count: int = 5) -> str:
    return format_first_items(items, len(items), max_count)


def escape_unprintable(text: str) -> str:
    """Escape control characters, so that a name cannot move the cursor or reverse the text direction."""
    return "".join(
        character if character.isprintable() or character == "\n" else repr(character)[1:-1] for character in text
    )


def pluralize(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def summarize_error(error: BaseException) -> str:
    """Return the first line of `error` without a period. For Keras errors, use the cause, which is in bold."""
    text = str(error).rpartition("\x1b[1m")[2].strip()
    return re.split(r"[\n\x1b]", text)[0][:_MAX_SUMMARY_LENGTH].rstrip(". ") or type(error).__name__
