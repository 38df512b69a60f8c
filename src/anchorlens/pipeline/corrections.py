"""A user's corrections to a run's examples: which rows they mean, and what they change."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import pandas as pd

from anchorlens.core.errors import DataError
from anchorlens.core.example import UNSET, Example, from_table
from anchorlens.data import Question, cells
from anchorlens.data.edits import EDITABLE, LEFT_OUT, checksums, edited_columns
from anchorlens.data.layouts import recognise
from anchorlens.data.origins import read_table
from anchorlens.data.rows import to_questions
from anchorlens.data.table import Row, Table, plain, shown

_NAMES = {plain(name): name for name in EDITABLE} | {"answerspan": "answer", "exactanswer": "answer"}
_FIXED = ("probe_position", "fold")  # these look as if they could be set


@dataclass(frozen=True)
class Correction:
    """One example, the columns that were changed, and the row as it now reads."""

    was: Example
    changed: set[str]
    question: Question


def read_corrections(edited: Any, examples: pd.DataFrame, encoding: str | None = None) -> list[Correction]:
    """`edited` holds any of the examples' rows and columns, with their `id`."""
    by_id = defaultdict(list)
    for example in from_table(examples):
        by_id[example.id].append(example)
    table = read_table(edited, "The corrections", "id", encoding)
    if not table.columns:
        raise DataError("The corrections are empty: there are no rows.")
    if not {plain(column) for column in table.columns} & _NAMES.keys():
        raise DataError(
            f"The corrections have none of the columns that can be edited: {', '.join(EDITABLE)}."
        )
    corrections = []
    seen = set()
    for given, place in zip(table.rows, table.places, strict=True):
        row = {plain(column): cells.unguarded(cells.native(cell)) for column, cell in given.items()}
        try:
            was = _example(row, by_id)
            if (was.dataset, was.id) in seen:
                raise DataError(f"id {shown(was.id)} is there twice.")
            seen.add((was.dataset, was.id))
            if correction := _correction(was, row):
                corrections.append(correction)
        except DataError as error:
            raise DataError(f"The corrections, {place}: {error}") from None
    return corrections


def _example(row: Row, by_id: dict[str, list[Example]]) -> Example:
    id_ = cells.label(row.get("id"))
    dataset = cells.label(row.get("dataset"))
    if not id_:
        raise DataError("it has no id, which says which example is meant.")
    matches = by_id.get(id_, [])
    # A table from `label`, which has subject_spans, names its set after its own source and not after the study's.
    if dataset and (len(matches) > 1 or "subjectspans" not in row):
        matches = [example for example in matches if example.dataset == dataset]
    if not matches:
        in_dataset = f" in {dataset}" if dataset else ""
        raise DataError(f"the study has no example with id {shown(id_)}{in_dataset}.")
    if len(matches) > 1:
        raise DataError(f"several data sets have the id {shown(id_)}. Add the dataset column.")
    return matches[0]


def _correction(was: Example, row: Row) -> Correction | None:
    """None if the row changes nothing."""
    stored = vars(was) | {"checksums": checksums(vars(was))}
    new = {
        _NAMES[key]: cell
        for key, cell in row.items()
        if key in _NAMES and (key in EDITABLE or cells.has_value(cell))
    }
    # In a table of a few columns, an empty cell is one that was left alone.
    if "checksums" not in row:
        new = {name: cell for name, cell in new.items() if cell not in (None, "")}
    elif row["checksums"] == was.checksums:
        for name in _FIXED:
            if cells.whole_number(row.get(plain(name))) not in (None, stored[name]):
                raise DataError(f"{name} follows from the other columns, and cannot be edited.")
    unset = {name: None for name, cell in stored.items() if cell == UNSET}
    merged = stored | new | unset
    changed = edited_columns(merged)
    if not changed:
        return None
    table = Table([merged], ["its new values"])
    [question], *_ = to_questions(*recognise(table, {}), {}, need_answers=False)
    if question.skipped and not question.skipped.startswith(LEFT_OUT):
        raise DataError(f"it cannot be used: {question.skipped}.")
    return Correction(was, changed, question)
