"""Helpers that turn tables into the parts of a `Chart`.

A line by layer for each set, with a band from the columns `entropy_low` and `entropy_high`:

    def entropy_chart(table: pd.DataFrame) -> Chart:
        panel = line_panel("Entropy by layer", table, "entropy", y=Axis("Entropy (nats)"))
        return Chart([panel], legend=split_legend(sets_in(table)))
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from anchorlens.visual.chart import (
    DASH_DOT,
    DASHED,
    Arrangement,
    Axis,
    BlankPanel,
    Chart,
    Key,
    Legend,
    LinePanel,
    PointPanel,
    Series,
    Style,
    Ticks,
)
from anchorlens.visual.lettering import shorten
from anchorlens.visual.words import TOO_SMALL

PATHWAYS = {"Q": Style("Q-Anchored"), "A": Style("A-Anchored", DASHED, filled=False)}
UNGROUPED = {"all": Style("All examples", DASH_DOT, marker="s")}

_ROW_FILL = 0.7  # the share of a row's height over which the sets' points are spread


def line_panel(
    title: str,
    table: pd.DataFrame,
    value: str,
    *,
    y: Axis,
    by: str | None = None,
    styles: Mapping[str, Style] | None = None,
    band: tuple[str, str] | None = None,
    step: str = "layer",
    steps: Iterable[float] | None = None,
    x_label: str = "Layer",
    levels: Sequence[float] = (),
    y_group: str | None = None,
    why_empty: str = TOO_SMALL,
) -> LinePanel:
    """The column `value` against the column `step`, with a line for each set.

    Args:
        by: A column that splits each set's rows into several lines.
        styles: The style of each value of `by`. Rows with other values are left out.
        band: The columns of the interval. By default `{value}_low` and `{value}_high`, if the table has them.
        steps: Where the lines run, by default the table's own steps. One with no row or no estimate is a gap.
        levels: The values that get a reference line.
        y_group: Panels with the same name here have the same y limits.
    """
    if steps is None:
        steps = table[step]
    all_steps = np.unique(np.fromiter(steps, dtype=float))
    kinds = [""] * len(table) if by is None else table[by].tolist()
    if styles is None:
        styles = {kind: Style(str(kind)) for kind in kinds}
    if step == "layer" and (np.diff(all_steps) > 1).any():  # or a line would speak for layers with no probe
        styles = {kind: replace(style, mark_every_step=True) for kind, style in styles.items()}

    rows_of_line: dict[tuple[str, str], list[int]] = {}
    for row, (dataset, kind) in enumerate(zip(table["dataset"].tolist(), kinds, strict=True)):
        if kind in styles:
            rows_of_line.setdefault((dataset, kind), []).append(row)

    estimates = _estimates(table, value, band)
    step_of_row = floats(table[step])
    series = []
    for (dataset, kind), rows in rows_of_line.items():
        by_step = np.full((len(estimates), len(all_steps)), np.nan)
        by_step[:, np.searchsorted(all_steps, step_of_row[rows])] = estimates[:, rows]
        if np.isfinite(by_step[0]).any():
            series.append(Series(dataset, styles[kind], all_steps, *by_step))

    x = _step_axis(x_label, all_steps)
    return LinePanel(title, x=x, y=y, series=series, levels=levels, y_group=y_group, why_empty=why_empty)


def point_panel(
    title: str,
    table: pd.DataFrame,
    value: str,
    *,
    x: Axis,
    by: str,
    rows: Mapping[str, str],
    band: tuple[str, str] | None = None,
    sets: Sequence[str] | None = None,
    levels: Sequence[float] = (),
    make_room: bool = True,
) -> PointPanel:
    """The column `value` as a point with an interval for each set, in a row for each value of the column `by`.

    Args:
        rows: The label of each value of `by`, from the top. Rows with other values are left out.
        band: As for `line_panel`.
        sets: The sets in the order of their points within a row. By default the table's.
        make_room: Whether the longest label's length is added to the arrangement's side margin.
    """
    if sets is None:
        sets = sets_in(table)
    row_numbers = {kind: number for number, kind in enumerate(rows)}
    shown = table[table[by].isin(list(rows))]
    heights = np.array([row_numbers[kind] for kind in shown[by]], dtype=float)
    estimates = _estimates(shown, value, band)

    series = []
    for index, dataset in enumerate(sets):
        in_set = shown["dataset"].isin([dataset]).to_numpy()
        offset = _ROW_FILL * ((index + 0.5) / len(sets) - 0.5)
        series.append(Series(dataset, Style(), heights[in_set] + offset, *estimates[:, in_set]))

    y = Axis(ticks=Ticks(list(rows.values()), make_room=make_room))
    return PointPanel(title, x=x, y=y, series=series, levels=levels, row_name=by)


def exact_series(dataset: str, style: Style, steps: Any, values: Any) -> Series:
    """A series that has no intervals."""
    missing = np.full(len(steps), np.nan)
    return Series(
        dataset,
        style,
        steps=np.asarray(steps, dtype=float),
        value=np.asarray(values, dtype=float),
        low=missing,
        high=missing,
        n=missing,
    )


def empty_chart(title: str, reason: str) -> Chart:
    """A chart that only says why there is nothing to show."""
    arrangement = Arrangement(panel_size=(4.0, 1.2), side_margin=0.2, bottom_margin=0.1)
    return Chart([BlankPanel(title, why_empty=reason)], arrangement=arrangement)


def percent_axis(label: str) -> Axis:
    # A line at 0 or at 100 stays clear of the frame.
    return Axis(label, limits=(-2, 102), ticks="percent")


def split_legend(sets: Sequence[str], styles: Mapping[str, Style] | None = None) -> Legend:
    """A key for each set's colour, and one for each style of line."""
    set_keys = [Key(dataset, dataset=dataset, sample="swatch") for dataset in sets]
    style_keys = [Key(style.label, style=style) for style in (styles or {}).values()]
    per_block = max(len(style_keys), 1)
    set_blocks = [set_keys[start : start + per_block] for start in range(0, len(set_keys), per_block)]
    return Legend([*set_blocks, style_keys])


