"""A grid of panels above one shared legend, made without pyplot.

Margins are set in inches because Matplotlib's layout engines draw every figure twice.
"""

import io
import math
import textwrap
from collections.abc import Sequence
from typing import Any

from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from anchorlens.visual.lettering import inches, literal, plain, shorten

LABEL_SIZE = 10.5
SMALL_SIZE = 9.5
GREY = "#6b6b6b"
_WARNING = "#a23b00"
_LINE_HEIGHT = 0.2
_LEGEND_KEY_WIDTH = 0.62  # the sample of the line, and the space around it

# Legend entries come in blocks, such as one set's two pathways, and a block is never split over columns.
Legend = Sequence[Sequence[Line2D]]


class Picture(Figure):
    """A Figure that shows itself in a notebook, and saves at print quality unless told otherwise."""

    def savefig(self, fname: Any, **options: Any) -> None:
        options.setdefault("dpi", 300)
        with rc_context({"pdf.fonttype": 42, "ps.fonttype": 42}):  # publishers refuse Type 3 fonts
            super().savefig(fname, **options)

    def _repr_png_(self) -> tuple[bytes, dict[str, int]]:
        image = io.BytesIO()
        self.savefig(image, format="png", dpi=130)
        return image.getvalue(), {"width": round(self.get_figwidth() * 90)}


def panel_grid(
    titles: Sequence[str],
    *,
    legend: Legend = (),
    heading: str = "",
    max_columns: int = 4,
    size: tuple[float, float] | None = None,
    share_y: bool = False,
    left: float = 0.75,
    right: float = 0.2,
    bottom: float = 0.6,
    gap: float | None = None,
) -> tuple[Figure, list[Axes]]:
    """One titled panel for each of `titles`. `size` is that of a panel; all lengths are in inches."""
    rows = math.ceil(len(titles) / max_columns)
    columns = math.ceil(len(titles) / rows)
    width, height = size or {1: (4.9, 3.0), 2: (3.6, 2.6), 3: (3.0, 2.4)}.get(columns, (2.5, 2.2))
    if gap is None:
        gap = 0.2 if share_y else 0.8
    wrapped = [_wrap(plain(title), width) for title in titles]
    top = 0.18 + _LINE_HEIGHT * max(title.count("\n") + 1 for title in wrapped)
    total_width = left + columns * width + (columns - 1) * gap + right
    entries, legend_columns = _arrange(legend, total_width)
    legend_height = _LINE_HEIGHT * len(entries) / legend_columns + 0.1 if entries else 0
    heading = _wrap(plain(heading), total_width - 0.4)
    heading_height = _LINE_HEIGHT * (heading.count("\n") + 1.5) if heading else 0
    total_height = rows * (top + height + bottom) + legend_height + heading_height

    figure = Picture(figsize=(total_width, total_height))
    figure.set_layout_engine("none")
    grid = figure.add_gridspec(
        rows,
        columns,
        left=left / total_width,
        right=1 - right / total_width,
        top=1 - (top + heading_height) / total_height,
        bottom=(bottom + legend_height) / total_height,
        wspace=gap / width,
        hspace=(top + bottom) / height,
    )
    panels: list[Axes] = []
    for index, title in enumerate(wrapped):
        axes = figure.add_subplot(grid[index], sharey=panels[0] if share_y and panels else None)
        axes.set_title(title, fontsize=LABEL_SIZE, y=1, **literal())  # a fixed y saves measuring every tick
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=SMALL_SIZE, length=3, labelleft=not (share_y and index % columns))
        axes.yaxis.label.set_visible(not (share_y and index % columns))
        axes.set_axisbelow(True)
        panels.append(axes)
    if heading:
        figure.suptitle(heading, fontsize=LABEL_SIZE, y=1 - 0.1 / total_height, **literal())
    if entries:
        _draw_legend(figure, entries, legend_columns)
    return figure, panels


def add_notes(figure: Figure, notes: Sequence[str]) -> Figure:
    """Make room under the figure for a line or two of each note."""
    if not notes:
        return figure
    text = "\n".join(_wrap(plain(note), 0.88 * figure.get_figwidth(), SMALL_SIZE) for note in notes)
    room = _LINE_HEIGHT * (0.85 * text.count("\n") + 1.5)
    figure.set_figheight(figure.get_figheight() + room)
    share = room / figure.get_figheight()
    for axes in figure.axes:
        box = axes.get_position(original=True)
        axes.set_position((box.x0, share + (1 - share) * box.y0, box.width, (1 - share) * box.height))
    for heading in figure.texts:
        heading.set_y(share + (1 - share) * heading.get_position()[1])
    for legend in figure.legends:
        legend.set_bbox_to_anchor((0, share, 1, 1 - share))
    figure.text(
        0.5, share / 2, text, ha="center", va="center", fontsize=SMALL_SIZE, color=_WARNING, **literal()
    )
    return figure


def label_axes(axes: Axes, x: str, y: str) -> None:
    axes.set_xlabel(x, fontsize=LABEL_SIZE)
    axes.set_ylabel(y, fontsize=LABEL_SIZE)


def say_why(axes: Axes, reason: str) -> None:
    """Write in a panel why it is empty."""
    text = textwrap.fill(plain(reason), 30)
    axes.text(0.5, 0.5, text, transform=axes.transAxes, ha="center", va="center", color=GREY, **literal())


def empty_figure(title: str, reason: str) -> Figure:
    figure, (axes,) = panel_grid([title], size=(4.0, 1.2), left=0.2, bottom=0.1)
    axes.set_axis_off()
    say_why(axes, reason)
    return figure


def _wrap(title: str, width: float, size: float = LABEL_SIZE) -> str:
    lines = []
    for line in title.split("\n"):
        fits = len(line) * width / max(inches(line, size), 0.01)
        lines += [line] if len(line) <= fits else textwrap.wrap(line, max(int(fits * 0.95), 1), max_lines=3)
    return "\n".join(lines)


def _arrange(legend: Legend, width: float) -> tuple[list[Line2D], int]:
    """The entries column by column, padded with blanks, and how many columns fit in `width`."""
    blocks = [block for block in legend if block]
    if not blocks:
        return [], 1
    widest = max(inches(_label(entry), SMALL_SIZE) for block in blocks for entry in block)
    per_column = math.ceil(len(blocks) / max(int(width / (widest + _LEGEND_KEY_WIDTH)), 1))
    columns = [
        [entry for block in blocks[start : start + per_column] for entry in block]
        for start in range(0, len(blocks), per_column)
    ]
    rows = max(map(len, columns))
    blank = Line2D([], [], linestyle="none", label=" ")
    return [entry for column in columns for entry in column + [blank] * (rows - len(column))], len(columns)


def _label(entry: Line2D) -> str:
    return shorten(plain(str(entry.get_label()).replace("\n", " ")), 64)


def _draw_legend(figure: Figure, entries: list[Line2D], columns: int) -> None:
    # The labels go in afterwards: Matplotlib drops those that start with an underscore.
    legend = figure.legend(
        entries,
        [" "] * len(entries),
        loc="lower center",
        ncols=columns,
        frameon=False,
        fontsize=SMALL_SIZE,
        handlelength=2.6,
        handletextpad=0.6,
        columnspacing=1.3,
        labelspacing=0.4,
        borderaxespad=0.3,
    )
    for text, entry in zip(legend.get_texts(), entries, strict=True):
        text.set(text=_label(entry), **literal())
