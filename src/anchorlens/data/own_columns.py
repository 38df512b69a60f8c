"""The user's own columns: those that are no field of ours, kept to split the results by."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from anchorlens.data import cells
from anchorlens.data.columns import FieldColumns
from anchorlens.data.table import Table, plain


def unread_columns(columns: list[str], field_columns: FieldColumns, lifted: list[str]) -> list[str]:
    """A column is read if a field has it, or a field's path names it."""
    read = {column for spellings in field_columns.values() for column in spellings}
    paths = read - set(columns)
    in_paths = {plain(word) for path in paths for word in re.findall(r'"[^"]*"|\w+', path)}
    return [
        name for name in columns if name not in read and name not in lifted and plain(name) not in in_paths
    ]


def own_columns(table: Table, names: Collection[str]) -> dict[str, list[Any]]:
    """By name, a value for each row. An object's values are `name.key`. Anything deeper is left out."""
    columns: dict[str, list[Any]] = defaultdict(lambda: [None] * len(table.rows))
    for index, row in enumerate(table.rows):
        for name in names:
            for key, value in _shallow(name, cells.unpacked(row.get(name))):
                columns[key][index] = value
    return {name: _typed(values) if table.is_text else values for name, values in columns.items()}


def _shallow(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """The columns that one cell gives: single values and flat lists."""
    if isinstance(value, dict):
        parts = {f"{name}.{key}": part for key, part in list(value.items())[:50]}
    else:
        parts = {name: value}
    for key, part in parts.items():
        part = cells.native(part)
        elements = part if isinstance(part, list | tuple) else [part]
        is_nested = any(isinstance(cells.native(element), list | tuple | dict) for element in elements)
        if part is not None and not is_nested:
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
