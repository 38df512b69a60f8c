"""Read a table of corrections: which example each row means, and what each column holds."""

import difflib
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pandas as pd

from anchorlens.core.errors import DataError
from anchorlens.core.example import OUR_COLUMNS, Example, from_table
from anchorlens.data import cells
from anchorlens.data.columns import NAMES
from anchorlens.data.edits import EDITABLE, GROUPINGS, OFFSETS, checksum, has_checksums
from anchorlens.data.origins import read_table
from anchorlens.data.own_columns import own_columns
from anchorlens.data.rows import number_parser
from anchorlens.data.table import Row, Table, plain, shown
from anchorlens.pipeline.correction_log import Key
from anchorlens.pipeline.same_cell import same_cell

_CAN_BE_EDITED = (*EDITABLE, *GROUPINGS)
_OURS = {plain(name): name for name in (*OUR_COLUMNS, *OFFSETS)}
_ANSWER_SPANS = ("answerspan", "exactanswer")
# Other names under which `run` reads a field. Here they take no edit, since "answer" shows that they mean other things.
_OTHER_NAMES = {plain(name): field for field in _CAN_BE_EDITED for name in NAMES.get(field, "").split()}
_NOT_FOR_RELABEL = {plain(field) for field in NAMES} - _OURS.keys() - set(_ANSWER_SPANS)
_MISSPELT = 0.82  # "anwser" is this close to "answer", and "old_answer" is not
_PANDAS_INDEX = re.compile(r"Unnamed: [\d.]+")
# The table that the report's page saves.
_REPORT_NAMES = {"gold": "answers", "grade": "correct"}
_REPORT_RESULTS = {"pathway", "pclean", "pknockout", "layer", "notes"}


@dataclass(frozen=True)
class GivenRow:
    """A row of the corrections, beside the study's row. The cells are by the study's names for their columns."""

    place: str
    was: Example
    cells: Row
    user_cells: Row  # those of the user's own columns
    users_were: Row

    @property
    def key(self) -> Key:
        return self.was.dataset, self.was.id

    @property
    def is_whole(self) -> bool:
        """Whether its checksums show what was edited. If not, its empty cells are not among `cells`."""
        return "checksums" in self.cells


@dataclass(frozen=True)
class CorrectionTable:
    rows: list[GivenRow]
    notes: list[str]


def read_corrections(edited: Any, examples: pd.DataFrame, encoding: str | None = None) -> CorrectionTable:
    """`edited` holds any of the examples' rows and columns, with their `id`."""
    table = read_table(edited, "The corrections", "id", encoding)
    if not table.columns:
        raise DataError("The corrections are empty: there are no rows.")
    notes = list(table.notes)
    users_table = examples.drop(columns=list(OUR_COLUMNS), errors="ignore")
    ours, users, synonyms = _named_columns(table, list(users_table), notes)
    user_columns = own_columns(table, users, notes)
    read_popularity = number_parser(_texts_under("popularity", table, ours), notes)

    stored = from_table(examples)
    users_stored = users_table.to_dict("index")
    by_id = defaultdict(list)
    for index, example in zip(examples.index, stored, strict=True):
        by_id[example.id].append((index, example))
    rows: dict[Key, GivenRow] = {}
    for number, (given, place) in enumerate(zip(table.rows, table.places, strict=True)):
        try:
            row_cells = _our_cells(given, ours, read_popularity)
            index, was = _example(row_cells, by_id)
            if (was.dataset, was.id) in rows:
                raise DataError(f"id {shown(was.id)} is there twice. Keep one row for it.")
            for column, field in synonyms.items():
                _check_unedited(column, given.get(column), field, was)
        except DataError as error:
            raise DataError(f"The corrections, {place}: {error}") from None
        user_cells = {users[column]: None for column in given if column in users}
        for column, values in user_columns.items():
            if values[number] is not None:
                user_cells[users.get(column, column)] = cells.unguarded(values[number])
        if "checksums" not in row_cells:
            row_cells = {name: cell for name, cell in row_cells.items() if not _is_empty(name, cell)}
            user_cells = {name: cell for name, cell in user_cells.items() if not _is_empty(name, cell)}
        users_were = {str(name): cells.native(cell) for name, cell in users_stored[index].items()}
        rows[was.dataset, was.id] = GivenRow(place, was, row_cells, user_cells, users_were)

    if not any(row.user_cells or row.cells.keys() & set(_CAN_BE_EDITED) for row in rows.values()):
        raise DataError(
            "The corrections hold no value, and an empty cell changes nothing. To clear a cell, do so in the whole "
            "table of examples."
        )
    if len(rows) < len(stored) and any(row.is_whole for row in rows.values()):
        notes.append(
            f"Rows that they lack stay as they are: {len(stored) - len(rows):,}. "
            "To leave one out, give a reason in skipped."
        )
    return CorrectionTable(list(rows.values()), notes)


