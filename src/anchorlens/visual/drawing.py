"""Draws a `Chart` with Matplotlib."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

from matplotlib.figure import Figure

from anchorlens.visual.absences import without_idle_keys
from anchorlens.visual.canvas import Canvas
from anchorlens.visual.chart import BlankPanel, Chart, Key, Legend, LinePanel
from anchorlens.visual.colours import colours_of
from anchorlens.visual.crowds import is_crowded, split_by_set
from anchorlens.visual.layout import new_figure, write_notes
from anchorlens.visual.limits import panels_sharing_y
from anchorlens.visual.marks import draw_marks
from anchorlens.visual.ticks import fit_tick_labels, format_axes
from anchorlens.visual.users_axes import in_users_axes, share_y


def draw(chart: Chart, canvas: Canvas) -> Figure:
    """A new figure, or that of the canvas's axes. Where the user has fixed the size, each note is a Python warning."""
    colours = colours_of(chart, canvas.sets)
    chart = _with_dots_in_keys(without_idle_keys(chart))
    if is_crowded(chart):
        chart = split_by_set(chart)
    chart = _blank_in_every_axes(chart, canvas)
    chart = fit_tick_labels(chart, canvas)

    if canvas.axes:
        figure, all_axes = in_users_axes(chart, canvas, colours)
    else:
        figure, all_axes = new_figure(chart, canvas, colours)
    for panel, axes in zip(chart.panels, all_axes, strict=True):
        if panel.y_group is not None:
            first_of_group = panels_sharing_y(chart, panel)[0]
            share_y(axes, all_axes[chart.panels.index(first_of_group)])
        draw_marks(axes, panel, canvas, colours)
    # Limits come after all the marks: an open end is fitted to every panel that shares the axis.
    for panel, axes in zip(chart.panels, all_axes, strict=True):
        format_axes(axes, panel, canvas)

    if canvas.has_fixed_size:
        for note in chart.notes:
            warnings.warn(note, stacklevel=2)
    elif chart.definitions or chart.notes:
        write_notes(figure, chart, canvas)
    return figure


def _with_dots_in_keys(chart: Chart) -> Chart:
    """A probe at one layer gives dots and no lines, so dashes alone would explain nothing."""
    series = [line for panel in chart.panels if isinstance(panel, LinePanel) for line in panel.series]
    if not series or any(len(line.steps) > 1 for line in series):
        return chart

    def dotted(blocks: Sequence[Sequence[Key]]) -> list[list[Key]]:
        return [
            [replace(key, style=replace(key.style, mark_every_step=True)) for key in block]
            for block in blocks
        ]

    return replace(chart, legend=Legend(dotted(chart.legend.blocks), dotted(chart.legend.short)))


def _blank_in_every_axes(chart: Chart, canvas: Canvas) -> Chart:
    """A user who gave an axes for each panel of the full figure should read why it is empty, not get an error."""
    is_blank = len(chart.panels) == 1 and isinstance(chart.panels[0], BlankPanel)
    if is_blank and canvas.axes:
        return replace(chart, panels=[chart.panels[0]] * len(canvas.axes))
    return chart
