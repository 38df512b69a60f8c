"""What an experiment consists of."""

from collections.abc import Callable
from dataclasses import dataclass

import pandas as pd

from anchorlens.analysis.findings import Claim
from anchorlens.core.results import Results
from anchorlens.visual.chart import Chart


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """`run` turns an `ExampleSet` into rows of `table`, where they replace any with the same `keys`."""

    name: str
    run: Callable[..., pd.DataFrame]
    table: str = "effects"
    keys: tuple[str, ...] = ("dataset", "condition")
    claims: list[Claim]
    title: str
    caption: str
    chart: Callable[[Results], Chart]

    def has_run(self, results: Results) -> bool:
        if self.table != "effects":
            return self.table in results.extras
        conditions = set(results.curves.get("condition", ())) - results.interventions.keys()
        return any(condition.startswith(self.name) for condition in conditions)
