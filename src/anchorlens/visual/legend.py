"""A legend in as many columns as fit. A block of keys, such as one set's two pathways, stays together."""

import math
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

from matplotlib import rcParams
from matplotlib.lines import Line2D

from anchorlens.visual.chart import Key, Legend
from anchorlens.visual.colours import SHADE, SHADE_OPACITY
from anchorlens.visual.lettering import inches, literal, plain, shorten
from anchorlens.visual.marks import line_style

Columns = list[list[Key]]

# In font sizes.
_SAMPLE_LENGTH = 2.4
_GAPS_PER_COLUMN = 1.8
_MOST_ROWS = 3  # above this, a narrow figure gets the short legend


def arrange_legend(legend: Legend, width: float, font_size: float) -> Columns:
    """The keys in as many columns as fit in `width` inches."""
    columns = _widest_that_fits(legend.blocks, width, font_size)
    is_tall = any(len(column) > _MOST_ROWS for column in columns)
    if legend.short and is_tall and math.ceil(width) < 5:
        return _widest_that_fits(legend.short, width, font_size)
    return columns


def draw_legend(
    parent: Any, columns: Columns, colours: Mapping[str, str], font_size: float, **options: Any
) -> Any:
    """`parent` is a figure or axes, and `options` go to its `legend`."""
    n_rows = max(map(len, columns))
    samples = []
    labels = []
    for column in columns:
        # Matplotlib fills every column to the same height, so blanks keep the blocks apart.
        n_blanks = n_rows - len(column)
        samples += [_sample(key, colours) for key in column]
        samples += [Line2D([], [], linestyle="none")] * n_blanks
        labels += [_label(key) for key in column]
        labels += [" "] * n_blanks

    spacing = {
        "handlelength": _SAMPLE_LENGTH,
        "handletextpad": 0.6,
        "columnspacing": 1.2,
        "labelspacing": 0.35,
    }
    legend = parent.legend(
        samples,
        [" "] * len(samples),
        ncols=len(columns),
        fontsize=font_size,
        borderaxespad=0.2,
        **spacing | options,
    )
    # The labels go in afterwards, because Matplotlib drops those that start with an underscore.
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, **literal())
    return legend


def _widest_that_fits(blocks: Sequence[Sequence[Key]], width: float, font_size: float) -> Columns:
    blocks = [block for block in blocks if block]
    columns: Columns = []
    for blocks_per_column in range(1, len(blocks) + 1):
        starts = range(0, len(blocks), blocks_per_column)
        columns = [list(chain(*blocks[start : start + blocks_per_column])) for start in starts]
        label_widths = [max(inches(_label(key), font_size) for key in column) for column in columns]
        sample_widths = len(columns) * (_SAMPLE_LENGTH + _GAPS_PER_COLUMN) * font_size / 72
        if sum(label_widths) + sample_widths <= width:
            break
    return columns


def _sample(key: Key, colours: Mapping[str, str]) -> Line2D:
    if key.sample == "shade":
        return Line2D([], [], color=SHADE, alpha=SHADE_OPACITY, linewidth=9, solid_capstyle="butt")
    colour = rcParams["text.color"] if key.dataset is None else colours[key.dataset]
    if key.sample == "swatch":
        return Line2D([], [], color=colour, linestyle="solid", linewidth=5, solid_capstyle="butt")
    style = key.style
    sample = Line2D([], [], color=colour, linestyle=line_style(style))
    if style.mark_every_step:
        sample.set(marker=style.marker, markersize=style.marker_size)
        sample.set_markerfacecolor(colour if style.filled else rcParams["axes.facecolor"])
    else:
        sample.set_solid_capstyle("butt")
    return sample


def _label(key: Key) -> str:
    return shorten(plain(key.label.replace("\n", " ")), 64)
