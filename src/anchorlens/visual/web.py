"""A `Chart` as the JSON that charts.js draws in the report. No Matplotlib figure is made."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from importlib.resources import files
from typing import Any

import numpy as np
from jaxtyping import Float

from anchorlens.visual.absences import without_idle_keys
from anchorlens.visual.chart import Axis, Chart, HeatMap, Panel, PointPanel, Series, Ticks
from anchorlens.visual.colours import colours_of
from anchorlens.visual.html import pack
from anchorlens.visual.limits import with_limits

_PIXELS_PER_DASH_UNIT = 1.6


def web_chart(chart: Chart, sets: Sequence[str]) -> dict[str, Any]:
    """`sets` are all those of the study, so that each keeps its colour."""
    colours = colours_of(chart, sets)
    chart = without_idle_keys(chart)
    return {
        "heading": chart.heading,
        "styles": chart.legend.styles,
        "definitions": list(chart.definitions),
        "notes": list(chart.notes),
        "panels": [_panel(panel, colours) for panel in with_limits(chart).panels],
        "columns": chart.arrangement.columns(len(chart.panels)),
    }


@cache
def library() -> str:
    """Observable Plot and d3, packed in a <script> element."""
    folder = files("anchorlens.visual") / "vendor"
    code = b"\n;".join((folder / name).read_bytes() for name in ("d3.min.js", "plot.umd.min.js"))
    return f'<script>window.anchorlensPlot = "{pack(code)}";</script>'


def _panel(panel: Panel, colours: Mapping[str, str]) -> dict[str, Any]:
    content: dict[str, Any] = {
        "title": panel.title,
        "set": panel.dataset,
        "x": _axis(panel.x),
        "y": _axis(panel.y),
        "levels": [float(level) for level in panel.levels],
        "series": [_series(series, colours[series.dataset]) for series in panel.series],
        "rows": list(panel.rows) if isinstance(panel, PointPanel) else [],
        "why": panel.why_empty if panel.is_empty else "",
    }
    if isinstance(panel, PointPanel):
        content["rowName"] = panel.row_name
    if isinstance(panel, HeatMap):
        content["cells"] = {
            "values": [_numbers(row) for row in panel.values],
            "limits": [float(limit) for limit in panel.value_limits],
            "label": panel.value_label,
            "boxed": [[int(row), int(column)] for row, column in panel.boxed],
        }
    return content


def _axis(axis: Axis) -> dict[str, Any]:
    return {
        "label": axis.label.replace("\n", " "),
        "limits": np.array(axis.limits, dtype=float).tolist(),
        "log": axis.log,
        "names": list(axis.ticks.labels) if isinstance(axis.ticks, Ticks) else None,
    }


def _series(series: Series, colour: str) -> dict[str, Any]:
    dashes = [f"{_PIXELS_PER_DASH_UNIT * length:g}" for length in series.style.dashes]
    return {
        "set": series.dataset,
        "label": series.style.label,
        "colour": colour,
        "dash": " ".join(dashes) or None,
        "steps": _numbers(series.steps),
        "value": _numbers(series.value),
        "low": _numbers(series.low),
        "high": _numbers(series.high),
        "n": _numbers(series.n),
    }


def _numbers(values: Float[np.ndarray, " step"]) -> list[float | None]:
    """Six digits are more than a reader sees, and keep the page small."""
    return [float(f"{value:.6g}") if math.isfinite(value) else None for value in values.tolist()]
