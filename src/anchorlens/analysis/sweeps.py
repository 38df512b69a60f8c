"""The mean effect of a patch or a knockout against the layer that it was made in."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from anchorlens.core.errors import AnchorlensError
from anchorlens.stats.intervals import Bootstrap
from anchorlens.stats.tables import KNOCKOUT_CURVE_COLUMNS, PATCH_CURVE_COLUMNS, Columns, build, split_by

EVERY_QUERY = "all"


class Sweep(NamedTuple):
    """A table of sweeps. Those with equal `panel` columns are compared, and the `line` columns tell them apart."""

    table: str
    panel: tuple[str, ...]
    line: tuple[str, ...]
    layer: str
    curve_columns: Columns

    @property
    def keys(self) -> tuple[str, ...]:
        return ("dataset", *self.line, *self.panel)

    def curves(self, table: pd.DataFrame) -> pd.DataFrame:
        """The mean change for each sweep, pathway and layer. Skipped rows are left out."""
        sweeps = split_by(table[table["skipped"].isna()], self.keys)
        return build((key | one for key, rows in sweeps for one in self._means(rows)), self.curve_columns)

    def paired_curves(self, table: pd.DataFrame) -> pd.DataFrame:
        """The curves over the examples that all sweeps of a panel have, so that its lines can be compared."""
        used = table[table["skipped"].isna()].reset_index(drop=True)
        kept = np.zeros(len(used), bool)
        for _, rows in split_by(used, ("dataset", *self.panel)):
            shared = set.intersection(*(set(line["id"]) for _, line in split_by(rows, self.line)))
            kept[rows.index] = rows["id"].isin(shared)
        return self.curves(used[kept])

    def _means(self, sweep: pd.DataFrame) -> Iterator[dict[str, Any]]:
        if sweep.duplicated(["id", self.layer]).any():
            name = sweep["dataset"].iloc[0]
            raise AnchorlensError(f"The {self.table} of {name!r} repeat an example at a layer.")
        row, ids = pd.factorize(sweep["id"], sort=True)
        layers, column = np.unique(sweep[self.layer].to_numpy(dtype=int), return_inverse=True)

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
            yield {
                "pathway": pathway,
                self.layer: layers,
                "n": mean.n,
                "delta": mean.value,
                "delta_low": mean.low.clip(min=-100),
                "delta_high": mean.high.clip(max=100),
            }


PATCHES = Sweep(
    "patches", ("site", "source", "readout", "read_layer"), ("span",), "patched_layer", PATCH_CURVE_COLUMNS
)
KNOCKOUTS = Sweep(
    "knockouts", ("window", "readout", "read_layer"), ("span", "queries"), "layer", KNOCKOUT_CURVE_COLUMNS
)
