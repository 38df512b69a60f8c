"""Figures of the controls, which say whether to believe the two main ones."""

from functools import partial

import pandas as pd
from matplotlib.figure import Figure

from anchorlens.visual.curves import TITLES, select
from anchorlens.visual.layout import empty_figure, label_axes, panel_grid, same_y
from anchorlens.visual.series import (
    DASHED,
    DOTTED,
    NO_PROBE,
    PATHWAYS,
    SOLID,
    UNGROUPED,
    Style,
    draw_lines,
    draw_points,
    paired_legend,
    percent_axis,
    reference_line,
    set_colours,
    shown_colours,
    split_legend,
)

FLIP_RATE = "Verdicts flipped (%)"
_LAYER_PREDICTORS = {
    "probe": Style("Probe", SOLID),
    "probe_within_relation": Style("Probe, within relation", DASHED, filled=False),
    "shuffled": Style("Shuffled labels", DOTTED, marker="x"),
}
_BASELINES = {
    "probe_best_layer": "Probe, best layer",
    "probe_best_layer_within_relation": "… within relation",
    "relation_only": "Relation only",
    "question_only": "Question only",
    "answer_only": "Answer only",
    "length": "Length",
    "min_token_probability": "Lowest token probability",
    "mean_token_probability": "Mean token probability",
}
_COMPARISONS = {
    "next_layer": Style("With the next layer", SOLID),
    "probe_seed": Style("With another probe seed", DASHED, filled=False),
}
_MEASURES = {  # title and axis label
    "accuracy": ("Accuracy", "Answer accuracy (%)"),
    "log10_popularity": ("Popularity", "Mean log₁₀ popularity"),
    "idk_rate": ("“I don't know”, when allowed", "Questions refused (%)"),
}
_PATHWAY_PREDICTORS = {
    "pathway_probe": Style("Pathway probe", SOLID),
    "probe_score": Style("Plain probe's score", DASHED, filled=False),
}


def plot_flip_rates(curves: pd.DataFrame, knockout: str = TITLES["knockout"]) -> Figure:
    """Flip rate and ungrouped ΔP, under the run's knockout and under random knockout, if it has one."""
    if curves.empty:
        return empty_figure("Flip rate", NO_PROBE)
    colours = set_colours(curves["dataset"].unique())
    styles = {"knockout": Style(knockout, SOLID)}
    if (curves["condition"] == "random").any():
        styles["random"] = Style(TITLES["random"], DOTTED, filled=False)
    rows = select(curves[curves["pathway"] == "all"], *styles)
    figure, (flips, change) = panel_grid(
        ["Flip rate", "ΔP over all examples"], legend=split_legend(colours, styles)
    )
    for axes, value, label in [(flips, "flip_rate", FLIP_RATE), (change, "delta_p", "ΔP")]:
        draw_lines(axes, rows, value, by="condition", styles=styles, colours=colours, layers=curves["layer"])
        reference_line(axes)
        label_axes(axes, "Layer", label)
    return figure


def plot_by_verdict(curves: pd.DataFrame) -> Figure:
    """Flip rate, ΔP and accuracy, apart for the examples that the probe first called right and wrong."""
    if curves.empty:
        return empty_figure("By first verdict", NO_PROBE)
    colours = set_colours(curves["dataset"].unique())
    verdicts = ["right", "wrong"]
    figure, panels = panel_grid(
        [
            f"The probe first said “{verdict}”\n{what}"
            for verdict in verdicts
            for what in ["Flip rate", "ΔP", "Accuracy"]
        ],
        legend=split_legend(colours, PATHWAYS | UNGROUPED),
        max_columns=3,
        size=(2.7, 2.0),
    )
    draw = partial(draw_lines, by="pathway", colours=colours, layers=curves["layer"].unique())
    same_y(panels[4], panels[1])
    for verdict, (flips, change, accuracy) in zip(verdicts, [panels[:3], panels[3:]], strict=True):
        rows = select(curves, "knockout", verdict=verdict)
        draw(flips, rows, "flip_rate", styles=UNGROUPED)
        draw(change, rows, "delta_p", styles=PATHWAYS)
        draw(accuracy, rows, "accuracy", styles=PATHWAYS)
        percent_axis(flips)
        reference_line(change)
        percent_axis(accuracy)
        for axes, label in [(flips, FLIP_RATE), (change, "ΔP"), (accuracy, "Answer accuracy (%)")]:
            label_axes(axes, "Layer", label)
    return figure


