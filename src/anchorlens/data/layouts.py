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
from anchorlens.data.paths import follow, nested_rows
from anchorlens.data.table import Row, Table, plain

GUESSED_NAME = "Its name is a guess from its fields. If it is another set, give it a name: --data NAME=FILE."

_REPAIRS: dict[str, Callable[[Any], Any]] = {
    "unguarded": unguarded,
    "unpacked": unpacked,
    "unquoted": lambda text: unquote(text.strip()) if isinstance(text, str) and '""' in text else text,
    "unescaped": lambda text: re.sub(r"\\u([0-9a-fA-F]{4})", lambda code: chr(int(code[1], 16)), str(text)),
    "without_unk": lambda gold: [alias for alias in answer_list(gold) if alias != "<unk>"],
    "after_hashes": lambda gold: gold.rpartition("####")[2] if isinstance(gold, str) else gold,
}


@dataclass(frozen=True)
class Layout:
    name: str  # the entry's title, up to a comma
    has: str = ""  # its columns. A final "." says that there are no others
    when: str = ""  # a path that finds something in one of the first rows
    always: str = ""  # the same, in every row
    lift: str = ""  # an object whose fields count as the row's own
    once: str = ""  # the rows repeat for each value of this column, and only the first is read
    columns: Columns = field(default_factory=dict)  # as the user's, which win
    otherwise: Columns = field(default_factory=dict)  # for a field that no column's name gives
    repairs: Mapping[str, str] = field(default_factory=dict)  # one of `_REPAIRS` -> the fields that need it
    note: str = ""
    whole_answers: bool = False  # "|" does not split a gold answer
    names_set: bool = False
    is_guess: bool = False  # anybody's file may have these columns
    is_examples: bool = False  # a run's own, or the table that `label` made

    @property
    def repair_of(self) -> dict[str, Callable[[Any], Any]]:
        return {field: _REPAIRS[name] for name, fields in self.repairs.items() for field in fields.split()}


_ENTRIES = tomllib.loads((files("anchorlens.data") / "layouts.toml").read_text(encoding="utf-8"))
LAYOUTS = [Layout(title.partition(",")[0], **entry) for title, entry in _ENTRIES.items()]


def recognise(table: Table, columns: Columns) -> tuple[Table, list[Layout]]:
    """The rows, each with its fields at the top, and the layouts that they fit."""
    table, found = nested_rows(table, str(columns[ROWS])) if columns.get(ROWS) else table, []
    for layout in LAYOUTS:
        if not _fits(layout, table):
            continue
        if layout.is_examples:
            return table, [layout]
        found.append(layout)
        if ROWS in layout.columns and ROWS not in columns:
            table = nested_rows(table, str(layout.columns[ROWS]))
        if layout.lift:
            table = replace(table, rows=[_lifted(row, layout.lift) for row in table.rows])
        if layout.once:
            table = _first_kind(table, layout.once)
    return table, found


def about_layouts(layouts: list[Layout]) -> list[str]:
    names = " with ".join(dict.fromkeys(one.name for one in layouts if not one.is_examples))
    notes = [names and f"Recognised as {names}.", *(one.note for one in layouts)]
    return [*filter(None, notes), *[GUESSED_NAME] * any(one.is_guess for one in layouts[:1])]


def _fits(layout: Layout, table: Table) -> bool:
    present, wanted = set(map(plain, table.columns)), set(map(plain, layout.has.split())) - {""}
    try:
        return (
            (present == wanted if layout.has.endswith(".") else present >= wanted)
            and (not layout.when or any(follow(layout.when, row) for row in table.rows[:20]))
            and (not layout.always or all(follow(layout.always, row) for row in table.rows))
        )
    except DataError:
        return False


def _lifted(row: Row, name: str) -> Row:
    """The row's own fields win, and the object itself stays for the user's paths."""
    inner, own = follow(name, row), set(map(plain, row))
    added = inner.items() if isinstance(inner, dict) else ()
    return row | {key: value for key, value in added if plain(key) not in own}


def _first_kind(table: Table, column: str) -> Table:
    first, *others = dict.fromkeys(str(row.get(column)) for row in table.rows)
    if not others:
        return table
    kept = {
        place: row
        for place, row in zip(table.places, table.rows, strict=True)
        if str(row.get(column)) == first
    }
    another = {ROWS: f"[?{column}=='{others[0]}']"}
    note = f"Left out: {len(table.rows) - len(kept):,} rows whose {column} is not {first!r}."
    notes = [*table.notes, f"{note} To read another, pass columns={another}."]
    return replace(table, rows=list(kept.values()), places=list(kept), notes=notes)
