"""Tables whose cells are shaded by their values. Their labels stay text, which a browser can search and wrap."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ensembler.data.pool import Array
from ensembler.results.number_format import choose_score_format
from ensembler.results.view_names import parse_view_from_name

MAX_SIZE_BINS, MAX_HEATMAP_MODELS = 20, 12
_MAX_COLUMN_TITLE_LENGTH = 8


@dataclass(frozen=True)
class HeatmapCell:
    text: str
    shade: float
    """From 0 to 1."""
    tooltip: str = ""
    is_marked: bool = False


@dataclass(frozen=True)
class Heatmap:
    corner: str
    columns: Sequence[str]
    rows: list[tuple[str, list[HeatmapCell | None]]]
    caption: str = ""


def build_square_heatmap(
    corner: str, names: Sequence[str], values: Array, shades: Array, format_cell: Callable[[float], str]
) -> Heatmap:
    """Its columns are numbered, unless the names are short."""
    are_names_short = max(map(len, names)) <= _MAX_COLUMN_TITLE_LENGTH
    titles = names if are_names_short else [f"{index}. {name}" for index, name in enumerate(names, 1)]
    rows: list[tuple[str, list[HeatmapCell | None]]] = [
        (
            title,
            [
                HeatmapCell(format_cell(value), shade) if np.isfinite(value) else None
                for value, shade in zip(row_values, row_shades, strict=True)
            ],
        )
        for title, row_values, row_shades in zip(titles, values, shades, strict=True)
    ]
    return Heatmap(corner, names if are_names_short else [str(index + 1) for index in range(len(names))], rows)


def normalize_shades(values: Array) -> Array:
    """Scale to [0, 1], clipping the lowest decile so that outliers do not reduce the contrast."""
    finite = values[np.isfinite(values)]
    low, high = (np.quantile(finite, 0.1, method="lower"), finite.max()) if finite.size else (0, 0)
    return np.clip((values - low) / (high - low), 0, 1) if high > low else np.full(values.shape, 0.5)


def _group_sizes(sides: Sequence[int]) -> dict[int, str]:
    bins = np.array_split(np.unique(sides), min(MAX_SIZE_BINS, len(set(sides))))
    return {
        int(side): f"{size_bin[0]}" + f" to {size_bin[-1]}" * (len(size_bin) > 1)
        for size_bin in bins
        for side in size_bin
    }


def build_size_heatmaps(scores: Mapping[str, float], sign: int, members: Mapping[str, float]) -> Iterator[Heatmap]:
    """Yield a heatmap of the best score by height and width for each model, best model first."""
    ranked = sorted((name for name in scores if np.isfinite(scores[name])), key=lambda name: -sign * scores[name])
    views = {name: view for name in ranked if (view := parse_view_from_name(name))}
    spec = choose_score_format(scores.values())
    for model in list(dict.fromkeys(view.model for view in views.values()))[:MAX_HEATMAP_MODELS]:
        model_views = {name: view for name, view in views.items() if view.model == model}
        heights, widths = (
            _group_sizes([view.height for view in model_views.values()]),
            _group_sizes([view.width for view in model_views.values()]),
        )
        cell_keys = {name: (heights[view.height], widths[view.width]) for name, view in model_views.items()}
        best = {cell_key: name for name, cell_key in reversed(cell_keys.items())}
        member_cells, shades = (
            {cell_keys.get(name) for name in members},
            normalize_shades(sign * np.array([*map(scores.get, best.values())])),
        )
        cells = {
            cell_key: HeatmapCell(
                f"{scores[name]:#.3g}", shade, f"{name}: {scores[name]:{spec}}", cell_key in member_cells
            )
            for (cell_key, name), shade in zip(best.items(), shades, strict=True)
        }
        columns, best_name = list(dict.fromkeys(widths.values())), next(iter(model_views))
        rows = [
            (height, [cells.get((height, width)) for width in columns]) for height in dict.fromkeys(heights.values())
        ]
        yield Heatmap("height \\ width", columns, rows, f"{model}: best is {best_name} ({scores[best_name]:{spec}})")
