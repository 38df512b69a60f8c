"""A grid of panels above one shared legend, made without pyplot, or the same in the user's own axes."""

import io
import math
import textwrap
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, cast

from matplotlib import rc_context, rcParams
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import ScaledTranslation

from anchorlens.core.errors import AnchorlensError
from anchorlens.visual.canvas import current, font_size, is_users
from anchorlens.visual.legend import Legend, arrange, draw_legend
from anchorlens.visual.lettering import inches, literal, plain

GREY = "#7a7a7a"
_WARNING = "#b34700"
_NARROWEST_PANEL = 1.15  # inches
_PANEL_SHAPE = 1.2  # width over height


@dataclass
class Outline:
    """A figure's texts as they were given, before any wrapping. The report draws from it."""

    panels: list[tuple[str, Axes]]
    heading: str
    notes: list[str] = field(default_factory=list)


class Picture(Figure):
    """A Figure that shows itself in a notebook, and saves at print quality unless told otherwise."""

    outline: Outline
    below: float = 0  # the inches under the panels

    def savefig(self, fname: Any, **options: Any) -> None:
        options.setdefault("dpi", rcParams["savefig.dpi"] if is_users("savefig.dpi") else 300)
        with rc_context({"pdf.fonttype": 42, "ps.fonttype": 42}):  # publishers refuse Type 3 fonts
            super().savefig(fname, **options)

    def make_room(self, below: float) -> None:
        self.below = below
        share = below / self.get_figheight()
        self.set_layout_engine("constrained", rect=(0, share, 1, 1 - share), wspace=0.03)

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        image = io.BytesIO()
        self.savefig(image, format="png", dpi=130 if self.get_figwidth() > 5 else 200)
        return image.getvalue(), {"width": round(self.get_figwidth() * 90)}


def panel_grid(
    titles: Sequence[str],
    *,
    legend: Legend = (),
    short_legend: Legend = (),
    heading: str = "",
    max_columns: int = 4,
    size: tuple[float, float] | None = None,
    share_y: bool = False,
    beside: float = 0.8,
    bottom: float = 0.55,
) -> tuple[Figure, list[Axes]]:
    """One titled panel for each of `titles`, on the current canvas.

    Lengths are in inches, at our usual font size. `size` is a panel's, if the canvas leaves it free. `beside` and
    `bottom` are what its labels take. `short_legend` says the same as `legend` where there is little room.
    """
    canvas, scale = current(), font_size() / 10.5
    if canvas.axes:
        return _in_users_axes(titles, short_legend or legend, max_columns, share_y)
    beside, bottom, line = beside * scale, bottom * scale, 0.19 * scale

    def panel_width(columns: int, total: float) -> float:
        return (total - 0.15 * columns - beside * (1 if share_y else columns)) / columns

    columns = _even_columns(len(titles), max_columns)
    width, height = size or {1: (4.9, 3.0), 2: (3.6, 2.6), 3: (3.0, 2.4)}.get(columns, (2.5, 2.2))
    total_width = canvas.width or columns * (width + 0.15) + beside * (1 if share_y else columns)
    if canvas.width:
        narrowest = _NARROWEST_PANEL * (0.72 if canvas.height or len(titles) > 3 else 1)
        fitting = [n for n in range(1, columns + 1) if panel_width(n, total_width) >= narrowest]
        columns = _even_columns(len(titles), max(fitting, default=1))
        shrunk = max(panel_width(columns, total_width), 0.3)
        width, height = shrunk, min(height, max(height * shrunk / width, 0.75 * height * scale))
    rows = math.ceil(len(titles) / columns)
    wrapped = [
        wrap(title, width + (beside / 2 if columns == 1 else 0.1), font_size("axes.titlesize"))
        for title in titles
    ]
    above = wrap(heading, total_width - 0.3, font_size("figure.titlesize"))
    entries, legend_columns = arrange(legend, total_width, short_legend)
    legend_height = (
        0.021 * font_size("legend.fontsize") * len(entries) / legend_columns + 0.08 if entries else 0
    )
    top = line * (max(title.count("\n") for title in wrapped) + 1.8)
    needed = rows * (top + height + bottom) + legend_height + bool(above) * line * (above.count("\n") + 1.5)

    figure = Picture(figsize=(total_width, canvas.height or needed))
    figure.make_room(legend_height)
    panels = _own_panels(figure, figure.add_gridspec(rows, columns), len(titles), share_y)
    for axes, title in zip(panels, wrapped, strict=True):
        # A fixed y saves measuring every tick.
        axes.set_title(title, fontsize=font_size("axes.titlesize"), y=1, **literal())
    if above:
        figure.suptitle(above, fontsize=font_size("figure.titlesize"), **literal())
    if entries:
        draw_legend(figure, entries, loc="lower center", ncols=legend_columns, frameon=False)
    figure.outline = Outline(list(zip(titles, panels, strict=True)), heading)
    return figure, panels


def _even_columns(count: int, most: int) -> int:
    return math.ceil(count / math.ceil(count / most))