def plot_auc(auc: pd.DataFrame) -> Figure:
    """The probe's AUC by layer, beside predictors that need no hidden state."""
    if auc.empty:
        return empty_figure("Probe AUC", NO_PROBE)
    colours = set_colours(auc["dataset"].unique())
    by_layer, overall = auc[auc["layer"].notna()], auc[auc["layer"].isna()]
    figure, (lines, points) = panel_grid(
        ["Probe by layer", "Best layer and baselines"],
        legend=split_legend(colours, _LAYER_PREDICTORS),
        size=(3.4, min(max(2.8, 0.6 * len(colours)), 4)),
        beside=1.45,
    )
    draw_lines(
        lines,
        by_layer,
        "auc",
        by="predictor",
        styles=_LAYER_PREDICTORS,
        colours=colours,
        layers=by_layer["layer"],
    )
    reference_line(lines, 0.5)
    lines.set_ylim(top=1.01)
    label_axes(lines, "Layer", "AUC")
    draw_points(points, overall, "auc", by="predictor", labels=_BASELINES, colours=colours, x_label="AUC")
    reference_line(points, 0.5, upright=True)
    points.set_xlim(right=1.01)
    return figure


def plot_agreement(agreement: pd.DataFrame) -> Figure:
    """How well pathway labels agree between neighbouring layers, and between probe seeds."""
    if agreement.empty:
        return empty_figure("Agreement of pathway labels", NO_PROBE)
    colours = set_colours(agreement["dataset"].unique())
    figure, (raw, corrected) = panel_grid(
        ["Same pathway label", "Corrected for chance"], legend=split_legend(colours, _COMPARISONS)
    )
    layers = agreement["layer"].unique()
    for axes, value, label in [(raw, "agreement", "Agreement (%)"), (corrected, "kappa", "Cohen's κ")]:
        draw_lines(
            axes, agreement, value, by="compared_with", styles=_COMPARISONS, colours=colours, layers=layers
        )
        label_axes(axes, "Layer", label)
    percent_axis(raw)
    reference_line(corrected)
    corrected.set_ylim(top=1.02)
    return figure


def plot_knowledge(knowledge: pd.DataFrame) -> Figure:
    """Each pathway's accuracy and, where known, its popularity and its "I don't know" rate."""
    if knowledge.empty:
        return empty_figure("Knowledge by pathway", NO_PROBE)
    present = set(knowledge.loc[knowledge["value"].notna(), "measure"])
    return plot_measures(knowledge, [measure for measure in _MEASURES if measure in present] or ["accuracy"])


def plot_measures(knowledge: pd.DataFrame, measures: list[str]) -> Figure:
    """One panel for each of the chosen measures of the knowledge table."""
    colours = shown_colours(knowledge, knowledge["measure"].isin(measures))
    table = knowledge.rename(columns={"low": "value_low", "high": "value_high"})
    figure, panels = panel_grid(
        [_MEASURES[measure][0] for measure in measures], **paired_legend(colours, PATHWAYS)
    )
    for axes, measure in zip(panels, measures, strict=True):
        rows = table[table["measure"] == measure]
        draw_lines(axes, rows, "value", by="pathway", styles=PATHWAYS, colours=colours, layers=table["layer"])
        label_axes(axes, "Layer", _MEASURES[measure][1])
        if measure != "log10_popularity":
            percent_axis(axes)
    return figure


def plot_self_awareness(self_awareness: pd.DataFrame) -> Figure:
    """How well the clean state predicts the pathway, beside the plain probe's score as a predictor."""
    title = "Predicting the pathway from the clean pass"
    if self_awareness.empty:
        return empty_figure(title, "No data set has enough examples of both pathways.")
    colours = set_colours(self_awareness["dataset"].unique())
    figure, (axes,) = panel_grid([title], legend=split_legend(colours, _PATHWAY_PREDICTORS))
    draw_lines(
        axes,
        self_awareness,
        "auc",
        by="predictor",
        styles=_PATHWAY_PREDICTORS,
        colours=colours,
        layers=self_awareness["layer"],
    )
    reference_line(axes, 0.5)
    axes.set_ylim(top=1.01)
    label_axes(axes, "Layer", "AUC")
    return figure
