"""The loaded labels, whose rows are the reference that candidates are aligned to."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from ensembler.data.layout import Layout
from ensembler.data.options import as_tuple
from ensembler.data.pool import Array, Labels, MetricRequirements
from ensembler.io.alignment.id_columns import (
    find_key,
)
from ensembler.io.alignment.id_index import IdIndex
from ensembler.io.alignment.row_source import RowSource
from ensembler.io.formats.table import Table


@dataclass(frozen=True)
class LabelTable:
    origin: str
    labels: Labels
    layout: Layout
    row_source: RowSource
    metric: str | None = None
    """The metric that determined the task; None if `task` was set."""
    notes: tuple[str, ...] = ()
    """Messages for the user on what was inferred."""
    is_labeled: Array | None = None
    """If labels are missing, a mask of the other rows. `labels` has placeholders until `load_pool` removes them."""
    has_metadata: Array | None = None
    """If weights, groups, folds or times came from a candidate that lacks rows, a mask of the rows that it has."""
    requirements: MetricRequirements | None = None

    @property
    def table(self) -> Table | None:
        """The table that the labels came from."""
        return self.row_source.table

    @property
    def id_index(self) -> IdIndex | None:
        return self.row_source.id_index

    @property
    def frame_index(self) -> IdIndex | None:
        """The labels' pandas index, unless it is the default range."""
        source = self.row_source
        return source.get_id_index(source.frame_index_key) if source.has_informative_index else None

    def make_row_source(self, table: Table, excluded: Collection[int] = ()) -> RowSource:
        """The row source of another table of the same rows. The `excluded` columns cannot be in its key."""
        key = find_key(table, [as_tuple(self.layout.id)], self.id_index, excluded)
        return RowSource(table.origin, len(table), table, key, frozenset(excluded))
