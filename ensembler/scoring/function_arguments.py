"""The arguments that a metric function takes besides the labels and predictions: weights, groups and columns."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from ensembler.data.layout import Layout
from ensembler.data.pool import Array, Labels
from ensembler.data.relations import encode_values
from ensembler.scoring.metric import get_metric_groups

GROUPS_PARAMETER = "groups"
WEIGHT_PARAMETER_PATTERN = re.compile(r"s?w|wg?ts?|.*weight.*", re.IGNORECASE)
_LABEL_FIELD, _WEIGHT_FIELD = ".label", ".weight"
"""Fields of the encoded targets. The other fields are named after parameters, so these cannot clash with them."""


def get_parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(function).parameters
    except ValueError:  # A function from an extension module may have no signature.
        return {}


def list_required_parameters(function: Callable[..., Any]) -> list[str]:
    return [
        name
        for name, parameter in get_parameters(function).items()
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]


@dataclass(frozen=True)
class FunctionArguments:
    """Maps a function's parameters to data. The data travels as a structured array with one record per row."""

    weight_parameter: str | None
    """The parameter for sample weights, if that has no default."""
    needs_groups: bool
    columns: tuple[str, ...]
    group_columns: tuple[str, ...]
    """The `columns` that hold the group ids under their own name."""

    @classmethod
    def from_labels(cls, function: Callable[..., Any], required: list[str], labels: Labels, layout: Layout) -> Self:
        """Resolve the `required` parameters that follow the labels and predictions, and an optional `groups`."""
        groups, parameter = get_metric_groups(labels), get_parameters(function).get(GROUPS_PARAMETER)
        has_optional_groups = parameter is not None and parameter.default is None and groups is not None

        def is_weight(name: str) -> bool:
            if name not in labels.columns:
                return bool(WEIGHT_PARAMETER_PATTERN.fullmatch(name))
            return labels.weights is not None and np.array_equal(labels.columns[name], labels.weights)

        def is_group_column(name: str) -> bool:
            if groups is None or name not in labels.columns or name not in layout.ignored:
                return False
            return np.array_equal(encode_values(labels.columns[name]), encode_values(groups))

        weight_parameter = next(filter(is_weight, required), None)
        columns = tuple(name for name in required if name not in (weight_parameter, GROUPS_PARAMETER))
        needs_groups = GROUPS_PARAMETER in required or has_optional_groups
        return cls(weight_parameter, needs_groups, columns, tuple(filter(is_group_column, columns)))

    def encode_targets(self, labels: Labels) -> Array:
        fields = {name: labels.columns[name] for name in self.columns}
        if self.needs_groups and (groups := get_metric_groups(labels)) is not None:
            fields[GROUPS_PARAMETER] = groups
        if not fields:
            return labels.y
        fields |= {
            _LABEL_FIELD: labels.y,
            _WEIGHT_FIELD: np.ones(len(labels)) if labels.weights is None else labels.weights,
        }
        targets = np.empty(len(labels), [(name, values.dtype, values.shape[1:]) for name, values in fields.items()])
        for name, values in fields.items():
            targets[name] = values
        return targets

    def expand_resample(
        self, targets: Array, y_pred: Array, sample_weight: Array
    ) -> tuple[Array, Array, Array, dict[str, Array]]:
        """Return the labels, predictions and sample weights, and copies of the groups and columns by parameter.

        A group whose weights are `n` times the original ones, as in a bootstrap, becomes `n` groups with distinct ids.
        """
        if targets.dtype.names is None:
            return targets, y_pred, sample_weight, {}
        id_names = [GROUPS_PARAMETER] * self.needs_groups + list(self.group_columns)
        multiplicities = sample_weight / targets[_WEIGHT_FIELD]
        counts, new_ids = np.rint(multiplicities).astype(int), {}
        if id_names and counts.max() > 1 and np.allclose(multiplicities, counts):
            copy_indices, rows = np.nonzero(np.arange(counts.max())[:, None] < counts)
            targets, y_pred, sample_weight = targets[rows], y_pred[rows], targets[_WEIGHT_FIELD][rows]
            new_ids = {name: _make_distinct_ids(targets[name], copy_indices) for name in id_names}
        columns = {name: targets[name].copy() for name in (*id_names, *self.columns)}
        return targets[_LABEL_FIELD], y_pred, sample_weight, columns | new_ids


def _make_distinct_ids(ids: Array, copy_indices: Array) -> Array:
    """Return ids that differ between copies. Copy 0 keeps its id."""
    if ids.dtype.kind in "iufM":
        return ids + copy_indices * (np.ptp(ids) + 1)
    ids = ids.astype(str)
    return np.where(copy_indices > 0, ids + "#" + copy_indices.astype(str), ids)
