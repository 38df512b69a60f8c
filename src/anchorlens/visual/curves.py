"""The two main figures: ΔP and answer accuracy against layer, with one panel a model."""

from collections.abc import Mapping, Sequence

import pandas as pd
from matplotlib.figure import Figure

from anchorlens.errors import AnchorlensError, check_choice
from anchorlens.visual.layout import label_axes, panel_grid
from anchorlens.visual.series import (
    NO_PROBE,
    PATHWAYS,
    TOO_SMALL,
    Style,
    draw_lines,
    paired_legend,
    percent_axis,
    reference_line,
    set_colours,
)

Panels = Sequence[tuple[str, pd.DataFrame]]

CONDITIONS = {
    "knockout": "Question knockout",
    "random": "Random knockout",
    "token_patch": "Subject and property swapped",
    "token_patch_subject": "Subject swapped",
    "token_patch_property": "Property swapped",
    "token_patch_random": "Random tokens swapped",
    "answer_only": "Question removed",
}
# Groups made by random flips are not pathways, so they do not get the pathways' names.
_RANDOM_GROUPS = {
    "Q": PATHWAYS["Q"]._replace(label="Flipped"),
    "A": PATHWAYS["A"]._replace(label="Not flipped"),
}


def plot_delta_p(
    panels: Panels, *, condition: str = "knockout", grouped_by: str = "knockout", verdict: str = "all"
) -> Figure:
    """Mean ΔP of each pathway against layer. `panels` holds a title and a curves table for each model."""
    figure = _plot(panels, "delta_p", "ΔP", condition=condition, grouped_by=grouped_by, verdict=verdict)
    for axes in figure.axes:
        if axes.lines:
            reference_line(axes)
    if not any(axes.lines for axes in figure.axes):
        figure.axes[0].set_ylim(-100, 10)
    return figure


def plot_accuracy(panels: Panels, *, grouped_by: str = "knockout", verdict: str = "all") -> Figure:
    """The share of each pathway's original answers that are right, against layer."""
    figure = _plot(
        panels,
        "accuracy",
        "Answer accuracy (%)",
        condition=grouped_by,
        grouped_by=grouped_by,
        verdict=verdict,
    )
    percent_axis(figure.axes[0])
    return figure


def select(
    curves: pd.DataFrame, *conditions: str, grouped_by: str = "knockout", verdict: str = "all"
) -> pd.DataFrame:
    """The rows of `curves` to draw. A group too small for an estimate of ΔP loses its flip rate too."""
    rows = curves[
        curves["condition"].isin(conditions)
        & (curves["grouped_by"] == grouped_by)
        & (curves["verdict"] == verdict)
    ]
    return rows.assign(flip_rate=rows["flip_rate"].where(rows["delta_p"].notna()))


def _plot(panels: Panels, value: str, label: str, *, condition: str, grouped_by: str, verdict: str) -> Figure:
    check_choice("grouped_by", grouped_by, ["knockout", "random"])
    check_choice("condition", condition, CONDITIONS)
    check_choice("verdict", verdict, ["all", "right", "wrong"])
    if grouped_by == "random" and condition != "random":
        raise AnchorlensError(f"grouped_by='random' needs condition='random', not {condition!r}.")
    if not panels:
        raise AnchorlensError("There is nothing to plot: give at least one study.")

    styles: Mapping[str, Style] = _RANDOM_GROUPS if grouped_by == "random" else PATHWAYS
    colours = set_colours(name for _, curves in panels if len(curves) for name in curves["dataset"].unique())
    notes = [CONDITIONS[condition]] * (condition != "knockout")
    notes += [f"First verdict: {verdict}"] * (verdict != "all")
    figure, all_axes = panel_grid(
        ["\n".join([str(title), *notes]) for title, _ in panels],
        legend=paired_legend(colours, styles),
        max_columns=5,
        share_y=True,
    )
    for axes, (_, curves) in zip(all_axes, panels, strict=True):
        if curves.empty:
            rows, layers, why = pd.DataFrame(columns=["dataset", "pathway"]), [], NO_PROBE
            axes.tick_params(bottom=False, labelbottom=False)
        else:
            rows = select(curves, condition, grouped_by=grouped_by, verdict=verdict)
            layers = curves["layer"].unique().tolist()
            was_run = (curves["condition"] == condition).any()
            why = TOO_SMALL if was_run else f"This run has no results for the condition {condition!r}."
        draw_lines(
            axes, rows, value, by="pathway", styles=styles, colours=colours, layers=layers, why_empty=why
        )
        label_axes(axes, "Layer", label)
    return figure
