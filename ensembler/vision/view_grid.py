"""Parses a recipe's `views`: a grid or a list of grids, in which each key has a value, a list or a range."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from decimal import Decimal
from itertools import product
from math import prod
from typing import Any, TypeVar

from pydantic import ValidationError, ValidationInfo

from ensembler.data.component import Component
from ensembler.errors import RecipeError

V = TypeVar("V", bound=Component)

MAX_VIEW_CANDIDATES = 100_000


def check_candidate_count(count: int) -> None:
    if count > MAX_VIEW_CANDIDATES:
        raise RecipeError(f"these views produce over {MAX_VIEW_CANDIDATES:,} candidates, which is the limit.")


def count_combinations(grids: Iterable[Mapping[str, Sequence[object]]]) -> int:
    return sum(prod(map(len, grid.values())) for grid in grids)


def _expand_range(name: str, bounds: Mapping[str, Any]) -> list[str]:
    """Uses decimal arithmetic, so that 0.8 to 1.2 in steps of 0.1 includes 1.2."""
    try:
        first, last, step = (Decimal(str(bounds[key])) for key in ("from", "to", "step"))
        step_count = int((last - first) / step) if len(bounds) == 3 and step > 0 and last >= first else None
    except (KeyError, ArithmeticError, ValueError):
        step_count = None
    if step_count is None:
        raise RecipeError(f"{name}: expected an increasing range such as {{from: 160, to: 320, step: 32}}.")
    check_candidate_count(step_count)
    return [str(first + step * index) for index in range(step_count + 1)]


def _expand_values(name: str, raw_value: Any) -> list[Any]:
    values: list[Any] = []
    for item in raw_value if isinstance(raw_value, list | tuple | range) else [raw_value]:
        values += _expand_range(name, item) if isinstance(item, Mapping) else [item]
        check_candidate_count(len(values))
    if not values:
        raise RecipeError(f"{name}: expected at least one value.")
    return values


def _build_view(view_type: type[V], value: Any) -> V:
    try:
        return view_type.model_validate({"value": value})
    except ValidationError as error:
        message = error.errors()[0]["msg"].replace("Input should be", "expected")
        raise RecipeError(f"{view_type.name}: {message}; found {value!r:.80}.") from None


def parse_view_grids(base_type: type[V], raw_value: Any, info: ValidationInfo) -> tuple[dict[str, tuple[V, ...]], ...]:
    raw_grids = raw_value if isinstance(raw_value, list | tuple) else [raw_value]
    if not all(isinstance(grid, Mapping) for grid in raw_grids):
        raise RecipeError("expected a grid such as {size: [160, 224], flip: [false, true]}, or a list of grids.")
    grids = []
    total = 0
    for grid in raw_grids:
        view_types = {name: (info.context or {})["registry"].get(base_type, name) for name in grid}
        values = {name: _expand_values(name, grid[name]) for name in grid}
        check_candidate_count(total := total + count_combinations([values]))
        grids.append({name: tuple(_build_view(view_types[name], value) for value in values[name]) for name in grid})
    return tuple(grids)


def serialize_view_grids(grids: Iterable[Mapping[str, Sequence[Component]]]) -> list[dict[str, list[Any]]]:
    return [{name: [view.dump_options()["value"] for view in views] for name, views in grid.items()} for grid in grids]


def iter_view_combinations(grids: Sequence[Mapping[str, Sequence[V]]]) -> Iterator[tuple[V, ...]]:
    """Each combination lists its views alphabetically, regardless of the key order in the grid."""
    for grid in grids or [{}]:
        yield from product(*(grid[name] for name in sorted(grid)))
