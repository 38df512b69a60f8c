"""The marks that figures share: a colour for each data set, a line style for each kind, and intervals."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib import colormaps, rcParams
from matplotlib.axes import Axes
from matplotlib.colors import to_hex
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from anchorlens.visual.canvas import current, is_users
from anchorlens.visual.layout import GREY, label_axes, say_why
from anchorlens.visual.legend import Legend
from anchorlens.visual.lettering import literal, plain, shorten

# Okabe and Ito's colour-blind safe palette without its pale yellow, then three of Paul Tol's muted colours.
PALETTE = (
    *("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#777777"),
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


@dataclass(frozen=True)
class Series:
    """One set's line, or with `rows` its points. Each array has an entry per step, and NaN for a gap."""

    dataset: str
    style: Style
    colour: str
    steps: np.ndarray
    value: np.ndarray
    low: np.ndarray
    high: np.ndarray
    n: np.ndarray
    rows: tuple[str, ...] = ()  # the labels that the steps lie beside


def series_in(axes: Axes) -> list[Series]:
    """What was drawn in a panel, so that it can be drawn again elsewhere."""
    return [one for artist in (*axes.lines, *axes.patches) if (one := getattr(artist, "series", None))]


def remember(artist: Any, series: Series) -> None:
    artist.series = series


def set_colours(names: Iterable[str]) -> dict[str, str]:
    """A colour for each set. It depends on the names of all the study's sets, so its figures agree."""
    ordered = list(dict.fromkeys(names))
    rank = sorted({*ordered, *current().sets})
    palettes = [rcParams["axes.prop_cycle"].by_key().get("color", [])] * is_users("axes.prop_cycle")
    palettes += [PALETTE, colormaps["viridis"](np.linspace(0, 0.9, len(rank)))]
    palette = next(one for one in palettes if len(one) >= len(rank))
    return {name: to_hex(palette[rank.index(name)]) for name in ordered}


def shown_colours(table: pd.DataFrame, shown: pd.Series) -> dict[str, str]:
    """The colours of the sets that have `shown` rows. They stay those of the whole table's figures."""
    colours = set_colours(table["dataset"].unique())
    return {name: colours[name] for name in table.loc[shown, "dataset"].unique()}


def paired_legend(colours: Mapping[str, str], styles: Mapping[str, Style]) -> dict[str, Any]:
    """For `panel_grid`: an entry for every series, as in "Q-Anchored (PopQA)", where there is room for that."""
    pairs = [
        [_key(f"{style.label} ({shorten(name, 40)})", colour, style.line) for style in styles.values()]
        for name, colour in colours.items()
    ]
    return {"legend": pairs, "short_legend": split_legend(colours, styles)}


def split_legend(colours: Mapping[str, str], styles: Mapping[str, Style]) -> Legend:
    """An entry for each colour, and one for each line style."""
    sets = [_key(name, colour, SOLID, width=5) for name, colour in colours.items()]
    rows = max(len(styles), 1)
    kinds = [_key(style.label, rcParams["text.color"], style.line) for style in styles.values()]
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
    for (name, kind), rows in table[table[by].isin(list(styles))].groupby(
        ["dataset", by], observed=True, sort=False
    ):
        numbers = np.full((4, len(steps)), np.nan)
        numbers[:, np.searchsorted(steps, floats(rows[x]))] = _estimates(rows, value)
        if np.isfinite(numbers[0]).any():
            _draw_line(axes, Series(name, styles[kind], colours[name], steps, *numbers))
    if not series_in(axes):
        say_why(axes, why_empty)
    if len(steps):
        margin = max(0.02 * (steps[-1] - steps[0]), 0.3)
        axes.set_xlim(steps[0] - margin, steps[-1] + margin)
    line_axes(axes)


