"""Limits on input, far above real use, so that a damaged file is refused quickly."""

from anchorlens.core.errors import DataError

MAX_FILE_BYTES = 2**31
MAX_EXPANSION = 100  # real text packs to no less than a tenth of its size
FREE_EXPANSION_BYTES = 2**27  # any file may unpack to this
MAX_COUNTS = {"rows": 1_000_000, "lines": 10_000_000, "cells": 50_000_000}
MAX_CELLS_PER_BYTE = 10
FREE_CELLS = 5_000_000  # any file may hold this many
MAX_FIELD_SIZE = 1_000_000
MAX_NESTING = 32
MAX_HEADER_ROW = 50

TOO_LARGE = f"a field is over the limit of {MAX_FIELD_SIZE:,} characters or items"
TOO_DEEP = f"lists or objects are nested deeper than the limit of {MAX_NESTING} levels"


class Allowance:
    """What a file of `packed` bytes may expand to. A cell or a text counts each time that it is used."""

    def __init__(self, packed: int) -> None:
        self.most_bytes = min(MAX_FILE_BYTES, max(MAX_EXPANSION * packed, FREE_EXPANSION_BYTES))
        self.most_cells = min(MAX_COUNTS["cells"], max(MAX_CELLS_PER_BYTE * packed, FREE_CELLS))
        self.size = 0
        self.cells = 0

    def spend(self, *, size: int = 0, cells: int = 0) -> None:
        self.size += size
        self.cells += cells
        if self.size > self.most_bytes:
            limit = f"{self.most_bytes:,} bytes"
        elif self.cells > self.most_cells:
            limit = f"{self.most_cells:,} cells"
        else:
            return
        raise DataError(
            f"the content expands beyond the limit of {limit} for a file of its size. If it is not damaged, "
            "split it, or save only the columns that you need as plain JSON Lines, one question a line."
        )


def check_count(count: int, unit: str) -> None:
    if count > MAX_COUNTS[unit]:
        raise DataError(f"it is over the limit of {MAX_COUNTS[unit]:,} {unit}. Split the file.")


def check_field(value: object) -> tuple[int, int]:
    """A value's characters, and its items at all depths. Raise if it is too large or too deeply nested."""
    characters = 0
    items = 0
    pending = [(value, 0)]
    while pending:
        part, depth = pending.pop()
        if isinstance(part, str):
            characters += len(part)
        elif isinstance(part, list | tuple | dict):
            items += len(part)
        if characters + items > MAX_FIELD_SIZE:
            raise DataError(f"{TOO_LARGE}.")
        if isinstance(part, list | tuple | dict):
            if depth >= MAX_NESTING:
                raise DataError(f"{TOO_DEEP}.")
            children = part.values() if isinstance(part, dict) else part
            pending.extend((child, depth + 1) for child in children)
    return characters, items
