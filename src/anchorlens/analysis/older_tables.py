"""For drawing, the intervals that older folders lack. They follow from the rows of the examples."""

from dataclasses import replace

import pandas as pd

from anchorlens.core.remembering import remembered
from anchorlens.core.results import Results
from anchorlens.stats.agreement import agreement_rows
from anchorlens.stats.curves import regrouped
from anchorlens.stats.grid import Grid
from anchorlens.stats.tables import CONTROL_COLUMNS, CURVE_COLUMNS, build, empty, split_by, usable


def with_all_intervals(results: Results) -> Results:
    if "flip_rate_low" not in results.curves:
        results = replace(results, curves=_completed_curves(results))
    if "agreement_low" not in results.controls["agreement"]:
        results = replace(results, controls=results.controls | {"agreement": _completed_agreement(results)})
    return results


@remembered
def _completed_curves(results: Results) -> pd.DataFrame:
    parts = [empty(CURVE_COLUMNS)]
    for key, _ in split_by(results.curves, ["condition", "grouped_by"]):
        parts.append(regrouped(results.examples, results.effects, **key))
    keys = ["dataset", "condition", "grouped_by", "verdict", "pathway", "layer"]
    return _with_new_columns(results.curves, pd.concat(parts), keys)


@remembered
def _completed_agreement(results: Results) -> pd.DataFrame:
    blocks = []
    for key, scores in split_by(results.scores, ["dataset"]):
        grid = Grid(key["dataset"], usable(results.examples, key["dataset"]), scores["layer"])
        blocks += list(agreement_rows(grid, scores))
    computed = build(blocks, CONTROL_COLUMNS["agreement"])
    return _with_new_columns(results.controls["agreement"], computed, ["dataset", "layer", "compared_with"])


def _with_new_columns(stored: pd.DataFrame, computed: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    new_columns = [name for name in computed if name not in stored]
    return stored.join(computed.set_index(keys)[new_columns], on=keys)
