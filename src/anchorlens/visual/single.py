"""Figures for one prompt."""

import math
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from anchorlens.core.errors import AnchorlensError
from anchorlens.visual.canvas import current
from anchorlens.visual.heatmap import draw_heatmap, draw_signed, largest, whole_ticks
from anchorlens.visual.layout import empty_figure, label_axes, panel_grid
from anchorlens.visual.lettering import inches, literal, plain, shorten, show_whitespace
from anchorlens.visual.series import DASHED, PALETTE, floats, line_axes, reference_line
from anchorlens.visual.sweeps import ANSWER_CHANGE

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


def plot_probe_scores(table: pd.DataFrame, about: str = "") -> Figure:
    """One example's probe score by layer, clean and knocked out, with its Q-anchored layers shaded."""
    if table.empty:
        return empty_figure("Probe scores", "This example has no probe scores.")
    table = table.sort_values("layer")
    shade = Line2D(
        [], [], color=PALETTE[4], alpha=0.25, lw=9, solid_capstyle="butt", label="The verdict flips"
    )
    figure, axes = _clean_and_knocked_out(
        "The probe's verdict by layer" + f"\n{about}" * bool(about),
        table["layer"],
        table["p_clean"],
        table["p_after"],
        shade,
    )
    for layer in table.loc[table["pathway"].isin(["Q"]), "layer"]:
        axes.axvspan(layer - 0.5, layer + 0.5, color=PALETTE[4], alpha=0.25, linewidth=0, antialiased=False)
    reference_line(axes, 0.5)
    axes.set_ylim(-0.03, 1.03)
    label_axes(axes, "Layer", "Probe's P(right)")
    return figure


def plot_patch_map(table: pd.DataFrame, *, title: str, reading: str = "probability") -> Figure:
    """The change in the `reading` when one position, or one head, is patched at one layer."""
    if table.empty:
        return empty_figure(title, "No position was patched.")
    scale, label = (100, ANSWER_CHANGE) if reading == "probability" else (1, f"Change in the {reading}")
    points = table.assign(change=scale * (table["after"] - table["before"]))
    if "head" in table:
        return _signed_heads(points, "change", title, label)
    grid = points.pivot(index="layer", columns="position", values="change")
    change = floats(grid)
    tokens = table.drop_duplicates("position").set_index("position")["token"]
    room = current().width
    step = math.ceil(len(tokens) / (max(8 * (room - 1.4), 1) if room else _MOST_TOKEN_LABELS))
    labels = [f"{plain(shorten(show_whitespace(tokens[at]), 18))}  {at}" for at in grid.columns[::step]]
    figure, (axes,) = panel_grid(
        [title],
        size=(max(3.6, 0.17 * len(labels)), 3.3),
        beside=1.9,
        bottom=0.5 + max(inches(label, 9.5) for label in labels),
    )
    draw_signed(axes, change, label)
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
    figure, axes = _head_panel("Attention from the answer to the question", *weights.shape)
    draw_heatmap(axes, weights, colours="Blues", limits=(0, largest(weights)), scale_label="Attention weight")
    return figure


def plot_head_effects(table: pd.DataFrame, read_layer: int | None) -> Figure:
    """What the knockout does in each head alone."""
    read = "answer's log-probability" if read_layer is None else f"probe's logit at layer {read_layer}"
    return _signed_heads(table, "effect", "Knockout in one head at a time", f"Change in the\n{read}")


def _signed_heads(table: pd.DataFrame, column: str, title: str, label: str) -> Figure:
    values = floats(table.pivot(index="layer", columns="head", values=column))
    figure, axes = _head_panel(title, *values.shape)
    draw_signed(axes, values, label)
    return figure


def _head_panel(title: str, layers: int, heads: int) -> tuple[Figure, Axes]:
    size = (float(np.clip(0.12 * heads, 3.6, 7)), float(np.clip(0.06 * layers, 3.3, 6)))
    figure, (axes,) = panel_grid([title], size=size, beside=1.9)
    whole_ticks(axes.xaxis, axes.yaxis)
    label_axes(axes, "Head", "Layer")
    return figure, axes


def _clean_and_knocked_out(
    title: str, layers: pd.Series, clean: pd.Series, knocked_out: pd.Series, *more_keys: Line2D
) -> tuple[Figure, Axes]:
    keys = [Line2D([], [], **_CLEAN), Line2D([], [], **_KNOCKED_OUT), *more_keys]
    figure, (axes,) = panel_grid([title], legend=[[key] for key in keys], beside=0.9)
    axes.plot(floats(layers), floats(clean), marker="o" if len(layers) == 1 else "none", **_CLEAN)
    axes.plot(floats(layers), floats(knocked_out), clip_on=False, **_KNOCKED_OUT)
    line_axes(axes)
    return figure, axes
