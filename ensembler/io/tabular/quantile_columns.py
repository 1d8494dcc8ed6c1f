"""Prediction columns that hold several quantiles of one target, such as `0.1`, `q50` and `lgb_p90`."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from ensembler.data.layout import Layout
from ensembler.data.pool import Labels
from ensembler.errors import InputError
from ensembler.io.formats.table import Table, TableOrArray
from ensembler.utils.messages import format_list

_FRACTION_PATTERN = re.compile(r"(?i)(?:^|(?<![a-z])(?:q|p|quantile|pred|forecast)[\W_]?)(0?\.\d+)(?![\d.])")
_PERCENT_PATTERN = re.compile(r"(?i)(?<![a-z])(?:q|p|quantile|percentile)[\W_]?(\d{1,3})(?![\d.])|([\d.]*\d)%")
_MEDIAN = 0.5


def parse_quantile_name(name: str) -> tuple[str, float] | None:
    """Split a column name into the rest of the name and a quantile level. `q975` is 0.975."""
    if match := _FRACTION_PATTERN.search(name):
        level = float(match[1])
    elif match := _PERCENT_PATTERN.search(name):
        digits = match[1] or match[2]
        level = round(float(digits) / (1000 if match[1] and len(digits) == 3 else 100), 6)
    else:
        return None
    return ((name[: match.start()] + name[match.end() :]).strip("_- "), level) if 0 < level < 1 else None


def group_quantile_columns(table: Table, columns: Iterable[int]) -> dict[str, dict[float, int]]:
    """Map the rest of each name to its column indices by level. Numbered names such as `p1`, `p2` are no levels."""
    groups: dict[str, dict[float, int]] = defaultdict(dict)
    for index in columns if table.has_header else ():
        if (parsed := parse_quantile_name(table.names[index])) and table.infer_kind(index) != "text":
            groups[parsed[0]][parsed[1]] = index
    return {stem: group for stem, group in groups.items() if max(group) >= _MEDIAN}


def select_quantile_columns(table: Table, columns: Iterable[int], layout: Layout) -> dict[str, tuple[int, ...]]:
    """Return each model's columns for `layout.quantiles`. Raise `InputError` if the names give other levels."""
    groups = group_quantile_columns(table, columns)
    complete = {stem: group for stem, group in groups.items() if group.keys() >= set(layout.quantiles)}
    if groups and not complete:
        raise InputError(
            f"{table.origin} has columns for the quantiles {format_list(sorted(next(iter(groups.values()))), 30)}, "
            f"expected {format_list(layout.quantiles, 30)}. Set the levels that every candidate has with the metric's "
            "option `alpha`."
        )
    return {stem: tuple(group[level] for level in layout.quantiles) for stem, group in complete.items()}


def apply_quantile_levels(
    labels: Labels, layout: Layout, levels: tuple[float, ...], first_candidate: TableOrArray | None
) -> tuple[Labels, Layout]:
    """Give a regression task a column for each of `levels`, which default to those that `first_candidate` names."""
    if not levels and isinstance(first_candidate, Table):
        requested = [index for name in layout.pred if (index := first_candidate.find_column(name)) is not None]
        groups = group_quantile_columns(first_candidate, requested or range(len(first_candidate.names)))
        levels = next((tuple(sorted(group)) for group in groups.values() if len(group) > 1), ())
    if len(levels) < 2:
        return labels, layout.model_copy(update={"quantiles": levels})
    names, y = tuple(map(str, levels)), np.repeat(labels.y[:, None], len(levels), axis=1)
    fields = {"task": "multitarget", "classes": names, "order": names, "quantiles": levels, "spread": None}
    return replace(labels, task="multitarget", y=y, classes=names, quantiles=levels), layout.model_copy(update=fields)