def _named_columns(
    table: Table, users_stored: list[str], notes: list[str]
) -> tuple[dict[str, str], dict[str, str], dict[str, str]]:
    """The study's name for each of the table's columns: ours, the user's own, and ours under another name."""
    if table.repeated_columns - {""}:
        raise DataError(
            f"The corrections have two columns named {shown(max(table.repeated_columns))}. Keep one."
        )
    present = set(map(plain, table.columns))
    is_from_report = present >= {*_REPORT_NAMES, "pknockout"}
    names = _OURS | dict.fromkeys(_ANSWER_SPANS, "answer_span")
    if is_from_report:
        names |= _REPORT_NAMES
    results = _REPORT_RESULTS if is_from_report else {"pathway"}
    users_names = {plain(name): name for name in users_stored}
    ours = {}
    users = {}
    new_columns = []
    unread = []
    for column in table.columns:
        renamed = f"user{plain(column)}"  # as a run renames a column of the user's that has a name of ours
        if column in users_stored and plain(column) not in names:
            users[column] = column
        elif (
            renamed in users_names
            and not {renamed, "checksums"} & present
            and plain(column) not in _OTHER_NAMES
        ):
            users[column] = users_names[renamed]
        elif plain(column) in names:
            ours[column] = names[plain(column)]
        elif plain(column) in results:
            unread.append(column)
        elif plain(column) in users_names:
            users[column] = users_names[plain(column)]
        elif not _PANDAS_INDEX.fullmatch(column):
            new_columns.append(column)
    synonyms = {}
    for column in new_columns:
        field = _OTHER_NAMES.get(plain(column))
        if field and field not in ours.values():
            synonyms[column] = field
        else:
            _check_new_column(column)
    new_columns = [column for column in new_columns if column not in synonyms]
    if not users and not set(ours.values()) & {*_CAN_BE_EDITED, "answer_span"}:
        raise DataError(
            f"The corrections have none of the columns that can be edited: {', '.join(_CAN_BE_EDITED)}."
        )
    if new_columns:
        notes.append(f"New columns are kept as your own, and change no result: {shown(new_columns)}.")
    if unread:
        notes.append(f"These columns are results, and were not read: {shown(unread)}.")
    return ours, users | {column: column for column in new_columns}, synonyms


def _check_new_column(column: str) -> None:
    """Raise if it seems to be meant as one of ours."""
    name = plain(column)
    if name in _NOT_FOR_RELABEL:
        raise DataError(
            f"The corrections have {shown(column)}, which only run reads. Edit answers or response instead."
        )
    for close in difflib.get_close_matches(
        name[:100], list(map(plain, _CAN_BE_EDITED)), n=1, cutoff=_MISSPELT
    ):
        is_other_word = name.startswith(close) and name != f"{close}s"  # such as "corrected"
        if not is_other_word:
            raise DataError(f"The corrections: {_did_you_mean(column, _OURS[close])}")


def _check_unedited(column: str, cell: Any, field: str, was: Example) -> None:
    """The file that was run may come back with its own names, such as "gold". An edit there would be lost."""
    cell = cells.native(cell)
    value = getattr(was, field)
    if isinstance(cell, str) and field in ("answers", "choices") and not cells.is_written_list(cell):
        cell = cell.split("|")
    is_same = checksum(field, cell) == checksum(field, value) if field in EDITABLE else same_cell(cell, value)
    if not is_same and not _is_empty(field, cell):
        raise DataError(_did_you_mean(column, field))


def _did_you_mean(column: str, field: str) -> str:
    return (
        f"the study has no column {shown(column)}. Did you mean {field!r}? "
        "To keep it as a column of your own, give it a name that is less like that."
    )


def _texts_under(name: str, table: Table, ours: dict[str, str]) -> list[str]:
    columns = [column for column in ours if ours[column] == name]
    return [
        row[column].strip() for row in table.rows for column in columns if isinstance(row.get(column), str)
    ]


def _our_cells(given: Row, ours: dict[str, str], read_popularity: Callable[[Any], float | None]) -> Row:
    row: Row = {}
    for column, cell in given.items():
        if column not in ours:
            continue
        name = ours[column]
        cell = cells.unguarded(cells.native(cell))
        if name in row and not _is_empty(name, row[name]):
            if not _is_empty(name, cell):
                raise DataError(f"two columns are named like {shown(column)}. Keep one.")
        else:
            row[name] = cell
    if "popularity" in row:
        try:
            row["popularity"] = read_popularity(row["popularity"])
        except DataError as error:
            raise DataError(f"popularity: {error}") from None
    answer_span = row.pop("answer_span", None)
    if not _is_empty("answer", answer_span):
        row["answer"] = answer_span
    if not has_checksums(row):
        row.pop("checksums", None)
    return row


def _is_empty(name: str, cell: Any) -> bool:
    if name == "correct":
        return not cells.has_value(cell)
    return cell is None or (isinstance(cell, str) and not cell.strip())


def _example(row: Row, by_id: dict[str, list[tuple[Any, Example]]]) -> tuple[Any, Example]:
    """The example that a row means, with its place in the study's table."""
    id_ = cells.label(row.get("id"))
    dataset = cells.label(row.get("dataset"))
    if not id_:
        raise DataError("it has no id, which says which example is meant.")
    matches = by_id.get(id_, [])
    # A table from `label`, which has subject_spans, names its set after its own source and not after the study's.
    if dataset and (len(matches) > 1 or "subject_spans" not in row):
        matches = [(index, example) for index, example in matches if example.dataset == dataset]
    if not matches:
        in_dataset = f" in {dataset}" if dataset else ""
        raise DataError(
            f"the study has no example with id {shown(id_)}{in_dataset}. To add rows or rename them, give the table "
            "to run."
        )
    if len(matches) > 1:
        raise DataError(f"several data sets have the id {shown(id_)}. Add the dataset column.")
    return matches[0]
