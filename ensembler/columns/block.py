"""The base class of the transformations from a table's columns to embeddings."""

from __future__ import annotations

import statistics
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Self

import numpy as np

from ensembler.data.component import Component
from ensembler.data.options import Options
from ensembler.data.pool import Array
from ensembler.io.dataset import FileWriter
from ensembler.utils import hashing

if TYPE_CHECKING:
    from ensembler.columns.rows import InputRows

_TIMED_ROW_COUNT = 5


class ColumnCandidate(Options):
    """An embedding of `width` features that is computed from `columns`."""

    name: str
    columns: tuple[str, ...]
    width: int


@dataclass(frozen=True)
class SavedBlock:
    """The arguments of `Block.load_block`."""

    candidates: tuple[ColumnCandidate, ...]
    path: Path
    """The block's `main_file`."""
    digest: str
    registry: object
    trust: bool

    def read_verified_bytes(self) -> bytes:
        hashing.verify_saved_file(self.path, self.digest)
        return self.path.read_bytes()


class Block(ABC):
    """Computes one or more candidates from the columns of a table. It is thread-safe, and never sees a label.

    Attributes:
        kind: The block's type in a saved run.
        main_file: The file that holds its state, or else the digests of its other files.
    """

    kind: ClassVar[str]
    main_file: ClassVar[str]
    candidates: tuple[ColumnCandidate, ...]

    @abstractmethod
    def embed_rows(self, rows: InputRows) -> list[Array]:
        """Return float32 `(rows, width)` for each of `candidates`."""

    @abstractmethod
    def get_file_writers(self) -> dict[str, FileWriter]:
        """Return the files that `load_block` reads, by their paths in the block's directory."""

    @classmethod
    @abstractmethod
    def load_block(cls, saved: SavedBlock) -> Self: ...

    def select_candidates(self, names: Collection[str]) -> Self:
        """Return a block with only the candidates in `names`. Override it if a block can have several."""
        return self

    def list_components(self) -> Sequence[Component]:
        """As in `FeatureExtractor`."""
        return ()

    def find_serialization_error(self) -> str | None:
        """As in `FeatureExtractor`."""
        return None


@dataclass(frozen=True)
class FittedBlock:
    """A block, with each candidate's embeddings of the training rows and its milliseconds for one row."""

    block: Block
    values: Iterable[Array]
    costs: Sequence[float]
    render_thumbnail: Callable[[int], bytes | None] | None = None
    """As in `Dataset`."""


def measure_cost(process_row: Callable[[int], object], row_count: int) -> float:
    """Return the median milliseconds of `process_row` over a few evenly spaced row indices."""

    def iterate_seconds() -> Iterator[float]:
        for row in np.linspace(0, row_count - 1, _TIMED_ROW_COUNT, dtype=int):
            start_time = time.perf_counter()
            process_row(row)
            yield time.perf_counter() - start_time

    return float(f"{1000 * statistics.median(iterate_seconds()):.3g}")


def embed_training_rows(block: Block, rows: InputRows) -> FittedBlock:
    """Embed `rows` with a block that has one candidate and no cache."""
    cost = measure_cost(lambda row: block.embed_rows(rows.take_rows(np.array([row]))), len(rows))
    return FittedBlock(block, block.embed_rows(rows), [cost])


def index_distinct_inputs(inputs: Sequence[object], distinct: Sequence[object]) -> Array:
    """Return the index of each of `inputs` in `distinct`, or -1 if it is not there."""
    indices = {value: index for index, value in enumerate(distinct)}
    return np.array([indices.get(value, -1) for value in inputs])


def gather_embeddings(embeddings: Array, indices: Array) -> Array:
    """Return `embeddings[indices]`, with zeros for the index -1, which marks a missing input."""
    gathered = np.zeros((len(indices), embeddings.shape[1]), np.float32)
    gathered[indices >= 0] = embeddings[indices[indices >= 0]]
    return gathered
