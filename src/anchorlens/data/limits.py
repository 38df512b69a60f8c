"""Limits on input, far above real use, so that a damaged file is refused quickly."""

from anchorlens.core.errors import DataError

MAX_FILE_BYTES = 2**31
MAX_EXPANSION = 100  # real text packs to no less than a tenth of its size
FREE_EXPANSION_BYTES = 2**27  # any file may unpack to this
MAX_COUNTS = {"rows": 1_000_000, "lines": 10_000_000, "cells": 50_000_000}
MAX_FIELD_SIZE = 1_000_000
MAX_NESTING = 32
MAX_HEADER_ROW = 50

TOO_LARGE = f"a field is over the limit of {MAX_FIELD_SIZE:,} characters or items"
TOO_DEEP = f"lists or objects are nested deeper than the limit of {MAX_NESTING} levels"


def most_bytes(packed: int) -> int:
    """The most that a file of this size may unpack to."""
    return min(MAX_FILE_BYTES, max(MAX_EXPANSION * packed, FREE_EXPANSION_BYTES))


def check_size(size: int, packed: int) -> None:
    limit = most_bytes(packed)
    if size <= limit:
        return
    remedy = (
        "Split the file" if limit == MAX_FILE_BYTES else "If it is not damaged, save it as plain JSON Lines"
    )
    raise DataError(f"the content is over the limit of {limit:,} bytes for a file of its size. {remedy}.")


def check_count(count: int, unit: str) -> None:
    if count > MAX_COUNTS[unit]:
        raise DataError(f"it is over the limit of {MAX_COUNTS[unit]:,} {unit}. Split the file.")


def check_field(value: object) -> None:
    """Raise if a value is too large or too deeply nested."""
    size = 0
    pending = [(value, 0)]
    while pending:
        part, depth = pending.pop()
        if isinstance(part, str | list | tuple | dict):
            size += len(part)
            if size > MAX_FIELD_SIZE:
                raise DataError(f"{TOO_LARGE}.")
        if isinstance(part, list | tuple | dict):
            if depth >= MAX_NESTING:
                raise DataError(f"{TOO_DEEP}.")
            children = part.values() if isinstance(part, dict) else part
            pending.extend((child, depth + 1) for child in children)
