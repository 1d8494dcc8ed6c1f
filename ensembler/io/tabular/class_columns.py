"""Matching of column names to class names: `cat`, `prob_cat`, `c3`, `class_15`."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

from ensembler.io.formats.name_keywords import FOLD, REPEAT, join_words, split_keeping_numbers

_MAX_INCOMPLETE_GROUPS = 20
_ZERO_DECIMAL_PATTERN = re.compile(r"(?<=\d)\.0+(?!\d)")
_TOKEN_PATTERN = re.compile(r"\d+|[^\W\d_]+|[^\s_]")


@dataclass(frozen=True)
class ClassColumnGroup:
    """Columns whose names differ only in the class."""

    prefix: tuple[str, ...]
    suffix: tuple[str, ...]
    columns: tuple[int | None, ...]
    """The column index of each class, or None if it has no column."""
    extra_columns: tuple[tuple[int, str], ...]
    """`(column index, name)` of the columns that match the prefix and suffix but name no known class."""

    @property
    def template(self) -> tuple[str, ...]:
        return tuple(word.casefold() for word in (*self.prefix, *self.suffix))

    @property
    def matched_columns(self) -> tuple[int, ...]:
        return tuple(index for index in self.columns if index is not None)

    @property
    def is_complete(self) -> bool:
        return None not in self.columns


def _tokenize_normalized(name: str) -> tuple[str, ...]:
    """The words in `name`. Integers lose their sign and leading zeros; decimals stay as written."""
    tokens = (token.lstrip("-") for token in split_keeping_numbers(_ZERO_DECIMAL_PATTERN.sub("", name)))
    return tuple((token.lstrip("0") or "0") if token.isdigit() else token for token in tokens)


def _tokenize_verbatim(name: str) -> tuple[str, ...]:
    return tuple(_TOKEN_PATTERN.findall(_ZERO_DECIMAL_PATTERN.sub("", name)))


def _select_tokenizer(classes: tuple[str, ...]) -> Callable[[str], tuple[str, ...]]:
    """Case and signs are significant only if they distinguish two classes, as in `-1` and `1`."""
    keys = {join_words(_tokenize_normalized(name)) for name in classes}
    return _tokenize_normalized if len(keys - {""}) == len(classes) else _tokenize_verbatim


@lru_cache(maxsize=64)
def match_class_names(names: tuple[str, ...], classes: tuple[str, ...]) -> tuple[ClassColumnGroup, ...]:
    """Group the column `names` that contain a class name by prefix and suffix, largest group first."""
    tokenize = _select_tokenizer(classes)
    class_indices = {join_words(tokenize(name)): index for index, name in enumerate(classes)}
    has_numeric_classes = all(name.lstrip("-").replace(".", "", 1).isdigit() for name in classes)
    max_token_count = max(len(tokenize(name)) for name in classes) + 2
    column_tokens = [tokenize(name) for name in names]
    groups: dict[tuple[tuple[str, ...], tuple[str, ...]], dict[int, int]] = defaultdict(dict)
    ambiguous = set()
    for column, tokens in enumerate(column_tokens):
        for start in range(len(tokens)):
            if start and tokens[start].isdigit() and tokens[start - 1].casefold() in FOLD | REPEAT:
                continue
            for stop in range(start + 1, min(len(tokens), start + max_token_count) + 1):
                if (class_index := class_indices.get(join_words(tokens[start:stop]))) is not None:
                    affixes = tokens[:start], tokens[stop:]
                    if groups[affixes].setdefault(class_index, column) != column:
                        ambiguous.add(affixes)

    def find_extra_columns(
        prefix: tuple[str, ...], suffix: tuple[str, ...], matched: set[int]
    ) -> tuple[tuple[int, str], ...]:
        extra_columns = []
        for column, tokens in enumerate(column_tokens):
            infix = tokens[len(prefix) : len(tokens) - len(suffix)]
            is_match = column not in matched and infix and (*prefix, *infix, *suffix) == tokens
            if is_match and (not has_numeric_classes or (len(infix) == 1 and infix[0].isdigit())):
                extra_columns.append((column, "_".join(infix) if prefix or suffix else names[column]))
        return tuple(extra_columns)

    ranked = sorted((item for item in groups.items() if item[0] not in ambiguous), key=lambda item: -len(item[1]))
    return tuple(
        ClassColumnGroup(
            *affixes,
            tuple(columns.get(class_index) for class_index in range(len(classes))),
            find_extra_columns(*affixes, set(columns.values())) if len(columns) == len(classes) else (),
        )
        for rank, (affixes, columns) in enumerate(ranked)
        if rank < _MAX_INCOMPLETE_GROUPS or len(columns) == len(classes)
    )
