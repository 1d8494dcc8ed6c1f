"""Infers what each column of a table holds, from its name and its cells. No rule reads the labels."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, TypeAlias, get_args

import numpy as np
import polars as pl

from ensembler.columns.rows import InputRows, is_file, parse_timestamp
from ensembler.columns.tabular import TabularKind
from ensembler.data.pool import Array
from ensembler.io.formats import name_keywords
from ensembler.io.formats.table import MISSING_TOKENS, find_number_cells
from ensembler.io.tabular.split_columns import FOLD_WORDS, is_split_column_name
from ensembler.utils.messages import format_list
from ensembler.vision.decoding import IMAGE_SUFFIXES

ColumnRole: TypeAlias = Literal["text", "image", "tabular"]
FEATURE_ROLES: tuple[ColumnRole, ...] = get_args(ColumnRole)

SAMPLE_ROW_COUNT = 1000
MIN_MATCHING_FRACTION = 0.8
"""A column holds numbers, dates or image paths if this fraction of its cells do, not counting missing ones."""
MAX_PLACEHOLDER_COUNT = 2
"""Or if its other cells have this few distinct values, such as `?` and `unknown`."""
MAX_CATEGORY_FRACTION = 0.5
"""A column with more distinct values per cell holds no categories."""
MIN_TEXT_WORDS, MIN_SENTENCE_WORDS = 1.5, 4
"""The mean word count of text whose cells are mostly distinct, and of text whose cells repeat."""
SMALL_CATEGORY_COUNT = 10
"""This few distinct values are categories even if they are sentences, such as the answers of a survey."""
MIN_COUNTER_ROWS = 20
"""With fewer rows, integers may be consecutive by chance."""
MAX_COUNTER_RANGE_RATIO = 1.25
"""Distinct integers are row numbers if their range is at most this many times their count."""

_WORD_PATTERN = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}]{1,2}|\S*\p{L}\S*"
"""Scripts without spaces have about two characters in a word."""
_ID_WORDS = name_keywords.ID - {"key"}
_SAMPLE_WEIGHT_WORDS = name_keywords.WEIGHT | {"sample"}


@dataclass(frozen=True)
class ColumnProfile:
    """Statistics of one column's cells, computed on first use."""

    rows: InputRows
    name: str

    @cached_property
    def _column(self) -> pl.Series:
        return self.rows.table.columns[self.rows.get_column_index(self.name)]

    @cached_property
    def _cells(self) -> pl.Series:
        """The cells that are not missing: stripped text, or numbers."""
        if self._column.dtype.is_numeric():
            return self._column.drop_nulls().drop_nans()
        text = self._column.cast(str).str.strip_chars().drop_nulls()
        return text.filter(~text.str.to_lowercase().is_in(MISSING_TOKENS))

    @cached_property
    def _sample(self) -> pl.Series:
        return self._cells.gather_every(len(self._cells) // SAMPLE_ROW_COUNT + 1).cast(str)

    @cached_property
    def _distinct_count(self) -> int:
        return self._cells.n_unique()

    @property
    def is_nested(self) -> bool:
        return self._column.dtype.is_nested()

    @property
    def is_constant(self) -> bool:
        """One value beside missing cells is a flag, not a constant."""
        return self._distinct_count == 0 or self._column.n_unique() == 1

    @property
    def is_mostly_distinct(self) -> bool:
        return self._distinct_count > max(MAX_CATEGORY_FRACTION * len(self._cells), 2)

    def _is_mostly_true(self, matches: Array) -> bool:
        if not matches.any():
            return False
        has_placeholders = self._sample.filter(~matches).n_unique() <= MAX_PLACEHOLDER_COUNT
        is_varied = self._sample.filter(matches).n_unique() > SMALL_CATEGORY_COUNT
        return matches.mean() >= MIN_MATCHING_FRACTION or (has_placeholders and is_varied)

    @cached_property
    def has_image_names(self) -> bool:
        return self._is_mostly_true(np.array([cell.lower().endswith((*IMAGE_SUFFIXES,)) for cell in self._sample]))

    @cached_property
    def has_image_files(self) -> bool:
        return self.has_image_names and any(path and is_file(path) for path in self.rows.read_images(self.name))

    @cached_property
    def kind(self) -> TabularKind:
        """How the column is encoded if it is tabular. Integers with leading zeros or an id's name are codes."""
        if self._is_mostly_true(find_number_cells(self._sample)):
            has_leading_zeros = self._sample.str.contains(r"^0\d+$").any()
            return "category" if has_leading_zeros or self.has_id_name else "number"
        is_date = ~np.isnan(np.array(list(map(parse_timestamp, self._sample)), float))
        return "date" if self._is_mostly_true(is_date) else "category"

    @property
    def is_text(self) -> bool:
        word_count = self._sample.str.count_matches(_WORD_PATTERN).to_numpy().mean()
        if self.kind != "category" or word_count < MIN_TEXT_WORDS:
            return False
        return self.is_mostly_distinct or (
            word_count >= MIN_SENTENCE_WORDS and self._distinct_count > SMALL_CATEGORY_COUNT
        )

    @property
    def has_distinct_codes(self) -> bool:
        return self.kind == "category" and self.is_mostly_distinct and self._distinct_count > SMALL_CATEGORY_COUNT

    @cached_property
    def has_id_name(self) -> bool:
        """As in `customer_id` or `id_code`, but not `key_count`, nor the fractions of a feature `id_02`."""
        is_named = name_keywords.is_id(self.name) and name_keywords.has_word(self.name, _ID_WORDS)
        return is_named and self.rows.table.infer_kind(self.rows.get_column_index(self.name)) != "fraction"

    @property
    def is_counter(self) -> bool:
        """Whether the cells are distinct integers that follow the row order, or are nearly consecutive."""
        row_count = len(self.rows)
        if self.kind != "number" or self._distinct_count < row_count:
            return False
        values = self.rows.read_numbers(self.name)
        if not np.array_equal(values, np.rint(values)):
            return False
        is_consecutive = np.ptp(values) <= MAX_COUNTER_RANGE_RATIO * row_count
        is_monotonic = abs(np.sign(np.diff(values)).sum()) == row_count - 1
        return name_keywords.is_index(self.name) or (row_count >= MIN_COUNTER_ROWS and (is_consecutive or is_monotonic))


def _has_fold_name(name: str) -> bool:
    return is_split_column_name(name) and name_keywords.has_word(name, FOLD_WORDS)


def _has_sample_weight_name(name: str) -> bool:
    return len(set(name_keywords.split_words(name))) > 1 and name_keywords.has_only_words(name, _SAMPLE_WEIGHT_WORDS)


COLUMN_RULES: dict[str, Callable[[ColumnProfile], bool]] = {
    "lists": lambda profile: profile.is_nested,
    "constant": lambda profile: profile.is_constant,
    "image": lambda profile: profile.has_image_files,
    "images not found": lambda profile: profile.has_image_names,
    "id": lambda profile: profile.has_id_name,
    "text": lambda profile: profile.is_text,
    "row number": lambda profile: profile.is_counter,
    "fold": lambda profile: _has_fold_name(profile.name),
    "sample weight": lambda profile: _has_sample_weight_name(profile.name),
    "distinct codes, not plain numbers or ISO dates": lambda profile: profile.has_distinct_codes,
    "tabular": lambda profile: True,
}
"""The first rule that matches applies. Its key is a `ColumnRole`, or else the reason to ignore the column."""


def infer_column_role(rows: InputRows, name: str) -> str:
    """Return a `ColumnRole`, or else the reason to ignore the column `name`."""
    profile = ColumnProfile(rows, name)
    return next(role for role, matches in COLUMN_RULES.items() if matches(profile))


@dataclass(frozen=True)
class ColumnRoles:
    """The role of each column other than the targets, in the table's order."""

    roles: Mapping[str, str]
    """A `ColumnRole`, or else the reason why the column is ignored."""

    def get_columns(self, *roles: ColumnRole) -> tuple[str, ...]:
        return tuple(name for name, role in self.roles.items() if role in roles)

    @property
    def text(self) -> tuple[str, ...]:
        return self.get_columns("text")

    @property
    def image(self) -> tuple[str, ...]:
        return self.get_columns("image")

    @property
    def tabular(self) -> tuple[str, ...]:
        return self.get_columns("tabular")

    @property
    def features(self) -> tuple[str, ...]:
        return self.get_columns(*FEATURE_ROLES)

    def describe(self) -> str:
        """Return one line, such as `Columns: text: body; tabular: age, plan; ignored: ticket_id (id).`"""
        ignored = [f"{name} ({role})" for name, role in self.roles.items() if role not in FEATURE_ROLES]
        groups = {"text": self.text, "image": self.image, "tabular": self.tabular, "ignored": ignored}
        parts = [f"{title}: {format_list(names, 12)}" for title, names in groups.items() if names]
        return f"Columns: {'; '.join(parts) or 'only the labels'}."
