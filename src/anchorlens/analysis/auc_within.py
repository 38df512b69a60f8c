"""The AUC of the probe and of the baselines, among examples that agree in a column.

If one model writes most of the wrong answers, recognising its style gives a high AUC. Within a writer it gives none.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from anchorlens.analysis.control_charts import PREDICTORS
from anchorlens.analysis.controls import Controls
from anchorlens.core.errors import AnchorlensError, check_choice
from anchorlens.core.results import Results, Tables
from anchorlens.pipeline.analysis import Analysis, Draft, Exhibit, stacked
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.stats.grid import Grid
from anchorlens.stats.tables import build, of_type, split_by, usable
from anchorlens.visual.building import point_panel, sets_in, split_legend
from anchorlens.visual.chart import Arrangement, Axis, Chart
from anchorlens.visual.lettering import shorten

_TABLE = "auc_within"
_COLUMNS = (
    of_type("string", "dataset within value predictor")
    | of_type(float, "auc auc_low auc_high")
    | {"n": "int64"}
)
_MOST_VALUES = 20  # that get rows of their own


@dataclass(frozen=True, kw_only=True)
class AucWithin(Analysis):
    name = "auc"
    order = 20
    tables = {_TABLE: ("dataset", "within")}
    title = "AUC within a column"
    caption = (
        "Held-out AUC, where 0.5 is chance. A right answer is compared only with wrong ones that have the same value "
        "in this column, so knowing that value cannot help."
    )

    within: str

    def check(self, sets: Sequence[ExampleSet]) -> None:
        rows = sets[0].rows
        single_valued = [
            name for name in rows if not rows[name].map(lambda cell: isinstance(cell, list)).any()
        ]
        check_choice("within", self.within, single_valued)

    def obstacle(self, examples: ExampleSet) -> str | None:
        is_empty = self.within in examples.rows and examples.rows[self.within].isna().all()
        return f"its column {self.within!r} is empty" if is_empty else None

    def add_to(self, draft: Draft, sets: Sequence[ExampleSet]) -> Tables:
        """It needs the run's scores, and no pass."""
        parts = [{_TABLE: build(self._rows(draft.results, examples), _COLUMNS)} for examples in sets]
        tables = stacked(parts)
        draft.update(self.merged(draft.results, tables))
        return tables

    def _rows(self, results: Results, examples: ExampleSet) -> Iterator[dict[str, Any]]:
        scores = results.scores[results.scores["dataset"] == examples.name]
        grid = Grid(examples.name, usable(results.examples, examples.name), scores["layer"])
        controls = Controls(grid, scores, {}, {})
        predictors = {"probe_best_layer": controls.p_at_best_layer} | controls.baselines
        values = grid.examples[self.within].astype("string").where(grid.ids.isin(examples.rows["id"]))
        if n_empty := examples.rows[self.within].isna().sum():
            examples.say(f"auc leaves out {n_empty:,} examples with no value in {self.within!r}.")
        strata: dict[str | None, pd.Series] = {None: values}
        if values.nunique() <= _MOST_VALUES:
            strata |= {value: values.where(values == value) for value in sorted(values.dropna().unique())}
        key = {"dataset": examples.name, "within": self.within, "predictor": np.array(list(predictors))}
        for value, stratum in strata.items():
            estimate = grid.bootstrap.auc(
                grid.correct, np.column_stack(list(predictors.values())), strata=stratum
            )
            auc, low, high, n = estimate.interval()
            yield key | {"value": value, "auc": auc, "auc_low": low, "auc_high": high, "n": n}

    @classmethod
    def chart(cls, results: Results) -> Chart:
        if _TABLE not in results.extras:  # a split keeps only the tables of examples
            raise AnchorlensError("This figure is split by its column already, so it takes no by.")
        return _chart(results.extras[_TABLE])

    @classmethod
    def exhibits(cls, results: Results) -> Iterator[Exhibit]:
        for key, table in split_by(results.extras[_TABLE], ["within"]):
            yield Exhibit(f"AUC within “{key['within']}”", cls.caption, _chart(table))


def _chart(table: pd.DataFrame) -> Chart:
    axis = Axis("AUC", limits=(None, 1.01))
    together = table[table["value"].isna()]
    rows = {name: label for name, label in PREDICTORS.items() if name in set(together["predictor"])}
    within = shorten(table["within"].iloc[0], 30)
    panels = [
        point_panel(f"Within “{within}”", together, "auc", x=axis, by="predictor", rows=rows, levels=[0.5])
    ]
    apart = table[table["value"].notna() & (table["predictor"] == "probe_best_layer")]
    if len(apart):
        values = {value: shorten(value, 24) for value in apart["value"].unique()}
        panels.append(
            point_panel(
                "The probe, for each value",
                apart.rename(columns={"value": f"value of {within}"}),
                "auc",
                x=axis,
                by=f"value of {within}",
                rows=values,
                levels=[0.5],
            )
        )
    height = max(2.4, 0.26 * max(len(panel.rows) for panel in panels))
    arrangement = Arrangement(panel_size=(3.0, height), side_margin=0.25)
    return Chart(panels, legend=split_legend(sets_in(table)), arrangement=arrangement)
