"""The axis limits that a chart leaves open, fitted to its data by Matplotlib's rule but with no figure."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np

from anchorlens.visual.chart import Axis, Chart, HeatMap, Histogram, LinePanel, Panel, PointPanel, Series

Limits = tuple[float, float]
Direction = Literal["x", "y"]


def with_limits(chart: Chart, *, x_margin: float = 0.05, y_margin: float = 0.05) -> Chart:
    """The chart with both limits of every axis filled in. A margin is a share of the data's range."""
    panels = []
    for panel in chart.panels:
        x = _filled(panel.x, _fitted([panel], "x", x_margin))
        y = _filled(panel.y, _fitted(panels_sharing_y(chart, panel), "y", y_margin))
        panels.append(replace(panel, x=x, y=y))
    return replace(chart, panels=panels)


def panels_sharing_y(chart: Chart, panel: Panel) -> Sequence[Panel]:
    """The panels that have the same y limits as `panel`, which is among them."""
    if chart.arrangement.share_y:
        return chart.panels
    if panel.y_group is None:
        return [panel]
    return [other for other in chart.panels if other.y_group == panel.y_group]


def _filled(axis: Axis, fitted: Limits) -> Axis:
    start, end = axis.limits
    if start is None:
        start = fitted[0]
    if end is None:
        end = fitted[1]
    return replace(axis, limits=(start, end))


def _fitted(panels: Sequence[Panel], direction: Direction, margin: float) -> Limits:
    first = panels[0]
    if isinstance(first, HeatMap):
        n_rows, n_columns = first.values.shape
        if direction == "x":
            return -0.5, n_columns - 0.5
        return (n_rows - 0.5, -0.5) if first.first_row_on_top else (-0.5, n_rows - 0.5)
    if isinstance(first, PointPanel) and direction == "y":
        return len(first.rows) - 0.5, -0.5

    low, high = 0.0, 1.0  # of a panel with nothing in it
    shown: list[float] = []
    for panel in panels:
        is_value_axis = direction == ("x" if isinstance(panel, PointPanel) else "y")
        if panel.series:
            shown += _values(panel) if is_value_axis else _steps(panel)
            low, high = _padded(shown, margin)
        if not is_value_axis:
            continue
        for level in panel.levels:
            shown.append(level)
            # A reference line that is in view already, even in the margin, moves nothing.
            if not low <= level <= high:
                low, high = _padded(shown, margin)
    if isinstance(first, Histogram) and direction == "y":
        low = 0.0  # the bars stand on the axis
    return low, high


def _values(panel: Panel) -> list[float]:
    """Every value and every end of an interval that is drawn."""
    values = [0.0] if isinstance(panel, Histogram) else []
    for series in panel.series:
        has_value = np.isfinite(series.value)
        has_interval = np.isfinite(series.low) & np.isfinite(series.high)
        if isinstance(panel, LinePanel):
            has_interval &= has_value
        values += [*series.value[has_value], *series.low[has_interval], *series.high[has_interval]]
    return values


def _steps(panel: Panel) -> list[float]:
    if isinstance(panel, Histogram):
        return list(panel.edges)
    steps = [step for series in panel.series for step in _steps_with_values(series)]
    if isinstance(panel, LinePanel):
        for step in panel.shaded:
            steps += [step - 0.5, step + 0.5]
    return steps


def _steps_with_values(series: Series) -> list[float]:
    return series.steps[np.isfinite(series.value)].tolist()


def _padded(values: Sequence[float], margin: float) -> Limits:
    low = float(min(values, default=0))
    high = float(max(values, default=0))
    magnitude = max(abs(low), abs(high))
    if high - low <= 1e-15 * magnitude:  # a flat line needs some range too
        spread = 0.05 * (magnitude or 1)
        low -= spread
        high += spread
    padding = margin * (high - low)
    return low - padding, high + padding
