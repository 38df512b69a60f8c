"""Charts that compare hallucination detectors."""

import pandas as pd

from anchorlens.visual.building import empty_chart, floats, point_panel, sets_in, split_legend
from anchorlens.visual.chart import Arrangement, Axis, Chart, HeatMap, Ticks
from anchorlens.visual.lettering import shorten


def detectors_chart(table: pd.DataFrame) -> Chart:
    """Each detector's AUC, and its paired gain over the plain probe, with 95% intervals."""
    if table.empty:
        return empty_chart("Detectors", "No detector could be fitted.")
    sets = sets_in(table)
    rows = {detector: shorten(detector, 40) for detector in table["detector"].unique()}
    auc = point_panel(
        "Telling right from wrong", table, "auc", x=Axis("AUC"), by="detector", rows=rows, levels=[0.5]
    )
    gain = point_panel(
        "Gain over the plain probe", table, "gain", x=Axis("AUC points"), by="detector", rows=rows, levels=[0]
    )
    row_height = max(0.26, 0.085 * len(sets))
    panel_height = max(1.4, len(rows) * row_height)
    arrangement = Arrangement(panel_size=(3.4, panel_height), share_y=True, side_margin=0.25)
    return Chart([auc, gain], legend=split_legend(sets), arrangement=arrangement)


def transfer_chart(transfer: pd.DataFrame) -> Chart:
    """AUC when a detector is trained on one set and tested on another, with one panel per detector."""
    if transfer.empty:
        return empty_chart("Transfer between sets", "Transfer needs at least two sets with a probe.")
    sets = list(dict.fromkeys([*transfer["trained_on"], *transfer["tested_on"]]))
    labels = [shorten(dataset, 24) for dataset in sets]
    panels = []
    for detector in transfer["detector"].unique():
        rows = transfer[transfer["detector"] == detector]
        auc = rows.pivot(index="trained_on", columns="tested_on", values="auc").reindex(sets, columns=sets)
        panel = HeatMap(
            f"{detector}: AUC",
            x=Axis("Tested on", ticks=Ticks(labels, rotation=45, make_room=True)),
            y=Axis("Trained on", ticks=Ticks(labels, make_room=True)),
            values=floats(auc),
            value_label="AUC",
            value_limits=(0, 1),
            first_row_on_top=True,
            write_values=True,
        )
        panels.append(panel)
    side = max(2.0, 0.5 * len(sets))
    return Chart(panels, arrangement=Arrangement(panel_size=(side, side), share_y=True, side_margin=0.5))
