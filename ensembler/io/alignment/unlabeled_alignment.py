"""Alignment of unlabeled rows: test files, the inputs of `predict` and a sample submission."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import product

from ensembler.data.pool import Array
from ensembler.errors import InputError
from ensembler.io.alignment.id_index import normalize_ids
from ensembler.io.alignment.row_matching import (
    RowJoin,
    check_same_order,
    find_row_number_order,
    join_rows,
    take_aligned_rows,
)
from ensembler.io.alignment.row_source import RowSource
from ensembler.utils.messages import pluralize


class RowAligner:
    """The output takes the order of `sample`, or else of the first of `sources` that identifies its rows."""

    def __init__(
        self, sources: Sequence[RowSource], sample: RowSource | None, partial_sources: Collection[RowSource] = ()
    ) -> None:
        """The `partial_sources` may lack rows."""
        self._sources = _use_frame_indexes([*([sample] if sample else []), *sources], sample)
        self._template = self._sources[sample] if sample else None
        self._partial_sources = {self._sources[source] for source in partial_sources}
        keyed = list(self._sources.values())
        max_row_count = keyed[0].row_count if sample else max(source.row_count for source in keyed)
        keyed.sort(key=lambda source: source in self._partial_sources and source.row_count < max_row_count)
        self._reference = reference = next((source for source in keyed if source.output_key), keyed[0])
        self._joins: dict[RowSource, RowJoin | None] = {}
        if reference.key:
            reference.get_id_index(reference.key)  # Rejects empty and repeated ids.
        key = reference.output_key
        self.ids = reference.read_ids(key) if key else None
        self.id_columns = reference.get_column_names(key) if key != reference.frame_index_key else ()

    def _get_join(self, source: RowSource) -> RowJoin | None:
        reference = self._reference
        if source is not reference and source not in self._joins:
            join = join_rows(source, reference, allow_absent=source in self._partial_sources)
            if join is None and source.row_count != reference.row_count:
                raise InputError(
                    f"{source.origin} has {pluralize(source.row_count, 'row')}, but {reference.origin} has "
                    f"{reference.row_count:,}."
                )
            self._joins[source] = join
        return self._joins.get(source)

    def reorder_rows(self, values: Array, source: RowSource) -> Array:
        """`values`, which has a row for each of `source`'s, in the output's order. A row that it lacks is NaN."""
        join = self._get_join(self._sources[source])
        return take_aligned_rows(values, join.order if join else None)

    def check_positional_sources(self) -> None:
        """Raise `InputError` if a source is matched by position although the inputs show several row orders."""
        reference = self._reference
        joins = {source: self._get_join(source) for source in self._sources.values() if source is not reference}
        positional = [source for source, join in joins.items() if join is None]
        reordered = [source for source, join in joins.items() if join and join.order is not None]
        if positional and reordered:
            raise InputError(
                f"{positional[0].origin} has no ids, and {reordered[0].origin} and {reference.origin} have their rows "
                "in different orders, so its own order is unknown. Give it the columns that identify a row."
            )
        if self._template in positional and self.ids is not None and find_row_number_order(self.ids) is not None:
            raise InputError(
                f"{reference.origin} has shuffled row numbers, and {positional[0].origin} has no ids, so its own order "
                "is unknown. Give it the columns that identify a row."
            )
        representatives = {
            (frozenset(source.attributes), len(source.key)): source for source in (*reversed(joins), reference)
        }
        for source, other in product(positional, representatives.values()):
            if other is not source:
                check_same_order(source, other)
                _check_same_ids(source, other)


def _use_frame_indexes(sources: Sequence[RowSource], sample: RowSource | None) -> dict[RowSource, RowSource]:
    """Each source, with its pandas index as its key if it has no other and the index identifies rows."""
    indexed = [source for source in sources if source.frame_index_key and not source.output_key]
    informative = next((source for source in indexed if source.has_informative_index), None)
    if informative is None:
        return {source: source for source in sources}
    identified = next((source for source in sources if source.output_key), None)

    def is_index_key(source: RowSource) -> bool:
        index = source.read_ids(source.frame_index_key)
        if identified is None:
            return source.has_informative_index or informative.get_id_index(informative.frame_index_key).has_overlap(
                index
            )
        if not source.has_informative_index:
            return False
        if len(identified.key) == 1 and identified.get_id_index(identified.key).has_overlap(index):
            return True
        # An unsorted index shows a shuffle, and nothing shows that the sample went through it too.
        return identified is sample and len(sample.key) == 1 and not normalize_ids(index).cast(int).is_sorted()

    return {
        source: replace(source, key=source.frame_index_key) if source in indexed and is_index_key(source) else source
        for source in sources
    }


def _check_same_ids(source: RowSource, other: RowSource) -> None:
    """Two sources may name their ids differently, so their attributes alone do not compare those."""
    if len(source.key) == len(other.key) == 1 and (join := join_rows(source, other)) and join.order is not None:
        raise InputError(
            f"{source.origin} and {other.origin} have their rows in different orders, and share no key with the "
            "other inputs. Give all of them the columns that identify a row."
        )
