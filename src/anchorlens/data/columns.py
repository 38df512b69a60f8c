"""Which of a table's columns holds which field of a Question."""

import re
from collections.abc import Iterable, Mapping

from anchorlens.data.table import Table, shown
from anchorlens.errors import DataError

Columns = Mapping[str, str | None]  # our field -> their column; None leaves the field unread

# In order of preference. "label" is left out: in many files 1 marks a hallucination.
NAMES = {
    "id": "id question_id qid uid example_id known_id",
    "question": "question questions question_text query prompt input q",
    "answers": "answers possible_answers gold_answers golden_answers correct_answers accepted_answers "
    "reference_answers ground_truths gold_answer correct_answer reference_answer expected_answer "
    "ground_truth gold answer references reference expected targets target obj object attribute",
    "aliases": "aliases answer_aliases alias",
    "subject": "subject subj entity",
    "property": "property",
    "relation": "relation prop relation_id category",
    "popularity": "popularity s_pop page_views wikipedia_views",
    "context": "context contexts passage passages",
    "fold_group": "fold_group",
    "response": "response responses model_response model_answer model_output generated_answer generation "
    "predicted_answer prediction completion output",
    "correct": "correct is_correct correctness",
    "answer_span": "answer_span exact_answer",
    "response_ids": "response_ids",
    "token_ids": "token_ids",
    "prompt_length": "prompt_length",
    "question_positions": "question_positions",
    "answer_positions": "answer_positions",
}


def plain(name: object) -> str:
    """A column's name without case, spaces or punctuation."""
    return re.sub(r"[\W_]+", "", str(name)).casefold()


_PLAIN_NAMES = {field: [plain(name) for name in names.split()] for field, names in NAMES.items()}
_KNOWN = {name for names in _PLAIN_NAMES.values() for name in names}


def check_columns(columns: Columns) -> None:
    if not isinstance(columns, Mapping):
        raise DataError(f"columns must be a dict such as {{'question': 'Frage'}}, not {shown(columns)}.")
    for field in columns:
        if field not in NAMES:
            raise DataError(
                f"columns maps a field to your column, and {shown(field)} is no field. "
                f"The fields are {', '.join(NAMES)}."
            )


def header_score(cells: Iterable[object], columns: Columns) -> int:
    """How many cells of a row name a column that we know; 0 unless one names the question."""
    names = {plain(cell) for cell in cells if isinstance(cell, str)}
    question = [plain(columns["question"])] if columns.get("question") else _PLAIN_NAMES["question"]
    if names.isdisjoint(question):
        return 0
    return len(names & (_KNOWN | {plain(column) for column in columns.values() if column}))


def missing_column(field: str, found: list[str], columns: Columns) -> DataError:
    if columns.get(field):
        return DataError(f"there is no column {shown(columns[field])}. The columns are {shown(found)}.")
    return DataError(
        f"no {field} column was found among {shown(found)}. Name one {field!r} in a header row, "
        f"or say which it is with columns={{{field!r}: 'your column'}}."
    )


def find_columns(table: Table, columns: Columns) -> dict[str, list[str]]:
    """For each field that the table has, the spellings of its column: JSON rows may differ in case."""
    found: dict[str, list[str]] = {}
    for field, column in columns.items():
        if column:
            found[field] = _spellings(table, str(column), table.columns)
            if not found[field]:
                raise missing_column(field, table.columns, columns)
    taken = {column for spellings in found.values() for column in spellings}
    free = [column for column in table.columns if column not in taken]
    for field, names in NAMES.items():
        if field not in columns:
            matches = (_spellings(table, name, free) for name in names.split())
            if spellings := next(filter(None, matches), None):
                found[field] = spellings
    return found


def numbered_answer_columns(table: Table) -> list[str]:
    """Columns such as "Answer 1" and "alias_2", each of which holds one more gold answer."""
    return [
        column
        for column in table.columns
        if re.fullmatch(r"(gold|alias|goldanswer|answer)\d+", plain(column))
    ]


def _spellings(table: Table, name: str, among: list[str]) -> list[str]:
    wanted = plain(name)
    matches = [column for column in among if plain(column) == wanted]
    clash = len(matches) > 1 and any(sum(column in row for column in matches) > 1 for row in table.rows)
    if clash and name in matches:
        matches, clash = [name], False
    if clash or table.repeated_columns.intersection(matches):
        raise DataError(f"more than one column is named {shown(matches[0])}. Rename all but one.")
    return matches
