"""What is inside a panel, drawn with Matplotlib: lines, points, bars, cells and reference lines."""

import textwrap
from collections.abc import Mapping
from typing import Any

import numpy as np
from matplotlib import colormaps, rcParams
from matplotlib.axes import Axes
from matplotlib.patches import Rectangle

from anchorlens.visual.canvas import Canvas
from anchorlens.visual.chart import HeatMap, Histogram, LinePanel, Panel, PointPanel, Series, Style
from anchorlens.visual.colours import GREY, SHADE, SHADE_OPACITY
from anchorlens.visual.lettering import literal, plain

_MISSING_CELL = "#bdbdbd"
_DARK_CELL = 0.3  # a cell is dark beyond this share of the colour scale from its middle


def draw_marks(axes: Axes, panel: Panel, canvas: Canvas, colours: Mapping[str, str]) -> None:
    match panel:
        case LinePanel():
            _draw_lines(axes, panel, canvas, colours)
        case PointPanel():
            _draw_points(axes, panel, colours)
        case Histogram():
            _draw_histogram(axes, panel, colours)
        case HeatMap():
            _draw_heat_map(axes, panel, canvas)
    draw_level = axes.axvline if isinstance(panel, PointPanel) else axes.axhline
    for level in panel.levels:
        draw_level(level, color=GREY, linewidth=0.7, zorder=1)
    if panel.is_empty and panel.why_empty:
        _say_why_empty(axes, panel.why_empty, canvas)


def line_style(style: Style) -> Any:
    """The dashes as Matplotlib names them."""
    return (0, style.dashes) if style.dashes else "solid"


def _draw_lines(axes: Axes, panel: LinePanel, canvas: Canvas, colours: Mapping[str, str]) -> None:
    for series in panel.series:
        _draw_line(axes, series, colours[series.dataset])
    for step in panel.shaded:
        # Without antialiasing, neighbours join with no seam.
        axes.axvspan(step - 0.5, step + 0.5, color=SHADE, alpha=SHADE_OPACITY, linewidth=0, antialiased=False)
    if not rcParams["axes.grid"] and not canvas.axes:
        axes.grid(axis="y", color=GREY, alpha=0.18, linewidth=0.6)


def _draw_line(axes: Axes, series: Series, colour: str) -> None:
    style = series.style
    has_value = np.isfinite(series.value)
    padded = np.pad(has_value, 1)
    has_no_neighbour = has_value & ~padded[:-2] & ~padded[2:]
    is_marked = has_value if style.mark_every_step else has_no_neighbour
    axes.plot(
        series.steps,
        series.value,
        color=colour,
        linestyle=line_style(style),
        label=f"{style.label} ({series.dataset})" if style.label else series.dataset,
        marker=style.marker if is_marked.any() else "none",
        markevery=None if style.mark_every_step else is_marked.tolist(),
        markersize=style.marker_size,
        markerfacecolor=colour if style.filled else axes.get_facecolor(),
        clip_on=not style.mark_every_step,  # a marker on the frame is shown whole
    )

    has_band = has_value & np.isfinite(series.low) & np.isfinite(series.high)
    if has_band.any():
        axes.fill_between(
            series.steps,
            series.low,
            series.high,
            where=has_band.tolist(),
            color=colour,
            alpha=0.14,
            linewidth=0,
        )
    # A band around a single step has no width, so it is a bar.
    has_bar = has_no_neighbour & has_band
    if has_bar.any():
        axes.vlines(
            series.steps[has_bar],
            series.low[has_bar],
            series.high[has_bar],
            color=colour,
            alpha=0.45,
            linewidth=1.2,
        )


def _draw_points(axes: Axes, panel: PointPanel, colours: Mapping[str, str]) -> None:
    for series in panel.series:
        colour = colours[series.dataset]
        axes.hlines(series.steps, series.low, series.high, color=colour, linewidth=1.1)
        axes.plot(
            series.value,
            series.steps,
            series.style.marker,
            color=colour,
            markersize=series.style.marker_size,
            label=series.dataset,
        )
    for row in range(0, len(panel.rows), 2):
        axes.axhspan(row - 0.5, row + 0.5, color=GREY, alpha=0.08, linewidth=0)


def _draw_histogram(axes: Axes, panel: Histogram, colours: Mapping[str, str]) -> None:
    for series in panel.series:
        colour = colours[series.dataset]
        style = series.style
        axes.stairs(
            series.value,
            panel.edges,
            color=colour,
            linestyle=line_style(style),
            linewidth=1.5,
            label=style.label,
        )
        if style.filled:
            axes.stairs(series.value, panel.edges, color=colour, fill=True, alpha=0.2, linewidth=0)


def _draw_heat_map(axes: Axes, panel: HeatMap, canvas: Canvas) -> None:
    lowest, highest = panel.value_limits
    image = axes.imshow(
        panel.values,
        cmap=colormaps[panel.colour_map].with_extremes(bad=_MISSING_CELL),
        vmin=lowest,
        vmax=highest,
        origin="upper" if panel.first_row_on_top else "lower",
        aspect="auto",
        interpolation="none",
    )
    axes.grid(False)
    axes.spines[:].set_visible(True)
    if panel.write_values:
        _write_values(axes, panel, canvas)
    else:
        scale = axes.figure.colorbar(image, cax=axes.inset_axes((1.04, 0, 0.05, 1)))
        scale.set_label(panel.value_label, fontsize=canvas.font_size(), **literal())
        scale.ax.tick_params(labelsize=canvas.font_size("ytick.labelsize"))
    for row, column in panel.boxed:
        axes.add_patch(Rectangle((column - 0.5, row - 0.5), 1, 1, fill=False, linewidth=1, clip_on=False))


def _write_values(axes: Axes, panel: HeatMap, canvas: Canvas) -> None:
    lowest, highest = panel.value_limits
    font_size = canvas.font_size("legend.fontsize")
    for (row, column), value in np.ndenumerate(panel.values):
        text = "–" if np.isnan(value) else f"{value:.2f}"
        from_middle = (value - lowest) / (highest - lowest) - 0.5
        if panel.colour_map == "RdBu":  # it is dark at both ends
            from_middle = abs(from_middle)
        colour = "white" if from_middle > _DARK_CELL else "black"
        axes.text(column, row, text, ha="center", va="center", size=font_size, color=colour)


def _say_why_empty(axes: Axes, reason: str, canvas: Canvas) -> None:
    axes.text(
        0.5,
        0.5,
        textwrap.fill(plain(reason), 26),
        transform=axes.transAxes,
        ha="center",
        va="center",
        color=GREY,
        fontsize=canvas.font_size("legend.fontsize"),
        in_layout=False,
        **literal(),
    )
