"""One data set's long tables as [example, layer] arrays, joined by id."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from anchorlens.core.errors import AnchorlensError
from anchorlens.stats.intervals import Bootstrap
from anchorlens.stats.layers import later_half

Effects = Mapping[str, Mapping[str, np.ndarray]]  # condition, column, then [example, layer]


class Grid:
    """The usable examples of a set that has probes, in id order, with the resamples that all tables share."""

    def __init__(self, dataset: str, examples: pd.DataFrame, layers: pd.Series) -> None:
        self.dataset = dataset
        self.examples = examples.sort_values("id", ignore_index=True)
        self.ids = pd.Index(self.examples["id"])
        if not self.ids.is_unique:
            raise AnchorlensError(f"The examples of {dataset!r} repeat an id.")
        self.layers = np.sort(layers.unique().astype(int))
        self.correct = self.examples["correct"].to_numpy(dtype=bool)
        self.bootstrap = Bootstrap(self.examples["group"])

    @property
    def later(self) -> slice:
        return later_half(len(self.layers))

    def by_condition(self, effects: pd.DataFrame) -> Effects:
        conditions = effects.groupby("condition", observed=True)
        return {str(name): self.spread(rows, ["p_clean", "delta_p", "flipped"]) for name, rows in conditions}

    def spread(self, table: pd.DataFrame, columns: Sequence[str]) -> dict[str, np.ndarray]:
        """Each column as floats, NaN where the table has no row. A pathway column is 1 for Q and 0 for A."""
        row = self.ids.get_indexer(table["id"])
        layer = pd.Index(self.layers).get_indexer(table["layer"])
        cell = row * len(self.layers) + layer
        if (row < 0).any() or (layer < 0).any() or np.bincount(cell).max(initial=0) > 1:
            raise AnchorlensError(
                f"A table of {self.dataset!r} repeats a row, or names an example or layer that has no probe."
            )
        arrays = {}
        for name in columns:
            values = table[name] == "Q" if name.startswith("pathway") else table[name]
            arrays[name] = np.full((len(self.ids), len(self.layers)), np.nan)
            arrays[name][row, layer] = values.to_numpy(dtype=float, na_value=np.nan)
        return arrays


def numbers(table: pd.DataFrame, column: str) -> np.ndarray:
    """A column as floats, NaN where it is null or absent."""
    if column not in table:
        return np.full(len(table), np.nan)
    return table[column].astype("Float64").to_numpy(dtype=float, na_value=np.nan)


def same_size(examples: pd.DataFrame) -> np.ndarray:
    """For each example, whether the random control blocks as many tokens as the knockout."""
    rows = examples[["blocked_positions", "random_positions", "probe_position"]].itertuples(index=False)
    is_same = []
    for blocked, control, probed in rows:
        # Blocking the probed token changes nothing, since it still sees itself.
        is_same.append(len(set(blocked) - {probed}) == len(set(control) - {probed}))
    return np.array(is_same, bool)
