"""The user's own columns: those that are no field of ours, kept to split the results by."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from typing import Any

from anchorlens.data import cells
from anchorlens.data.columns import Found
from anchorlens.data.table import Table, plain


def unread_columns(columns: list[str], found: Found, lifted: list[str]) -> list[str]:
    """A column is read if a field has it, or a field's path names it."""
    read = {column for spellings in found.values() for column in spellings}
    named = {plain(word) for path in read - set(columns) for word in re.findall(r'"[^"]*"|\w+', path)}
    return [name for name in columns if name not in read and name not in lifted and plain(name) not in named]


def own_columns(table: Table, names: Collection[str]) -> dict[str, list[Any]]:
    """By name, a value for each row. An object's values are `name.key`. Anything deeper is left out."""
    found: dict[str, list[Any]] = defaultdict(lambda: [None] * len(table.rows))
    for at, row in enumerate(table.rows):
        for name in names:
            for key, value in _shallow(name, cells.unpacked(row.get(name))):
                found[key][at] = value
    return {name: _typed(values) if table.is_text else values for name, values in found.items()}


def _shallow(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    parts = (
        {f"{name}.{key}": part for key, part in list(value.items())[:50]}
        if isinstance(value, dict)
        else {name: value}
    )
    for key, part in parts.items():
        items = part if isinstance(part := cells.native(part), list | tuple) else [part]
        if part is not None and not any(
            isinstance(cells.native(item), list | tuple | dict) for item in items
        ):
            yield key, part


def _typed(values: list[Any]) -> list[Any]:
    """Numbers and truth values, if all would be written back as they were: "007" and "3.10" stay text."""
    values = [value.strip() or None if isinstance(value, str) else value for value in values]
    for read in (_number, lambda text: {"true": True, "false": False}[text.lower()]):
        with suppress(ValueError, KeyError):
            return [read(value) if isinstance(value, str) else value for value in values]
    return values


def _number(text: str) -> float:
    number = float(text) if "." in text or len(text) > 18 else int(text)
    if str(number) != text:
        raise ValueError(text)
    return number
