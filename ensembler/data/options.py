"""The recipe sections that configure data loading. Importing this module loads no dataframe library."""

from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, ValidatorFunctionWrapHandler, WrapValidator

from ensembler.data.option_aliases import COLUMN_OPTIONS, OPTION_ALIASES
from ensembler.data.pool import Task


class Options(BaseModel):
    """A validated, immutable set of options. An unknown key is an error."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class RecipeString(str):
    """A string from a recipe file, with the directory of that file."""

    directory: Path


def _resolve_location(value: object, validate_string: ValidatorFunctionWrapHandler) -> str:
    directory = value.directory if isinstance(value, RecipeString) else Path.cwd()
    return str(directory / Path(validate_string(value)).expanduser())


Location = Annotated[str, Field(min_length=1), WrapValidator(_resolve_location)]
"""A path or glob, made absolute: relative to the recipe's directory if it is in a recipe, else to the working one."""


class LabelOptions(Options):
    """The labels file and its columns."""

    path: Location | None = None
    """The labels file. If omitted, the label columns are read from the prediction files."""
    id: str | tuple[str, ...] | None = None
    """The id column, or several columns that form a compound key."""
    target: str | tuple[str, ...] | None = None
    """The label column, or several for a multi-label or multi-target task."""
    task: Task | None = None
    """The task type, if it cannot be inferred from the labels and the metric."""
    positive: str | None = None
    """The positive class: the one whose probability a single column of binary predictions holds."""
    weight: str | None = None
    """The column of sample weights."""
    group: str | None = None
    """The column of group ids. Cross-validation keeps the rows of a group in one fold."""
    fold: str | None = None
    """The column that assigns each row to a held-out fold."""
    time: str | None = None
    """A column of numbers or dates. Cross-validation then predicts each period from the earlier ones."""
    ignore_split_columns: bool = False
    """Whether to ignore columns named like `fold`, `group` or `patient_id`, which otherwise define the splits."""


class SubmissionOptions(Options):
    """The format of `submission.csv`."""

    sample: Location | None = None
    """A sample submission, which sets the columns and row order of the output."""
    scale: float = Field(1.0, gt=0)
    """A multiplier for the output values, such as 100 for predictions in 0-1 and a submission in 0-100."""


class ValueOptions(Options):
    """Options for reading predictions from files or arrays."""

    pred: str | tuple[str, ...] | None = None
    """The prediction column or columns, if they cannot be inferred from their names."""
    logits: bool = False
    """Whether to convert candidates with values outside 0 to 1 from logits to probabilities."""
    skip_invalid: bool = False
    """Whether to skip and list invalid candidates instead of raising an error."""
    scale: float = Field(1.0, gt=0)
    """A multiplier for the input predictions, such as 100 for predictions in 0-1 and labels in 1-100."""
    classes: tuple[str, ...] | None = None
    """The class order of unnamed columns, if it is not the sorted order."""
    test: Location | tuple[Location, ...] | None = None
    """Files, directories or globs of test predictions, which are paired with the candidates by name."""
    wide: bool = False
    """Whether each column of a table is a separate candidate."""
    model_column: str | tuple[str, ...] | None = None
    """In a long table, the column or columns that name each row's model, if they cannot be inferred."""
    exclude: str | tuple[str, ...] | None = None
    """Globs of the names or paths of candidates to leave out."""
    allow_partial: bool = False
    """Whether to accept candidates that look truncated or predict few of the rows."""
    log1p: bool = False
    """Whether to convert predictions that were saved as `log(1 + y)` to the scale of the labels."""
    confirm_alignment: bool = False
    """Whether to accept the row and column order as read, even if the values suggest that it is misaligned."""


class FileOptions(ValueOptions):
    """The prediction files, and the options for reading them."""

    files: Location | Annotated[tuple[Location, ...], Field(min_length=1)] = Field(examples=["oof"])
    """Files, directories or globs of out-of-fold predictions."""


def as_tuple(value: str | tuple[str, ...] | None) -> tuple[str, ...]:
    """Normalize an option that takes one string or several."""
    return (value,) if isinstance(value, str) else value or ()


def to_scalar_or_tuple(names: tuple[str, ...]) -> str | tuple[str, ...] | None:
    """The inverse of `as_tuple`."""
    return names[0] if len(names) == 1 else names or None


def format_option(flag: str) -> str:
    """Format an option for an error message: its flag, Python keyword and recipe key."""
    keyword = flag.replace("-", "_")
    return f"--{flag} ({keyword}= in Python, {(OPTION_ALIASES | COLUMN_OPTIONS)[keyword].key} in a recipe)"
