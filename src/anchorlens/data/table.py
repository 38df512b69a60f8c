"""Rows as a source holds them, before any column has a meaning."""

import reprlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

Row = dict[str, Any]

_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 80
_SHORT.maxlist = 25
_SHORT.maxlevel = 2


def shown(value: object) -> str:
    """A user's value, cut short enough for a message."""
    return _SHORT.repr(value)


@dataclass
class Table:
    rows: list[Row]
    places: list[str]  # where each row is, for messages: "line 7"
    notes: list[str] = field(default_factory=list)
    repeated_columns: frozenset[str] = frozenset()

    @cached_property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for row in self.rows for column in row))
