"""A panel's two axes in Matplotlib: their labels, limits and ticks, and the room that long tick labels need."""

import math
from dataclasses import replace
from typing import Any

from matplotlib.axes import Axes
from matplotlib.axis import XAxis, YAxis
from matplotlib.ticker import MaxNLocator, NullLocator

from anchorlens.visual.canvas import USUAL_FONT_SIZE, Canvas
from anchorlens.visual.chart import (
    Axis,
    BlankPanel,
    Chart,
    HeatMap,
    Histogram,
    LinePanel,
    Panel,
    PointPanel,
    Ticks,
)
from anchorlens.visual.lettering import inches, literal, plain

_ROUND_STEPS = [1, 2, 5, 10]
_HEIGHT_PER_LENGTH = {0: 0, 45: 0.72, 90: 1}  # of a label, by its rotation
# Upright labels. Lengths are in inches.
_UPRIGHT_WIDTH = 0.17  # of one label, where the figure may grow
_UPRIGHT_PER_INCH = 8  # where it may not
_BESIDE_UPRIGHT = 1.4  # the part of the width that is not the panel


def fit_tick_labels(chart: Chart, canvas: Canvas) -> Chart:
    """The chart with no more tick labels than fit, and with room for those that ask for it."""
    panels = []
    for panel in chart.panels:
        panels.append(replace(panel, x=_thinned(panel.x, canvas), y=_thinned(panel.y, canvas)))

    x_ticks = [panel.x.ticks for panel in panels if isinstance(panel.x.ticks, Ticks)]
    y_ticks = [panel.y.ticks for panel in panels if isinstance(panel.y.ticks, Ticks)]
    heights = [_HEIGHT_PER_LENGTH[ticks.rotation] * _longest(ticks) for ticks in x_ticks if ticks.make_room]
    widths = [_longest(ticks) for ticks in y_ticks if ticks.make_room]
    arrangement = replace(
        chart.arrangement,
        bottom_margin=chart.arrangement.bottom_margin + max(heights, default=0),
        side_margin=chart.arrangement.side_margin + max(widths, default=0),
    )
    n_upright = max((len(ticks.labels) for ticks in x_ticks if ticks.rotation == 90), default=0)
    if arrangement.panel_size:
        width, height = arrangement.panel_size
        arrangement = replace(arrangement, panel_size=(max(width, _UPRIGHT_WIDTH * n_upright), height))
    return replace(chart, panels=panels, arrangement=arrangement)


def format_axes(axes: Axes, panel: Panel, canvas: Canvas) -> None:
    if isinstance(panel, BlankPanel):
        axes.set_axis_off()
        return
    axes.set_xlabel(panel.x.label, fontsize=canvas.font_size(), **literal())
    axes.set_ylabel(panel.y.label, fontsize=canvas.font_size(), **literal())
    _choose_numbers(axes, panel)
    if panel.x.log:
        axes.set_xscale("log")
    if panel.y.log:
        axes.set_yscale("log")
    # Setting no limit at all leaves the axis free to grow with what the user adds.
    if panel.x.limits != (None, None):
        axes.set_xlim(*panel.x.limits)
    if panel.y.limits != (None, None):
        axes.set_ylim(*panel.y.limits)
    _set_ticks(axes.xaxis, panel.x)
    _set_ticks(axes.yaxis, panel.y)
    if isinstance(panel, PointPanel):
        axes.tick_params(axis="y", length=0)
        axes.set_ylim(len(panel.rows) - 0.5, -0.5)


def _choose_numbers(axes: Axes, panel: Panel) -> None:
    """Which numbers get a tick, unless the panel's axes say otherwise."""
    match panel:
        case LinePanel():
            is_counted = not any((series.steps % 1).any() for series in panel.series)
            axes.xaxis.set_major_locator(
                _whole_numbers() if is_counted else MaxNLocator(4, steps=_ROUND_STEPS)
            )
            axes.yaxis.set_major_locator(MaxNLocator("auto", steps=_ROUND_STEPS, min_n_ticks=3))
        case PointPanel():
            axes.xaxis.set_major_locator(MaxNLocator("auto", steps=_ROUND_STEPS))
        case HeatMap():
            axes.xaxis.set_major_locator(_whole_numbers())
            axes.yaxis.set_major_locator(_whole_numbers())
        case Histogram() if not panel.is_empty:
            axes.locator_params(axis="x", nbins=5)
            axes.locator_params(axis="y", nbins=5, integer=True)


def _whole_numbers() -> MaxNLocator:
    return MaxNLocator("auto", integer=True, steps=_ROUND_STEPS, min_n_ticks=1)


def _set_ticks(target: XAxis | YAxis, axis: Axis) -> None:
    ticks = axis.ticks
    if ticks == "percent":
        target.set_major_locator(MaxNLocator("auto", steps=[2, 2.5, 5, 10], min_n_ticks=3))
    elif ticks == "hidden":
        side = "bottom" if isinstance(target, XAxis) else "left"
        hidden: dict[str, Any] = {side: False, f"label{side}": False}
        target.set_tick_params(**hidden)
    elif isinstance(ticks, Ticks):
        labels = [plain(label) for label in ticks.labels]
        options = literal()
        if ticks.rotation:
            options["rotation"] = ticks.rotation
        if ticks.rotation == 45:  # a slanted label ends at its tick
            options |= {"ha": "right", "rotation_mode": "anchor"}
        target.set_ticks(_positions(ticks), labels, **options)
        if axis.log:
            target.set_minor_locator(NullLocator())


def _thinned(axis: Axis, canvas: Canvas) -> Axis:
    ticks = axis.ticks
    if not isinstance(ticks, Ticks) or ticks.at_most is None:
        return axis
    at_most: float = ticks.at_most
    if ticks.rotation == 90 and canvas.width:
        at_most = max(_UPRIGHT_PER_INCH * (canvas.width - _BESIDE_UPRIGHT), 1)
    stride = math.ceil(len(ticks.labels) / at_most)
    kept = replace(ticks, labels=ticks.labels[::stride], positions=_positions(ticks)[::stride])
    return replace(axis, ticks=kept)


def _positions(ticks: Ticks) -> list[float]:
    if ticks.positions is None:
        return list(range(len(ticks.labels)))
    return list(ticks.positions)


def _longest(ticks: Ticks) -> float:
    return max(inches(plain(label), USUAL_FONT_SIZE - 1) for label in ticks.labels)
