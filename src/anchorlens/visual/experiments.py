"""Charts of the experiments that are run on request."""

from functools import partial

import numpy as np
import pandas as pd

from anchorlens.core.errors import check_choice
from anchorlens.visual.building import (
    PATHWAYS,
    UNGROUPED,
    empty_chart,
    exact_series,
    floats,
    line_panel,
    paired_legend,
    percent_axis,
    sets_in,
    split_legend,
)
from anchorlens.visual.chart import Arrangement, Axis, Chart, Histogram
from anchorlens.visual.controls import measures_chart
from anchorlens.visual.curves import TITLES, select
from anchorlens.visual.words import FLIP_RATE, NOT_RUN

TOKEN_PATCHES = ("token_patch", "token_patch_subject", "token_patch_property", "token_patch_random")


def token_patch_chart(curves: pd.DataFrame) -> Chart:
    """Each pathway's flip rate when another example's tokens are swapped into the question."""
    if curves.empty or not curves["condition"].isin(TOKEN_PATCHES).any():
        return empty_chart("Token patching", NOT_RUN)
    panels = []
    for condition in TOKEN_PATCHES:
        panel = line_panel(
            TITLES[condition],
            select(curves, condition),
            "flip_rate",
            y=percent_axis(FLIP_RATE),
            by="pathway",
            styles=PATHWAYS,
            steps=curves["layer"].unique(),
            why_empty="Too few right answers have such tokens and a donor.",
        )
        panels.append(panel)
    shown_sets = sets_in(curves[curves["condition"].isin(TOKEN_PATCHES)])
    return Chart(
        panels,
        legend=paired_legend(shown_sets, PATHWAYS),
        arrangement=Arrangement(share_y=True),
        sets=sets_in(curves),
    )


def answer_only_chart(curves: pd.DataFrame) -> Chart:
    """Each pathway's flip rate and ΔP when the question is removed."""
    if curves.empty or not (curves["condition"] == "answer_only").any():
        return empty_chart("Answer only", NOT_RUN)
    rows = select(curves, "answer_only")
    by_pathway = partial(line_panel, by="pathway", styles=PATHWAYS, steps=curves["layer"].unique())
    panels = [
        by_pathway("Question removed: flip rate", rows, "flip_rate", y=percent_axis(FLIP_RATE)),
        by_pathway("Question removed: ΔP", rows, "delta_p", y=Axis("ΔP"), levels=[0]),
    ]
    shown_sets = sets_in(curves[curves["condition"] == "answer_only"])
    return Chart(panels, legend=paired_legend(shown_sets, PATHWAYS), sets=sets_in(curves))


def intervention_chart(curves: pd.DataFrame, name: str, label: str) -> Chart:
    """A user's intervention: ΔP for the knockout's pathways, then ΔP and the flip rate over all examples."""
    rows = select(curves, name)
    by_layer = partial(line_panel, by="pathway", steps=curves["layer"].unique(), levels=[0])
    panels = [
        by_layer("ΔP by pathway", rows, "delta_p", y=Axis("ΔP"), styles=PATHWAYS, y_group="delta_p"),
        by_layer("ΔP, all examples", rows, "delta_p", y=Axis("ΔP"), styles=UNGROUPED, y_group="delta_p"),
        by_layer("Flip rate, all examples", rows, "flip_rate", y=Axis(FLIP_RATE), styles=UNGROUPED),
    ]
    shown_sets = sets_in(curves[curves["condition"] == name])
    return Chart(
        panels,
        heading=label if name == label else f"{name}: {label}",
        legend=split_legend(shown_sets, PATHWAYS | UNGROUPED),
        sets=sets_in(curves),
    )


def saliency_chart(saliency: pd.DataFrame, *, layer: int | None = None) -> Chart:
    """The distribution of saliency in each pathway, for the probe at `layer` (by default the last)."""
    if saliency.empty:
        return empty_chart("Saliency", NOT_RUN)
    if layer is not None:
        check_choice("layer", layer, sorted(saliency["layer"].unique().tolist()))
    sets = sets_in(saliency)
    panels = []
    for dataset in sets:
        rows = saliency[saliency["dataset"] == dataset]
        shown_layer = rows["layer"].max() if layer is None else layer
        panels.append(_saliency_histogram(rows[rows["layer"] == shown_layer], dataset, shown_layer))
    return Chart(
        panels, legend=split_legend([], PATHWAYS), arrangement=Arrangement(bottom_margin=0.75), sets=sets
    )


def _saliency_histogram(rows: pd.DataFrame, dataset: str, layer: int) -> Histogram:
    saliency = floats(rows["saliency"])
    has_logarithm = np.isfinite(saliency) & (saliency > 0)
    x_label = "log₁₀ saliency"
    if not has_logarithm.all():
        x_label += f"\n({(~has_logarithm).sum():,} at 0 or missing, not shown)"

    series = []
    edges = np.empty(0)
    if has_logarithm.any():
        logarithms = np.log10(saliency[has_logarithm])
        n_bins = int(np.clip(np.sqrt(len(logarithms)), 5, 40))
        edges = np.histogram_bin_edges(logarithms, bins=n_bins)
        centres = (edges[1:] + edges[:-1]) / 2
        for pathway, style in PATHWAYS.items():
            in_pathway = rows["pathway"].isin([pathway]).to_numpy()[has_logarithm]
            counts, _ = np.histogram(logarithms[in_pathway], edges)
            series.append(exact_series(dataset, style, centres, counts))
    return Histogram(
        f"{dataset}, layer {layer}",
        x=Axis(x_label),
        y=Axis("Examples"),
        series=series,
        edges=edges.tolist(),
        dataset=dataset,
        why_empty="No example has a saliency above 0 at this layer.",
    )


def idk_chart(knowledge: pd.DataFrame) -> Chart:
    """How often each pathway's questions get "I don't know" under a prompt that allows it."""
    if knowledge.empty or not (knowledge["measure"] == "idk_rate").any():
        return empty_chart("“I don't know”", NOT_RUN)
    return measures_chart(knowledge, ["idk_rate"])
