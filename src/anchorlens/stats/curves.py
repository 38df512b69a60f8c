"""The curves table: mean effects by layer and pathway, with intervals."""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from anchorlens.stats.estimates import ratio
from anchorlens.stats.grid import Effects, Grid
from anchorlens.stats.pathways import says_right
from anchorlens.stats.tables import CURVE_COLUMNS, build, usable


def effect_curves(
    grid: Grid, effects: Effects, condition: str, groupings: Iterable[str]
) -> Iterator[dict[str, Any]]:
    """A condition's rows of the curves table, with the groups made by the flips under each of `groupings`.

    An empty group keeps its row, so that plots show a gap.
    """
    effect = effects[condition]
    present = ~np.isnan(effect["delta_p"])
    right = says_right(effect["p_clean"])
    flipped = effect["flipped"] == 1
    verdicts = {"all": present, "right": present & right, "wrong": present & ~right}
    for grouped_by, (verdict, shown) in product(groupings, verdicts.items()):
        # NaN for an example that this condition skipped, which is then in neither group.
        flips = effects[grouped_by]["flipped"]
        for pathway, members in {"Q": shown & (flips == 1), "A": shown & (flips == 0), "all": shown}.items():
            delta = grid.bootstrap.mean(effect["delta_p"], where=members).interval()
            accuracy = grid.bootstrap.rate(grid.correct, where=members).interval().scaled(100)
            flip_rate = grid.bootstrap.rate(flipped, where=members).interval().scaled(100)
            yield {
                "dataset": grid.dataset,
                "condition": condition,
                "grouped_by": grouped_by,
                "verdict": verdict,
                "pathway": pathway,
                "layer": grid.layers,
                "n": delta.n,
                "flip_rate": 100 * ratio((flipped & members).sum(axis=0), delta.n),
                "delta_p": delta.value,
                "delta_p_low": delta.low.clip(min=-100),
                "delta_p_high": delta.high.clip(max=50),  # a verdict starts at a probability of 0.5 or more
                "accuracy": accuracy.value,
                "accuracy_low": accuracy.low,
                "accuracy_high": accuracy.high,
                "flip_rate_low": flip_rate.low,
                "flip_rate_high": flip_rate.high,
            }


def regrouped(examples: pd.DataFrame, effects: pd.DataFrame, condition: str, grouped_by: str) -> pd.DataFrame:
    """One condition's curves, grouped by the flips under another, for each set that has both."""
    conditions = {condition, grouped_by}
    curves: list[dict[str, Any]] = []
    for dataset, rows in effects[effects["condition"].isin(conditions)].groupby("dataset", sort=False):
        if conditions == set(rows["condition"].unique()):
            grid = Grid(str(dataset), usable(examples, str(dataset)), rows["layer"])
            curves.extend(effect_curves(grid, grid.by_condition(rows), condition, [grouped_by]))
    return build(curves, CURVE_COLUMNS)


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
