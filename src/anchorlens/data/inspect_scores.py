"""The scores of an Inspect log. Each becomes a column, and the first scorer's may be the label."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from anchorlens.data import cells
from anchorlens.data.columns import NAMES, Columns
from anchorlens.data.paths import follow
from anchorlens.data.table import Row, Table, shown

# Correct, incorrect, partly right and no answer.
_GRADES = {"C": True, "I": False, "P": None, "N": None}


def grade(value: Any) -> Any:
    """A score as true or false, or None if it is partial. Anything else is left as it is."""
    if isinstance(value, str) and value in _GRADES:
        return _GRADES[value]
    with suppress(TypeError, ValueError, OverflowError):
        if 0 <= float(value) <= 1:
            return cells.as_verdict(value)
    return value


def with_scores(table: Table, columns: Columns) -> tuple[Table, str]:
    """The table with a column for each score, and the one that holds the labels, or ""."""
    scores = [_scores(row) for row in table.rows]
    names = list(dict.fromkeys(name for row_scores in scores for name in row_scores))
    if not names:
        return table, ""
    # Of an object, only a key that says so is taken for the label.
    scorer = names[0].rpartition(".value")[0]
    wanted = [f"{scorer}.value", *(f"{scorer}.value.{key}" for key in NAMES["correct"].split())]
    label = next((name for name in wanted if name in names), "")
    if not all(_is_grade(row_scores.get(label)) for row_scores in scores):
        label = ""
    notes = []
    if "correct" not in columns and columns.get("response", True):
        others = [name for name in names if name != label]
        if label:
            notes.append(f"The labels are the scores in {shown(label)}.")
        if others:
            notes.append(
                f"Scores that are not read as labels: {shown(others)}. If one says whether each response is "
                f"right, as C and I or as 1 and 0, add columns={ {'correct': 'NAME'} } with its name."
            )
    rows = [row | row_scores for row, row_scores in zip(table.rows, scores, strict=True)]
    return replace(table, rows=rows, notes=table.notes + notes), label


def _scores(row: Row) -> Row:
    """By its path, each value that a scorer gave. The oldest logs have one `score`, with no scorer's name."""
    by_scorer = follow("scores", row)
    if isinstance(by_scorer, dict) and by_scorer:
        named = {f"scores.{scorer}": score for scorer, score in by_scorer.items()}
    else:
        named = {"score": follow("score", row)}
    values: Row = {}
    for path, score in named.items():
        value = cells.native(score.get("value")) if isinstance(score, dict) else None
        if isinstance(value, dict):
            values |= {f"{path}.value.{key}": part for key, part in value.items()}
        elif value is not None:
            values[f"{path}.value"] = value
    return values


def _is_grade(value: Any) -> bool:
    """One 5 in a column shows that its 1s are the bottom of a scale."""
    value = grade(value)
    return not cells.has_value(value) or cells.as_verdict(value) is not None
