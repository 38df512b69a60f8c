"""Figures that compare hallucination detectors."""

import pandas as pd
from matplotlib.figure import Figure

from anchorlens.visual.canvas import font_size
from anchorlens.visual.heatmap import draw_heatmap
from anchorlens.visual.layout import empty_figure, label_axes, panel_grid
from anchorlens.visual.lettering import inches, literal, plain, shorten
from anchorlens.visual.series import draw_points, floats, reference_line, set_colours, split_legend


def plot_detectors(table: pd.DataFrame) -> Figure:
    """Each detector's AUC, and its paired gain over the plain probe, with 95% intervals."""
    if table.empty:
        return empty_figure("Detectors", "No detector could be fitted.")
    colours = set_colours(table["dataset"].unique())
    labels = {name: shorten(name, 40) for name in table["detector"].unique()}
    figure, (auc, gain) = panel_grid(
        ["Telling right from wrong", "Gain over the plain probe"],
        legend=split_legend(colours, {}),
        size=(3.4, max(1.4, len(labels) * max(0.26, 0.085 * len(colours)))),
        beside=0.25 + max(inches(plain(label), 9.5) for label in labels.values()),
        share_y=True,
    )
    for axes, value, label, no_effect in [(auc, "auc", "AUC", 0.5), (gain, "gain", "AUC points", 0)]:
        draw_points(axes, table, value, by="detector", labels=labels, colours=colours, x_label=label)
        reference_line(axes, no_effect, upright=True)
    return figure


def plot_transfer(transfer: pd.DataFrame) -> Figure:
    """AUC when a detector is trained on one set and tested on another, with one panel per detector."""
    if transfer.empty:
        return empty_figure("Transfer between sets", "Transfer needs at least two sets with a probe.")
    sets = list(dict.fromkeys([*transfer["trained_on"], *transfer["tested_on"]]))
    names = [plain(shorten(name, 24)) for name in sets]
    widest = max(inches(name, 9.5) for name in names)
    side = max(2.0, 0.5 * len(sets))
    detectors = transfer["detector"].unique().tolist()
    figure, panels = panel_grid(
        [f"{detector}: AUC" for detector in detectors],
        size=(side, side),
        share_y=True,
        beside=0.5 + widest,
        bottom=0.55 + 0.72 * widest,
    )
    for axes, detector in zip(panels, detectors, strict=True):
        rows = transfer[transfer["detector"] == detector]
        auc = floats(
            rows.pivot(index="trained_on", columns="tested_on", values="auc").reindex(sets, columns=sets)
        )
        draw_heatmap(axes, auc, colours="RdBu", limits=(0, 1), origin="upper")
        for row, values in enumerate(auc):
            for column, value in enumerate(values):
                text, ink = ("–" if pd.isna(value) else f"{value:.2f}"), abs(value - 0.5) > 0.3
                colour = "white" if ink else "black"
                axes.text(
                    column,
                    row,
                    text,
                    ha="center",
                    va="center",
                    size=font_size("legend.fontsize"),
                    color=colour,
                )
        axes.set_xticks(range(len(sets)), names, rotation=45, ha="right", rotation_mode="anchor", **literal())
        axes.set_yticks(range(len(sets)), names, **literal())
        label_axes(axes, "Tested on", "Trained on")
    return figure
