"""The user's own columns beside ours, in the table of examples. They play no part in any number."""

from collections.abc import Collection, Mapping
from contextlib import suppress

import pandas as pd
import pyarrow as pa

from anchorlens.core.example import OUR_COLUMNS
from anchorlens.data import QuestionSet
from anchorlens.data.columns import NAMES
from anchorlens.data.table import plain

# What `label` adds, and what `by=` means for a sweep.
_RESERVED = {
    *map(
        plain,
        (*OUR_COLUMNS, *NAMES, "answer_start", "answer_end", "subject_spans", "property_spans", "pathway"),
    )
}


def with_own_columns(
    table: pd.DataFrame, sets: Mapping[str, QuestionSet], ours: Collection[str] = OUR_COLUMNS
) -> pd.DataFrame:
    """Rows of `sets` get their columns anew, and other rows keep theirs. A name that is one of ours gains `user_`."""
    kept = [name for name in table if name not in ours]
    rows = table[kept].astype(object).to_dict("records") if kept else [{} for _ in range(len(table))]
    for at, (name, id_) in enumerate(zip(table["dataset"], table["id"], strict=True)):
        if asked := sets.get(name):
            rows[at] = {
                f"user_{key}" if plain(key) in _RESERVED else key: value
                for key, value in asked.own.get(id_, {}).items()
                if not (asked.is_examples and plain(key) in _RESERVED)
            }
    own = pd.DataFrame(rows, index=table.index, dtype=object)
    return pd.concat([table.drop(columns=kept), *(_storable(own[name]) for name in own)], axis=1)


def _storable(column: pd.Series) -> pd.Series:
    """Parquet needs one type in a column, so a mixed one becomes text."""
    column = column.where(column.notna(), None)
    with suppress(pa.ArrowException, OverflowError, UnicodeError):
        values = pa.array(column.tolist())
        return pd.Series(values.to_pylist(), column.index, object, column.name).convert_dtypes(
            convert_integer=pa.types.is_integer(values.type)
        )
    return column.map(lambda cell: str(cell).encode(errors="replace").decode(), na_action="ignore").astype(
        "string"
    )
