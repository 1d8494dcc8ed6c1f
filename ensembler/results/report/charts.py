"""SVG charts, by pygal. They contain no user-supplied text: the template renders and escapes the legends."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import pygal
from markupsafe import Markup
from pygal.style import Style

from ensembler.results.report.error_analysis import format_value

# pygal's import hook serves only its maps, and on Python 3.11 makes every failed import in the process warn.
sys.meta_path[:] = [finder for finder in sys.meta_path if type(finder).__module__ != "pygal"]

COLORS = ("#1f63b0", "#e07b00", "#2a9d5c", "#c73e4d", "#7d54b8", "#8a5a3c", "#d45fb0", "#1aa3b3", "#9a9a1c")
GRAY = "#8a919b"
_GUIDE_STYLE = {"color": "#e6e9ed", "dasharray": "none"}


@dataclass(frozen=True)
class ChartSeries:
    name: str
    x: Any
    y: Any
    color: str
    kind: Literal["line", "dots", "guide"] = "line"


@dataclass(frozen=True)
class Chart:
    caption: str
    svg: Markup
    legend: list[tuple[str, str]]


def render_chart(caption: str, titles: tuple[str, str], series_list: Sequence[ChartSeries], **options: Any) -> Chart:
    font_sizes = {f"{part}_font_size": 12 for part in ("label", "major_label", "title")}
    colors = [series.color for series in series_list]
    guide_styles = {
        f"{kind}guide_stroke_{key}": value for kind in ("", "major_") for key, value in _GUIDE_STYLE.items()
    }
    style = Style(
        background="white",
        font_family="system-ui, sans-serif",
        colors=colors,
        opacity=0.75,
        stroke_width=2,
        stroke_opacity=1,
        **font_sizes,
        **guide_styles,
    )
    plot = pygal.XY(
        **{"width": 420, "height": 315, "margin": 10, "margin_right": 24, "max_scale": 7, "min_scale": 3, **options},
        style=style,
        x_title=titles[0],
        y_title=titles[1],
        show_legend=False,
        show_x_guides=False,
        truncate_label=-1,
        js=[],
        disable_xml_declaration=True,
        x_value_formatter=format_value,
        value_formatter=format_value,
    )
    for series in series_list:
        points = [(float(x), float(y)) for x, y in zip(series.x, series.y, strict=True) if np.isfinite([x, y]).all()]
        size, dashes = 2 if series.kind == "dots" else 3.5, {"dasharray": "4, 4"} if series.kind == "guide" else {}
        series_options = {"stroke": series.kind != "dots", "show_dots": series.kind != "guide", "dots_size": size}
        plot.add("", points, stroke_style=dashes, **series_options)
    tree = plot.render_tree()
    for parent in list(tree.iter()):  # Remove the elements that only pygal's JavaScript uses.
        parent[:] = [child for child in parent if child.tag not in ("script", "desc", "title")]
    svg = Markup(pygal.etree.etree.tostring(tree, encoding="unicode"))
    return Chart(caption, svg, [(series.name, series.color) for series in series_list if series.name])
