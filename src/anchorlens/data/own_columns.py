"""The user's own columns: those that are no field of ours, kept to split the results by."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from anchorlens.data import cells
from anchorlens.data.columns import FieldColumns
from anchorlens.data.limits import Allowance
from anchorlens.data.table import Table, plain, shown

_MOST_COLUMNS = 10_000
# A column is rare if fewer than one row in this many has it. Rare columns are nearly all empty cells.
_RARE = 20
_MOST_RARE_COLUMNS = 100
_MOST_RARE_CELLS = 2_000_000


def unread_columns(columns: list[str], field_columns: FieldColumns, lifted: list[str]) -> list[str]:
    """A column is read if a field has it, or a field's path names it."""
    read = {column for spellings in field_columns.values() for column in spellings}
    paths = read - set(columns)
    in_paths = {plain(word) for path in paths for word in re.findall(r'"[^"]*"|\w+', path)}
    return [
        name for name in columns if name not in read and name not in lifted and plain(name) not in in_paths
    ]


def own_columns(table: Table, names: Collection[str], notes: list[str]) -> dict[str, list[Any]]:
    """By name, a value for each row. An object's values are `name.key`. Anything deeper is left out."""
    allowance = Allowance(table.file_size)
    order = {name: position for position, name in enumerate(names)}
    filled: dict[str, dict[int, Any]] = defaultdict(dict)  # a column -> a row's index -> its value
    for index, row in enumerate(table.rows):
        for name in sorted(filter(order.__contains__, row), key=order.__getitem__):
            for key, value in _shallow(name, cells.unpacked(row[name]), allowance):
                filled[key][index] = value

    n_rows = len(table.rows)
    rare = {name for name, values in filled.items() if _RARE * len(values) < n_rows}
    if len(rare) <= _MOST_RARE_COLUMNS and len(rare) * n_rows <= _MOST_RARE_CELLS:
        rare = set()
    kept = [name for name in filled if name not in rare][:_MOST_COLUMNS]
    allowance.spend(cells=sum(n_rows - len(filled[name]) for name in kept))
    columns = {}
    for name in kept:
        values = list(map(filled.pop(name).get, range(n_rows)))
        columns[name] = _typed(values) if table.is_text else values
    if filled:
        notes.append(
            f"Left out of the examples, since they are too many: {len(filled):,} columns, "
            f"such as {shown(list(filled)[:3])}."
        )
    return columns


def _shallow(name: str, value: Any, allowance: Allowance) -> Iterator[tuple[str, Any]]:
    """The columns that one cell gives: single values and flat lists."""
    parts = (
        {f"{name}.{key}": part for key, part in value.items()} if isinstance(value, dict) else {name: value}
    )
    allowance.spend(cells=len(parts))
    for key, part in parts.items():
        part = cells.native(part)
        elements = part if isinstance(part, list | tuple) else [part]
        is_nested = any(isinstance(cells.native(element), list | tuple | dict) for element in elements)
        if part is not None and not is_nested:
            allowance.spend(size=sum(len(element) for element in elements if isinstance(element, str)))
            yield key, part


def _typed(values: list[Any]) -> list[Any]:
    """Numbers and truth values, if all would be written back as they were: "007" and "3.10" stay text."""
    values = [(value.strip() or None) if isinstance(value, str) else value for value in values]
    for parse in (_number, _truth_value):
        with suppress(ValueError, KeyError):
            return [parse(value) if isinstance(value, str) else value for value in values]
    return values


def _truth_value(text: str) -> bool:
    return {"true": True, "false": False}[text.lower()]


def _number(text: str) -> float:
    number = float(text) if "." in text or len(text) > 18 else int(text)
    if str(number) != text:
        raise ValueError(text)
    return number
