"""The ordered rules that select the prediction column when a candidate has one column."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from ensembler.data.layout import Layout
from ensembler.io.formats.name_keywords import (
    DIAGNOSTIC,
    LOGIT,
    LOSS,
    PREDICTION,
    SCORE,
    has_only_words,
    has_word,
    split_words,
)
from ensembler.io.formats.table import Table
from ensembler.io.tabular.class_column_rules import find_class_groups
from ensembler.io.tabular.quantile_columns import parse_quantile_name


@dataclass(frozen=True)
class _Context:
    """The non-text columns that the rules choose from."""

    table: Table
    layout: Layout
    is_unlabeled: bool
    numeric: list[int]
    label_like: list[int]
    """Columns that are named like labels but may hold predictions. They are not in `numeric`."""

    def filter_floats(self, columns: list[int]) -> list[int]:
        return [index for index in columns if self.table.infer_kind(index) == "fraction"]

    def filter_by_name(self, columns: list[int], predicate: Callable[[str], bool]) -> list[int]:
        return [index for index in columns if predicate(self.table.names[index])]

    @cached_property
    def floats(self) -> list[int]:
        return self.filter_floats(self.numeric)

    @cached_property
    def prediction_named(self) -> list[int]:
        return self.filter_by_name(self.numeric, lambda name: has_word(name, PREDICTION))

    @property
    def prediction_values(self) -> list[int]:
        """`prediction_named` without the integer columns of a classifier, which hold predicted classes."""
        return self.filter_floats(self.prediction_named) if self.layout.is_classification else self.prediction_named


def is_diagnostic_column(name: str) -> bool:
    """Whether `name` is that of an error, a deviation, or a quantile other than the median."""
    words = [word for word in split_words(name) if not word.isdigit()]
    # `lgb_mae` may be a model that was trained on that loss.
    if DIAGNOSTIC.intersection(words[-1:] + words[:1]) or LOSS.issuperset(words or [""]):
        return True
    return words[-1:] in (["q"], ["quantile"]) and (parse_quantile_name(name) or ("", 0.5))[1] != 0.5


def _match_prediction_word(context: _Context) -> list[int]:
    """A name with a prediction word, such as `lgb_oof`. Logits are used only if there is nothing else."""
    columns = context.prediction_values
    return context.filter_by_name(columns, lambda name: not has_word(name, LOGIT)) or columns


def _match_prediction_name(context: _Context) -> list[int]:
    """A name made of prediction words only, such as `pred` or `y_prob`."""
    columns = _match_prediction_word(context)
    return context.filter_by_name(columns, lambda name: has_only_words(name, PREDICTION | {"y"}))


def _match_training_name(context: _Context) -> list[int]:
    """The name that a prediction column had in training."""
    return context.filter_by_name(context.numeric, lambda name: name in context.layout.columns)


def _match_training_label_name(context: _Context) -> list[int]:
    return context.filter_by_name(context.label_like, lambda name: name in context.layout.columns)


def _match_label_name_probability(context: _Context) -> list[int]:
    """Floats cannot be class labels, even in a column named `target`."""
    return context.filter_floats(context.label_like) if context.layout.is_classification else []


def _match_positive_class_name(context: _Context) -> list[int]:
    """A float column named for the positive class, unless that name ends in a digit, as a feature's may."""
    classes = context.layout.classes
    if not classes or classes[1][-1:].isdigit():
        return []
    positive = {group.columns[1] for group in find_class_groups(context.table, context.floats, classes)}
    return [index for index in context.floats if index in positive]


def _match_score_name(context: _Context) -> list[int]:
    return context.filter_by_name(context.floats, lambda name: has_only_words(name, SCORE))


def _match_float_column(context: _Context) -> list[int]:
    """Any float column, or integer column with a prediction word."""
    columns = {*context.floats, *context.prediction_named}
    if context.is_unlabeled and not context.layout.is_classification:
        # Without labels to compare it with, a varying column named like the target may hold predictions too.
        columns.update(index for index in context.label_like if context.table.columns[index].n_unique() > 1)
    return sorted(columns)


def _match_target_name(context: _Context) -> list[int]:
    columns = [] if context.numeric else context.label_like
    return context.filter_by_name(columns, lambda name: name in context.layout.target)


def _match_label_name(context: _Context) -> list[int]:
    return context.filter_floats(context.label_like) if context.numeric else context.label_like


def _match_wide_columns(context: _Context) -> list[int]:
    """Every float or prediction column, except errors, deviations and the bounds of an interval."""
    columns = sorted({*context.floats, *context.prediction_values, *_match_training_name(context)})
    return context.filter_by_name(columns, lambda name: not is_diagnostic_column(name)) or columns


SINGLE_COLUMN_RULES: dict[str, Callable[[_Context], list[int]]] = {
    "prediction_name": _match_prediction_name,
    "prediction_word": _match_prediction_word,
    "training_name": _match_training_name,
    "training_label_name": _match_training_label_name,
    "label_name_probability": _match_label_name_probability,
    "positive_class_name": _match_positive_class_name,
    "score_name": _match_score_name,
    "float_column": _match_float_column,
    "target_name": _match_target_name,
    "label_name": _match_label_name,
    "numeric_column": lambda context: context.numeric,
}
"""The first rule that matches any column applies."""

WIDE_TABLE_RULES: dict[str, Callable[[_Context], list[int]]] = {
    "wide_columns": _match_wide_columns,
    "numeric_column": lambda context: context.numeric,
}
"""These replace `SINGLE_COLUMN_RULES` if `wide` is set. Every match is a candidate."""


def apply_single_column_rules(
    table: Table, columns: Sequence[int], label_like: Sequence[int], layout: Layout, is_unlabeled: bool
) -> tuple[str, list[int]]:
    """The name of the first rule that matches, and its matches among `columns` and `label_like`."""
    numeric, label_like = (
        [index for index in indices if table.infer_kind(index) != "text"] for indices in (columns, label_like)
    )
    context = _Context(table, layout, is_unlabeled, numeric, label_like)
    for name, rule in (WIDE_TABLE_RULES if layout.wide else SINGLE_COLUMN_RULES).items():
        if matches := rule(context):
            return name, matches
    return "", []