def paired_legend(sets: Sequence[str], styles: Mapping[str, Style]) -> Legend:
    """A key for every line, as in "Q-Anchored (PopQA)". Where there is little room, it is a split legend."""
    blocks = []
    for dataset in sets:
        name = shorten(dataset, 40)
        keys = [Key(f"{style.label} ({name})", dataset=dataset, style=style) for style in styles.values()]
        blocks.append(keys)
    return Legend(blocks, short=split_legend(sets, styles).blocks)


def sets_in(table: pd.DataFrame) -> list[str]:
    """The table's data sets, in the order of their first rows."""
    return table["dataset"].unique().tolist()


def floats(values: pd.Series | pd.DataFrame) -> Float[np.ndarray, "..."]:
    """Plain floats, with NaN for every kind of missing value."""
    return values.astype("Float64").to_numpy(dtype=float, na_value=np.nan)


def largest_magnitude(values: Float[np.ndarray, "..."]) -> float:
    """The end of a colour scale. It is 1 where all values are 0 or missing."""
    magnitudes = np.abs(values[np.isfinite(values)])
    return float(magnitudes.max(initial=0)) or 1.0


def signed_limits(values: Float[np.ndarray, "..."]) -> tuple[float, float]:
    """A heat map's limits for changes, so that a fall is red, no change is white and a rise is blue."""
    limit = largest_magnitude(values)
    return -limit, limit


def _step_axis(label: str, steps: Float[np.ndarray, " step"]) -> Axis:
    if len(steps) == 0:
        return Axis(label)
    reach = steps[-1] - steps[0]
    margin = max(0.02 * reach, 0.3 * min(reach or 1, 1))
    return Axis(label, limits=(steps[0] - margin, steps[-1] + margin))


def _estimates(table: pd.DataFrame, value: str, band: tuple[str, str] | None) -> Float[np.ndarray, "4 row"]:
    """The value, the two ends of its interval and the sample size, in the order of a `Series`."""
    low, high = band or (f"{value}_low", f"{value}_high")
    optional = [_optional_column(table, name) for name in (low, high, "n")]
    return np.stack([floats(table[value]), *optional])


def _optional_column(table: pd.DataFrame, name: str) -> Float[np.ndarray, " row"]:
    if name not in table:
        return np.full(len(table), np.nan)
    return floats(table[name])
