"""A chart's titles and legend in axes that the user made. The rest of their figure is left alone."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import cast

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import ScaledTranslation

from anchorlens.core.errors import AnchorlensError
from anchorlens.visual.canvas import Canvas, width_in_inches
from anchorlens.visual.chart import Chart, Legend, even_columns
from anchorlens.visual.layout import add_panel_axes
from anchorlens.visual.legend import arrange_legend, draw_legend
from anchorlens.visual.lettering import literal, wrap

_PANEL_SHAPE = 1.2  # width over height


def in_users_axes(chart: Chart, canvas: Canvas, colours: Mapping[str, str]) -> tuple[Figure, list[Axes]]:
    """The user's figure, and a titled axes for each panel. A single subplot is divided among the panels."""
    first = canvas.axes[0]
    figure = cast(Figure, first.get_figure(root=True))
    has_layout_engine = figure.get_layout_engine() is not None
    n_panels = len(chart.panels)
    if len(canvas.axes) == n_panels:
        all_axes = list(canvas.axes)
    elif len(canvas.axes) == 1 and first.get_subplotspec() is not None:
        all_axes = _divide(first, chart, canvas, has_layout_engine)
    else:
        raise AnchorlensError(
            f"This figure has {n_panels} panels, so ax needs {n_panels} axes, or one subplot to divide."
        )

    title_size = canvas.font_size("axes.titlesize")
    for axes, panel in zip(all_axes, chart.panels, strict=True):
        title = wrap(panel.title, width_in_inches(axes) + 0.1, title_size)
        axes.set_title(title, fontsize=title_size, **literal())
        for axis in (axes.xaxis, axes.yaxis):
            if "labelsize" not in axis.get_tick_params():
                axis.set_tick_params(labelsize=canvas.font_size("xtick.labelsize"))
        if chart.arrangement.share_y:
            share_y(axes, all_axes[0])
    _add_legend(all_axes[-1], chart.legend, canvas, colours, has_layout_engine)
    return figure, all_axes


def share_y(axes: Axes, other: Axes) -> None:
    if axes is other:
        return
    with suppress(ValueError):  # the user's axes may share theirs already
        axes.sharey(other)


def _divide(subplot: Axes, chart: Chart, canvas: Canvas, has_layout_engine: bool) -> list[Axes]:
    """A grid in the subplot's place, with as many columns as give the best-shaped panels."""
    n_panels = len(chart.panels)
    subplot_shape = subplot.bbox.width / subplot.bbox.height

    def distortion(n_columns: int) -> float:
        panel_shape = subplot_shape * math.ceil(n_panels / n_columns) / n_columns
        return abs(math.log(panel_shape / _PANEL_SHAPE))

    candidates = {even_columns(n_panels, most) for most in range(1, chart.arrangement.max_columns + 1)}
    n_columns = min(candidates, key=distortion)
    spacing = {}
    if not has_layout_engine:
        spacing = {"wspace": 0.15 if chart.arrangement.share_y else 0.5, "hspace": 0.8}
    place = subplot.get_subplotspec()
    assert place is not None
    grid = place.subgridspec(math.ceil(n_panels / n_columns), n_columns, **spacing)
    subplot.set_axis_off()
    return add_panel_axes(subplot.figure, grid, chart, canvas)


def _add_legend(
    axes: Axes, legend: Legend, canvas: Canvas, colours: Mapping[str, str], has_layout_engine: bool
) -> None:
    font_size = canvas.font_size("legend.fontsize")
    width = width_in_inches(axes)
    if has_layout_engine:
        width += 0.3
    columns = arrange_legend(Legend(legend.short or legend.blocks), width, font_size)
    if not columns:
        return
    if not has_layout_engine:
        inside = draw_legend(axes, columns, colours, font_size, handlelength=1.8)
        inside.set_in_layout(False)
        return
    # A layout engine makes room under the axes, where the legend hides no line.
    drop_in_inches = 3.4 * canvas.font_size() / 72
    under_labels = axes.transAxes + ScaledTranslation(0, -drop_in_inches, axes.figure.dpi_scale_trans)
    draw_legend(
        axes,
        columns,
        colours,
        font_size,
        frameon=False,
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        bbox_transform=under_labels,
    )
