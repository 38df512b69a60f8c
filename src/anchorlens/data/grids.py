"""Tables of cells, from delimited text or a workbook: find the header and name each row's cells."""

import csv
import io
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from itertools import islice, zip_longest
from typing import Any

from anchorlens.core.errors import DataError
from anchorlens.data.cells import SpreadsheetError, unquote
from anchorlens.data.columns import Columns, header_score, missing_column
from anchorlens.data.limits import MAX_FIELD_SIZE, MAX_HEADER_ROW, TOO_LARGE, Allowance, check_count
from anchorlens.data.table import Table, plain, shown

NumberedRows = list[tuple[int, list[Any]]]  # each row's line number and cells

_SPARE_COLUMNS = 20  # so that cells beyond the header are noticed


def read_delimited(text: str, columns: Columns, file_size: int, usual_separator: str) -> Table:
    check_count(text.count("\n"), "lines")
    lines = text.split("\n")
    with _field_limit():
        score, start, separator, header = _find_header_line(lines, columns, usual_separator)
        try:
            return _name_cells(_split(lines, start, separator), "line", Allowance(file_size))
        except DataError:
            if score:
                raise
            raise missing_column("question", Table([dict.fromkeys(header)]), columns) from None


def _split(lines: list[str], start: int, separator: str) -> NumberedRows:
    # Spaces round a separator are padding only if the header has them too: a response keeps its own.
    padded = f"{separator} " in lines[start]
    try:
        rows = _split_quoted(lines, start, separator, padded)
    except DataError:
        unquoted = _split_unquoted(lines, start) if separator == "\t" else None
        if unquoted:
            return unquoted
        trimmed = [line.rstrip(" ") if line.rstrip(" ").endswith('"') else line for line in lines]
        return _split_quoted(trimmed, start, separator, padded)
    # A stray opening quote can pair with one on a later line, and swallow the rows between them.
    if separator == "\t" and any("\n" in cell and "\t" in cell for _, cells in rows for cell in cells):
        return _split_unquoted(lines, start) or rows
    return rows


def _split_unquoted(lines: list[str], start: int) -> NumberedRows | None:
    """Many programs write tab-separated text with no quoting, so a cell may just start with a quote."""
    rows = [
        (number, line.split("\t")) for number, line in enumerate(lines[start:], start + 1) if line.strip()
    ]
    if any(len(cells) != len(rows[0][1]) for _, cells in rows):
        return None
    return [(number, [unquote(cell) for cell in cells]) for number, cells in rows]


@contextmanager
def _field_limit() -> Iterator[None]:
    before = csv.field_size_limit(MAX_FIELD_SIZE)
    try:
        yield
    finally:
        csv.field_size_limit(before)


def _find_header_line(
    lines: list[str], columns: Columns, usual_separator: str
) -> tuple[int, int, str, list[str]]:
    """The header's score, index, separator and cells.

    If no line names the question column, the header is the first line that has several cells.
    """

    def rank(candidate: tuple[int, int, str, list[str]]) -> tuple[int, int]:
        score, _, _, cells = candidate
        return score, min(len(cells), 2)

    candidates = []
    filled_lines = (index for index, line in enumerate(lines) if line.strip())
    for index in islice(filled_lines, MAX_HEADER_ROW):
        for separator in dict.fromkeys(usual_separator + ",\t;|"):
            with suppress(csv.Error):
                cells = next(csv.reader([lines[index]], delimiter=separator, skipinitialspace=True))
                candidates.append((header_score(cells, columns), index, separator, cells))
    if not candidates:
        raise DataError(f"{TOO_LARGE}.")
    return max(candidates, key=rank)


def _split_quoted(lines: list[str], start: int, separator: str, padded: bool) -> NumberedRows:
    body = (line + "\n" for line in lines[start:])
    reader = csv.reader(body, delimiter=separator, skipinitialspace=padded, strict=True)
    rows: NumberedRows = []
    number = start + 1
    n_cells = 0
    try:
        for cells in reader:
            if cells:
                rows.append((number, cells))
                n_cells += len(cells)
                check_count(len(rows) - 1, "rows")
                check_count(n_cells, "cells")
            number = start + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise DataError(f"line {number}: {TOO_LARGE}, or a quote is never closed.") from None
        raise DataError(
            f"line {number} has a quote that does not end with its cell: {shown(lines[number - 1])}. "
            "Put the whole cell in quotes, and double the quotes inside it."
        ) from None
    return rows


