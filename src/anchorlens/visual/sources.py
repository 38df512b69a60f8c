"""The shares of the probe's signal against layer: a panel for each source, and a row of them for each model."""

from collections.abc import Sequence

import pandas as pd
from matplotlib.figure import Figure

from anchorlens.visual.layout import label_axes, panel_grid
from anchorlens.visual.series import SOLID, Style, draw_lines, reference_line, set_colours, split_legend

_TITLES = {
    "answer": "The answer alone",
    "question": "The question alone",
    "match": "Their match",
    "knockout": "Removed by knockout",
}
_NO_SIGNAL = "No layer has a signal that is clear enough to divide."
_NOT_MEASURED = "This run has no sources."


def plot_sources(panels: Sequence[tuple[str, pd.DataFrame]], sets: Sequence[str]) -> Figure:
    """`panels` holds a title and a table of sources for each model. `sets` fixes the colours, as in other figures."""
    shown = {name for _, table in panels for name in table["dataset"]}
    colours, alone = {name: one for name, one in set_colours(sets).items() if name in shown}, len(panels) == 1
    figure, all_axes = panel_grid(
        [title if alone else f"{model}\n{title}" for model, _ in panels for title in _TITLES.values()],
        heading=panels[0][0] if alone else "",
        legend=split_legend(colours, {}),
        max_columns=2 if alone else len(_TITLES),
        size=(2.35, 1.25) if alone else (2.5, 1.6),
        share_y=True,
        bottom=0.5,
    )
    axes_in_turn, shares = iter(all_axes), [0.0, 1.0]
    for _, table in panels:
        rows = _with_knockout(table)
        shares += rows["share"].dropna().tolist()
        for source, title in _TITLES.items():
            draw_lines(
                axes := next(axes_in_turn),
                rows,
                "share",
                by="source",
                styles={source: Style(title, SOLID)},
                colours=colours,
                layers=table["layer"],
                why_empty=_NO_SIGNAL if len(table) else _NOT_MEASURED,
            )
            for level in (0, 1) if axes.lines else ():
                reference_line(axes, level)
            label_axes(axes, "Layer", "Share of signal")
    # Every share is in view. A band can be many times as wide where the signal is faint, and may leave the frame.
    all_axes[0].set_ylim(min(shares) - 0.15, max(shares) + 0.15)
    return figure


def _with_knockout(table: pd.DataFrame) -> pd.DataFrame:
    """With what knockout removes as a fourth source, and the bands' columns named as `draw_lines` reads them."""
    names = {"knockout_share": "share", "knockout_low": "low", "knockout_high": "high"}
    removed = table.drop_duplicates(["dataset", "layer"])[["dataset", "layer", *names]].rename(columns=names)
    both = pd.concat([table, removed.assign(source="knockout")], ignore_index=True)
    return both.rename(columns={"low": "share_low", "high": "share_high"})
