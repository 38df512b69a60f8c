"""The columns of every table that the analysis reads or writes, so that an empty table keeps them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

Columns = Mapping[str, Any]


def _of(dtype: Any, names: str) -> dict[str, Any]:
    return dict.fromkeys(names.split(), dtype)


EFFECT_COLUMNS = (
    _of(str, "dataset id")
    | {"layer": "int64", "condition": str}
    | _of(float, "p_clean p_after delta_p")
    | {"flipped": bool, "pathway": str}
)
SCORE_COLUMNS = (
    _of(str, "dataset id")
    | {"layer": "int64", "p_clean": float, "chosen": bool, "p_shuffled": float, "shuffled_label": bool}
    | _of(str, "pathway pathway_seed1 pathway_seed2")
    | {"p_pathway": float}
)
CURVE_COLUMNS = (
    _of(str, "dataset condition grouped_by verdict pathway")
    | _of("int64", "layer n")
    | _of(float, "flip_rate delta_p delta_p_low delta_p_high accuracy accuracy_low accuracy_high")
)
_SWEEP_MEANS = {"n": "int64"} | _of(float, "delta delta_low delta_high")
_SWEEP_RESULT = _of(float, "before after delta") | _of("string", "pathway group skipped")
PATCH_COLUMNS = (
    _of("string", "dataset id")
    | _of("Int64", "patched_layer read_layer")
    | _of("string", "span site source donor readout")
    | _SWEEP_RESULT
    | {"stretched": "boolean"}
)
PATCH_CURVE_COLUMNS = (
    _of(str, "dataset span site source readout")
    | {"read_layer": "Int64", "pathway": str, "patched_layer": "int64"}
    | _SWEEP_MEANS
)
_BLOCKED = _of("string", "span queries readout") | {"read_layer": "Int64"}
KNOCKOUT_COLUMNS = (
    _of("string", "dataset id")
    | _of("Int64", "layer first_layer last_layer window")
    | _BLOCKED
    | _SWEEP_RESULT
)
KNOCKOUT_CURVE_COLUMNS = (
    {"dataset": str} | _BLOCKED | {"window": "int64", "pathway": str, "layer": "int64"} | _SWEEP_MEANS
)
HEAD_COLUMNS = (
    _of(str, "dataset verdict")
    | _of("int64", "layer head")
    | _of(float, "effect low high exact held_out full steps")
    | {"n": "int64"}
    | _BLOCKED
)
HEAD_SCORE_COLUMNS = (
    _of("string", "dataset id verdict")
    | _of("Int64", "half k")
    | _of(float, "clean full total top random")
    | _BLOCKED
    | _of("string", "group skipped")
)
HEAD_CURVE_COLUMNS = (
    _of(str, "dataset verdict heads")
    | {"k": "int64"}
    | _of(float, "share low high")
    | {"n": "int64"}
    | _BLOCKED
)
_RESTORED = _of("string", "site readout") | _of("Int64", "read_layer window draws") | {"noise": float}
CAUSAL_SCORE_COLUMNS = (
    _of("string", "dataset id role")
    | {"layer": "Int64"}
    | _of(float, "clean corrupted effect")
    | _RESTORED
    | _of("string", "group skipped")
)
CAUSAL_COLUMNS = (
    _of(str, "dataset role")
    | {"layer": "int64"}
    | _of(float, "effect low high clean corrupted")
    | {"n": "int64"}
    | _RESTORED
)
_AUC = {"predictor": str} | _of(float, "auc auc_low auc_high") | {"n": "int64"}
CONTROL_COLUMNS: dict[str, Columns] = {
    "auc": {"dataset": str, "layer": "Int64"} | _AUC,
    "agreement": {"dataset": str, "layer": "int64", "compared_with": str} | _of(float, "agreement kappa"),
    "knowledge": {"dataset": str, "layer": "int64", "pathway": str, "measure": str, "n": "int64"}
    | _of(float, "value low high"),
    "self_awareness": {"dataset": str, "layer": "int64"} | _AUC,
}
SOURCE_COLUMNS = (
    {"dataset": str, "layer": "int64", "source": str}
    | _of(float, "share low high knockout_share knockout_low knockout_high gap gap_low gap_high")
    | {"n": "int64"}
)
FINDING_COLUMNS = (
    _of(str, "dataset claim statement status") | _of(float, "effect low high") | {"unit": str, "n": "int64"}
)
OVERVIEW_COLUMNS = (
    _of(str, "dataset")
    | _of("int64", "rows used skipped truncated retokenized")
    | _of(float, "accuracy blocked_share random_short")
    | {"top_answer": object}
    | _of(float, "top_answer_share probe_auc flip_rate random_flip_rate")
)


def empty(columns: Columns) -> pd.DataFrame:
    """A table with no rows."""
    return pd.DataFrame({name: pd.Series(dtype=dtype) for name, dtype in columns.items()})


def build(blocks: Iterable[Mapping[str, Any]], columns: Columns) -> pd.DataFrame:
    """Stack blocks of rows. A block maps each column to an array, or to one value for all of its rows."""
    cells: dict[str, list[Any]] = {name: [] for name in columns}
    for block in blocks:
        length = max((len(v) for v in block.values() if isinstance(v, np.ndarray)), default=1)
        for name, column in cells.items():
            value = block[name]
            column.extend(value.tolist() if isinstance(value, np.ndarray) else [value] * length)
    return pd.DataFrame({name: pd.Series(cells[name], dtype=dtype) for name, dtype in columns.items()})


def from_rows(rows: Iterable[Mapping[str, Any]], columns: Columns) -> pd.DataFrame:
    """A table of these columns alone. What a row lacks is null."""
    return pd.DataFrame(list(rows), columns=list(columns)).astype(columns)


def split_by(table: pd.DataFrame, keys: Sequence[str]) -> Iterator[tuple[dict[str, Any], pd.DataFrame]]:
    """The rows of each combination of the `keys`, null ones included, in their order."""
    for values, rows in table.groupby(list(keys), sort=False, dropna=False, observed=True):
        yield dict(zip(keys, values, strict=True)), rows
