"""Rows as a source holds them, before any column has a meaning."""

import re
import reprlib
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Any

from anchorlens.data.limits import MAX_FILE_BYTES

Row = dict[str, Any]

_SHORT = reprlib.Repr()
_SHORT.maxstring = _SHORT.maxother = 80
_SHORT.maxlist = 25
_SHORT.maxlevel = 2


def shown(value: object) -> str:
    """A user's value, cut short enough for a message."""
    return _SHORT.repr(value)


@lru_cache(maxsize=4096, typed=True)
def plain(name: object) -> str:
    """A column's name without case, spaces or punctuation."""
    return re.sub(r"[\W_]+", "", str(name)).casefold()


@dataclass
class Table:
    rows: list[Row]
    places: list[str] = field(default_factory=list)  # where each row is, for messages: "line 7"
    notes: list[str] = field(default_factory=list)
    repeated_columns: frozenset[str] = frozenset()
    is_text: bool = False  # its numbers came as text
    inside: str = ""  # the path from the top of the file to these rows
    file_size: int = MAX_FILE_BYTES  # packed; it bounds what the rows may expand to
    class_names: dict[str, list[str]] = field(default_factory=dict)  # of each column that is a ClassLabel

    def __post_init__(self) -> None:
        self.places = self.places or [f"row {number}" for number in range(1, len(self.rows) + 1)]

    @cached_property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(column for row in self.rows for column in row))

    @cached_property
    def spellings(self) -> dict[str, list[str]]:
        """The columns under each plain name."""
        spellings: dict[str, list[str]] = {}
        for column in self.columns:
            spellings.setdefault(plain(column), []).append(column)
        return spellings
