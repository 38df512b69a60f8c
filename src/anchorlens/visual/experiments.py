"""Figures of the experiments that are run on request."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from anchorlens.core.errors import check_choice
from anchorlens.visual.controls import FLIP_RATE, plot_measures
from anchorlens.visual.curves import TITLES, select
from anchorlens.visual.layout import empty_figure, label_axes, panel_grid, same_y, say_why
from anchorlens.visual.series import (
    PATHWAYS,
    UNGROUPED,
    Series,
    draw_lines,
    floats,
    paired_legend,
    percent_axis,
    reference_line,
    remember,
    set_colours,
    shown_colours,
    split_legend,
)

TOKEN_PATCHES = ("token_patch", "token_patch_subject", "token_patch_property", "token_patch_random")
_NOT_RUN = "This run has no results for this experiment."


def plot_token_patch(curves: pd.DataFrame) -> Figure:
    """Each pathway's flip rate when another example's tokens are swapped into the question."""
    if curves.empty or not curves["condition"].isin(TOKEN_PATCHES).any():
        return empty_figure("Token patching", _NOT_RUN)
    colours = shown_colours(curves, curves["condition"].isin(TOKEN_PATCHES))
    figure, panels = panel_grid(
        [TITLES[condition] for condition in TOKEN_PATCHES],
        **paired_legend(colours, PATHWAYS),
        share_y=True,
    )
    for axes, condition in zip(panels, TOKEN_PATCHES, strict=True):
        draw_lines(
            axes,
            select(curves, condition),
            "flip_rate",
            by="pathway",
            styles=PATHWAYS,
            colours=colours,
            layers=curves["layer"].unique(),
            why_empty="Too few right answers have such tokens and a donor.",
        )
        label_axes(axes, "Layer", FLIP_RATE)
    percent_axis(panels[0])
    return figure


def plot_answer_only(curves: pd.DataFrame) -> Figure:
    """Each pathway's flip rate and ΔP when the question is removed."""
    if curves.empty or not (curves["condition"] == "answer_only").any():
        return empty_figure("Answer only", _NOT_RUN)
    colours = shown_colours(curves, curves["condition"] == "answer_only")
    rows = select(curves, "answer_only")
    figure, (flips, change) = panel_grid(
        ["Question removed: flip rate", "Question removed: ΔP"], **paired_legend(colours, PATHWAYS)
    )
    for axes, value, label in [(flips, "flip_rate", FLIP_RATE), (change, "delta_p", "ΔP")]:
        draw_lines(axes, rows, value, by="pathway", styles=PATHWAYS, colours=colours, layers=curves["layer"])
        label_axes(axes, "Layer", label)
    percent_axis(flips)
    reference_line(change)
    return figure


def plot_intervention(curves: pd.DataFrame, name: str, label: str) -> Figure:
    """A user's intervention: ΔP for the knockout's pathways, then ΔP and the flip rate over all examples."""
    colours, rows = shown_colours(curves, curves["condition"] == name), select(curves, name)
    figure, panels = panel_grid(
        ["ΔP by pathway", "ΔP, all examples", "Flip rate, all examples"],
        legend=split_legend(colours, PATHWAYS | UNGROUPED),
        heading=label if name == label else f"{name}: {label}",
    )
    same_y(panels[1], panels[0])
    for axes, value, styles in zip(
        panels, ("delta_p", "delta_p", "flip_rate"), (PATHWAYS, UNGROUPED, UNGROUPED), strict=True
    ):
        draw_lines(
            axes, rows, value, by="pathway", styles=styles, colours=colours, layers=curves["layer"].unique()
        )
        label_axes(axes, "Layer", "ΔP" if value == "delta_p" else FLIP_RATE)
        reference_line(axes)
    return figure


def plot_saliency(saliency: pd.DataFrame, *, layer: int | None = None) -> Figure:
    """The distribution of saliency in each pathway, for the probe at `layer` (by default the last)."""
    if saliency.empty:
        return empty_figure("Saliency", _NOT_RUN)
    if layer is not None:
        check_choice("layer", layer, sorted(saliency["layer"].unique().tolist()))
    colours = set_colours(saliency["dataset"].unique())
    sets = {}
    for name in colours:
        rows = saliency[saliency["dataset"] == name]
        shown = rows["layer"].max() if layer is None else layer
        sets[f"{name}, layer {shown}"] = (name, rows[rows["layer"] == shown])
    figure, panels = panel_grid(list(sets), legend=split_legend({}, PATHWAYS), bottom=0.75)
    for axes, (name, rows) in zip(panels, sets.values(), strict=True):
        colour, values = colours[name], floats(rows["saliency"])
        positive = np.isfinite(values) & (values > 0)
        left_out = "" if positive.all() else f"\n({(~positive).sum():,} at 0 or missing, not shown)"
        label_axes(axes, f"log₁₀ saliency{left_out}", "Examples")
        if not positive.any():
            say_why(axes, "No example has a saliency above 0 at this layer.")
            continue
        logs = np.log10(values[positive])
        edges = np.histogram_bin_edges(logs, bins=int(np.clip(np.sqrt(len(logs)), 5, 40)))
        for pathway, style in PATHWAYS.items():
            counts, _ = np.histogram(logs[rows["pathway"].isin([pathway]).to_numpy()[positive]], edges)
            steps = axes.stairs(
                counts, edges, color=colour, linestyle=style.line, linewidth=1.5, label=style.label
            )
            none = np.full(len(counts), np.nan)
            remember(
                steps, Series(name, style, colour, (edges[1:] + edges[:-1]) / 2, counts, none, none, none)
            )
            if style.filled:
                axes.stairs(counts, edges, color=colour, fill=True, alpha=0.2, linewidth=0)
        axes.locator_params(axis="y", nbins=5, integer=True)
        axes.locator_params(axis="x", nbins=5)
    return figure


def plot_idk(knowledge: pd.DataFrame) -> Figure:
    """How often each pathway's questions get "I don't know" under a prompt that allows it."""
    if knowledge.empty or not (knowledge["measure"] == "idk_rate").any():
        return empty_figure("“I don't know”", _NOT_RUN)
    return plot_measures(knowledge, ["idk_rate"])
