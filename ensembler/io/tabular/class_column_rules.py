"""Selection of the prediction columns when a candidate has one column per class or target."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ensembler.data.layout import Layout
from ensembler.data.options import LabelOptions, as_tuple, format_option
from ensembler.data.pool import ROW_SUM_TOLERANCE
from ensembler.errors import InputError
from ensembler.io.formats import name_keywords
from ensembler.io.formats.table import Table, TableOrArray
from ensembler.io.input_errors import NotAPredictionFileError
from ensembler.io.tabular.class_columns import ClassColumnGroup, match_class_names
from ensembler.io.tabular.label_encoding import parse_number
from ensembler.utils.messages import format_list

_MIN_UNIT_SUM_FRACTION = 0.9
"""Columns are class probabilities if more than this fraction of their rows sum to 1 within the tolerance."""
_PER_CLASS_WORDS = name_keywords.PROBABILITY | name_keywords.CLASS | name_keywords.SCORE


def has_unit_row_sums(table: Table, columns: Sequence[int]) -> bool:
    """Whether most rows sum to 1. A few invalid rows are tolerated here and reported by `validate_values`."""
    if any(table.infer_kind(index) == "text" or table.is_nested(index) for index in columns):
        return False
    with np.errstate(invalid="ignore", over="ignore"):
        sums = np.sum([table.read_numbers(index) for index in columns], axis=0)
    filled_sums = sums[np.isfinite(sums) & (sums != 0)]
    return len(filled_sums) > 0 and np.mean(np.abs(filled_sums - 1) < ROW_SUM_TOLERANCE) > _MIN_UNIT_SUM_FRACTION


def find_class_groups(table: Table, columns: Sequence[int], classes: tuple[str, ...]) -> tuple[ClassColumnGroup, ...]:
    included = set(columns)
    return match_class_names(
        tuple(name if index in included else "" for index, name in enumerate(table.names)), classes
    )


def _has_floats(table: Table, group: ClassColumnGroup, _: Layout) -> bool:
    return any(table.infer_kind(index) == "fraction" for index in group.matched_columns)


def _has_non_label_name(_table: Table, group: ClassColumnGroup, _layout: Layout) -> bool:
    return not name_keywords.is_label(" ".join(group.template)) or group.template == ("class",)


def _is_distribution(table: Table, group: ClassColumnGroup, layout: Layout) -> bool:
    return layout.task in ("binary", "multiclass") and has_unit_row_sums(table, group.matched_columns)


def _has_prediction_word(_: Table, group: ClassColumnGroup, layout: Layout) -> bool:
    return layout.wide or not name_keywords.PREDICTION.isdisjoint(group.template)


CLASS_GROUP_RULES: dict[str, Callable[[Table, ClassColumnGroup, Layout], bool]] = {
    "float_values": _has_floats,
    "non_label_name": _has_non_label_name,
    "unit_row_sums": _is_distribution,
    "prediction_word": _has_prediction_word,
}
"""Tie-breakers, since features and one-hot labels can be numbered too. Each keeps the groups that pass it, if any."""


def _is_binary_class_pair(table: Table, group: ClassColumnGroup, layout: Layout) -> bool:
    """Whether columns ending in 0 and 1 are the two classes rather than two models or two features."""
    if has_unit_row_sums(table, group.matched_columns) or not layout.order[0].lstrip("-")[:1].isdigit():
        return True
    if group.extra_columns or any(table.infer_kind(index) == "text" for index in group.matched_columns):
        return False
    if layout.wide:
        return False
    has_negatives = any((table.read_numbers(index) < 0).any() for index in group.matched_columns)
    vocabulary = _PER_CLASS_WORDS | name_keywords.PREDICTION if has_negatives else _PER_CLASS_WORDS
    return vocabulary.issuperset(group.template)


def _iter_class_aliases(layout: Layout) -> Iterator[tuple[str, ...]]:
    """The class names, then the numbers that columns may use for them when the mapping is known."""
    yield layout.order
    if layout.label_type == "bool" and layout.task == "binary":
        yield tuple(str(int(name == "True")) for name in layout.order)
    if layout.stated_order:
        yield from (tuple(str(start + index) for index in range(len(layout.order))) for start in (0, 1))


def select_class_groups(table: Table, columns: Sequence[int], layout: Layout) -> list[ClassColumnGroup]:
    """The groups of `columns` that name every class and rank best under `CLASS_GROUP_RULES`."""
    groups_by_alias = (
        [group for group in find_class_groups(table, columns, names) if group.is_complete]
        for names in _iter_class_aliases(layout)
    )
    groups = next(filter(None, groups_by_alias), [])
    if layout.task == "binary":
        groups = [group for group in groups if _is_binary_class_pair(table, group, layout)]
    elif layout.task != "multiclass":
        groups = [group for group in groups if group.template] or groups
    for rule in CLASS_GROUP_RULES.values():
        if len(groups) > 1:
            groups = [group for group in groups if rule(table, group, layout)] or groups
    for group in groups:
        extra = [index for index, _ in group.extra_columns if table.infer_kind(index) == "fraction"]
        is_single_label = layout.task in ("binary", "multiclass")
        if not extra or not is_single_label or has_unit_row_sums(table, group.matched_columns):
            continue
        if group.template or has_unit_row_sums(table, [*group.matched_columns, *extra]):
            raise InputError(
                f"{table.origin} has {table.format_columns(extra)}, for a class that neither the labels nor the "
                f"first candidate have. The classes are {format_list(layout.order, 20)}."
            )
    return groups


def make_class_columns_error(table: Table, columns: Sequence[int], layout: Layout) -> InputError:
    noun = "class" if layout.task == "multiclass" else "target"
    numeric = [index for index in columns if table.infer_kind(index) != "text"]
    position_hint = (
        f"If its columns are numbered, give the classes in their order with {format_option('classes')}; if not, "
        f"list the columns in the order {format_list(layout.order)} with {format_option('pred')}."
    )
    partial_groups = [group for group in find_class_groups(table, numeric, layout.order) if not group.is_complete]
    if partial_groups and (len(partial_groups[0].matched_columns) > 1 or len(layout.order) < 3):
        missing = [
            repr(name) for name, index in zip(layout.order, partial_groups[0].columns, strict=True) if index is None
        ]
        hint = position_hint if len(numeric) >= len(layout.order) else ""
        matched_names = table.format_columns(partial_groups[0].matched_columns)
        return InputError(
            f"{table.origin} has no column for {noun} {format_list(missing)}: it has {matched_names}. {hint}".strip()
        )
    if len(numeric) < len(layout.order):
        return NotAPredictionFileError(
            f"{table.origin} has no column for each {noun} ({format_list(layout.order)}), which the task "
            f"{layout.task!r} needs: its columns are {table.format_columns()}."
            + (" Save probabilities, not the predicted class." if noun == "class" else "")
        )
    message = (
        f"{table.origin} has no columns that name each {noun} ({format_list(layout.order)}) once: it has "
        f"{table.format_columns(numeric)}. {position_hint}"
    )
    return InputError(message) if has_unit_row_sums(table, numeric) else NotAPredictionFileError(message)


def check_not_negative_class(table: Table, column_index: int, layout: Layout) -> None:
    """A single column is read as the positive class, so reject one named for the negative class."""
    for group in find_class_groups(table, [column_index], layout.classes):
        has_numeric_classes = layout.classes[0].lstrip("-")[:1].isdigit()
        vocabulary = _PER_CLASS_WORDS if has_numeric_classes else _PER_CLASS_WORDS | name_keywords.PREDICTION
        is_class_template = vocabulary.issuperset(group.template)
        if group.columns == (column_index, None) and is_class_template and (group.template or not has_numeric_classes):
            raise InputError(
                f"{table.origin} has a column for class {layout.classes[0]!r} but none for "
                f"{layout.classes[1]!r}, the positive class. If every single column is for "
                f"{layout.classes[0]!r}, set {format_option('positive')}."
            )


def _infer_array_classes(column_count: int, observed: tuple[str, ...]) -> tuple[str, ...] | None:
    if column_count == 1:
        return None
    if column_count > len(observed) and all(parse_number(name) in range(column_count) for name in observed):
        return tuple(map(str, range(column_count)))
    return observed


def infer_candidate_classes(
    candidate: TableOrArray | None, options: LabelOptions, observed: tuple[str, ...]
) -> tuple[str, ...] | None:
    """The classes that the first candidate has columns for, which may include some without rows."""
    if candidate is None:
        return None
    if not isinstance(candidate, Table):
        return _infer_array_classes(candidate.shape[1] if candidate.ndim == 2 else 1, observed)
    excluded = {
        *candidate.index_columns,
        *(candidate.find_column(name) for name in (*as_tuple(options.id), *as_tuple(options.target))),
    }
    columns = [index for index in range(len(candidate.names)) if index not in excluded]
    for index in columns:
        if candidate.is_nested(index) and candidate.infer_kind(index) != "text":
            return _infer_array_classes(candidate.read_numbers(index).shape[-1], observed)
    groups = find_class_groups(candidate, columns, observed) if candidate.has_header else ()
    for group in groups:
        if (
            group.is_complete
            and has_unit_row_sums(candidate, group.matched_columns)
            and not (group.template and group.extra_columns)
        ):
            return observed
        extra = {index: name for index, name in group.extra_columns if candidate.infer_kind(index) == "fraction"}
        if group.is_complete and has_unit_row_sums(candidate, [*group.matched_columns, *extra]):
            classes = (*observed, *extra.values())
            is_numeric = all(parse_number(name) is not None for name in classes)
            return tuple(sorted(classes, key=(lambda name: parse_number(name) or 0) if is_numeric else None))
    float_columns = [index for index in columns if candidate.infer_kind(index) == "fraction"]
    if len(float_columns) > 1 and has_unit_row_sums(candidate, float_columns):
        return observed if candidate.has_header else _infer_array_classes(len(float_columns), observed)
    return observed if any(group.is_complete for group in groups) else None
