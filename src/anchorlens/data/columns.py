"""Which of a table's columns holds which field of a Question."""

import json
import re
from collections.abc import Iterable, Mapping
from numbers import Integral
from string import ascii_lowercase

from anchorlens.core.errors import DataError
from anchorlens.data.paths import field_paths, fields_of, follow
from anchorlens.data.table import Table, plain, shown

Columns = Mapping[str, str | None]  # our field -> their column, or a path; None leaves the field unread
# Our field -> the spellings of its column. A further column of answers has the field "answers <its name>".
FieldColumns = dict[str, list[str]]

ROWS = "rows"  # in `columns`, the path to a nested list of rows
# In order of preference. "label" is left out: in many files 1 marks a hallucination.
NAMES = {
    "id": "id question_id qid uid example_id known_id",
    "question": "question questions question_text query prompt input q problem question_stem qtext user_input",
    "statement": "statement",  # only where there is no question
    "answers": "answers possible_answers gold_answers golden_answers correct_answers accepted_answers "
    "reference_answers ground_truths gold_answer correct_answer reference_answer expected_answer "
    "ground_truth gold answer references reference expected targets target obj object attribute "
    "golden_answer right_answer target_true ideal answer_text answer_key answer_index answer_idx",
    "aliases": "aliases answer_aliases alias",
    "choices": "choices options",
    "subject": "subject subj entity",
    "property": "property",
    "relation": "relation prop relation_id category",
    "popularity": "popularity s_pop page_views wikipedia_views",
    "context": "context contexts passage passages retrieved_contexts",
    "fold_group": "fold_group",
    "response": "response responses model_response model_answer model_output generated_answer generation "
    "predicted_answer prediction completion output",
    "correct": "correct is_correct correctness",
    "answer_span": "answer_span exact_answer",
    "wrong_spans": "wrong_spans",
    "sentence_spans": "sentence_spans",
    "response_ids": "response_ids",
    "token_ids": "token_ids",
    "prompt_length": "prompt_length",
    "question_positions": "question_positions",
    "answer_positions": "answer_positions",
}
_MOST_SPELLINGS = 100  # of one name. Each is looked for in every row
_PLAIN_NAMES = {field: [plain(name) for name in names.split()] for field, names in NAMES.items()}
_KNOWN = {name for names in _PLAIN_NAMES.values() for name in names}


def checked_columns(columns: Columns | None) -> Columns:
    if columns is None:
        return {}
    if not isinstance(columns, Mapping):
        raise DataError(f"columns must be a dict such as {{'question': 'Frage'}}, not {shown(columns)}.")
    for field, column in columns.items():
        if field not in {*NAMES, ROWS}:
            raise DataError(
                f"columns maps a field to your column, and {shown(field)} is no field. "
                f"The fields are {', '.join([*NAMES, ROWS])}."
            )
        if isinstance(column, bool) or not isinstance(column, str | Integral | None):
            raise DataError(
                f"columns must map {field!r} to a column's name, a path or None, not {shown(column)}. "
                "To gather several columns, give one path such as '[first, second]'."
            )
    return {field: None if column is None else str(column) for field, column in columns.items()}


def header_score(cells: Iterable[object], columns: Columns) -> int:
    """How many cells of a row name a column that we know; 0 unless one names the question, or starts its path."""
    names = {plain(cell) for cell in cells if isinstance(cell, str)}
    question_path = str(columns.get("question") or "")
    if question_path:
        first_step = re.split(r"[.\[]", question_path)[0]
        question_names = [plain(question_path), plain(first_step)]
    else:
        question_names = list(_PLAIN_NAMES["question"])
        for field in ("statement", "wrong_spans"):  # their rows need no question
            question_names.append(plain(columns.get(field) or field))
    if names.isdisjoint(question_names):
        return 0
    mapped_names = [plain(column) for column in columns.values() if column]
    return len(names & {*_KNOWN, *question_names, *mapped_names})


def missing_column(field: str, table: Table, columns: Columns) -> DataError:
    """Only the user knows what a field holds, so the error lists them all and proposes none."""
    if columns.get(field):
        return DataError(f"there is no column {shown(columns[field])}. The columns are {fields_of(table)}.")
    return DataError(f"no {field} column was found among {fields_of(table)}. {how_to_map(field, table)}")


