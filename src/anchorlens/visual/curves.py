"""The two main figures: ΔP and answer accuracy against layer, with one panel per model."""

from collections.abc import Mapping, Sequence
from typing import Any, get_args

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from anchorlens.core.errors import check_choice
from anchorlens.core.settings import Verdict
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
    series_in,
    set_colours,
)

Panels = Sequence[tuple[str, pd.DataFrame]]

KNOCKOUTS = {
    "question": "Question knockout",
    "context": "Context knockout",
    "both": "Question and context knockout",
}
TITLES = {
    "knockout": KNOCKOUTS["question"],
    "random": "Random knockout",
    "token_patch": "Subject and property swapped",
    "token_patch_subject": "Subject swapped",
    "token_patch_property": "Property swapped",
    "token_patch_random": "Random tokens swapped",
    "answer_only": "Question removed",
}
# Groups made by other flips than the knockout's are not pathways, so they do not get the pathways' names.
_FLIP_GROUPS = {
    "Q": PATHWAYS["Q"]._replace(label="Flipped"),
    "A": PATHWAYS["A"]._replace(label="Not flipped"),
}


def plot_delta_p(panels: Panels, *, condition: str = "knockout", **options: Any) -> Figure:
    """Mean ΔP of each pathway against layer. `panels` holds a title and a curves table for each model."""
    figure, all_axes = _plot(panels, "delta_p", "ΔP", condition, **options)
    for axes in filter(series_in, all_axes):
        reference_line(axes)
    if not any(map(series_in, all_axes)):
        all_axes[0].set_ylim(-100, 10)
    return figure


def plot_accuracy(panels: Panels, **options: Any) -> Figure:
    """The share of each pathway's original answers that are right, against layer."""
    figure, all_axes = _plot(
        panels, "accuracy", "Answer accuracy (%)", options.get("grouped_by", "knockout"), **options
    )
    percent_axis(all_axes[0])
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


def _plot(
    panels: Panels,
    value: str,
    label: str,
    condition: str,
    grouped_by: str = "knockout",
    verdict: Verdict = "all",
    named: Mapping[str, str] | None = None,
) -> tuple[Figure, list[Axes]]:
    """`named` gives the titles of more conditions, or other titles for ours."""
    titles = TITLES | dict(named or {})
    check_choice("grouped_by", grouped_by, titles)
    check_choice("condition", condition, titles)
    check_choice("verdict", verdict, get_args(Verdict))
    styles: Mapping[str, Style] = PATHWAYS if grouped_by == "knockout" else _FLIP_GROUPS
    colours = set_colours(name for _, curves in panels if len(curves) for name in curves["dataset"].unique())
    notes = [titles[condition]] * (condition != "knockout" or grouped_by != "knockout")
    notes += [f"Grouped by flips under: {titles[grouped_by]}"] * (grouped_by not in ("knockout", condition))
    notes += [f"The probe first said “{verdict}”"] * (verdict != "all")
    figure, all_axes = panel_grid(
        ["\n".join([str(title), *notes]) for title, _ in panels],
        **paired_legend(colours, styles),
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
            absent = [name for name in (condition, grouped_by) if not (curves["condition"] == name).any()]
            why = f"This run has no results for the condition {absent[0]!r}." if absent else TOO_SMALL
        draw_lines(
            axes, rows, value, by="pathway", styles=styles, colours=colours, layers=layers, why_empty=why
        )
        label_axes(axes, "Layer", label)
    return figure, all_axes
