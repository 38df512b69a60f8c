"""Knockout in each layer alone or in a window round it, from Geva et al. (arXiv:2304.14767)."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import pandas as pd

from anchorlens.core.results import Tables
from anchorlens.core.settings import check_integer, settle
from anchorlens.patching.measure import check_window, windows
from anchorlens.patching.measured import BLOCKING_COLUMNS, EVERY_QUERY, Blocking, span_words
from anchorlens.patching.sweep import MEAN_COLUMNS, RESULT_COLUMNS, Sweep
from anchorlens.pipeline.example_set import ExampleSet
from anchorlens.stats.tables import from_rows, of_type

_COLUMNS = (
    of_type("string", "dataset id")
    | of_type("Int64", "layer first_layer last_layer window")
    | BLOCKING_COLUMNS
    | RESULT_COLUMNS
)


@dataclass(frozen=True, kw_only=True)
class KnockoutSweep(Sweep, Blocking):
    name = "knockout"
    order = 21
    title = "Knockout by layer"
    caption = (
        "Attention to a span is blocked in one layer, or in a window of layers. Where a line leaves 0, those "
        "layers move something from the span that the others do not make up for."
    )
    line_columns = ("span", "queries")
    panel_columns = ("window", "readout", "read_layer")
    layer_column = "layer"
    tables = {"knockouts": ("dataset", *line_columns, *panel_columns)}
    summaries = ("knockout_curves",)
    curve_columns = (
        {"dataset": str}
        | BLOCKING_COLUMNS
        | {"window": "int64", "pathway": str, "layer": "int64"}
        | MEAN_COLUMNS
    )

    window: int

    def __post_init__(self) -> None:
        super().__post_init__()
        settle(self, window=check_integer("window", self.window, 1))

    def check(self, sets: Sequence[ExampleSet]) -> None:
        check_window(self.window, sets[0].n_layers)
        super().check(sets)

    def run(self, examples: ExampleSet) -> Tables:
        swept = windows(self.measure(examples).layers, self.window)
        options = asdict(self) | self.span_columns | {"read_layer": self.verdict_layer(examples)}
        examples.say_lacking(self.span)
        rows = []
        for _, by_layer in self.swept_rows(examples, "knockout_sweep", self.prepare(examples), swept):
            rows += [options | row for row in by_layer]
        return {"knockouts": from_rows(rows, _COLUMNS)}

    @classmethod
    def line_name(cls, row: Any) -> str:
        name = f"{span_words(row.span).capitalize()} hidden"
        return name if row.queries == EVERY_QUERY else f"{name} from the {span_words(row.queries)}"

    @classmethod
    def panel_order(cls, curves: pd.DataFrame) -> pd.Series:
        return curves["window"]

    @classmethod
    def layer_label(cls, key: dict[str, Any]) -> str:
        return "Blocked layer" if key["window"] == 1 else "Centre of the window"

    @classmethod
    def edit_words(cls, key: dict[str, Any]) -> str:
        return "Knockout in one layer" if key["window"] == 1 else f"Knockout in up to {key['window']} layers"
