"""Mean effects by layer and pathway, with intervals."""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import Any

import numpy as np

from anchorlens.stats.estimates import ratio
from anchorlens.stats.grid import Effects, Grid
from anchorlens.stats.pathways import says_right


def effect_curves(
    grid: Grid, effects: Effects, condition: str, groupings: Iterable[str]
) -> Iterator[dict[str, Any]]:
    """A condition's rows of the curves table, with the groups made by the flips under each of `groupings`.

    An empty group keeps its row, so that plots show a gap.
    """
    effect = effects[condition]
    present, right = ~np.isnan(effect["delta_p"]), says_right(effect["p_clean"])
    flipped = effect["flipped"] == 1
    verdicts = {"all": present, "right": present & right, "wrong": present & ~right}
    for grouped_by, (verdict, shown) in product(groupings, verdicts.items()):
        flips = effects[grouped_by][
            "flipped"
        ]  # NaN for an example that it skipped, which is in neither group
        for pathway, members in {"Q": shown & (flips == 1), "A": shown & (flips == 0), "all": shown}.items():
            delta = grid.bootstrap.mean(effect["delta_p"], where=members).interval()
            accuracy = grid.bootstrap.rate(grid.correct, where=members).interval().scaled(100)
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
            }
