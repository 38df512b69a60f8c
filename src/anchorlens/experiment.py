"""What an experiment returns: its numbers, and a way to draw them."""

from collections.abc import Callable

import pandas as pd
from matplotlib.figure import Figure


class Experiment:
    """The result of one experiment.

    Attributes:
        table: Its numbers, as a DataFrame.
    """

    def __init__(self, table: pd.DataFrame, draw: Callable[[], Figure]) -> None:
        self.table, self._draw = table, draw

    def plot(self) -> Figure:
        """Draw the experiment's figure."""
        return self._draw()

    def __repr__(self) -> str:
        return f"<Experiment with {len(self.table):,} rows: see .table and .plot()>"

    def _repr_png_(self) -> object:
        return self.plot()._repr_png_()  # type: ignore[attr-defined]
