"""The options of the `table` source. Importing this module loads neither Keras nor Polars."""

from __future__ import annotations

from os import PathLike, fspath
from typing import Annotated, Any, Self, TypeAlias

from pydantic import Field, ValidatorFunctionWrapHandler, WrapValidator, model_validator

from ensembler.data.options import Location, Options
from ensembler.errors import RecipeError
from ensembler.vision.base import Backbone, ViewGrids
from ensembler.vision.view_grid import serialize_view_grids

ColumnNames: TypeAlias = str | tuple[str, ...] | None


def _validate_table(value: Any, validate_location: ValidatorFunctionWrapHandler) -> Any:
    from ensembler.io.memory_loader import is_frame

    if isinstance(value, list | tuple) and len(value) == 1:  # A repeatable flag gives a list.
        value = value[0]
    return value if is_frame(value) else validate_location(fspath(value) if isinstance(value, PathLike) else value)


TableLocation = Annotated[Location, WrapValidator(_validate_table)]
"""A path, or in Python a pandas or Polars data frame."""


class TableOptions(Options):
    """A table, the roles of its columns, and the backbones and views that embed them."""

    path: TableLocation = Field(examples=["train.csv"])
    """A table file with a header, or in Python a data frame."""
    test: TableLocation | None = None
    """A table of test rows."""
    text: ColumnNames = None
    """The text columns. By default they are inferred; an empty list means none."""
    image: ColumnNames = None
    """The columns of image paths, likewise. A relative path starts from the table's directory."""
    tabular: ColumnNames = None
    """The columns of numbers, dates and categories, likewise."""
    exclude: ColumnNames = None
    """Names or globs of columns to leave out."""
    backbones: tuple[Backbone, ...] = ()
    """Each text backbone embeds every text column, beside the built-in n-grams. Each image backbone embeds every
    image column."""
    views: ViewGrids = ()
    """A grid of views, or a list of grids, for the image backbones."""

    _seed: int = 0

    @model_validator(mode="after")
    def _validate_frozen_backbones(self) -> Self:
        if any(backbone.train for backbone in self.backbones):
            raise RecipeError("the backbones of a table are frozen. For `train`, use the `images` source.")
        return self

    def with_seed(self, seed: int) -> Self:
        seeded = self.model_copy()
        seeded._seed = seed
        return seeded

    @property
    def seed(self) -> int:
        return self._seed

    def dump_options(self) -> dict[str, Any]:
        tables = {key: getattr(self, key) for key in ("path", "test")}
        frames = {key: "a data frame given in Python" for key in tables if not isinstance(tables[key], str | None)}
        return {**dict(self), **frames, "views": serialize_view_grids(self.views)}