def how_to_map(field: str, table: Table) -> str:
    holds = "the gold answers" if field == "answers" else "the questions"
    advice = f"If one of these holds {holds}, add columns={ {field: 'NAME'} } with its name."
    if field == "answers":
        return f"{advice} If one says whether each response is right, add columns={ {'correct': 'NAME'} } instead."
    if any("[]" in path for path in field_paths(table)):
        rows = {ROWS: f"{table.inside}PATH[]"}
        advice += f" If each item of a list is a row, add columns={rows} with that list's path."
    return f"{advice} If one holds statements that are true or false, add columns={ {'statement': 'NAME'} }."


def find_columns(table: Table, columns: Columns, paths: Columns, otherwise: Columns) -> FieldColumns:
    """The user's `columns` win, then a layout's `paths`, then our names. What a path finds becomes a column."""
    mapped = {**paths, **columns}
    field_columns: FieldColumns = {}
    for field, column in mapped.items():
        if not column or field == ROWS:
            continue
        if re.fullmatch(r"[!~-]\s*[\w.]+", column) and column not in table.columns:
            # As a name it would lose its sign, and as a path it would take "0" for true.
            raise DataError(
                f"to reverse a column, pass columns={ {field: f'opposite({column[1:].strip()})'} }."
            )
        spellings = _spellings(table, str(column), set())
        if not spellings:
            spellings = _add_column(table, str(column), from_user=field in columns)
        if not spellings and field in columns:
            raise missing_column(field, table, columns)
        field_columns[field] = spellings
    taken = {column for spellings in field_columns.values() for column in spellings}
    free = [column for column in table.columns if column not in taken]
    for field, names in NAMES.items():
        if field in mapped or (field == "statement" and field_columns.get("question")):
            continue
        for name in names.split():
            spellings = _spellings(table, name, taken)
            if spellings:
                break
        if not spellings and field == "choices":
            spellings = _add_column(table, _choices_path(free))
        if not spellings and otherwise.get(field):
            spellings = _add_column(table, str(otherwise[field]))
        field_columns[field] = spellings
    if "answers" not in mapped:
        for column in _numbered_answers(field_columns["answers"], free):
            field_columns[f"answers {column}"] = [column]
    return {field: spellings for field, spellings in field_columns.items() if spellings}


def _numbered_answers(answer_spellings: list[str], free: list[str]) -> list[str]:
    """The columns such as gold1 and answer2 that hold further gold answers."""
    # Beside a column named "gold", or beside "answer" from 1 up, numbered answers may be a model's samples.
    if answer_spellings and plain(answer_spellings[0]) != "answer":
        return []
    stems = "gold|alias|goldanswer"
    are_samples = answer_spellings and any(plain(column) in ("answer0", "answer1") for column in free)
    if not are_samples:
        stems += "|answer"
    numbered = re.compile(rf"({stems})\d+")
    return [column for column in free if numbered.fullmatch(plain(column))]


def _choices_path(columns: list[str]) -> str:
    """A path that gathers a series of columns, such as choice0, choice1 or A, B, C, into one list."""
    names = {plain(column): json.dumps(column, ensure_ascii=False) for column in columns}
    for stem in ("choice", "choices", "option", "options", ""):
        numberings: list[Iterable[object]] = [ascii_lowercase]
        if stem:
            numberings += [range(26), range(1, 27)]
        for marks in numberings:
            series = [f"{stem}{mark}" for mark in marks]
            if series[0] in names and series[1] in names:
                return f"[{', '.join(names[name] for name in series if name in names)}]"
    return ""


def _add_column(table: Table, path: str, *, from_user: bool = False) -> list[str]:
    if not path or (from_user and not re.search(r"[.\[(|!=]", path)):  # a mistyped name is no path
        return []
    values = [follow(path, row) for row in table.rows]
    for row, value in zip(table.rows, values, strict=True):
        if value is not None:
            row[path] = value
    return [path] if any(value is not None for value in values) else []


def _spellings(table: Table, name: str, taken: set[str]) -> list[str]:
    """The columns that are `name` but for case and punctuation. Rows may differ in which they use."""
    matches = [column for column in table.spellings.get(plain(name), ()) if column not in taken]
    if name not in matches and re.search(r"[\[|(]", name):  # `answers[]` is a path, not a spelling
        matches = [column for column in matches if re.search(r"[\[|(]", column)]
    clash = len(matches) > _MOST_SPELLINGS or (
        len(matches) > 1 and any(sum(column in row for column in matches) > 1 for row in table.rows)
    )
    if clash and name in matches:
        matches = [name]
        clash = False
    if clash or table.repeated_columns.intersection(matches):
        raise DataError(f"more than one column is named {shown(matches[0])}. Rename all but one.")
    return matches
