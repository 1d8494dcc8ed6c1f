"""The types that the loaders return. This module imports no table library."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any, Literal, Protocol, TypeAlias

from ensembler.data.component import Component
from ensembler.data.layout import Layout, PredictionKind
from ensembler.data.pool import Array, Labels, Pool

if TYPE_CHECKING:
    import polars as pl

    from ensembler.io.tabular.submission_template import SubmissionTemplate

FileWriter: TypeAlias = Callable[[IO[bytes]], object]
RowMatchMethod: TypeAlias = Literal["id", "index", "position"]


def copy_file(source: Path, file: IO[bytes]) -> None:
    """`partial(copy_file, source)` is a `FileWriter`."""
    with source.open("rb") as original:
        shutil.copyfileobj(original, file)


@dataclass(frozen=True)
class InferenceInputs:
    """The members' aligned predictions or embeddings for unlabeled rows, in the template's order if there is one."""

    values: list[Array]
    ids: pl.Series | None = None
    id_name: str | tuple[str, ...] | None = None
    template: SubmissionTemplate | None = None
    input_paths: tuple[Path, ...] = ()
    """Every file that was read."""


class FeatureExtractor(Protocol):
    """Turns new raw inputs, such as images or the rows of a table, into the members' embeddings or predictions."""

    @property
    def names(self) -> tuple[str, ...]:
        """The members, in the order of `InferenceInputs.values`."""

    def read_inputs(self, inputs: Any, layout: Layout, sample_submission: str | None) -> InferenceInputs | None:
        """Return the members' values for the argument of `predict`, or None if it holds no raw inputs."""

    def get_file_writers(self) -> Mapping[str, FileWriter]:
        """Return the files that a saved run needs to restore it. One of them is `extractor.json`."""

    def list_components(self) -> Sequence[Component]:
        """Return the components that those files name, whose classes a pickle must carry."""

    def find_serialization_error(self) -> str | None:
        """Describe why those files could not be loaded again, if that is so."""


@dataclass(frozen=True)
class Dataset:
    """A pool and its labels, aligned and validated."""

    pool: Pool
    labels: Labels
    layout: Layout
    ids: pl.Series | None = None
    """The row ids as unmodified text; a struct of such columns for a compound key."""
    notes: tuple[str, ...] = ()
    """A few lines that describe how the inputs were parsed."""
    inputs: tuple[Path, ...] = ()
    """Every file that is read."""
    test: Callable[[Sequence[str]], InferenceInputs] | None = None
    """Reads the test predictions of the named members."""
    extractor: Callable[[Sequence[str]], FeatureExtractor] | None = None
    """For images and tables: builds the extractor for the named members."""
    files: Mapping[str, FileWriter] = field(default_factory=dict)
    """Files that the source adds to the output directory."""
    costs: Mapping[str, float] = field(default_factory=dict)
    """Each candidate's measured milliseconds for one row, by name. Empty unless the source computes the candidates."""
    render_thumbnail: Callable[[int], bytes | None] | None = None
    """For images: returns a small JPEG of the row with this index for the report, or None if it cannot be read."""
    test_labels: Labels | None = None
    """The labels of the rows of `test`, in their order, if they are known. They are only scored."""
    raw_features: Mapping[str, Array] = field(default_factory=dict)
    """By name, the `(rows, columns)` that a candidate only re-encodes. Duplicate rows are sought in these instead,
    since that test takes the columns to be independent."""
    unsuspected: frozenset[str] = frozenset()
    """The candidates whose large lead over the others is no sign of a leak."""


@dataclass(frozen=True)
class ValidationIssue:
    """A reason to reject a candidate."""

    message: str
    tolerated_by: tuple[PredictionKind, ...] = ()
    """The kinds of metric that accept the candidate despite the issue."""


@dataclass(frozen=True)
class ColumnDigest:
    """Hashes of a column that describes a candidate's rows."""

    name: str
    """Empty for the id, which is compared whatever its name."""
    content_hash: int
    """Independent of the order of the rows."""
    sequence_hash: int


@dataclass(frozen=True)
class CandidateInfo:
    """How one candidate was parsed and aligned."""

    name: str = ""
    files: tuple[Path, ...] = ()
    part: str = ""
    """Its name within a table that holds several."""
    id_columns: tuple[str, ...] = ()
    label_columns: tuple[str, ...] = ()
    prediction_columns: tuple[str, ...] = ()
    column_rule: str = ""
    """The name of the rule that selected `prediction_columns`."""
    column_order: tuple[str, ...] = ()
    """The classes or targets in the order of its named columns, if that is not the layout's."""
    row_count: int = 0
    """The length of its table, or 0 for an array."""
    has_prediction_header: bool = True
    """Whether it has no header, or one that names predictions or classes."""
    fingerprint: int = 0
    """A hash of a few of its rows, to find duplicates without another pass over the pool."""
    matched_by: RowMatchMethod = "position"
    column_digests: tuple[ColumnDigest, ...] = ()
    """For rows matched by position: its columns that the labels lack, to compare with other candidates'."""
    is_from_logits: bool = False
    is_from_log1p: bool = False
    has_two_columns: bool = False
    model_columns: tuple[str, ...] = ()
    """The columns that name it, if its table is long."""
    repeat_count: int = 1
    """The number of stacked repeats of cross-validation that were averaged."""
    is_partial: bool = False
    """Whether its aligned values have NaN rows, which it does not predict."""
    absent_row_count: int = 0
    """The number of those rows that its table lacks altogether, and may have lost by truncation."""
    final_rows: tuple[int, ...] = ()
    """The label indices of its table's last few rows, which a truncated file in that order would lack."""
    unused_columns: tuple[str, ...] = ()
    """If its table was inferred to be wide, the other numeric columns."""
    header_hash: int = 0
    """A hash of its table's column names, or 0 without several names."""
    issues: tuple[ValidationIssue, ...] = ()
    is_unrelated: bool = False
    """Whether it failed with `NotAPredictionFileError`."""
    test_files: tuple[Path, ...] = ()

    @property
    def origin(self) -> str:
        if not self.files:
            return f"candidate {self.name!r}"
        return f"{self.files[0]} [{self.part}]" if self.part else str(self.files[0])

    @property
    def id_column(self) -> str | None:
        return " + ".join(self.id_columns) or None


@dataclass(frozen=True)
class LoadedCandidate:
    """A candidate that has been read. Subclasses add its aligned values."""

    candidate: CandidateInfo


@dataclass(frozen=True)
class Inspection:
    """The result of loading a pool, including its errors."""

    candidates: tuple[CandidateInfo, ...]
    errors: tuple[str, ...]
    dataset: Dataset | None
    """The usable candidates, if there are any."""
