"""A legend in as many columns as fit. A block of entries, such as one set's two pathways, stays together."""

import math
from collections.abc import Sequence
from typing import Any

from matplotlib.lines import Line2D

from anchorlens.visual.canvas import font_size
from anchorlens.visual.lettering import inches, literal, plain, shorten

Legend = Sequence[Sequence[Line2D]]

_HANDLE, _BESIDE_HANDLE = 2.4, 1.8  # in font sizes
_MOST_ROWS = 3  # above this, a short legend takes the place of the full one in a narrow figure


def arrange(legend: Legend, width: float, short: Legend = ()) -> tuple[list[Line2D], int]:
    """The entries column by column, padded with blanks, and how many columns fit in `width` inches."""
    blocks, size = [block for block in legend if block], font_size("legend.fontsize")
    if not blocks:
        return [], 1
    for per_column in range(1, len(blocks) + 1):
        starts = range(0, len(blocks), per_column)
        columns = [[entry for block in blocks[at : at + per_column] for entry in block] for at in starts]
        widths = [max(inches(_label(entry), size) for entry in column) for column in columns]
        if sum(widths) + len(columns) * (_HANDLE + _BESIDE_HANDLE) * size / 72 <= width:
            break
    rows = max(map(len, columns))
    if short and rows > _MOST_ROWS and math.ceil(width) < 5:
        return arrange(short, width)
    blank = Line2D([], [], linestyle="none", label=" ")
    return [entry for column in columns for entry in column + [blank] * (rows - len(column))], len(columns)


def draw_legend(parent: Any, entries: Sequence[Line2D], **options: Any) -> Any:
    """`parent` is a figure or axes. The labels go in afterwards: Matplotlib drops those that start with `_`."""
    spacing = {"handlelength": _HANDLE, "handletextpad": 0.6, "columnspacing": 1.2, "labelspacing": 0.35}
    legend = parent.legend(
        entries,
        [" "] * len(entries),
        fontsize=font_size("legend.fontsize"),
        borderaxespad=0.2,
        **spacing | options,
    )
    for text, entry in zip(legend.get_texts(), entries, strict=True):
        text.set(text=_label(entry), **literal())
    return legend


def _label(entry: Line2D) -> str:
    return shorten(plain(str(entry.get_label()).replace("\n", " ")), 64)
