"""The marks that figures share: a colour for each data set, a line style for each kind, and intervals."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from anchorlens.visual.layout import GREY, SMALL_SIZE, Legend, label_axes, say_why
from anchorlens.visual.lettering import literal, plain, shorten

# Okabe and Ito's colour-blind safe palette without its pale yellow, then three of Paul Tol's muted colours.
PALETTE = (
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000"),
    *("#882255", "#999933", "#332288"),
)
NO_PROBE = "No data set has a probe. A probe needs enough right answers and enough wrong ones."
TOO_SMALL = "Every group is too small to estimate. Use more questions."


class Style(NamedTuple):
    label: str
    line: Any
    filled: bool = True  # the marker of a point that has no neighbour to draw a line to
    marker: str = "o"


SOLID, DASHED, DOTTED, DASH_DOT = "solid", (0, (4, 2)), (0, (1, 1.4)), (0, (5, 1.3, 1, 1.3))
PATHWAYS = {"Q": Style("Q-Anchored", SOLID), "A": Style("A-Anchored", DASHED, filled=False)}
UNGROUPED = {"all": Style("All examples", DASH_DOT, marker="s")}


def set_colours(names: Iterable[str]) -> dict[str, str]:
    """A colour for each set. It depends on the names and not on their order, so figures agree."""
    ordered = list(dict.fromkeys(names))
    palette = list(PALETTE)
    if len(ordered) > len(palette):
        palette = [to_hex(colour) for colour in colormaps["viridis"](np.linspace(0, 0.9, len(ordered)))]
    rank = sorted(ordered)
    return {name: palette[rank.index(name)] for name in ordered}


def shown_colours(table: pd.DataFrame, shown: pd.Series) -> dict[str, str]:
    """The colours of the sets that have `shown` rows. They stay those of the whole table's figures."""
    colours = set_colours(table["dataset"].unique())
    return {name: colours[name] for name in table.loc[shown, "dataset"].unique()}


def paired_legend(colours: Mapping[str, str], styles: Mapping[str, Style]) -> Legend:
    """An entry for every series, as in "Q-Anchored (PopQA)"."""
    return [
        [_key(f"{style.label} ({shorten(name, 40)})", colour, style.line) for style in styles.values()]
        for name, colour in colours.items()
    ]


def split_legend(colours: Mapping[str, str], styles: Mapping[str, Style]) -> Legend:
    """An entry for each colour, and one for each line style."""
    sets = [_key(name, colour, SOLID, width=5) for name, colour in colours.items()]
    rows = max(len(styles), 1)
    kinds = [_key(style.label, "#333333", style.line) for style in styles.values()]
    return [*(sets[start : start + rows] for start in range(0, len(sets), rows)), kinds]


def draw_lines(
    axes: Axes,
    table: pd.DataFrame,
    value: str,
    *,
    by: str,
    styles: Mapping[str, Style],
    colours: Mapping[str, str],
    layers: Iterable[int],
    x: str = "layer",
    why_empty: str = TOO_SMALL,
) -> None:
    """Draw `value` against `x`: a line for each set and each kind in the column `by`.

    The band comes from the columns `{value}_low` and `{value}_high`, if the table has them. Any of
    `layers` with no row or no estimate is a gap.
    """
    steps = np.unique(np.fromiter(layers, dtype=float))
    columns = [value, f"{value}_low", f"{value}_high"]
    drawn = False
    for (name, kind), rows in table[table[by].isin(list(styles))].groupby(["dataset", by], observed=True):
        series = np.full((len(steps), 3), np.nan)
        series[np.searchsorted(steps, floats(rows[x]))] = floats(rows.reindex(columns=columns))
        if np.isfinite(series[:, 0]).any():
            _draw_line(axes, steps, *series.T, style=styles[kind], colour=colours[name], name=name)
            drawn = True
    if not drawn:
        say_why(axes, why_empty)
    if len(steps):
        margin = max(0.02 * (steps[-1] - steps[0]), 0.3)
        axes.set_xlim(steps[0] - margin, steps[-1] + margin)
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    axes.locator_params(axis="y", nbins=6, steps=[1, 2, 5, 10])
    axes.grid(axis="y", color=GREY, alpha=0.18, linewidth=0.6)
    axes.grid(False, axis="x")


def draw_points(
    axes: Axes,
    table: pd.DataFrame,
    value: str,
    *,
    by: str,
    labels: Mapping[str, str],
    colours: Mapping[str, str],
    x_label: str,
) -> None:
    """Draw a row for each of `labels`, with a point and an interval for each set."""
    row_of = {kind: row for row, kind in enumerate(labels)}
    for index, (name, colour) in enumerate(colours.items()):
        rows = table[(table["dataset"] == name) & table[by].isin(list(labels))]
        y = floats(rows[by].map(row_of)) + 0.7 * ((index + 0.5) / len(colours) - 0.5)
        middle, low, high = floats(rows.reindex(columns=[value, f"{value}_low", f"{value}_high"])).T
        axes.hlines(y, low, high, color=colour, linewidth=1.1)
        axes.plot(middle, y, "o", color=colour, markersize=3.5, label=name)
    for row in range(0, len(labels), 2):
        axes.axhspan(row - 0.5, row + 0.5, color=GREY, alpha=0.08, linewidth=0)
    axes.set_yticks(range(len(labels)), [plain(label) for label in labels.values()], **literal())
    axes.tick_params(axis="y", length=0, labelsize=SMALL_SIZE)
    axes.set_ylim(len(labels) - 0.5, -0.5)
    axes.locator_params(axis="x", nbins=6, steps=[1, 2, 5, 10])
    label_axes(axes, x_label, "")


def reference_line(axes: Axes, y: float = 0) -> None:
    axes.axhline(y, color=GREY, linewidth=0.7, zorder=1)


def percent_axis(axes: Axes) -> None:
    axes.set_ylim(-2, 102)  # a line at 0 or at 100 stays clear of the frame
    axes.set_yticks(range(0, 101, 20))


def floats(values: pd.Series | pd.DataFrame) -> np.ndarray:
    """Plain floats, with NaN for every kind of missing value."""
    return values.astype("Float64").to_numpy(dtype=float, na_value=np.nan)


def _key(label: str, colour: str, line: Any, *, width: float = 1.6) -> Line2D:
    return Line2D([], [], color=colour, linestyle=line, linewidth=width, solid_capstyle="butt", label=label)


def _draw_line(
    axes: Axes,
    x: np.ndarray,
    y: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
    *,
    style: Style,
    colour: str,
    name: str,
) -> None:
    known = np.pad(np.isfinite(y), 1)
    alone = known[1:-1] & ~known[:-2] & ~known[2:]
    axes.plot(
        x,
        y,
        color=colour,
        linestyle=style.line,
        linewidth=1.5,
        label=f"{style.label} ({name})",
        marker=style.marker if alone.any() else "none",
        markevery=alone.tolist(),
        markersize=3.5,
        markerfacecolor=colour if style.filled else "white",
    )
    bounded = np.isfinite(y) & np.isfinite(low) & np.isfinite(high)
    if bounded.any():
        axes.fill_between(x, low, high, where=bounded.tolist(), color=colour, alpha=0.14, linewidth=0)
    if (bars := alone & bounded).any():
        axes.vlines(x[bars], low[bars], high[bars], color=colour, alpha=0.45, linewidth=1.2)