def line_axes(axes: Axes) -> None:
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    axes.yaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], min_n_ticks=3))
    if not rcParams["axes.grid"] and not current().axes:
        axes.grid(axis="y", color=GREY, alpha=0.18, linewidth=0.6)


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
    row_of, names = {kind: row for row, kind in enumerate(labels)}, tuple(labels.values())
    for index, (name, colour) in enumerate(colours.items()):
        rows = table[(table["dataset"] == name) & table[by].isin(list(labels))]
        y = floats(rows[by].map(row_of)) + 0.7 * ((index + 0.5) / len(colours) - 0.5)
        middle, low, high, n = _estimates(rows, value)
        _draw_points(axes, Series(name, Style("", "none"), colour, y, middle, low, high, n, names))
    _label_rows(axes, names)
    label_axes(axes, x_label, "")


def redraw(axes: Axes, original: Axes, dataset: str) -> None:
    """One set's part of another panel, with that panel's limits and reference lines."""
    for one in (one for one in series_in(original) if one.dataset == dataset):
        (_draw_points if one.rows else _draw_line)(axes, one)
    if rows := next((one.rows for one in series_in(original)), ()):
        _label_rows(axes, rows)
    else:
        line_axes(axes)
    for level in references(original):
        reference_line(axes, level, upright=bool(rows))
    axes.set(xlim=original.get_xlim(), ylim=original.get_ylim())


def reference_line(axes: Axes, level: float = 0, *, upright: bool = False) -> None:
    (axes.axvline if upright else axes.axhline)(
        level, color=GREY, linewidth=0.7, zorder=1, label=f"_level {level}"
    )


def references(axes: Axes) -> list[float]:
    return [float(label[7:]) for line in axes.lines if (label := str(line.get_label())).startswith("_level ")]


def percent_axis(axes: Axes) -> None:
    axes.set_ylim(-2, 102)  # a line at 0 or at 100 stays clear of the frame
    axes.yaxis.set_major_locator(MaxNLocator("auto", steps=[2, 2.5, 5, 10], min_n_ticks=3))


def floats(values: pd.Series | pd.DataFrame) -> np.ndarray:
    """Plain floats, with NaN for every kind of missing value."""
    return values.astype("Float64").to_numpy(dtype=float, na_value=np.nan)


def _key(label: str, colour: str, line: Any, *, width: float | None = None) -> Line2D:
    return Line2D([], [], color=colour, linestyle=line, linewidth=width, solid_capstyle="butt", label=label)


def _estimates(rows: pd.DataFrame, value: str) -> np.ndarray:
    return floats(rows.reindex(columns=[value, f"{value}_low", f"{value}_high", "n"])).T


def _draw_line(axes: Axes, series: Series) -> None:
    x, y, low, high, style, colour = (
        series.steps,
        series.value,
        series.low,
        series.high,
        series.style,
        series.colour,
    )
    known = np.pad(np.isfinite(y), 1)
    alone = known[1:-1] & ~known[:-2] & ~known[2:]
    (line,) = axes.plot(
        x,
        y,
        color=colour,
        linestyle=style.line,
        label=f"{style.label} ({series.dataset})",
        marker=style.marker if alone.any() else "none",
        markevery=alone.tolist(),
        markersize=3.5,
        markerfacecolor=colour if style.filled else axes.get_facecolor(),
    )
    remember(line, series)
    bounded = np.isfinite(y) & np.isfinite(low) & np.isfinite(high)
    if bounded.any():
        axes.fill_between(x, low, high, where=bounded.tolist(), color=colour, alpha=0.14, linewidth=0)
    if (bars := alone & bounded).any():
        axes.vlines(x[bars], low[bars], high[bars], color=colour, alpha=0.45, linewidth=1.2)


def _draw_points(axes: Axes, series: Series) -> None:
    axes.hlines(series.steps, series.low, series.high, color=series.colour, linewidth=1.1)
    (dots,) = axes.plot(
        series.value, series.steps, "o", color=series.colour, markersize=3.5, label=series.dataset
    )
    remember(dots, series)


def _label_rows(axes: Axes, names: tuple[str, ...]) -> None:
    for row in range(0, len(names), 2):
        axes.axhspan(row - 0.5, row + 0.5, color=GREY, alpha=0.08, linewidth=0)
    axes.set_yticks(range(len(names)), list(map(plain, names)), **literal())
    axes.tick_params(axis="y", length=0)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10]))
