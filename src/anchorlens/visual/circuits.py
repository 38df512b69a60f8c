"""The maps of a model's inside: heads by layer, and a causal trace's token roles by layer."""

from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from matplotlib.ticker import NullLocator

from anchorlens.analysis import causal
from anchorlens.analysis.heads import circuit_words, top_heads
from anchorlens.stats.tables import split_by
from anchorlens.visual.heatmap import draw_signed, largest, whole_ticks
from anchorlens.visual.layout import empty_figure, label_axes, panel_grid, say_why
from anchorlens.visual.series import DOTTED, SOLID, Style, draw_lines, floats, reference_line, split_legend
from anchorlens.visual.sweeps import SITE_NAMES

_VERDICTS = {"right": "Probe said “right”", "wrong": "Probe said “wrong”", "all": "All examples"}
_VERDICT_COLOURS = dict(zip(_VERDICTS.values(), ("#332288", "#999933", "#332288"), strict=True))
_CHOICES = {"top": Style("Top heads", SOLID), "random": Style("Random heads", DOTTED)}
_MARKED = 3


def plot_heads(model: str, heads: pd.DataFrame, curves: pd.DataFrame) -> Figure:
    """One circuit. Each set has a row: a map for each verdict, then the held-out check."""
    if heads.empty:
        return empty_figure("Heads", "No example has this span.")
    key = heads.iloc[0]
    verdicts = ["right", "wrong"] if key["readout"] == "probe" else ["all"]
    sets = {
        name: [rows[rows["verdict"] == one] for one in verdicts]
        for name, rows in heads.groupby("dataset", sort=False)
    }
    colours = {_VERDICTS[one]: _VERDICT_COLOURS[_VERDICTS[one]] for one in verdicts}
    figure, all_axes = panel_grid(
        [
            title
            for name, maps in sets.items()
            for title in (
                *(_map_title(name, *pair) for pair in zip(verdicts, maps, strict=True)),
                f"{name}\nKnocked out together,\non held-out examples",
            )
        ],
        heading=f"{model}: heads that carry {circuit_words(key)}",
        legend=split_legend(colours, _CHOICES),
        max_columns=len(verdicts) + 1,
        size=(2.0 if heads["head"].max() < 16 else 3.0, 2.4),
        beside=1.4,
    )
    axes_in_turn = iter(all_axes)
    unit = "the probe's logit" if key["readout"] == "probe" else "log-probability"
    for name, maps in sets.items():
        limit = largest(floats(pd.concat(maps)["effect"]))  # one scale, so that the verdicts can be compared
        for rows in maps:
            _draw_map(next(axes_in_turn), rows, limit, f"Effect on {unit}")
        _draw_held_out(next(axes_in_turn), curves[curves["dataset"] == name], colours)
    return figure


def plot_causal_trace(model: str, means: pd.DataFrame) -> Figure:
    """A heatmap for each set and site."""
    if means.empty:
        return empty_figure("Causal trace", "No example has a subject to corrupt.")
    traces = list(split_by(means.sort_values("dataset", kind="stable"), causal.KEYS))
    figure, all_axes = panel_grid(
        [_trace_title(key, rows.iloc[0]) for key, rows in traces],
        heading=f"{model}: what returns when one clean activation is restored",
        max_columns=1 if len(traces) < 4 else 2,
        size=(3.9, 1.45),
        beside=2.6,
    )
    for axes, (key, rows) in zip(all_axes, traces, strict=True):
        grid = rows.pivot(index="role", columns="layer", values="effect").loc[list(causal.ROLES)]
        draw_signed(axes, floats(grid), "Gain (points)", origin="upper")
        sizes = rows.groupby("role")["n"].max()
        axes.set_yticks(
            range(len(grid)),
            [
                f"{label.removesuffix(' tokens').removesuffix(' token')} ({sizes[role]:,})"
                for role, label in causal.ROLES.items()
            ],
        )
        whole_ticks(axes.xaxis)
        label_axes(
            axes,
            "Restored layer" if key["window"] == 1 else f"Centre of {key['window']} restored layers",
            "Token (n)",
        )
    return figure


def _map_title(name: Any, verdict: str, rows: pd.DataFrame) -> str:
    title = f"{name}\n{_VERDICTS[verdict]}, n = {max(rows['n'], default=0):,}"
    marked = ", ".join(f"{layer}.{head}" for layer, head in top_heads(rows, _MARKED))
    return f"{title}\nTop heads: {marked or 'none'}"


def _draw_map(axes: Axes, rows: pd.DataFrame, limit: float, label: str) -> None:
    if rows.empty:
        axes.set_axis_off()
        return say_why(axes, "No example has this verdict.")
    draw_signed(axes, floats(rows.pivot(index="layer", columns="head", values="effect")), label, limit=limit)
    for layer, head in top_heads(rows, _MARKED):
        axes.add_patch(Rectangle((head - 0.5, layer - 0.5), 1, 1, fill=False, linewidth=1, clip_on=False))
    whole_ticks(axes.xaxis, axes.yaxis)
    label_axes(axes, "Head", "Layer")


def _draw_held_out(axes: Axes, curves: pd.DataFrame, colours: dict[str, str]) -> None:
    rows = curves.rename(columns={"low": "share_low", "high": "share_high"})
    rows["dataset"], sizes = rows["verdict"].map(_VERDICTS), sorted(set(rows["k"]))
    why = "Too few examples, or no clear effect to divide."
    draw_lines(
        axes, rows, "share", by="heads", styles=_CHOICES, colours=colours, layers=sizes, x="k", why_empty=why
    )
    for level in (0, 1) if axes.lines else ():
        reference_line(axes, level)
    shares = pd.Series([0, 1, *rows["share"]])
    # Where the effect is faint, a band is so wide that it would flatten the lines. Only such a band leaves the frame.
    shown = pd.Series([*shares, *rows["share_low"], *rows["share_high"]]).clip(
        shares.min() - 1, shares.max() + 1
    )
    axes.set_ylim(shown.min() - 0.1, shown.max() + 0.1)
    axes.set(xscale="log", xlim=(0.9, 1.1 * max(sizes, default=1)))
    axes.set_xticks(sizes, list(map(str, sizes)))
    axes.xaxis.set_minor_locator(NullLocator())
    label_axes(axes, "Number of heads", "Share of the full effect")


def _trace_title(key: dict[str, Any], row: pd.Series) -> str:
    read = f"Verdict at layer {key['read_layer']}" if key["readout"] == "probe" else "Answer"
    return (
        f"{key['dataset']}: {SITE_NAMES[key['site']]}\n"
        f"{read}: {row['clean']:.1f}% clean, {row['corrupted']:.1f}% with noise of {key['noise']:g}σ"
    )
