"""Mean effects by layer and pathway, with intervals."""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from anchorlens.analysis.estimates import ratio
from anchorlens.analysis.grid import Effects, Grid
from anchorlens.analysis.intervals import Bootstrap
from anchorlens.analysis.pathways import says_right
from anchorlens.analysis.tables import PATCH_CURVE_COLUMNS, build
from anchorlens.errors import AnchorlensError

SWEEP_KEYS = ["dataset", "span", "site", "source", "readout", "read_layer"]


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


def patch_curves(patches: pd.DataFrame) -> pd.DataFrame:
    """The mean change for each sweep, pathway and patched layer. Skipped rows are left out."""
    used = patches[patches["skipped"].isna()]
    sweeps = used.groupby(SWEEP_KEYS, sort=False, dropna=False, observed=True)
    return build((block for _, sweep in sweeps for block in _sweep_curves(sweep)), PATCH_CURVE_COLUMNS)


def _sweep_curves(sweep: pd.DataFrame) -> Iterator[dict[str, Any]]:
    keys = {name: sweep[name].iloc[0] for name in SWEEP_KEYS}
    if sweep.duplicated(["id", "patched_layer"]).any():
        raise AnchorlensError(f"The patches of {keys['dataset']!r} repeat an example at a layer.")
    row, ids = pd.factorize(sweep["id"], sort=True)
    layers, column = np.unique(sweep["patched_layer"].to_numpy(dtype=int), return_inverse=True)

    def spread(values: pd.Series, fill: Any) -> np.ndarray:
        array = np.full((len(ids), len(layers)), fill)
        array[row, column] = values.to_numpy(dtype=array.dtype, na_value=fill)
        return array

    bootstrap = Bootstrap(sweep.groupby(row)["group"].first().fillna(pd.Series(ids)))
    delta = spread(sweep["delta"], np.nan)
    pathways = ("Q", "A") if sweep["pathway"].notna().any() else ()
    for pathway in (*pathways, "all"):
        members = None if pathway == "all" else spread(sweep["pathway"].isin([pathway]), False)
        mean = bootstrap.mean(delta, where=members).interval()
        yield keys | {
            "pathway": pathway,
            "patched_layer": layers,
            "n": mean.n,
            "delta": mean.value,
            "delta_low": mean.low.clip(min=-100),
            "delta_high": mean.high.clip(max=100),
        }
