"""The shares of the probe's signal against layer: a panel for each source, and a row of them for each model."""

from collections.abc import Sequence
from dataclasses import replace

import pandas as pd

from anchorlens.visual.building import line_panel, sets_in, split_legend
from anchorlens.visual.chart import Arrangement, Axis, Chart, Style

_SOURCE_TITLES = {
    "answer": "The answer alone",
    "question": "The question alone",
    "match": "Their match",
    "knockout": "Removed by knockout",
}
_NO_SIGNAL = "No layer has a signal that is clear enough to divide."
_NOT_MEASURED = "This run has no sources."


def sources_chart(models: Sequence[tuple[str, pd.DataFrame]], sets: Sequence[str]) -> Chart:
    """`models` holds a title and a table of sources for each model. `sets` fixes the colours, as in other charts."""
    is_one_model = len(models) == 1
    tables = [(model, _with_knockout(table)) for model, table in models]
    y = _share_axis([table for _, table in tables])

    panels = []
    for model, table in tables:
        for source, source_title in _SOURCE_TITLES.items():
            panel = line_panel(
                source_title if is_one_model else f"{model}\n{source_title}",
                table,
                "share",
                y=y,
                by="source",
                styles={source: Style(source_title)},
                band=("low", "high"),
                why_empty=_NOT_MEASURED if table.empty else _NO_SIGNAL,
            )
            panels.append(panel if panel.is_empty else replace(panel, levels=[0, 1]))

    if is_one_model:
        arrangement = Arrangement(max_columns=2, panel_size=(2.35, 1.25), share_y=True, bottom_margin=0.5)
    else:
        arrangement = Arrangement(max_columns=4, panel_size=(2.5, 1.6), share_y=True, bottom_margin=0.5)
    shown_sets = {dataset for _, table in tables for dataset in sets_in(table)}
    return Chart(
        panels,
        heading=models[0][0] if is_one_model else "",
        legend=split_legend([dataset for dataset in dict.fromkeys(sets) if dataset in shown_sets]),
        arrangement=arrangement,
        sets=sets,
    )


def _with_knockout(table: pd.DataFrame) -> pd.DataFrame:
    """The table with what knockout removes as a fourth source."""
    names = {"knockout_share": "share", "knockout_low": "low", "knockout_high": "high"}
    by_layer = table.drop_duplicates(["dataset", "layer"])
    removed = by_layer[["dataset", "layer", *names]].rename(columns=names)
    return pd.concat([table, removed.assign(source="knockout")], ignore_index=True)


def _share_axis(tables: Sequence[pd.DataFrame]) -> Axis:
    """Every share is in view. A band can be many times as wide where the signal is faint, and may leave the frame."""
    shares = [0.0, 1.0]
    for table in tables:
        shares += table["share"].dropna().tolist()
    return Axis("Share of signal", limits=(min(shares) - 0.15, max(shares) + 0.15))