def _own_panels(figure: Any, grid: Any, count: int, share_y: bool) -> list[Axes]:
    panels: list[Axes] = []
    for index in range(count):
        axes = figure.add_subplot(grid[index], sharey=panels[0] if share_y and panels else None)
        axes.spines[["top", "right"]].set_visible(False)
        for axis in "xy":
            axes.tick_params(axis=axis, labelsize=font_size(f"{axis}tick.labelsize"))
        if share_y and index % grid.ncols:
            axes.tick_params(labelleft=False)
            axes.yaxis.label.set_visible(False)
        axes.set_axisbelow(True)
        panels.append(axes)
    return panels


def _in_users_axes(
    titles: Sequence[str], legend: Legend, max_columns: int, share_y: bool
) -> tuple[Figure, list[Axes]]:
    """One axes for each panel. A single one is divided among them."""
    panels = list(current().axes)
    first, place = panels[0], panels[0].get_subplotspec()
    figure = cast(Figure, first.get_figure(root=True))
    is_managed = figure.get_layout_engine() is not None
    if len(panels) == 1 < len(titles) and place is not None:
        shape = first.bbox.width / first.bbox.height
        options = {_even_columns(len(titles), most) for most in range(1, max_columns + 1)}
        columns = min(
            options, key=lambda n: abs(math.log(shape * math.ceil(len(titles) / n) / n / _PANEL_SHAPE))
        )
        spaces = {} if is_managed else {"wspace": 0.15 if share_y else 0.5, "hspace": 0.8}
        grid = place.subgridspec(math.ceil(len(titles) / columns), columns, **spaces)
        panels = _own_panels(first.figure, grid, len(titles), share_y)
        first.set_axis_off()
    elif len(panels) != len(titles):
        raise AnchorlensError(
            f"This figure has {len(titles)} panels, so ax needs {len(titles)} axes, or one subplot to divide."
        )
    for axes, title in zip(panels, titles, strict=True):
        size = font_size("axes.titlesize")
        axes.set_title(wrap(title, axes.bbox.width / axes.figure.dpi + 0.1, size), fontsize=size, **literal())
        for axis in (axes.xaxis, axes.yaxis):
            if "labelsize" not in axis.get_tick_params():
                axis.set_tick_params(labelsize=font_size("xtick.labelsize"))
        if share_y:
            same_y(axes, panels[0])
    holder = panels[-1]
    entries, columns = arrange(legend, holder.bbox.width / figure.dpi + 0.3 * is_managed)
    if entries and is_managed:  # a layout engine makes room under the axes, where the legend hides no line
        drop = 3.4 * font_size()
        under = holder.transAxes + ScaledTranslation(0, -drop / 72, figure.dpi_scale_trans)
        where = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "bbox_transform": under}
        draw_legend(holder, entries, ncols=columns, frameon=False, **where)
    elif entries:
        draw_legend(holder, entries, ncols=columns, handlelength=1.8).set_in_layout(False)
    return figure, panels


def same_y(axes: Axes, other: Axes) -> None:
    with suppress(ValueError):  # the user's axes may share theirs already
        if axes is not other:
            axes.sharey(other)


def add_notes(figure: Figure, notes: Sequence[str]) -> Figure:
    """Write each note under the figure. In a figure of the user's size, it is a Python warning instead."""
    if current().is_authors:
        for note in notes:
            warnings.warn(note, stacklevel=2)
    elif notes:
        assert isinstance(figure, Picture)
        size = font_size("legend.fontsize")
        text = "\n".join(wrap(note, 0.94 * figure.get_figwidth(), size, lines=6) for note in notes)
        room = 0.017 * size * (text.count("\n") + 1.8)
        figure.set_figheight(figure.get_figheight() + room)
        figure.make_room(figure.below + room)
        share = room / figure.get_figheight()
        for legend in figure.legends:
            legend.set_bbox_to_anchor((0, share, 1, 1 - share))
        figure.text(
            0.5, share / 2, text, ha="center", va="center", fontsize=size, color=_WARNING, **literal()
        )
        figure.outline.notes += notes
    return figure


def label_axes(axes: Axes, x: str, y: str) -> None:
    axes.set_xlabel(x, fontsize=font_size(), **literal())
    axes.set_ylabel(y, fontsize=font_size(), **literal())


def say_why(axes: Axes, reason: str) -> None:
    """Write in a panel why it is empty."""
    text, size = textwrap.fill(plain(reason), 26), font_size("legend.fontsize")
    options: dict[str, Any] = {
        "ha": "center",
        "va": "center",
        "color": GREY,
        "fontsize": size,
        "in_layout": False,
    }
    axes.text(0.5, 0.5, text, transform=axes.transAxes, **options, **literal())


def empty_figure(title: str, reason: str) -> Figure:
    figure, panels = panel_grid(
        [title] * max(len(current().axes), 1), size=(4.0, 1.2), beside=0.2, bottom=0.1
    )
    for axes in panels:
        axes.set_axis_off()
        say_why(axes, reason)
    return figure


def wrap(text: str, width: float, size: float, lines: int = 3) -> str:
    wrapped = []
    for line in plain(text).split("\n"):
        fits = len(line) * width / max(inches(line, size), 0.01)
        wrapped += (
            [line] if len(line) <= fits else textwrap.wrap(line, max(int(fits * 0.95), 8), max_lines=lines)
        )
    return "\n".join(wrapped)
