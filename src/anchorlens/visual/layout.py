"""A figure of our own, made without pyplot: a grid of titled panels above one legend, and notes under that."""

import io
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from matplotlib import rc_context, rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from anchorlens.visual.canvas import USUAL_FONT_SIZE, Canvas, is_set_by_user
from anchorlens.visual.chart import Arrangement, Chart, even_columns
from anchorlens.visual.legend import arrange_legend, draw_legend
from anchorlens.visual.lettering import literal, wrap

_NOTE_COLOUR = "#b34700"
# Lengths are in inches.
_GAP = 0.15  # between two panels
_LINE_HEIGHT = 0.19  # of a title, at our usual font size
_NARROWEST_PANEL = 1.15
_PANEL_SIZE_BY_COLUMNS = {1: (4.9, 3.0), 2: (3.6, 2.6), 3: (3.0, 2.4)}
_SMALLEST_PANEL_SIZE = (2.5, 2.2)


class Picture(Figure):
    """A Figure that shows itself in a notebook, and saves at print quality unless told otherwise."""

    room_below: float = 0  # the inches under the panels

    def savefig(self, fname: Any, **options: Any) -> None:
        options.setdefault("dpi", rcParams["savefig.dpi"] if is_set_by_user("savefig.dpi") else 300)
        with rc_context({"pdf.fonttype": 42, "ps.fonttype": 42}):  # publishers refuse Type 3 fonts
            super().savefig(fname, **options)

    def keep_room_below(self, inches: float) -> None:
        self.room_below = inches
        share = inches / self.get_figheight()
        self.set_layout_engine("constrained", rect=(0, share, 1, 1 - share), wspace=0.03)

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        image = io.BytesIO()
        self.savefig(image, format="png", dpi=130 if self.get_figwidth() > 5 else 200)
        return image.getvalue(), {"width": round(self.get_figwidth() * 90)}


class _GridSize(NamedTuple):
    n_columns: int
    panel_width: float
    panel_height: float
    figure_width: float


def new_figure(chart: Chart, canvas: Canvas, colours: Mapping[str, str]) -> tuple[Figure, list[Axes]]:
    """A figure with the chart's heading and legend, and a titled, empty axes for each panel."""
    arrangement = chart.arrangement
    font_scale = canvas.font_size() / USUAL_FONT_SIZE
    size = _grid_size(arrangement, len(chart.panels), canvas, font_scale)
    n_rows = math.ceil(len(chart.panels) / size.n_columns)

    # A title with no neighbour may reach over the labels beside its panel.
    overhang = arrangement.side_margin * font_scale / 2 if size.n_columns == 1 else 0.1
    title_size = canvas.font_size("axes.titlesize")
    titles = [wrap(panel.title, size.panel_width + overhang, title_size) for panel in chart.panels]
    heading_size = canvas.font_size("figure.titlesize")
    heading = wrap(chart.heading, size.figure_width - 0.3, heading_size)
    legend_size = canvas.font_size("legend.fontsize")
    legend_columns = arrange_legend(chart.legend, size.figure_width, legend_size)

    line_height = _LINE_HEIGHT * font_scale
    title_height = line_height * (max(title.count("\n") for title in titles) + 1.8)
    row_height = title_height + size.panel_height + arrangement.bottom_margin * font_scale
    heading_height = line_height * (heading.count("\n") + 1.5) if heading else 0
    legend_height = 0.0
    if legend_columns:
        legend_height = 0.021 * legend_size * max(map(len, legend_columns)) + 0.08
    needed_height = n_rows * row_height + legend_height + heading_height

    figure = Picture(figsize=(size.figure_width, canvas.height or needed_height))
    figure.keep_room_below(legend_height)
    all_axes = add_panel_axes(figure, figure.add_gridspec(n_rows, size.n_columns), chart, canvas)
    for axes, title in zip(all_axes, titles, strict=True):
        # A fixed y saves measuring every tick.
        axes.set_title(title, fontsize=title_size, y=1, **literal())
    if heading:
        figure.suptitle(heading, fontsize=heading_size, **literal())
    if legend_columns:
        draw_legend(figure, legend_columns, colours, legend_size, loc="lower center", frameon=False)
    return figure, all_axes


