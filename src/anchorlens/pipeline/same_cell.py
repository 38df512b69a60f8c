"""Whether a cell still holds a value of ours, after a trip through a file, pandas or a spreadsheet."""

import datetime
import math
import re
import unicodedata
from contextlib import suppress
from typing import Any

import pandas as pd

from anchorlens.core.errors import DataError
from anchorlens.data import cells

_JSON_ROUNDING = 1e-10  # pandas writes ten places


def same_cell(cell: Any, value: Any, *, rounding: float = 0) -> bool:
    """A number may be off by `rounding`."""
    cell = cells.native(cell)
    if isinstance(value, list | tuple):
        return _same_list(cell, value)
    if not cells.has_value(cell) or not cells.has_value(value):
        return cells.has_value(cell) == cells.has_value(value)
    if _tidy(cell) == _tidy(value):
        return True
    with suppress(DataError, ValueError, TypeError, OverflowError):
        if isinstance(value, bool) or isinstance(cell, bool):
            return cells.verdict(cell) == cells.verdict(value)
        if isinstance(value, datetime.date) or isinstance(cell, datetime.date):
            return _moment(cell) == _moment(value)
        if not (isinstance(value, str) and isinstance(cell, str)):
            number = float(str(cell).replace(",", "."))
            # A spreadsheet saves about ten digits of a fraction.
            digits_lost = 1e-8 if isinstance(value, float) and not value.is_integer() else 0
            return math.isclose(
                number, float(value), rel_tol=digits_lost, abs_tol=max(rounding, _JSON_ROUNDING)
            )
    return False


def _same_list(cell: Any, values: Any) -> bool:
    if not cells.has_value(cell):
        return not values
    items = cells.unpacked(cell)
    if not isinstance(
        items, list | tuple
    ):  # NumPy writes no commas, and leaves out the middle of a long list
        items = re.findall(r"[^\s,\[\]()]+", str(cell))
        if "..." in items:
            return True
    items = list(items)
    return items == list(values) or (len(items) == len(values) and all(map(same_cell, items, values)))


def _moment(value: Any) -> pd.Timestamp:
    """In JSON, pandas writes a date as milliseconds."""
    return pd.Timestamp(int(value), unit="ms") if str(value).isdigit() else pd.Timestamp(value)


def _tidy(value: Any) -> str:
    return unicodedata.normalize("NFC", str(value).strip().replace("\r\n", "\n"))
