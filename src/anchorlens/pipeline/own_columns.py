"""The user's own columns beside ours, in the table of examples. They play no part in any number."""

from collections.abc import Collection, Hashable, Mapping
from contextlib import suppress
from typing import Any

import pandas as pd
import pyarrow as pa

from anchorlens.core.example import OUR_COLUMNS
from anchorlens.data import QuestionSet
from anchorlens.data.columns import NAMES
from anchorlens.data.table import plain

# What `label` adds, and what `by=` means for a sweep.
_ADDED_NAMES = ("answer_start", "answer_end", "subject_spans", "property_spans", "pathway")
# No table of ours has a column for these fields.
_INPUT_ONLY = {"statement", "wrong_spans", "sentence_spans"}
_RESERVED = {plain(name) for name in (*OUR_COLUMNS, *(NAMES.keys() - _INPUT_ONLY), *_ADDED_NAMES)}


def with_own_columns(
    table: pd.DataFrame, sets: Mapping[str, QuestionSet], ours: Collection[str] = OUR_COLUMNS
) -> pd.DataFrame:
    """Rows of `sets` get their columns anew, and other rows keep theirs. A name that is one of ours gains `user_`."""
    kept = [name for name in table if name not in ours]
    rows = table[kept].astype(object).to_dict("records") if kept else [{} for _ in range(len(table))]
    for index, (dataset, id_) in enumerate(zip(table["dataset"], table["id"], strict=True)):
        if question_set := sets.get(dataset):
            rows[index] = _user_cells(question_set, id_)
    user_table = pd.DataFrame(rows, index=table.index, dtype=object)
    user_columns = [_storable(user_table[name]) for name in user_table]
    return pd.concat([table.drop(columns=kept), *user_columns], axis=1)


def _user_cells(question_set: QuestionSet, id_: str) -> dict[Hashable, Any]:
    cells: dict[Hashable, Any] = {}
    for name, value in question_set.own.get(id_, {}).items():
        if plain(name) not in _RESERVED:
            cells[name] = value
        elif not question_set.is_examples:  # in a run's own table, the column is ours
            cells[f"user_{name}"] = value
    return cells


def _storable(column: pd.Series) -> pd.Series:
    """Parquet needs one type in a column, so a mixed one becomes text."""
    column = column.where(column.notna(), None)
    with suppress(pa.ArrowException, OverflowError, UnicodeError):
        values = pa.array(column.tolist())
        uniform = pd.Series(values.to_pylist(), column.index, object, column.name)
        if pa.types.is_floating(values.type):  # convert_dtypes would turn whole floats into integers
            return uniform.astype("Float64")
        return uniform.convert_dtypes()
    texts = column.map(lambda cell: str(cell).encode(errors="replace").decode(), na_action="ignore")
    return texts.astype("string")
