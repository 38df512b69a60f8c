"""Which of the layouts in layouts.toml a table has. Several can apply: a harness log may hold GSM8K."""

import re
import tomllib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from importlib.resources import files
from typing import Any

from anchorlens.core.errors import DataError
from anchorlens.data.cells import answer_list, unguarded, unpacked, unquote
from anchorlens.data.columns import ROWS, Columns
from anchorlens.data.harness import with_one_filter
from anchorlens.data.inspect_scores import grade, with_scores
from anchorlens.data.paths import follow, nested_rows
from anchorlens.data.table import Row, Table, plain

GUESSED_NAME = "Its name is a guess from its fields. If it is another set, give it a name: --data NAME=FILE."

_REPAIRS: dict[str, Callable[[Any], Any]] = {
    "unguarded": unguarded,
    "unpacked": unpacked,
    "grade": grade,
    "unquoted": lambda text: unquote(text.strip()) if isinstance(text, str) and '""' in text else text,
    "unescaped": lambda text: re.sub(r"\\u([0-9a-fA-F]{4})", lambda code: chr(int(code[1], 16)), str(text)),
    "without_unk": lambda gold: [alias for alias in answer_list(gold) if alias != "<unk>"],
    "after_hashes": lambda gold: gold.rpartition("####")[2] if isinstance(gold, str) else gold,
}


@dataclass(frozen=True)
class Layout:
    name: str  # the entry's title, up to a comma
    has: str = ""  # the columns that a table must have. A final "." says that it may have no others
    has_any: str = ""  # columns of which it must have at least one
    when: str = ""  # a path that must find something in at least one row
    always: str = ""  # a path that must find something in every row
    lift: str = ""  # an object whose fields count as the row's own
    columns: Columns = field(default_factory=dict)  # like the user's `columns`, which win over these
    otherwise: Columns = field(default_factory=dict)  # for a field that no column's name gives
    repairs: Mapping[str, str] = field(default_factory=dict)  # one of `_REPAIRS` -> the fields that need it
    note: str = ""
    whole_answers: bool = False  # "|" does not split a gold answer
    names_set: bool = False  # the data set takes the layout's name
    is_guess: bool = False  # anybody's file may have these columns
    is_harness: bool = False  # harness.py reads its responses
    has_scores: bool = False  # inspect_scores.py reads its labels
    is_examples: bool = False  # a run's own examples table, or the table that `label` made

    @property
    def repair_of(self) -> dict[str, Callable[[Any], Any]]:
        return {field: _REPAIRS[name] for name, fields in self.repairs.items() for field in fields.split()}


_ENTRIES = tomllib.loads((files("anchorlens.data") / "layouts.toml").read_text(encoding="utf-8"))
LAYOUTS = [Layout(title.partition(",")[0], **entry) for title, entry in _ENTRIES.items()]


def recognise(table: Table, columns: Columns) -> tuple[Table, list[Layout]]:
    """The rows, each with its fields at the top, and the layouts that they fit."""
    if columns.get(ROWS):
        table = nested_rows(table, str(columns[ROWS]))
    fitting = []
    for layout in LAYOUTS:
        if not _fits(layout, table):
            continue
        if layout.is_examples:
            return table, [layout]
        fitting.append(layout)
        if ROWS in layout.columns and ROWS not in columns:
            table = nested_rows(table, str(layout.columns[ROWS]))
        if layout.lift:
            table = replace(table, rows=[_lifted(row, layout.lift) for row in table.rows])
        if layout.is_harness:
            table = with_one_filter(table)
        if layout.has_scores:
            table, label_column = with_scores(table, columns)
            fitting[-1] = replace(layout, columns={**layout.columns, "correct": label_column})
    return table, fitting


def about_layouts(layouts: list[Layout]) -> list[str]:
    names = " with ".join(dict.fromkeys(layout.name for layout in layouts if not layout.is_examples))
    notes = [f"Recognised as {names}."] if names else []
    notes += [layout.note for layout in layouts if layout.note]
    if layouts and layouts[0].is_guess:
        notes.append(GUESSED_NAME)
    return notes


def _fits(layout: Layout, table: Table) -> bool:
    present = table.spellings.keys()
    wanted = set(map(plain, layout.has.split())) - {""}
    has_columns = present == wanted if layout.has.endswith(".") else present >= wanted
    if not has_columns or (layout.has_any and present.isdisjoint(layout.has_any.split())):
        return False
    try:
        if layout.always and not all(follow(layout.always, row) for row in table.rows):
            return False
        return not layout.when or any(follow(layout.when, row) for row in table.rows)
    except DataError:
        return False


def _lifted(row: Row, name: str) -> Row:
    """The row with the fields of its object `name`, which stays for the user's paths. A clashing one is `name.key`."""
    inner = follow(name, row)
    if not isinstance(inner, dict):
        inner = {}
    taken = set(map(plain, row))
    return row | {f"{name}.{key}" if plain(key) in taken else key: value for key, value in inner.items()}
