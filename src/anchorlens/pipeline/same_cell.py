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
from anchorlens.data.edits import MISSING_TO_PANDAS

_JSON_ROUNDING = 1e-10  # pandas writes ten places
_MISSING = {"", "<NA>", "NaT", "#N/A", "\\N", *MISSING_TO_PANDAS}


def same_cell(cell: Any, value: Any, *, may_be_rounded: bool = False) -> bool:
    cell = cells.native(cell)
    if isinstance(value, list | tuple):
        return _same_list(cell, value)
    if _tidy(cell) in _MISSING:
        # A spreadsheet takes "=1+1" for a formula, and may have no value for it.
        return _tidy(value) in _MISSING or _tidy(value).startswith("=")
    if _tidy(cell) == _tidy(value):
        return True
    with suppress(DataError, ValueError, TypeError, OverflowError):
        if isinstance(value, bool) or isinstance(cell, bool):
            return cells.verdict(cell) == cells.verdict(value)
        if isinstance(value, datetime.date) or isinstance(cell, datetime.date):
            return _moment(cell) == _moment(value)
        if not (isinstance(value, str) and isinstance(cell, str)):
            return _same_number(float(str(cell).replace(",", ".")), float(value), may_be_rounded)
    return False


def _same_number(number: float, value: float, may_be_rounded: bool) -> bool:
    if may_be_rounded and any(abs(number - round(value, places)) < _JSON_ROUNDING for places in range(10)):
        return True
    # A spreadsheet saves about ten digits of a fraction, and fifteen of a whole number.
    digits_lost = 1e-14 if value.is_integer() else 1e-8
    return math.isclose(number, value, rel_tol=digits_lost, abs_tol=_JSON_ROUNDING)


def _same_list(cell: Any, values: Any) -> bool:
    if not cells.has_value(cell):
        return not values
    items = cells.unpacked(cell)
    if not isinstance(items, list | tuple):
        # NumPy writes no commas, and leaves out the middle of a long list.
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
