"""JSON and JSON Lines, in the layouts that people and pandas write."""

import json
import re
from typing import Any

from anchorlens.core.errors import DataError
from anchorlens.data.columns import ROWS, Columns, header_score
from anchorlens.data.limits import TOO_DEEP, Allowance, check_count
from anchorlens.data.table import Row, Table, plain, shown

_WRAPPERS = {"data", "rows", "questions", "examples", "items", "records"}
_BETWEEN_VALUES = re.compile(r"(?:[\s,]+|(?://|#)[^\n]*)*+")


def _object(pairs: list[tuple[str, Any]]) -> Row:
    row: Row = {}
    for key, value in pairs:
        if row.setdefault(key, value) != value:
            raise DataError(f"an object has the key {shown(key)} twice, with different values.")
    return row


# Numbers stay as typed: an answer of 1.50 is not "1.5", and a long id keeps its digits.
DECODER = json.JSONDecoder(
    parse_int=str, parse_float=str, parse_constant=lambda _: None, object_pairs_hook=_object, strict=False
)


def read_json(text: str, columns: Columns, allowance: Allowance) -> Table:
    values = _values(text)
    table = Table([])
    rows = _unwrap(values[0][1], columns, table, allowance) if len(values) == 1 else None
    if rows is not None:
        check_count(len(rows), "rows")
        places = [f"row {number}" for number in range(1, len(rows) + 1)]
    else:
        rows = [value for _, value in values]
        places = [f"line {line}" for line, _ in values]
    for row, place in zip(rows, places, strict=True):
        if row is None or row == {}:
            continue
        if not isinstance(row, dict):
            raise DataError(f'{place} must be an object such as {{"question": ...}}, not {shown(row)}.')
        table.rows.append(row)
        table.places.append(place)
    return table


def _values(text: str) -> list[tuple[int, Any]]:
    """Every top-level value with its line, so that the file's extension need not be right."""
    values: list[tuple[int, Any]] = []
    line = 1
    start = end = 0
    while True:
        gap = _BETWEEN_VALUES.match(text, end)
        if gap is None or gap.end() == len(text):
            return values
        line += text.count("\n", start, gap.end())
        start = gap.end()
        try:
            value, end = DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            begun = f", in the value that starts on line {line}" if line != error.lineno else ""
            near = shown(text[max(start, error.pos - 30) : error.pos + 30])
            raise DataError(
                f"line {error.lineno} is not valid JSON{begun}: {error.msg}, near {near}."
            ) from None
        except RecursionError:
            raise DataError(f"line {line}: {TOO_DEEP}.") from None
        except DataError as error:
            raise DataError(f"from line {line}: {error}") from None
        values.append((line, value))
        check_count(len(values), "rows")


def _unwrap(value: Any, columns: Columns, table: Table, allowance: Allowance) -> list[Any] | None:
    """The rows inside a file's only value, or None if that value is itself a row."""
    if not isinstance(value, dict) or columns.get(ROWS):
        return value if isinstance(value, list) else None
    parts = list(value.values())
    try:
        if isinstance(value.get("columns"), list) and "data" in value:  # pandas' "split"
            return [dict(zip(value["columns"], cells, strict=True)) for cells in value["data"]]
        is_row = header_score(value, columns) > 0
        if is_row and all(isinstance(part, dict) for part in parts):  # pandas' default
            labels = dict.fromkeys(label for part in parts for label in part)
            allowance.spend(cells=len(labels) * len(parts))
            return [{name: part.get(label) for name, part in value.items()} for label in labels]
        lists = []  # the keys that hold a list of rows
        for key, part in value.items():
            if not (isinstance(part, list) and part and isinstance(part[0], dict)):
                continue
            rows = part[:1] if is_row else [row for row in part if isinstance(row, dict)]
            if any(header_score(row, columns) for row in rows) or (plain(key) in _WRAPPERS and not is_row):
                lists.append(key)
        if len(lists) == 1:
            table.inside = f"{lists[0]}[]."
            return value[lists[0]]
        if is_row and all(isinstance(part, list) for part in parts):  # one list per column
            return [dict(zip(value, cells, strict=True)) for cells in zip(*parts, strict=True)]
    except DataError:
        raise
    except (ValueError, TypeError):
        raise DataError("the columns differ in length.") from None
    if lists:
        raise DataError(
            f"there are several lists of rows: {shown(lists)}. Choose one: columns={ {ROWS: lists[0]} }."
        )
    if all(isinstance(part, dict) and header_score(part, columns) for part in parts):  # rows keyed by id
        return [row if "id" in map(plain, row) else {"id": key, **row} for key, row in value.items()]
    return [] if not is_row and [] in parts else None
