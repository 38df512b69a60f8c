"""Figures for one prompt."""

import math
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from anchorlens.errors import AnchorlensError
from anchorlens.visual.heatmap import draw_heatmap
from anchorlens.visual.layout import GREY, SMALL_SIZE, empty_figure, label_axes, panel_grid
from anchorlens.visual.lettering import inches, literal, plain, shorten, show_whitespace
from anchorlens.visual.series import DASHED, PALETTE, floats, reference_line

_CLEAN: dict[str, Any] = {"color": PALETTE[0], "linestyle": DASHED, "label": "Clean"}
_KNOCKED_OUT: dict[str, Any] = {"color": PALETTE[1], "marker": "o", "markersize": 3.5, "label": "Knocked out"}
_MOST_TOKEN_LABELS = 120


def plot_knockout_windows(table: pd.DataFrame) -> Figure:
    """The answer's probability when attention is blocked in a window of layers, against its centre."""
    if table.empty:
        return empty_figure("Knockout", "No layer was knocked out.")
    table = table.sort_values("layer")
    width = int((table["last_layer"] - table["first_layer"]).max()) + 1
    title = (
        "Knockout in one layer at a time" if width == 1 else f"Knockout in windows of up to {width} layers"
    )
    figure, axes = _clean_and_knocked_out(title, table["layer"], table["before"], table["after"])
    axes.set_ylim(0, 1.08 * np.nanmax(floats(table[["before", "after"]])) or 1)
    label_axes(
        axes, "Layer" if width == 1 else "Layer at the centre of the window", "Probability of the answer"
    )
    return figure


def plot_probe_scores(table: pd.DataFrame) -> Figure:
    """One example's probe score by layer, clean and knocked out, with its Q-anchored layers shaded."""
    if table.empty:
        return empty_figure("Probe scores", "This example has no probe scores.")
    table = table.sort_values("layer")
    shade = Line2D([], [], color=PALETTE[4], alpha=0.25, lw=9, solid_capstyle="butt", label="Q-anchored")
    figure, axes = _clean_and_knocked_out(
        "The probe's verdict by layer", table["layer"], table["p_clean"], table["p_after"], shade
    )
    for layer in table.loc[table["pathway"].isin(["Q"]), "layer"]:
        axes.axvspan(layer - 0.5, layer + 0.5, color=PALETTE[4], alpha=0.25, linewidth=0, antialiased=False)
    reference_line(axes, 0.5)
    axes.set_ylim(-0.03, 1.03)
    label_axes(axes, "Layer", "Probe's P(right)")
    return figure


def plot_patch_map(table: pd.DataFrame, *, title: str) -> Figure:
    """The change in the answer's probability when one position is patched at one layer."""
    if table.empty:
        return empty_figure(title, "No position was patched.")
    points = table.assign(change=100 * (table["after"] - table["before"]))
    grid = points.pivot(index="layer", columns="position", values="change")
    change = floats(grid)
    tokens = table.drop_duplicates("position").set_index("position")["token"]
    step = math.ceil(len(tokens) / _MOST_TOKEN_LABELS)
    labels = [f"{plain(shorten(show_whitespace(tokens[at]), 18))}  {at}" for at in grid.columns[::step]]
    figure, (axes,) = panel_grid(
        [title],
        size=(max(3.6, 0.17 * len(labels)), 3.3),
        right=1.3,
        bottom=0.5 + max(inches(label, SMALL_SIZE) for label in labels),
    )
    limit = _largest(change)
    label = "Change in the answer's\nprobability (points)"
    draw_heatmap(axes, change, colours="RdBu", limits=(-limit, limit), scale_label=label)
    axes.set_xticks(range(0, len(tokens), step), labels, rotation=90, **literal())
    rows = range(0, len(grid), math.ceil(len(grid) / 10))
    axes.set_yticks(rows, [str(grid.index[row]) for row in rows])
    label_axes(axes, "Patched token and its position", "Patched layer")
    return figure


def plot_head_map(clean: Float[np.ndarray, "layer head"]) -> Figure:
    """How much each head attends from the answer to the question."""
    weights = np.asarray(clean, dtype=float)
    if weights.ndim != 2 or not weights.size:
        raise AnchorlensError(f"A head map needs an array of shape [layer, head], not {list(weights.shape)}.")
    figure, (axes,) = panel_grid(
        ["Attention from the answer to the question"],
        size=(float(np.clip(0.12 * weights.shape[1], 3.6, 7)), float(np.clip(0.06 * len(weights), 3.3, 6))),
        right=1.15,
    )
    draw_heatmap(
        axes, weights, colours="Blues", limits=(0, _largest(weights)), scale_label="Attention weight"
    )
    _whole_ticks(axes.xaxis)
    _whole_ticks(axes.yaxis)
    label_axes(axes, "Head", "Layer")
    return figure


def _clean_and_knocked_out(
    title: str, layers: pd.Series, clean: pd.Series, knocked_out: pd.Series, *more_keys: Line2D
) -> tuple[Figure, Axes]:
    keys = [Line2D([], [], **_CLEAN), Line2D([], [], **_KNOCKED_OUT), *more_keys]
    figure, (axes,) = panel_grid([title], legend=[[key] for key in keys], left=0.9)
    axes.plot(floats(layers), floats(clean), marker="o" if len(layers) == 1 else "none", **_CLEAN)
    axes.plot(floats(layers), floats(knocked_out), clip_on=False, **_KNOCKED_OUT)
    axes.grid(axis="y", color=GREY, alpha=0.18, linewidth=0.6)
    _whole_ticks(axes.xaxis)
    return figure, axes


def _whole_ticks(axis: Axis) -> None:
    axis.set_major_locator(MaxNLocator(9, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))


def _largest(values: np.ndarray) -> float:
    """The end of a colour scale: the largest magnitude, or 1 where all are 0."""
    return float(np.abs(values[np.isfinite(values)]).max(initial=0)) or 1.0