def add_panel_axes(figure: Any, grid: Any, chart: Chart, canvas: Canvas) -> list[Axes]:
    """An axes in our style for each of the chart's panels, in the cells of a Matplotlib grid."""
    share_y = chart.arrangement.share_y
    all_axes: list[Axes] = []
    for index in range(len(chart.panels)):
        axes = figure.add_subplot(grid[index], sharey=all_axes[0] if share_y and all_axes else None)
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(axis="x", labelsize=canvas.font_size("xtick.labelsize"))
        axes.tick_params(axis="y", labelsize=canvas.font_size("ytick.labelsize"))
        is_leftmost = index % grid.ncols == 0
        if share_y and not is_leftmost:
            axes.tick_params(labelleft=False)
            axes.yaxis.label.set_visible(False)
        axes.set_axisbelow(True)
        all_axes.append(axes)
    return all_axes


def write_notes(figure: Figure, chart: Chart, canvas: Canvas) -> None:
    """Make the figure taller, and write the chart's definitions and then its warnings under the legend."""
    assert isinstance(figure, Picture)
    font_size = canvas.font_size("legend.fontsize")
    width = 0.94 * figure.get_figwidth()
    blocks = []  # from the bottom: the text, its colour, and the inches up to its middle
    height = 0.0
    for sentences, colour in ((chart.notes, _NOTE_COLOUR), (chart.definitions, rcParams["text.color"])):
        if sentences:
            text = "\n".join(wrap(sentence, width, font_size, max_lines=6) for sentence in sentences)
            block_height = 0.017 * font_size * (text.count("\n") + 1.8)
            blocks.append((text, colour, height + block_height / 2))
            height += block_height
    figure.set_figheight(figure.get_figheight() + height)
    figure.keep_room_below(figure.room_below + height)
    share = height / figure.get_figheight()
    for legend in figure.legends:
        legend.set_bbox_to_anchor((0, share, 1, 1 - share))
    for text, colour, middle in blocks:
        y = middle / figure.get_figheight()
        figure.text(0.5, y, text, ha="center", va="center", fontsize=font_size, color=colour, **literal())


def _grid_size(arrangement: Arrangement, n_panels: int, canvas: Canvas, font_scale: float) -> _GridSize:
    def side_margins(n_columns: int) -> float:
        return arrangement.side_margin * font_scale * (1 if arrangement.share_y else n_columns)

    n_columns = arrangement.columns(n_panels)
    width, height = arrangement.panel_size or _PANEL_SIZE_BY_COLUMNS.get(n_columns, _SMALLEST_PANEL_SIZE)
    figure_width = canvas.width
    if not figure_width:
        return _GridSize(n_columns, width, height, n_columns * (width + _GAP) + side_margins(n_columns))

    def panel_width(n_columns: int) -> float:
        return (figure_width - _GAP * n_columns - side_margins(n_columns)) / n_columns

    # Narrower panels are better than many rows, or than rows squeezed into a fixed height.
    narrowest = _NARROWEST_PANEL
    if canvas.height or n_panels > 3:
        narrowest *= 0.72
    fitting = [count for count in range(1, n_columns + 1) if panel_width(count) >= narrowest]
    n_columns = even_columns(n_panels, max(fitting, default=1))
    fitted_width = max(panel_width(n_columns), 0.3)
    # A panel keeps its shape as it shrinks, down to the height that its labels need.
    fitted_height = max(height * fitted_width / width, 0.75 * height * font_scale)
    return _GridSize(n_columns, fitted_width, min(height, fitted_height), figure_width)
