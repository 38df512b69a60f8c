"""The columns of a run's own tables, so that an empty one keeps them, and helpers for any table."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

Columns = Mapping[str, Any]


def of_type(dtype: Any, names: str) -> dict[str, Any]:
    """Columns of one type, from their names between spaces."""
    return dict.fromkeys(names.split(), dtype)


EFFECT_COLUMNS = (
    of_type(str, "dataset id")
    | {"layer": "int64", "condition": str}
    | of_type(float, "p_clean p_after delta_p")
    | {"flipped": bool, "pathway": str}
)
SCORE_COLUMNS = (
    of_type(str, "dataset id")
    | {"layer": "int64", "p_clean": float, "chosen": bool, "p_shuffled": float, "shuffled_label": bool}
    | of_type(str, "pathway pathway_seed1 pathway_seed2")
    | {"p_pathway": float}
)
CURVE_COLUMNS = (
    of_type(str, "dataset condition grouped_by verdict pathway")
    | of_type("int64", "layer n")
    | of_type(float, "flip_rate delta_p delta_p_low delta_p_high accuracy accuracy_low accuracy_high")
    | of_type(float, "flip_rate_low flip_rate_high")
)
_AUC = {"predictor": str} | of_type(float, "auc auc_low auc_high") | {"n": "int64"}
CONTROL_COLUMNS: dict[str, Columns] = {
    "auc": {"dataset": str, "layer": "Int64"} | _AUC,
    "agreement": {"dataset": str, "layer": "int64", "compared_with": str}
    | of_type(float, "agreement kappa agreement_low agreement_high kappa_low kappa_high"),
    "knowledge": {"dataset": str, "layer": "int64", "pathway": str, "measure": str, "n": "int64"}
    | of_type(float, "value low high"),
    "self_awareness": {"dataset": str, "layer": "int64"} | _AUC,
}
FINDING_COLUMNS = (
    of_type(str, "dataset claim statement status")
    | of_type(float, "effect low high")
    | {"unit": str, "n": "int64"}
)
OVERVIEW_COLUMNS = (
    of_type(str, "dataset")
    | of_type("int64", "rows used skipped truncated retokenized")
    | of_type(float, "accuracy blocked_share random_short")
    | {"top_answer": object}
    | of_type(float, "top_answer_share probe_auc flip_rate random_flip_rate")
)


def usable(table: pd.DataFrame, dataset: str | None = None) -> pd.DataFrame:
    """The rows that were not skipped, of one set or of all."""
    is_usable = table["skipped"].isna()
    if dataset is not None:
        is_usable &= table["dataset"] == dataset
    return table[is_usable]


def to_wide(table: pd.DataFrame, value: str, ids: Iterable[str], across: str) -> pd.DataFrame:
    """A row for each of the `ids` and a column for each value of `across`. What the long table lacks is NaN."""
    return table.pivot(index="id", columns=across, values=value).reindex(ids)


def empty(columns: Columns) -> pd.DataFrame:
    """A table with no rows."""
    return pd.DataFrame({name: pd.Series(dtype=dtype) for name, dtype in columns.items()})


def build(blocks: Iterable[Mapping[str, Any]], columns: Columns) -> pd.DataFrame:
    """Stack blocks of rows. A block maps each column to an array, or to one value for all of its rows."""
    cells: dict[str, list[Any]] = {name: [] for name in columns}
    for block in blocks:
        length = max((len(value) for value in block.values() if isinstance(value, np.ndarray)), default=1)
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
