"""A figure as plain data, which charts.js draws in the report. So each figure is defined once, for both."""

from collections.abc import Sequence
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator

from anchorlens.visual.html import pack
from anchorlens.visual.layout import Picture
from anchorlens.visual.series import Series, references, series_in


def chart_of(figure: Figure, sets: Sequence[str]) -> dict[str, Any]:
    assert isinstance(figure, Picture)
    outline = figure.outline
    panels = [_panel(title, axes, sets) for title, axes in outline.panels]
    columns = figure.axes[0].get_gridspec()
    return {
        "heading": outline.heading,
        "notes": outline.notes,
        "panels": panels,
        "columns": columns and columns.ncols,
    }


@cache
def library() -> str:
    """Observable Plot and d3, packed."""
    folder = files("anchorlens.visual") / "vendor"
    code = b"\n;".join((folder / name).read_bytes() for name in ("d3.min.js", "plot.umd.min.js"))
    return f'<script>window.anchorlensPlot = "{pack(code)}";</script>'


def _panel(title: str, axes: Axes, sets: Sequence[str]) -> dict[str, Any]:
    drawn = series_in(axes)
    # A panel that shows one set alone opens its title with that set's name.
    owners = [name for name in sets if title.startswith((f"{name}\n", f"{name}: ", f"{name}, layer"))]
    panel = {
        "title": title,
        "set": max(owners, key=len, default=None),
        "x": _axis(axes.xaxis),
        "y": _axis(axes.yaxis),
        "levels": references(axes),
        "series": list(map(_series, drawn)),
        "rows": next((one.rows for one in drawn), ()),
        "why": ""
        if drawn or axes.images
        else " ".join(text.get_text().replace("\n", " ") for text in axes.texts),
    }
    for image in axes.images:
        scale = image.colorbar.ax.get_ylabel() if image.colorbar else "AUC"
        values = list(map(_numbers, np.ma.filled(image.get_array(), np.nan)))  # type: ignore[arg-type]
        panel["cells"] = {"values": values, "limits": list(map(float, image.get_clim())), "label": scale}
    return panel


def _axis(axis: Axis) -> dict[str, Any]:
    is_fixed = isinstance(axis.get_major_locator(), FixedLocator)
    return {
        "label": axis.get_label_text().replace("\n", " "),
        "limits": list(map(float, axis.get_view_interval())),
        "log": axis.get_scale() == "log",
        "names": axis.get_major_formatter().format_ticks(list(axis.get_majorticklocs()))
        if is_fixed
        else None,
    }


def _series(series: Series) -> dict[str, Any]:
    line = series.style.line
    return {
        "set": series.dataset,
        "label": series.style.label,
        "colour": series.colour,
        "dash": None if isinstance(line, str) else " ".join(f"{1.6 * part:g}" for part in line[1]),
        **{name: _numbers(getattr(series, name)) for name in ("steps", "value", "low", "high", "n")},
    }


def _numbers(values: Any) -> list[float | None]:
    return [float(f"{value:.6g}") if np.isfinite(value) else None for value in values]