def _is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def _name_cells(rows: NumberedRows, unit: str, allowance: Allowance) -> Table:
    """The first of `rows` is the header. `unit` is what messages call a row: "line" or "row"."""
    header = ["" if cell is None else str(cell).strip() for cell in rows[0][1]]
    while header and not header[-1]:
        header.pop()
    allowance.spend(cells=len(header) * len(rows))  # a short row is filled up
    plain_header = [plain(name[:200]) for name in header]
    repeated = frozenset(name for name, count in Counter(header).items() if count > 1)
    table = Table([], repeated_columns=repeated)
    left_out = []
    short = []
    for number, cells in rows[1:]:
        if all(map(_is_blank, cells)):
            continue
        is_comment = len(cells) == 1 and len(header) > 1 and str(cells[0]).startswith("#")
        under_header = zip_longest(cells[: len(header)], plain_header)
        repeats_header = all(plain(str(cell or "")[:200]) == name for cell, name in under_header)
        if is_comment or repeats_header:
            left_out.append(number)
            continue
        if not all(map(_is_blank, cells[len(header) :])):
            raise DataError(
                f"{unit} {number} has more cells than the header's {len(header)}: {shown(cells)}. "
                "Name every column, and put quotes round a cell that holds the separator."
            )
        if len(cells) < len(header) and unit == "line":
            short.append(number)
        table.rows.append({name: cell for name, cell in zip_longest(header, cells) if name})
        table.places.append(f"{unit} {number}")
    if left_out:
        table.notes.append(f"Comments and repeated headers were left out: {unit}s {shown(left_out)}.")
    if short:
        table.notes.append(f"Lines {shown(short)} have fewer cells than the header; the rest count as empty.")
    return table


def read_workbook(data: bytes, columns: Columns, file_size: int) -> Table:
    """The sheet whose header names the most known columns; the first, if several do."""
    sheets = {title: rows for title, rows in _read_sheets(data, file_size).items() if rows}
    if not sheets:
        return Table([])
    headers = [
        (header_score(cells, columns), title, index)
        for title, rows in sheets.items()
        for index, (_, cells) in enumerate(rows[:MAX_HEADER_ROW])
    ]
    _, title, index = max(headers, key=lambda header: header[0])
    table = _name_cells(sheets[title][index:], "row", Allowance(file_size))
    if len(sheets) > 1:
        table.notes.append(f"Of the sheets {shown(list(sheets))}, only {shown(title)} was read.")
    return table


def _read_sheets(data: bytes, file_size: int) -> dict[str, NumberedRows]:
    import openpyxl

    sheets = {}
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            unpacked = Allowance(file_size)
            unpacked.spend(size=sum(member.file_size for member in archive.infolist()))
            for member in archive.infolist():
                # A tag takes the memory of three cells.
                unpacked.spend(cells=3 * archive.read(member).count(b"<"))
        allowance = Allowance(file_size)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # about styles and extensions, which we do not read
            with closing(openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)) as book:
                for sheet in book.worksheets:
                    if sheet.sheet_state == "visible":
                        sheets[sheet.title] = _read_sheet(sheet, allowance)
    except DataError:
        raise
    except Exception as error:  # openpyxl lets its zip and XML parsers' own errors through
        raise DataError(f"this is not a readable xlsx workbook ({error}). Save it as xlsx or CSV.") from None
    return sheets


def _read_sheet(sheet: Any, allowance: Allowance) -> NumberedRows:
    """An empty cell that is only formatted pads its row, perhaps to column 16,384. So the top rows set the width."""
    from openpyxl.cell.read_only import EMPTY_CELL

    sheet.reset_dimensions()  # some writers record a wrong size
    top_rows = sheet.iter_rows(max_row=10 * MAX_HEADER_ROW, values_only=True)
    filled_columns = (column for row in top_rows for column, cell in enumerate(row) if cell is not None)
    width = max(filled_columns, default=0) + _SPARE_COLUMNS
    rows = []
    for number, row in enumerate(sheet.iter_rows(max_col=width), 1):
        allowance.spend(cells=width // 10)  # even an empty row takes time
        values = [cell.value for cell in row if cell is not EMPTY_CELL]
        if not all(map(_is_blank, values)):
            size = sum(len(value) for value in values if isinstance(value, str))  # a repeat is stored once
            allowance.spend(size=size, cells=width - _SPARE_COLUMNS)
            rows.append((number, list(map(_cell_value, row))))
    return rows


def _cell_value(cell: Any) -> object:
    """What the user sees in the cell, where that differs from what is stored."""
    value = cell.value
    if cell.data_type == "e":
        return SpreadsheetError(value)
    if isinstance(value, str):
        return re.sub(r"(_x000D_|\r)\n?", "\n", value)
    if cell.data_type == "n" and value is not None:
        if cell.number_format.endswith("%"):
            return f"{100 * value:.12g}%"
        if re.fullmatch("00+", cell.number_format) and isinstance(value, int):
            return str(value).zfill(len(cell.number_format))
    return value
